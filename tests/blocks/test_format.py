from hypothesis import given
from hypothesis import strategies as st

from evoke_dist.blocks.format import key_of, pack, unpack

KEY = bytes(range(32))


@given(st.binary(max_size=200))
def test_a_block_gives_back_its_payload_only_under_its_own_key(payload):
    block = pack(KEY, payload)
    assert key_of(block) == KEY
    assert unpack(KEY, block) == payload
    assert unpack(KEY[::-1], block) is None


def test_any_flipped_byte_or_lost_tail_is_noticed():
    block = pack(KEY, b"some payload")
    for at in range(len(block)):
        damaged = bytearray(block)
        damaged[at] ^= 0x10
        assert unpack(KEY, damaged) is None
        assert unpack(KEY, block[:at]) is None
