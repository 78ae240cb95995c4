"""One device's work as custom calls: which kernel, and the buffers in the form that it reads."""
