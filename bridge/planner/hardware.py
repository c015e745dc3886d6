"""How fast devices compute and communicate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bridge.errors import BridgeError, Reason
from bridge.ir.planning import HardwareChoice


@dataclass(frozen=True, slots=True)
class Hardware:
    """Figures for one device, in bytes and seconds."""

    flops: float
    memory_bandwidth: float

    link_bandwidth: float
    """What it can send to the other devices of its host."""

    latency: float
    """Of the smallest collective between two devices."""

    memory: float = math.inf
    devices_per_host: float = math.inf

    network_bandwidth: float = 1e9
    """Its share of what its host can send to other hosts."""

    shared_memory: bool = False
    """CPU devices copy a whole result however few they are, and an all-to-all copies it three
    times. XLA makes no reduce-scatter for them, and does all the sums that can wait as one."""

    def seconds(self, op: str, size: float, sizes: Sequence[int], axes: Sequence[int]) -> float:
        """For a collective over some axes of a mesh, that leaves `size` bytes on each device."""
        devices = math.prod(sizes[axis] for axis in axes)
        # How many of the group share a host, given that devices are numbered host by host.
        near = math.prod(
            min(sizes[axis], max(1, self.devices_per_host / math.prod(sizes[axis + 1 :])))
            for axis in axes
        )
        bandwidth = self.link_bandwidth
        if near < devices:
            # A ring leaves each host once, and can use the network share of all its devices there.
            shared = 1 if op == "all_to_all" else near
            bandwidth = min(bandwidth, self.network_bandwidth * shared)
        sent = size * {"all_reduce": 2, "reduce_scatter": devices}.get(op, 1)
        if self.shared_memory:
            sent *= 3 if op == "all_to_all" else 1
        else:
            sent *= 1 - 1 / devices
        return self.latency * math.log2(devices) + sent / bandwidth


# Accelerators have round figures near the peak ones in "How to Scale Your Model" (Austin et al.),
# for 16-bit products. A TPU's links are those of one axis of its torus, which also joins its hosts.
KNOWN = {
    "cpu": Hardware(2.5e10, 7e9, 1.6e9, 5e-5, shared_memory=True),
    "a100": Hardware(3e14, 2e12, 3e11, 5e-6, 80e9, 8, 2.5e10),
    "h100": Hardware(1e15, 3.3e12, 4.5e11, 5e-6, 80e9, 8, 5e10),
    "h200": Hardware(1e15, 4.8e12, 4.5e11, 5e-6, 141e9, 8, 5e10),
    "b200": Hardware(2.3e15, 8e12, 9e11, 5e-6, 192e9, 8, 5e10),
    "tpu_v4": Hardware(2.75e14, 1.2e12, 9e10, 2e-6, 32e9, network_bandwidth=9e10),
    "tpu_v5e": Hardware(2e14, 8e11, 9e10, 2e-6, 16e9, network_bandwidth=9e10),
    "tpu_v5p": Hardware(4.6e14, 2.8e12, 1.8e11, 2e-6, 95e9, network_bandwidth=1.8e11),
    "tpu_v6e": Hardware(9.2e14, 1.6e12, 1.8e11, 2e-6, 32e9, network_bandwidth=1.8e11),
    # Any other accelerator is taken for a card on PCIe.
    "gpu": Hardware(1e14, 8e11, 2e10, 1e-5),
}

FIGURES = (
    *("flops", "memory_bandwidth", "link_bandwidth", "latency"),
    *("memory", "devices_per_host", "network_bandwidth"),
)

_KINDS = {
    **{name: name for name in ("cpu", "a100", "h100", "h200", "b200")},
    **{"tpu v4": "tpu_v4", "tpu v5 lite": "tpu_v5e", "tpu v5e": "tpu_v5e", "tpu v6": "tpu_v6e"},
    "tpu": "tpu_v5p",
}


def name_of(kind: str) -> str:
    """The known hardware that is closest to a device's kind, or to a platform."""
    return next((name for part, name in _KINDS.items() if part in kind.lower()), "gpu")


def resolve(choice: HardwareChoice, platform: str) -> Hardware:
    name = choice.name or name_of(platform)
    if name not in KNOWN:
        message = f"unknown hardware {name!r}: give one of {', '.join(KNOWN)}, or its figures"
        raise BridgeError(Reason.BAD_PROGRAM, message)
    for key, _ in choice.figures:
        if key not in FIGURES:
            message = f"hardware has no figure {key!r}: its figures are {', '.join(FIGURES)}"
            raise BridgeError(Reason.BAD_PROGRAM, message)
    return replace(KNOWN[name], **dict(choice.figures))  # type: ignore[arg-type]
