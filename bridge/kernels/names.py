"""What XLA and the disk cache call the kernels. Products and attention name theirs in `plan`."""

PREFIX = "nx_bridge_"
NORMALIZATION, POOL = f"{PREFIX}normalization", f"{PREFIX}pool"
