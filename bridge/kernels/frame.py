"""The frame with which XLA calls a kernel.

The numbers are the positions of 64-bit fields in the structs of XLA's `ffi/api/c_api.h`. They are
those of the version that a handler declares, which a later XLA either keeps or refuses.
"""

from bridge.kernels.code import I32, I64, Code, Int, Raw
from bridge.kernels.sources import Source

_API_VERSION = (0, 3)

_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 1, 9, 14, 20
_FRAME_ARGUMENT_COUNT = 7
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_METADATA_VERSION = 3
_BUFFER_DATA, _ARRAY_DATA = 3, 2
_ASKS_FOR_METADATA = 1

_SIZES, _SOURCES = 0, 1
"""The attributes, which are arrays. XLA sorts them by name."""

_SOURCE_WORDS = len(Source._fields)


class Frame:
    """Begins a handler, which `code` goes on with. Buffers are dense and row-major."""

    def __init__(self, module: Raw, name: str) -> None:
        self._finder = _write_finder(module)
        self.code = code = Code(module, name, 1)
        [self._frame] = code.args
        extension = code.word(self._frame, _FRAME_EXTENSION)
        with code.when(extension > 0):
            kind = code.load(extension + 8 * _EXTENSION_TYPE, I32)
            with code.when(code.builder.icmp_signed("==", kind, I32(_ASKS_FOR_METADATA))):
                version = code.word(extension, _EXTENSION_METADATA) + 8 * _METADATA_VERSION
                for index, number in enumerate(_API_VERSION):
                    code.store(version + 4 * index, I32(number))
                code.leave()

    def argument(self, position: int) -> Int:
        """The address of an operand, which its `Source` leads to."""
        source = self._address(_FRAME_ATTRIBUTES, _SOURCES, _ARRAY_DATA)
        buffers = self.code.word(self._frame, _FRAME_ARGUMENTS)
        found: Int = self.code.call(self._finder, buffers, source + 8 * _SOURCE_WORDS * position)
        return found

    def buffer_count(self) -> Int:
        return self.code.word(self._frame, _FRAME_ARGUMENT_COUNT)

    def buffer(self, position: Int) -> Int:
        return _data(self.code.word(self._frame, _FRAME_ARGUMENTS), position)

    def result(self, index: int) -> Int:
        return self._address(_FRAME_RESULTS, index, _BUFFER_DATA)

    def sizes(self) -> Int:
        return self._address(_FRAME_ATTRIBUTES, _SIZES, _ARRAY_DATA)

    def _address(self, table: int, index: int, field: int) -> Int:
        return _data(self.code.word(self._frame, table), index, field)


def _data(table: Int, index: Int | int, field: int = _BUFFER_DATA) -> Int:
    """Where the elements are, of one of the buffers or arrays that a table points to."""
    word = table.code.word
    return word(word(table + index * 8, 0), field)


def _write_finder(module: Raw) -> Raw:
    code = Code(module, "find_operand", 2)
    buffers, source = code.args
    fields = (code.word(source, i) for i in range(_SOURCE_WORDS))
    first, chooser, buffer_step, byte_step, listed = fields
    with code.when(chooser < 0):
        code.leave(_data(buffers, first))
    chosen = Int(code, code.builder.sext(code.load(_data(buffers, chooser), I32), I64))
    found = _data(buffers, first + chosen * buffer_step) + chosen * byte_step
    with code.when(listed > 0):
        code.leave(code.word(found, 0))
    return code.end(found)
