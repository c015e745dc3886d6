"""What a process must do before it runs a custom call that it has not lowered itself.

Lowering a call to a kernel also registers that kernel. An executable from the disk cache skips the
lowering, so it is taken only if each of its custom calls has a loader here.
"""

from collections.abc import Callable

from bridge import compat
from bridge.kernels import library, names

Loader = Callable[[str], object]
"""Registers the kernel behind a call target's name, or raises."""

_LOADERS: dict[str, Loader] = {
    "lapack_": lambda _target: compat.load_lapack(),
    names.PREFIX: library.require,
    # XLA's compiler replaces these itself.
    **dict.fromkeys(("Sharding", "xla.sdy.", "mhlo.", "ApproxTopK"), lambda _target: None),
}


def loader(target: str) -> Loader | None:
    return next((each for prefix, each in _LOADERS.items() if target.startswith(prefix)), None)
