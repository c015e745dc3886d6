"""Typed reads of decoded msgpack, so that nothing unchecked travels inward."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from bridge.errors import BridgeError, Reason

T = TypeVar("T")


def expect(value: object, kind: type[T], what: str, reason: Reason = Reason.BAD_PROGRAM) -> T:
    """Return `value` if it is exactly a `kind`. A bool does not pass for an int."""
    if type(value) is not kind:
        found = "nothing" if value is None else type(value).__name__
        raise BridgeError(reason, f"expected {what} to be {kind.__name__}, got {found}")
    return value


def expect_list(
    value: object, kind: type[T], what: str, reason: Reason = Reason.BAD_PROGRAM
) -> tuple[T, ...]:
    """Return `value` as a tuple if it is a list of `kind`."""
    items = expect(value, list, what, reason)
    for item in items:
        if type(item) is not kind:
            expect(item, kind, f"each of {what}", reason)
    return tuple(items)


def expect_row(value: object, size: int, what: str) -> list[Any]:
    """Return `value` if it is a list of `size` items."""
    row = expect(value, list, what)
    if len(row) != size:
        raise BridgeError(Reason.BAD_PROGRAM, f"expected {what} to have {size} items")
    return row


class Fields:
    """A read-only map whose getters check each value's type and name the field that is wrong."""

    __slots__ = ("_owner", "_reason", "_values")

    def __init__(self, values: object, owner: str, reason: Reason = Reason.BAD_PROGRAM) -> None:
        self._values: Mapping[str, object] = (
            values if type(values) is dict else expect(values, dict, owner, reason)
        )
        self._owner = owner
        self._reason = reason

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """One value. Without a default, the field is required."""
        value = self._values.get(key)
        if type(value) is kind:
            return value
        return expect(default if value is None else value, kind, self._name(key), self._reason)

    def optional(self, key: str, kind: type[T]) -> T | None:
        """One value, or None if it is absent."""
        value = self._values.get(key)
        return value if value is None or type(value) is kind else self.get(key, kind)

    def each(self, key: str, kind: type[T]) -> tuple[T, ...]:
        """A list of values."""
        items = self._values.get(key)
        if type(items) is list and {kind}.issuperset(map(type, items)):
            return tuple(items)
        return expect_list(items, kind, self._name(key), self._reason)

    def rows(self, key: str, kind: type[T]) -> tuple[tuple[T, ...], ...]:
        """A list of lists, such as a padding."""
        name = self._name(key)
        return tuple(expect_list(row, kind, name, self._reason) for row in self.each(key, list))

    def decode(self, key: str, decoder: Callable[[object], T]) -> T:
        """One value, through its own decoder."""
        return decoder(self._values.get(key))

    def decode_each(self, key: str, decoder: Callable[[object], T]) -> tuple[T, ...]:
        """A list of values, each through `decoder`."""
        return tuple(decoder(item) for item in self.get(key, list))

    def _name(self, key: str) -> str:
        return f"{key!r} of {self._owner}"
