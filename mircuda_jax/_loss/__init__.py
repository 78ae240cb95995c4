"""The vocabulary head and its loss, a chunk of tokens at a time."""
