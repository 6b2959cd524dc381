"""What every transport must do, against a real store."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoke_client.errors import UnavailableError
from evoke_dist.blocks.format import pack
from evoke_dist.store.server import Limits, StoreServer
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.same_host import SameHost
from evoke_dist.transport.ucx import Ucx

TRANSPORTS = {"grpc": lambda channel, _: channel, "shared memory": SameHost, "ucx": lambda channel, _: Ucx(channel)}
PAYLOADS = {
    bytes([n]) * 32: random.Random(n).randbytes(size) for n, size in enumerate([0, 1, 70_000, 3 << 20, 9 << 20])
}
KEYS = list(PAYLOADS)


@pytest.fixture
def store(tmp_path):
    store = StoreServer(tmp_path, Limits(4 << 20, 128 << 20, 1 << 20))  # the largest block is too large to be warm
    yield store
    store.close()


@pytest.fixture(params=TRANSPORTS)
def transport(request, store):
    if request.param == "ucx":
        pytest.importorskip("libucx")
    channel = Channel(store.address)
    transport = TRANSPORTS[request.param](channel, channel.call("Describe", pb.Empty(), 5))
    transport.write([pack(key, payload) for key, payload in PAYLOADS.items()], 10)
    yield transport
    channel.close()


def read(transport, keys, seconds=10):
    got = {}
    transport.read(keys, lambda key, tier, payload: got.update({key: (tier, bytes(payload))}), seconds)
    return got


def test_blocks_come_back_whole_with_their_tier_and_absent_ones_do_not(transport):
    got = read(transport, [b"?" * 32, *KEYS])
    assert {key: payload for key, (_, payload) in got.items()} == PAYLOADS
    assert [got[key][0] for key in KEYS] == ["warm"] * 4 + ["cold"]


def test_a_block_damaged_in_memory_is_not_delivered(transport, store):
    store.tiers.warm.view(KEYS[2])[1000] ^= 1
    assert set(read(transport, KEYS[1:4])) == {KEYS[1], KEYS[3]}


def test_threads_may_send_the_same_buffers_at_once_as_they_do_to_replicas(transport):
    with ThreadPoolExecutor(4) as threads:
        for number in range(20):
            key, payload = bytes([100 + number]) * 32, random.Random(number).randbytes(20_000 * (1 + number))
            list(threads.map(lambda blocks: transport.write(blocks, 10), [[pack(key, payload)]] * 4))
            assert read(transport, [key])[key][1] == payload


def test_a_stalled_store_costs_one_deadline_and_no_later_read_gets_its_answer(transport, store):
    with store.tiers._lock, pytest.raises(UnavailableError):
        read(transport, KEYS[3:4], seconds=0.3)
    assert read(transport, KEYS[2:3]) == {KEYS[2]: ("warm", PAYLOADS[KEYS[2]])}


def test_a_store_closes_the_ucx_connections_of_peers_that_have_gone_and_keeps_the_others(store):
    pytest.importorskip("libucx")
    channel, files = Channel(store.address), []
    (staying := Ucx(channel)).write([pack(KEYS[2], PAYLOADS[KEYS[2]])], 10)
    for _ in range(20):
        assert read(Ucx(channel), KEYS[2:3])
        files.append(psutil.Process().num_fds())
    assert min(files[-5:]) < files[0] + 20  # a connection has seven
    assert read(staying, KEYS[2:3])
    channel.close()


@given(st.sampled_from([pb.TIER_ABSENT, pb.TIER_WARM, pb.TIER_COLD]), st.integers(0, 40_000))
def test_the_hand_encoded_block_is_the_protos(tier, size):
    block = pb.Block(tier=tier, data=bytes(size))
    assert pb.Block.FromString(wire.encode_block(tier, block.data)) == block
    assert wire.decode_block(block.SerializeToString()) == (tier, block.data)
