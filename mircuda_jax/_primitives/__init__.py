"""Our JAX primitives, each with its types, derivatives, batching and lowering."""
