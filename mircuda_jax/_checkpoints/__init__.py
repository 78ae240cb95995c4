"""Checkpoint files, read into plain and quantized arrays."""
