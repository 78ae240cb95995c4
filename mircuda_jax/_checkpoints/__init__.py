"""Checkpoint files, read into plain and quantized arrays and written from them."""
