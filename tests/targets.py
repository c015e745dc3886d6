"""Targets for tests that run passes or lower by hand."""

import jax

from bridge.lower import Destination, as_function
from bridge.passes.pipeline import OUTERMOST, run_passes
from bridge.target import Target

CPU = Target.of("cpu", jax.__version_info__)
CUDA = Target.of("cuda", jax.__version_info__)


def jitted(program, target=CPU):
    """A program without a mesh, through the passes, as a function."""
    done, _ = run_passes(program, target, OUTERMOST)
    return jax.jit(as_function(done, Destination(target, None)), donate_argnums=program.donate)
