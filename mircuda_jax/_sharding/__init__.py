"""From an operation on whole arrays to each device's part, and the collectives around it."""
