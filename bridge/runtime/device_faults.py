"""Failures after which a device serves no more, until the process that drives it has ended."""

import logging
import os
import re

log = logging.getLogger(__name__)

_LASTING = re.compile(
    r"\bCUDA_ERROR_(ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE"
    r"|INVALID_PC|HARDWARE_STACK_ERROR|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|ECC_UNCORRECTABLE)\b"
)


def lasting_fault(message: str) -> str | None:
    """Its name, if the runtime's message tells of one. CUDA then fails every later call."""
    found = _LASTING.search(message)
    return found and found[0]


def end_process(why: str) -> None:
    """Clients take this for a crash, and their next call starts a new sidecar."""
    log.error("%s, so the sidecar ends", why)
    os._exit(1)
