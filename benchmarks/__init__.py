"""Races mircuda_jax against its peers on a GPU: `python -m benchmarks`."""

import os

# PyTorch needs some of the GPU's memory too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
