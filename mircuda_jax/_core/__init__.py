"""What every layer above speaks of: operands, groups and an epilogue's steps."""
