"""Whole programs: `accelerate` rewrites their products, and `explain` lists them."""
