"""Throughput of reading checksummed blocks from another process over TCP, compared with Valkey or Redis (hiredis)."""

import contextlib
import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench.remote_store import separate_store
from evoke_dist.bench.report import Bar, Report, ShowProgress, spread
from evoke_dist.blocks.format import pack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Transport
from evoke_dist.transport.same_host import SameHost
from evoke_dist.transport.ucx import Ucx
from evoke_dist.transport.ucx_connection import UcxError

_BATCHES = {"32 x 720 KiB": (32, 720 << 10), "8 x 8 MiB": (8, 8 << 20)}  # blocks, and the bytes of each
_LIMIT = "limit: a bare TCP socket"
_SETTLE_SECONDS, _IDLE_SECONDS, _TIMEOUT_SECONDS = 2.0, 5.0, 60.0


def run(repeats: int, show: ShowProgress) -> Report:
    os.environ["UCX_TLS"] = "tcp"  # the store's process inherits it
    speeds = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    with (
        separate_store() as store,
        _redis() as (peer, redis),
        contextlib.closing(Channel(store.address)) as channel,
        contextlib.ExitStack() as opened,
    ):
        transports = _transports(channel)
        for done, (batch, (count, size)) in enumerate(_BATCHES.items()):
            show(Progress(f"Reading {batch}", done, len(_BATCHES)))
            blocks = {BlockKey(os.urandom(32)): os.urandom(size) for _ in range(count)}
            channel.write([pack(key, payload) for key, payload in blocks.items()], _TIMEOUT_SECONDS)
            redis.mset(blocks)
            time.sleep(_SETTLE_SECONDS)
            readers = {name: _reader(transport) for name, transport in transports.items()} | _redis_readers(peer, redis)
            readers[_LIMIT] = opened.enter_context(_bare_socket(size))
            for repeat in range(-2, repeats):  # two warm-up rounds; readers alternate to spread the noise
                for name, read in readers.items():
                    started = time.perf_counter()
                    if read(list(blocks)) != count * size:
                        raise EvokeError(f"{name} did not return every block")
                    if repeat >= 0:
                        speeds[name][batch].append(count * size / (time.perf_counter() - started) / 1e9)
        show(Progress("Idling"))
        idle_share = _idle_share([psutil.Process(), psutil.Process(store.pid)])

    report = Report("GB/s read from another process. Only EVOKE's transports verify checksums.")
    for name, found in speeds.items():
        report.rows.append({"transport": name} | {batch: spread(runs, 2) for batch, runs in found.items()})
    first = next(iter(_BATCHES))
    report.plotted, report.unit = {name: found[first] for name, found in speeds.items()}, f"GB/s for {first}"
    for batch in _BATCHES:
        medians = {name: statistics.median(found[batch]) for name, found in speeds.items()}
        best = max(speed for name, speed in medians.items() if name.startswith(peer))
        report.bars.append(Bar(f"ucx / a bare socket, {batch}", medians["ucx"] / medians[_LIMIT], 0.9))
        report.bars.append(Bar(f"grpc / {peer}'s best, {batch}", medians["grpc"] / best, 1))
    report.bars.append(Bar("percent of a core that both ends use while idle", 100 * idle_share, 2, at_least=False))
    return report


def _transports(channel: Channel) -> dict[str, Transport]:
    try:
        found: list[Transport] = [Ucx(channel), channel]
    except UcxError as error:
        raise EvokeError(f"this benchmark needs UCX ({error}): install the ucx-cu12 or ucx-cu13 extra") from None
    with contextlib.suppress(OSError):
        found.append(SameHost(channel, channel.call("Describe", pb.Empty(), _TIMEOUT_SECONDS)))
    return {transport.name: transport for transport in found}


def _reader(transport: Transport) -> Callable[[list[BlockKey]], int]:
    def read(keys: list[BlockKey]) -> int:
        sizes: list[int] = []
        transport.read(keys, lambda _, __, payload: sizes.append(len(payload)), _TIMEOUT_SECONDS)
        return sum(sizes)

    return read


def _redis_readers(peer: str, redis: Any) -> dict[str, Callable[[list[BlockKey]], int]]:
    def pipelined(keys: list[BlockKey]) -> int:
        pipeline = redis.pipeline(transaction=False)
        for key in keys:
            pipeline.get(key)
        return sum(map(len, pipeline.execute()))

    return {
        f"{peer} GET": lambda keys: sum(len(redis.get(key)) for key in keys),
        f"{peer} MGET": lambda keys: sum(map(len, redis.mget(keys))),
        f"{peer} pipeline": pipelined,
    }


@contextlib.contextmanager
def _redis() -> Iterator[tuple[str, Any]]:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program or not all(map(importlib.util.find_spec, ("redis", "hiredis"))):
        raise EvokeError("this benchmark needs valkey-server or redis-server on the PATH, and the bench extra")
    import redis

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                client, deadline = redis.Redis("127.0.0.1", port), time.monotonic() + _TIMEOUT_SECONDS
                while server.poll() is None and time.monotonic() < deadline:
                    with contextlib.suppress(redis.ConnectionError):
                        client.ping()
                        break
                    time.sleep(0.05)
                yield os.path.basename(program).removesuffix("-server"), client
            finally:
                server.kill()


@contextlib.contextmanager
def _bare_socket(size_bytes: int) -> Iterator[Callable[[list[BlockKey]], int]]:
    """Yields a reader over a plain TCP socket, as the upper bound. A thread at the other end sends the blocks."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as ours:
        theirs, buffer = server.accept()[0], bytearray(size_bytes)

        def send() -> None:
            stored = memoryview(os.urandom(64 << 20))
            with theirs:
                while count := theirs.recv(1):
                    theirs.sendall(stored[: count[0] * size_bytes])

        def read(keys: list[BlockKey]) -> int:
            ours.send(bytes([len(keys)]))
            return sum(ours.recv_into(buffer, size_bytes, socket.MSG_WAITALL) for _ in keys)

        threading.Thread(target=send, daemon=True).start()
        yield read


def _idle_share(processes: list[psutil.Process]) -> float:
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(_IDLE_SECONDS)
    return float(sum(sum(process.cpu_times()[:2]) for process in processes) - before) / _IDLE_SECONDS
