"""Runs the doctor's cases on a platform, and compares the answers with NumPy's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bridge.doctor import cases
from bridge.doctor.case import Case, together
from bridge.errors import BridgeError
from bridge.ir.sharding import Mesh
from bridge.runtime.device_faults import lasting_fault
from bridge.runtime.once import run_once
from bridge.runtime.platform import Platform

_TOLERANCE = 0.02
"""Accelerators multiply f32 matrices in bf16 by default."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """`absent` is an ability that NxBridge works without; `wrong` ran and gave another answer."""

    name: str
    required: bool
    status: Literal["ok", "absent", "failed", "wrong"]
    detail: str = ""

    @property
    def is_fatal(self) -> bool:
        return self.status == "wrong" or self.is_last or (self.required and self.status != "ok")

    @property
    def is_last(self) -> bool:
        """It broke the device, so that every later case would fail too."""
        return lasting_fault(self.detail) is not None


def try_everything(platform: Platform) -> Iterator[Outcome]:
    for outcome in _outcomes(platform):
        yield outcome
        if outcome.is_last:
            return


def _outcomes(platform: Platform) -> Iterator[Outcome]:
    count, abilities = len(platform.devices), platform.abilities
    for name, group in cases.required(Mesh(("devices",), (count,), tuple(range(count)))):
        yield try_case(platform, name, together(group), required=True)
    for name, group in cases.optional():
        yield try_case(platform, name, together(group))
    if abilities.linear_algebra:
        yield try_case(platform, "decompositions", cases.decomposition())
    else:
        yield _ability("decompositions", False, "Nx's own, slower expressions run instead")
    if abilities.callbacks:
        yield try_case(platform, "host callbacks", cases.callback())
    else:
        yield _ability("host callbacks", False, "programs with hooks are refused")
    yield _ability(
        "optimized program",
        abilities.optimized_program,
        "results without a spec are replicated, and explain lists no collectives",
    )
    yield _ability(
        "disk cache", bool(platform.disk_cache), "programs compile again after a restart"
    )


def _ability(name: str, present: bool, otherwise: str) -> Outcome:
    return Outcome(name, False, "ok") if present else Outcome(name, False, "absent", otherwise)


def try_case(platform: Platform, name: str, case: Case, required: bool = False) -> Outcome:
    try:
        results = run_once(platform, case.program(), case.inputs, lambda _, xs: [-x for x in xs])
    except BridgeError as error:
        return Outcome(name, required, "failed", error.message)
    makers = {value: node.op for node in case.graph.nodes for value in node.outputs}
    for value, result, expected in zip(case.graph.results, results, case.expected, strict=True):
        tolerance = 0 if value.type.dtype.is_integer else _TOLERANCE
        got, wanted = result.astype(np.complex128), expected.astype(np.complex128)
        if not np.allclose(got, wanted, rtol=tolerance, atol=tolerance):
            detail = f"{makers[value]} gave {result.tolist()}, not {expected.tolist()}"
            return Outcome(name, required, "wrong", detail)
    return Outcome(name, required, "ok")
