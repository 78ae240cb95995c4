"""One device's work in plain JAX, for wherever our kernels do not run."""
