"""What the kernels' tests share: random weights in each format, and kernels of their own."""

import ml_dtypes
import numpy as np

from bridge.kernels.products import plan
from bridge.kernels.products.plan import GROUP


def rename_kernels(monkeypatch, prefix, plan=plan):
    """XLA keeps the first kernel that it gets under a name."""
    monkeypatch.setattr(plan, "PREFIX", prefix)
    monkeypatch.setattr(plan, "KERNELS", {kernel.name: kernel for kernel in plan.KERNELS.values()})


def weights(format_, shape, random):
    """The values in f64, and the arrays that store them."""
    if format_.bits > 8:
        w = random.standard_normal(shape)
        w = w.astype(np.float32 if format_.bits == 32 else ml_dtypes.bfloat16)
        return w.astype(np.float64), [w]
    limit = 2 ** (format_.bits - 1)
    codes = random.integers(-limit, limit, shape, np.int8)
    if not format_.scaled:
        return codes.astype(np.float64), [codes]
    scales = random.standard_normal((shape[0], -(-shape[1] // GROUP))).astype(ml_dtypes.bfloat16)
    values = codes * scales.astype(np.float64).repeat(GROUP, 1)[:, : shape[1]]
    if format_.bits == 4:
        nibbles = np.pad(codes, [(0, 0), (0, shape[1] % 2)]).view(np.uint8) & 15
        codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int8)
    return values, [codes, scales]
