"""Whole models against plain JAX."""
