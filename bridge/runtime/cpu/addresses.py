"""Checks that each table of addresses lists tensors that stay where they are until the call ends.

Those are the program's own arguments, unless they are donated. Were XLA to list a copy of one, it
would reuse that memory while kernels still read it.
"""

from bridge.kernels import names
from bridge.runtime.cpu.proto import Module


def check_tables(scheduled: bytes) -> None:
    if names.ADDRESSES.encode() not in scheduled:
        return
    module = Module.FromString(scheduled)
    donated = {alias.parameter_number for alias in module.aliases.entries}
    for computation in module.computations:
        is_entry = computation.id == module.entry_computation_id
        lasting = {
            each.id
            for each in computation.instructions
            if is_entry and each.opcode == "parameter" and each.parameter_number not in donated
        }
        for each in computation.instructions:
            if each.target == names.ADDRESSES and not lasting.issuperset(each.operand_ids):
                raise RuntimeError("XLA may move the weights of a layer: pass optimize: false")
