"""For any input, the parsers return what was written or raise one of EVOKE's own errors."""

import contextlib
import hashlib
import tarfile
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evoke_client.errors import InputError, StoreError
from evoke_dist.blocks.format import key_of, pack, unpack
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.serving.inspection import archive

KEY = bytes(range(32))
EDITS = st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(0, 9), st.binary(max_size=9)), min_size=1, max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 300) | st.floats() | st.text(max_size=3) | st.binary(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.integers(0, 9) | st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def exported():
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as file:
        return file.extractfile("./plain.evoke").read()


@pytest.fixture(scope="module")
def exported_payloads(exported):
    return [entry.payload for entry in archive.read(exported)[1]]


def edited(data, edits):
    data = bytearray(data)
    for at, removed, inserted in edits:
        at %= len(data) + 1
        data[at : at + removed] = inserted
    return bytes(data)


@settings(max_examples=200)
@given(st.binary(max_size=200), EDITS)
def test_an_edited_block_is_always_rejected(payload, edits):
    block = edited(whole := pack(KEY, payload), edits)
    assert unpack(KEY, block) == (payload if block == whole else None)
    assert len(key_of(block) or KEY) == len(KEY)


@settings(max_examples=300)
@given(EDITS, st.booleans())
def test_an_edited_archive_is_refused_or_replays_even_with_its_checksum_forged(exported, edits, forged):
    body = edited(exported[:-32], edits)
    try:
        _, entries = archive.read(body + (hashlib.sha256(body).digest() if forged else exported[-32:]))
    except InputError:
        return
    assert forged or body == exported[:-32]
    assert Transcript.replayed(entry.payload for entry in entries).setup


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=200)
@given(st.integers(0, 99), st.integers(0, 9999), VALUES)
def test_an_entry_with_any_field_replaced_raises_only_a_store_error(exported_payloads, entry, place, value):
    payloads = list(exported_payloads)
    fields = msgpack.unpackb(payloads[entry % len(payloads)], strict_map_key=False)
    holder, key = (found := list(places(fields)))[place % len(found)]
    holder[key] = value
    payloads[entry % len(payloads)] = msgpack.packb(fields)
    with contextlib.suppress(StoreError):
        transcript = Transcript.replayed(payloads)
        assert transcript.tokens == sum(message.tokens for message in transcript.messages.values())
