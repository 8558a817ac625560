"""Protocol Buffers' encoding, for the kinds of field that our protocol has.

An image may lack protobuf or pin any version of it, and the host's copy need not run on the image's Python.
"""

from __future__ import annotations

import enum
import functools
import operator
import struct
import typing
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

M = TypeVar("M", bound="Message")

_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5
_kinds: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


class Message:
    """A subclass annotates its fields in the order of their numbers. One that is not set reads as its type's zero."""

    def __init__(self, **fields: Any) -> None:
        if unknown := fields.keys() - _kinds(type(self)).keys():
            raise ValueError(f"{type(self).__name__} has no field {min(unknown)!r}")
        vars(self).update({name: value for name, value in fields.items() if value is not None})

    def __getattr__(self, name: str) -> Any:
        if (kind := _kinds(type(self)).get(name)) is None:
            raise AttributeError(name)
        return 0 if isinstance(kind, enum.EnumMeta) else kind()

    def HasField(self, name: str) -> bool:
        return name in vars(self)

    def SerializeToString(self) -> bytes:
        fields = enumerate(_kinds(type(self)).items(), 1)
        return b"".join(_field(at, kind, vars(self)[name]) for at, (name, kind) in fields if self.HasField(name))

    @classmethod
    def FromString(cls: type[M], data: bytes) -> M:
        """Passes over the fields that a later release has added."""
        known, fields = dict(enumerate(_kinds(cls).items(), 1)), dict[str, Any]()
        for number, value in _pieces(data):
            name, kind = known.get(number, ("", None))
            if typing.get_origin(kind) is list:
                fields.setdefault(name, []).append(_value(typing.get_args(kind)[0], value))
            elif name:
                fields[name] = _value(kind, value)
        return cls(**fields)


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that begins there, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a number is cut short")


def _number(value: int) -> bytes:
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{value} does not fit in 64 bits")
    value, data = value % (1 << 64), bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    return bytes([*data, value])


def _field(number: int, kind: Any, value: Any) -> bytes:
    if typing.get_origin(kind) is list:
        return b"".join(_field(number, typing.get_args(kind)[0], item) for item in value)
    if typing.get_origin(kind) is dict:
        return b"".join(_sized(number, _field(1, str, key) + _field(2, str, item)) for key, item in value.items())
    if kind is str:
        return _sized(number, str.encode(value))
    if kind is float:
        return _number(number << 3 | _EIGHT_BYTES) + struct.pack("<d", value)
    if issubclass(kind, Message):
        return _sized(number, (kind(**value) if isinstance(value, dict) else value).SerializeToString())
    if isinstance(value, str) and issubclass(kind, enum.Enum):
        value = kind[value]
    return _number(number << 3 | _VARINT) + _number(bool(value) if kind is bool else operator.index(value))


def _sized(number: int, data: bytes) -> bytes:
    return _number(number << 3 | _SIZED) + _number(len(data)) + data


def _pieces(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        tag, at = varint(data, at)
        size, at = ({_EIGHT_BYTES: 8, _FOUR_BYTES: 4}[tag & 7], at) if tag & 1 else varint(data, at)
        if tag & 7 == _VARINT:
            yield tag >> 3, size - (size >> 63 << 64)
        else:
            yield tag >> 3, data[at : at + size]
            at += size


def _value(kind: Any, raw: Any) -> Any:
    if kind is float:
        return struct.unpack("<d", raw)[0]
    if issubclass(kind, Message):
        return kind.FromString(raw)
    return raw.decode() if kind is str else bool(raw) if kind is bool else raw
