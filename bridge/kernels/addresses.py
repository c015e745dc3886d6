"""The kernel that writes down where its operands are, for other kernels to find them by an index.

XLA knows nothing of those later reads, so only arguments that outlive the call may be listed.
"""

from bridge.kernels.code import Raw
from bridge.kernels.frame import Frame


def write(module: Raw, name: str) -> None:
    frame = Frame(module, name)
    code, table = frame.code, frame.result(0)
    with code.loop(0, frame.buffer_count()) as position:
        code.store(table + position * 8, frame.buffer(position))
    code.end()
