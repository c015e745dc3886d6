"""Times our CPU kernels beside XLA's products and the memory's bandwidth: `scripts/bench kernels`.

Decoding is one vector through matrices of SmolLM2-135M's sizes, which no cache holds.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import jax
import ml_dtypes
import numpy as np

from bridge.kernels.cores import cores
from bridge.kernels.products.call import product
from bridge.kernels.products.plan import FORMATS, GROUP, Format

LAYER = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
HEAD = (49152, 576)
PRODUCTS = [(16, 384, 1536), (64, 576, 1536), (512, 576, 1536), (4096, 1536, 384), (1024,) * 3]


def seconds(*calls: Callable[[], object]) -> list[float]:
    """The medians of calls that take turns, after one round to warm up."""

    def once(call: Callable[[], object]) -> float:
        started = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - started

    rounds = [[once(call) for call in calls] for _ in range(8)]
    return [median(times) for times in zip(*rounds[1:], strict=True)]


def bandwidth() -> float:
    """The bytes a second at which libc, on every core, searches memory for an absent byte."""
    parts = np.array_split(np.ones(512 << 20, np.uint8), cores())
    memchr = ctypes.CDLL(None).memchr
    memchr.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    # Without it the pool may give every part to its first thread.
    together = threading.Barrier(len(parts))

    def search(part: np.ndarray) -> None:
        together.wait()
        memchr(part.ctypes.data, 0, part.size)

    with ThreadPoolExecutor(len(parts)) as pool:
        [taken] = seconds(lambda: list(pool.map(search, parts)))
    return (512 << 20) / taken


def stored(format_: Format, shape: tuple[int, int]) -> list[jax.Array]:
    rows, columns = shape
    dtype = {32: np.float32, 16: ml_dtypes.bfloat16}.get(format_.bits, np.int8)
    arrays = [np.zeros((rows, columns // 2 if format_.bits == 4 else columns), dtype)]
    if format_.scaled:
        arrays.append(np.zeros((rows, columns // GROUP), ml_dtypes.bfloat16))
    return [jax.device_put(array.copy()) for array in arrays]


def decoding(format_: Format, limit: float) -> str:
    shapes = [*LAYER * 30, HEAD]
    weights = [stored(format_, shape) for shape in shapes]

    def token(multiply: Callable[..., jax.Array]) -> Callable[[], object]:
        def run(x: jax.Array, weights: list[list[jax.Array]]) -> jax.Array:
            for shape, w in zip(shapes, weights, strict=True):
                size = shape[shape == HEAD]
                x = jax.numpy.tile(x, (1, -(-size // x.shape[1])))[:, :size] + 1
                x = multiply(shape == HEAD, shape, x, *w)
            return x

        jitted, x = jax.jit(run), np.ones((1, 576), np.float32)
        return lambda: jitted(x, weights)

    calls = [token(lambda *args: product(format_, *args))]
    if format_.name == "f32":
        calls.append(token(lambda transposed, _shape, x, w: x @ (w.T if transposed else w)))
    ours, *xla = seconds(*calls)
    rate = sum(array.nbytes for array in jax.tree.leaves(weights)) / ours
    text = f"Decoding, {format_.name}: {ours * 1e3:.1f} ms, {rate / limit:.0%} of the bandwidth"
    return text + "".join(f"; XLA {taken * 1e3:.1f} ms" for taken in xla)


def matrices(vectors: int, summed: int, made: int, transposed: bool) -> str:
    shape = (made, summed) if transposed else (summed, made)
    x = jax.device_put(np.ones((vectors, summed), np.float32))
    # Skinny products are of many weights in turn, as in a model.
    weights = [stored(FORMATS["f32"], shape)[0] for _ in range(max(1, 512 // vectors))]

    def chain(multiply: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[[], object]:
        def run(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
            for w in weights:
                y = multiply(x, w)
                x = x.at[0, 0].set(y[0, 0]) if len(weights) > 1 else x
                x, y = jax.lax.optimization_barrier((x, y))
            return y

        jitted = jax.jit(run)
        return lambda: jitted(x, weights)

    times = seconds(
        chain(lambda x, w: product(FORMATS["f32"], transposed, shape, x, w)),
        chain(lambda x, w: x @ (w.T if transposed else w)),
    )
    ours, xla = (2e-9 * vectors * summed * made * len(weights) / taken for taken in times)
    order = ", transposed" if transposed else ""
    return f"f32 {vectors} x {summed} x {made}{order}: {ours:.0f} GFLOP/s; XLA {xla:.0f}"


def main(wanted: list[str]) -> None:
    if not wanted or "decoding" in wanted:
        limit = bandwidth()
        print(f"Memory: {limit / 1e9:.1f} GB/s on {cores()} cores")
        for format_ in FORMATS.values():
            print(decoding(format_, limit), flush=True)
    if not wanted or "matrices" in wanted:
        for sizes in PRODUCTS:
            for transposed in (False, True):
                print(matrices(*sizes, transposed), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
