"""Counts the calls that a session makes in a small pool and in a large one, and tries a join and silent stores."""

import contextlib
import random
import resource
import statistics
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evoke_client.api.results import Progress
from evoke_client.errors import UnavailableError
from evoke_dist.actors.router.routing_table import RoutingTable
from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.bench.report import Bar, Report, ShowProgress
from evoke_dist.blocks.format import pack
from evoke_dist.blocks.keys import KEY_BYTES, BlockKey
from evoke_dist.telemetry.counters import Counters

_TENANT = "bench"
_BLOCKS, _MANY_BLOCKS = 4, 16  # that a session writes, and that a large restore reads
_SILENT_STORES = 3


def run(sizes: tuple[int, int], sessions: int, show: ShowProgress) -> Report:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    measured = []
    for stores in sizes:
        show(Progress(f"Running {stores} stores"))
        with (
            tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder,
            contextlib.closing(LocalPool(Path(folder), stores)) as pool,
        ):
            measured.append(
                _calls(pool, sessions) | _routing(stores, sessions) | _silence(pool, sessions) | _join(pool)
            )
    small, large = measured
    rows = [
        {"measure": name, f"{sizes[0]} stores": round(small[name], 3), f"{sizes[1]} stores": round(large[name], 3)}
        for name in small
    ]
    bars = [
        Bar(f"{name}, {sizes[1]} stores / {sizes[0]}", large[name] / small[name], 1, at_least=False)
        for name in small
        if name.startswith("calls")
    ]
    bars += [
        Bar(
            "the share of blocks that a join moves, times the stores",
            large["share of blocks that a join moves"] * (sizes[1] + 1),
            1.5,
            False,
        ),
        Bar(
            f"sessions that open with {_SILENT_STORES} of {sizes[1]} stores silent",
            large["share of sessions that open with 3 stores silent"],
            0.99,
        ),
    ]
    return Report(f"{sessions:,} sessions on real stores in one process, with two replicas", rows, bars)


def _calls(pool: LocalPool, sessions: int) -> dict[str, float]:
    """The mean number of gRPC calls that the stores get for each operation."""
    client, chance, counts = pool.client, random.Random(0), dict[str, list[int]]()

    @contextlib.contextmanager
    def counting(name: str) -> Iterator[None]:
        before = pool.calls.total()
        yield
        counts.setdefault(f"calls to {name}", []).append(pool.calls.total() - before)

    def restore(wanted: list[BlockKey]) -> None:
        found = set()
        client.get(wanted, lambda key, *_: found.add(key))
        assert found == set(wanted)

    def use(name: str, keys: list[BlockKey], earlier: list[BlockKey]) -> None:
        client.open_log(_TENANT, name).append("setup", b"settings", {})
        client.put([pack(key, key) for key in keys[1:]])
        with counting("open a session"):
            log = client.open_log(_TENANT, name)
        with counting("log a turn, and check its cached route"):
            log.is_current()
            log.append("turn", b"text", {0: b"".join(keys)})
        with counting("save a block"):
            client.put([pack(keys[0], keys[0])])
        with counting("restore a block"):
            restore(keys[:1])
        if len(earlier) >= _MANY_BLOCKS:
            with counting(f"restore {_MANY_BLOCKS} blocks"):
                restore(earlier[-_MANY_BLOCKS:])

    written = list[BlockKey]()
    for number in range(sessions):
        use(str(number), keys := [BlockKey(chance.randbytes(KEY_BYTES)) for _ in range(_BLOCKS)], written)
        written += keys
    return {name: statistics.mean(each) for name, each in counts.items()}


def _routing(engines: int, sessions: int) -> dict[str, float]:
    table = RoutingTable(lambda: {str(number): 0 for number in range(engines)}, Counters())
    for number in range(sessions):
        table.route((_TENANT, str(number)), None)
    return {"the fullest engine's sessions / the mean": max(table.new_sessions.values()) * engines / sessions}


def _silence(pool: LocalPool, sessions: int) -> dict[str, float]:
    """The silent stores accept calls and never answer. Sessions open side by side, since each waits for deadlines."""

    def opens(number: int) -> bool:
        try:
            return len(list(pool.client.open_log(_TENANT, str(number)).read())) == 2
        except UnavailableError:
            return False

    wakes = threading.Event()
    for store in list(pool.stores.values())[:_SILENT_STORES]:
        store.on_call = wakes.wait
    try:
        with ThreadPoolExecutor(16) as threads:
            share = statistics.mean(threads.map(opens, range(sessions)))
    finally:
        wakes.set()
    return {f"share of sessions that open with {_SILENT_STORES} stores silent": share}


def _join(pool: LocalPool) -> dict[str, float]:
    """Counts the copies that are on another store afterwards, on any store and not just the new one."""

    def held() -> tuple[set[tuple[str, bytes]], set[tuple[str, bytes]]]:
        if not pool.repair():
            raise UnavailableError("the pool was not repaired")
        stores = pool.stores.items()
        blocks: set[tuple[str, bytes]] = {(id, key) for id, store in stores for key in store.tiers.saved_keys()}
        return blocks, {(id, header.id) for id, store in stores for header in store.logs.live_headers(_TENANT)}

    before = held()
    pool.start()
    pool.revise()
    moved = (len(new - old) / len(old) for old, new in zip(before, held(), strict=True))
    return {f"share of {kind} that a join moves": share for kind, share in zip(("blocks", "logs"), moved, strict=True)}
