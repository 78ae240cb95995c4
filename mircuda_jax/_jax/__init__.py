"""Every reliance on a detail of JAX that may change between releases, each with its reason."""
