"""What a program is compiled for: a platform, and the quirks that its compiler and runtime have.

Code asks for a quirk by name, never for a platform, so that each workaround says why it exists and
runs only where it is needed.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

Version = tuple[int, ...]


class Quirk(Enum):
    """A fault or a cost to steer around."""

    SLOW_TRANSPOSED_PRODUCT = auto()
    """The transpose of a product copies an operand and misses the quickest kernel."""

    WIDENS_WHOLE_TABLES = auto()
    """A lookup in 16-bit floats is done in f32, and a loop keeps the whole table widened."""

    WIDENS_UPDATES = auto()
    """Updating a slice in bf16 converts the whole tensor to f32 and back."""

    SLOW_WINDOWS = auto()
    """Pooling over a few strided slices is faster than the window kernels."""

    NO_CUSTOM_REDUCERS = auto()
    """A user's reducer runs as a loop even if it is one bitwise op."""

    EXTREMES_DROP_NAN = auto()
    """Max and min over many elements skip NaN."""

    OVERLAPPING_UPDATES = auto()
    """An update in place may read elements that it has already overwritten."""

    PADDING_IS_CONFUSED = auto()
    """The partitioner remembers a padded operand without the value that it was padded with."""

    SPLIT_INDICES_FAIL = auto()
    """The partitioner writes invalid code for some gathers whose indices are split.

    Whole indices keep a batch's layout from spreading through a model, so no target has this quirk
    until a program has failed in that way (JAX 0.10.2 and 0.12.2).
    """

    FEW_IN_FLIGHT = auto()
    """The client deadlocks when a few dozen programs with collectives are waiting."""

    UNORDERED_LAUNCHES = auto()
    """A program starts once its inputs are ready, and not in the order of launching."""

    UNORDERED_COLLECTIVES = auto()
    """A collective may overtake those in a loop or a branch before it, on some devices only."""

    FFT_NEEDS_ROW_MAJOR = auto()
    """A Fourier transform beside a gather may be given a layout that its kernel refuses."""

    EAGER_THREAD_POOL = auto()
    """The pool's threads wake for the smallest kernel, and displace the thread that woke them."""

    EAGER_SCHEDULE = auto()
    """Each op starts as soon as it can, and its result is kept however cheap it was."""

    DROPPED_BARRIERS = auto()
    """Optimization barriers are removed before equal ops are merged."""

    BLOCKING_LAUNCHES = auto()
    """Launching a loop or a branch holds the launching thread until its predicate is computed."""

    CALLBACKS_HOLD_DEVICE = auto()
    """Nothing else can run on a device, or be read from it, until its host callback returns."""

    SEPARATE_MEMORY = auto()
    """A read crosses a bus, and JAX keeps the host's copy for as long as the array lives."""

    SKIPS_ROUNDING = auto()
    """A conversion to a narrower float and back is left out, unless an option forbids that."""

    APPROXIMATE_DIVISION = auto()
    """A quotient in f32 may be off by two units in the last place."""

    MISSING_TYPES = auto()
    """Some types may be absent, such as 64-bit and complex ones."""


_CPU = "cpu"
_ACCELERATORS = "any but the CPU"
_EVERY = None
_WITH_OUR_FLAGS: Version = ()
"""Older than any JAX, so only a foreign XLA has the quirk."""

# Each quirk, the platform that has it, and the first JAX without it, if there is one.
_KNOWN: tuple[tuple[Quirk, str | None, Version | None], ...] = (
    (Quirk.SLOW_TRANSPOSED_PRODUCT, _CPU, None),
    (Quirk.WIDENS_WHOLE_TABLES, _CPU, (0, 12, 2)),
    (Quirk.WIDENS_UPDATES, _CPU, (0, 12, 2)),
    (Quirk.SLOW_WINDOWS, _CPU, None),
    (Quirk.NO_CUSTOM_REDUCERS, _CPU, None),
    (Quirk.EXTREMES_DROP_NAN, _CPU, _WITH_OUR_FLAGS),
    (Quirk.OVERLAPPING_UPDATES, _CPU, None),
    (Quirk.PADDING_IS_CONFUSED, _EVERY, (0, 12, 1)),
    (Quirk.FEW_IN_FLIGHT, _CPU, None),
    (Quirk.UNORDERED_LAUNCHES, _CPU, None),
    (Quirk.UNORDERED_COLLECTIVES, _CPU, (0, 12, 2)),
    (Quirk.FFT_NEEDS_ROW_MAJOR, _CPU, (0, 12, 2)),
    (Quirk.EAGER_THREAD_POOL, _CPU, None),
    (Quirk.EAGER_SCHEDULE, _CPU, None),
    (Quirk.DROPPED_BARRIERS, _CPU, (0, 12, 2)),
    (Quirk.BLOCKING_LAUNCHES, _ACCELERATORS, None),
    (Quirk.CALLBACKS_HOLD_DEVICE, _ACCELERATORS, None),
    (Quirk.SEPARATE_MEMORY, _ACCELERATORS, None),
    (Quirk.SKIPS_ROUNDING, "cuda", None),
    (Quirk.APPROXIMATE_DIVISION, "cuda", None),
    (Quirk.MISSING_TYPES, _ACCELERATORS, None),
)


@dataclass(frozen=True, slots=True)
class Target:
    """`platform` is the one that JAX lowers for: cpu, cuda, rocm, tpu, or what a plugin says."""

    platform: str
    quirks: frozenset[Quirk] = frozenset()

    portable: bool = False
    """Emit no custom call, such as LAPACK's."""

    foreign: bool = False
    """Another XLA than this process's compiles it: a plugin's, or an exported program's reader.

    Our flags, kernels and HLO passes are then absent.
    """

    def has(self, quirk: Quirk) -> bool:
        return quirk in self.quirks

    def having(self, quirk: Quirk) -> "Target":
        return replace(self, quirks=self.quirks | {quirk})

    @classmethod
    def of(
        cls, platform: str, jax_version: Version, *, portable: bool = False, foreign: bool = False
    ) -> "Target":
        """A foreign XLA may be of any age, so it gets every quirk that its platform has had."""
        here = (_EVERY, platform) if platform == _CPU else (_EVERY, platform, _ACCELERATORS)
        quirks = frozenset(
            quirk
            for quirk, where, fixed in _KNOWN
            if where in here and (foreign or fixed is None or jax_version < fixed)
        )
        return cls(platform, quirks, portable, foreign)
