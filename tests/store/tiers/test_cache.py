import random
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from evoke_dist.blocks.format import pack, unpack
from evoke_dist.store.server import Limits, StoreServer
from evoke_dist.store.tiers.cache import TieredCache
from evoke_dist.store.tiers.cold import ColdTier
from evoke_dist.store.tiers.warm import WarmTier
from tests.rig import LIMITS

MIB = 1 << 20


def key(number):
    return number.to_bytes(32, "big")


def block(number, size=100_000):
    return pack(key(number), random.Random(number).randbytes(size))


def tier_of(tiers, number):
    return tiers.read(key(number), lambda tier, data: tier if unpack(key(number), data) is not None else "damaged")


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 1200))))
def test_the_arena_keeps_its_limit_and_never_mixes_blocks_up(puts):
    warm, sizes = WarmTier(1000), {}
    for number, size in puts:
        assert warm.put(key(number), bytes([number]) * size) == (size <= 1000)
        sizes[number] = size
        held = [n for n in sizes if key(n) in warm._blocks]
        assert all(warm.view(key(n)) == bytes([n]) * sizes[n] for n in held)
        assert sum(sizes[n] for n in held) == warm.used_bytes == 1000 - sum(free.size_bytes for free in warm._free)
    warm.close()


def test_blocks_pass_from_warm_to_cold_and_the_least_recently_used_leave(tmp_path):
    tiers = TieredCache(WarmTier(MIB // 2), ColdTier(tmp_path, 2 * MIB))
    for number in range(40):
        tiers.put(block(number))
        assert tiers.has(key(0))
    tiers.flush()
    assert [tier_of(tiers, number) for number in (39, 0, 1, 30, 30)] == ["warm", "warm", None, "cold", "warm"]
    assert tiers.cold.used_bytes <= 2 * MIB
    tiers.close()


def test_the_disk_limit_holds_across_restarts(tmp_path):
    chance = random.Random(0)
    for run in range(3):
        store = StoreServer(tmp_path, Limits(MIB, 8 * MIB, MIB))
        assert (store.tiers.cold.used_bytes > 6 * MIB) == (run > 0)
        for number in range(run * 100, run * 100 + 100):
            store.tiers.put(block(number, chance.randint(1000, 400_000)))
        store.tiers.flush()
        held = [store.tiers.cold.get(key(number)) or b"" for number in range(300)]
        assert 6 * MIB < sum(map(len, held)) <= 8 * MIB
        assert held[run * 100 + 99]
        store.close()
    assert (tmp_path / "blocks" / "data.mdb").stat().st_size <= 20 * MIB


def test_after_kill_9_committed_blocks_hit_and_partial_ones_are_absent(tmp_path):
    program = f"""
import itertools, pathlib, random
from evoke_dist.blocks.format import pack
from evoke_dist.store.server import Limits, StoreServer
tiers = StoreServer(pathlib.Path({str(tmp_path)!r}), Limits(1 << 20, 1 << 30, 1 << 20)).tiers
for number in itertools.count():
    tiers.put(pack(number.to_bytes(32, "big"), random.Random(number).randbytes(100_000)))
    if number == 50:
        tiers.flush()
        print("committed", flush=True)
    if number == 80:  # more than the warm tier holds, so commits are under way
        print("writing", flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"committed\n"
        assert writer.stdout.readline() == b"writing\n"
        writer.kill()
    store = StoreServer(tmp_path, Limits(MIB, 1 << 30, MIB))
    count = len(store.tiers.cold)
    assert count > 50
    assert all(store.tiers.cold.get(key(number)) == block(number) for number in range(count))
    assert not store.tiers.has(key(count))
    store.close()


def test_a_flipped_byte_on_disk_is_a_counted_miss(tmp_path):
    store = StoreServer(tmp_path, LIMITS)
    for number in range(2):
        store.tiers.put(block(number))
    store.close()
    file = tmp_path / "blocks" / "data.mdb"
    data = bytearray(file.read_bytes())
    data[data.index(block(0)[5000:5020])] ^= 1
    file.write_bytes(data)
    store = StoreServer(tmp_path, LIMITS)
    assert (tier_of(store.tiers, 0), tier_of(store.tiers, 1), store.tiers.cold.damaged_blocks) == (None, "cold", 1)
    assert not store.tiers.has(key(0))
    store.close()


def test_a_block_damaged_on_disk_is_saved_again_from_its_warm_copy(tmp_path):
    tiers = TieredCache(WarmTier(MIB), ColdTier(tmp_path, 2 * MIB))
    tiers.put(block(0))
    tiers.flush()
    with tiers.cold.path.open("r+b") as file:
        file.seek(tiers.cold.path.read_bytes().index(block(0)[5000:5020]))
        file.write(b"damage")
    assert [tiers.verify(removes) for removes in (False, True, False)] == [(1, [key(0)]), (1, [key(0)]), (1, [])]
    assert tiers.cold.get(key(0)) == block(0)
    tiers.close()


def test_a_block_in_ram_that_the_disk_did_not_take_is_not_kept(tmp_path):
    tiers = TieredCache(WarmTier(8 * MIB), ColdTier(tmp_path, MIB))
    tiers.put(block(0, 2 * MIB))
    tiers.put(block(1))
    assert tiers.keeps(key(1))
    tiers.flush()
    assert (tier_of(tiers, 0), tiers.keeps(key(0)), tiers.keeps(key(1))) == ("warm", False, True)
    tiers.close()
