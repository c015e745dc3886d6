"""What XLA and the disk cache call the kernels. Products and attention name theirs in `plan`."""

PREFIX = "nx_bridge_"
ADDRESSES, NORMALIZATION, POOL, ROTATION = (
    PREFIX + name for name in ("addresses", "normalization", "pool", "rotation")
)
