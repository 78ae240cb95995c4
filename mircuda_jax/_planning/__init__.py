"""Which kernel and tiling suit a problem on a device. Nothing here traces or touches an array."""
