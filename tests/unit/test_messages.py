"""The client's own encoding, against protobuf's."""

import random
import typing

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from bridge_client._transport import messages
from bridge_client.v1 import bridge_pb2 as pb

TYPES = pb.DESCRIPTOR.message_types_by_name


def value_of(field, draw):
    if field.message_type:
        return fields_of(field.message_type, draw)
    if field.enum_type:
        return draw.choice(field.enum_type.values).number
    return draw.choice(
        {
            Field.TYPE_STRING: ["", "é\n😀", "x" * 200],
            Field.TYPE_BOOL: [False, True],
            Field.TYPE_DOUBLE: [0.0, 1.5, 1e300],
            Field.TYPE_INT32: [0, 127, 128, -1, 2**31 - 1],
            Field.TYPE_INT64: [0, 300, -(2**63), 2**63 - 1],
        }[field.type]
    )


def fields_of(kind, draw):
    fields = {}
    for field in (field for field in kind.fields if draw.random() < 0.7):
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = {"": "é", "a name": ""}
        else:
            fields[field.name] = [value_of(field, draw) for _ in "ab"] if field.is_repeated else value_of(field, draw)
    return fields


def assert_same(ours, theirs):
    for field in theirs.DESCRIPTOR.fields:
        mine, expected = getattr(ours, field.name), getattr(theirs, field.name)
        assert not field.has_presence or ours.HasField(field.name) == theirs.HasField(field.name)
        for one, other in zip(mine, expected, strict=True) if field.is_repeated else [(mine, expected)]:
            if field.message_type:
                assert_same(one, other)
            else:
                assert (type(one), one) == (type(other), other)


def test_the_fields_and_their_numbers_are_those_of_the_protocol():
    for name, kind in TYPES.items():
        numbered = enumerate(typing.get_type_hints(getattr(messages, name)), 1)
        ours = {number: field for number, field in numbered if field != f"_reserved_{number}"}
        assert ours == {field.number: field.name for field in kind.fields}
    for name, kind in pb.DESCRIPTOR.enum_types_by_name.items():
        assert {one.name: one for one in getattr(messages, name)} == {one.name: one.number for one in kind.values}


@pytest.mark.parametrize("name", TYPES)
def test_each_reads_what_the_other_has_written(name):
    ours, theirs = getattr(messages, name), getattr(pb, name)
    for seed in range(50):
        expected = theirs(**(fields := fields_of(TYPES[name], random.Random(seed))))
        assert theirs.FromString(ours(**fields).SerializeToString()) == expected
        if not (name.endswith("Request") or name == "Fingerprint"):
            assert_same(ours.FromString(expected.SerializeToString()), expected)


def test_fields_of_a_later_release_are_passed_over():
    later = b"\x98\x06\x80\x01" + b"\x99\x06" + bytes(8) + b"\x9a\x06\x02ab" + b"\x9d\x06" + bytes(4)
    assert vars(messages.Status.FromString(later + pb.Status(attempt=3).SerializeToString())) == {"attempt": 3}


@pytest.mark.parametrize("fields", [{"step": 2**63}, {"step": 1.5}, {"path": b"x"}, {"path": "\udc80"}, {"stop": 1}])
def test_a_value_that_does_not_fit_is_refused(fields):
    with pytest.raises((TypeError, ValueError)):
        messages.Checkpoint(**fields).SerializeToString()
