"""Our passes over the HLO that XLA has scheduled for CPU devices, in the order that they run."""

from collections.abc import Callable
from dataclasses import dataclass

from jax.extend import xla

from bridge import kernels
from bridge.kernels import library
from bridge.runtime.cpu.addresses import check_tables
from bridge.runtime.cpu.fft_layout import make_ffts_row_major
from bridge.runtime.cpu.ordering import order_collectives
from bridge.runtime.cpu.overlap import separate_overlapping_updates
from bridge.target import Quirk, Target


@dataclass(frozen=True, slots=True)
class HloPass:
    """`run` maps one serialized module to another, or to None if it needs no change."""

    run: Callable[[bytes], bytes | None]
    quirk: Quirk
    """The pass runs only on a target that has it."""
    meshes_only: bool = False


PASSES = (
    HloPass(separate_overlapping_updates, Quirk.OVERLAPPING_UPDATES),
    HloPass(make_ffts_row_major, Quirk.FFT_NEEDS_ROW_MAJOR, meshes_only=True),
    HloPass(order_collectives, Quirk.UNORDERED_COLLECTIVES, meshes_only=True),
)


def register(target: Target, devices: int) -> None:
    """As one pass, since XLA serializes the module for each."""
    wanted = [x for x in PASSES if target.has(x.quirk) and (devices > 1 or not x.meshes_only)]

    def after_scheduling(scheduled: bytes) -> bytes | None:
        module = scheduled
        for each in wanted:
            module = each.run(module) or module
        check_tables(module)
        # Our kernels compile beside XLA's passes, and it looks for them next.
        library.wait(module)
        return None if module is scheduled else module

    if wanted or kernels.run_on(target):
        xla.register_hlo_module_transformation(
            after_scheduling,
            name=after_scheduling.__name__,
            stage=xla.PipelineStage.POST_SCHEDULER,
            platforms=target.platform,
        )
