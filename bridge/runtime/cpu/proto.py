"""Reads and edits XLA's `HloModuleProto`. Protobuf carries the fields not named here unchanged."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any
Path = tuple[int, ...]
"""Indices into nested tuples."""

PRED, TUPLE, TOKEN = 1, 13, 17
"""Element types."""

# A field is (number, type). A type in a list repeats.
_SCHEMA: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Layout": {"minor_to_major": (1, ["int64"])},
    "Shape": {
        "element_type": (2, "int64"),
        "dimensions": (3, ["int64"]),
        "parts": (4, ["Shape"]),
        "layout": (5, "Layout"),
        "is_dynamic_dimension": (6, ["bool"]),
    },
    "Slice": {"limit": (2, "int64"), "stride": (3, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "parameter_number": (9, "int64"),
        "fusion_kind": (11, "string"),
        "tuple_index": (13, "int64"),
        "slice_dimensions": (17, ["Slice"]),
        "target": (28, "string"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "control_predecessor_ids": (37, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
        "comparison_direction": (63, "string"),
    },
    "Signature": {
        "parameters": (1, ["Shape"]),
        "result": (2, "Shape"),
        "parameter_names": (3, ["string"]),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, ["Instruction"]),
        "signature": (4, "Signature"),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
        "is_fusion_computation": (7, "bool"),
    },
    "Sequence": {"instruction_ids": (1, ["int64"])},
    "Scheduled": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Schedule": {"entries": (1, ["Scheduled"])},
    "Alias": {"parameter_number": (2, "int64")},
    "Aliases": {"entries": (1, ["Alias"])},
    "Module": {
        "computations": (3, ["Computation"]),
        "entry_computation_id": (6, "int64"),
        "schedule": (7, "Schedule"),
        "aliases": (8, "Aliases"),
    },
}


def _classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hlo", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field_name, (number, type_) in fields.items():
            field = message.field.add(name=field_name, number=number)
            if isinstance(type_, list):
                field.label, type_ = field_type.LABEL_REPEATED, type_[0]
            if type_ in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{type_}"
            else:
                field.type = getattr(field_type, f"TYPE_{type_.upper()}")
    classes: dict[str, Any] = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return classes


_CLASSES = _classes()
Module, Computation, Instruction, Shape = (
    _CLASSES[name] for name in ("Module", "Computation", "Instruction", "Shape")
)


def arrays(shape: Message, path: Path = ()) -> Iterator[tuple[Path, int]]:
    """Where a value has arrays that take memory, and their sizes."""
    if shape.element_type == TUPLE:
        for index, part in enumerate(shape.parts):
            yield from arrays(part, (*path, index))
    elif shape.element_type != TOKEN and (size := math.prod(shape.dimensions)):
        yield path, size


def array_shape(element_type: int, dimensions: Sequence[int] = ()) -> Message:
    """In row-major layout."""
    return Shape(
        element_type=element_type,
        dimensions=dimensions,
        layout={"minor_to_major": reversed(range(len(dimensions)))},
        is_dynamic_dimension=[False] * len(dimensions),
    )


def sequences(module: Message) -> dict[int, Message]:
    """The order of each scheduled computation's instructions, by the computation's id."""
    return {entry.computation_id: entry.sequence for entry in module.schedule.entries}


def reschedule(computation: Message, sequence: Message, instructions: list[Message]) -> None:
    """Replace a computation's instructions, and its `sequence` in the schedule."""
    sequence.instruction_ids[:] = [instruction.id for instruction in instructions]
    ordered = Computation(instructions=instructions)
    del computation.instructions[:]
    computation.MergeFrom(ordered)


class Builder:
    """Makes a computation's instructions in order, with ids from `first_id` on."""

    def __init__(self, first_id: int) -> None:
        self._ids = itertools.count(first_id)
        self.instructions: list[Message] = []

    def add(self, opcode: str, shape: Message, *operands: Message, **fields: object) -> Message:
        id_, ids = next(self._ids), [operand.id for operand in operands]
        name = f"added.{id_}"
        added = Instruction(
            name=name, id=id_, opcode=opcode, shape=shape, operand_ids=ids, **fields
        )
        self.instructions.append(added)
        return added

    def adopt(self, instruction: Message, *operands: Message) -> Message:
        """A copy of another computation's instruction, with these operands."""
        copy = Instruction()
        copy.CopyFrom(instruction)
        copy.id, copy.operand_ids[:] = next(self._ids), [operand.id for operand in operands]
        del copy.control_predecessor_ids[:]
        self.instructions.append(copy)
        return copy

    def finish(self, id_: int, params: list[Message], root: Message, **fields: object) -> Message:
        signature = {
            "parameters": [param.shape for param in params],
            "parameter_names": [param.name for param in params],
            "result": root.shape,
        }
        fields |= {"instructions": self.instructions, "root_id": root.id, "signature": signature}
        return Computation(name=f"computation.added.{id_}", id=id_, **fields)
