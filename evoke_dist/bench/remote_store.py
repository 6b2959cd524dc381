"""A remote store for benchmarks: a store in its own process, and a TCP proxy that adds latency."""

import asyncio
import contextlib
import multiprocessing
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from evoke_dist.store.server import Limits, StoreServer

_LIMITS = Limits(warm_bytes=2 << 30, cold_bytes=4 << 30, log_bytes=1 << 30)
_START_SECONDS = 120


class RunningStore(NamedTuple):
    store_id: str
    address: str
    pid: int


@contextlib.contextmanager
def separate_store() -> Iterator[RunningStore]:
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        process = context.Process(target=_serve, args=(Path(folder), child_end), daemon=True)
        process.start()
        child_end.close()
        try:
            if not parent_end.poll(_START_SECONDS):
                raise TimeoutError("the benchmark's store did not start")
            store_id, address = parent_end.recv_bytes().decode().split()
            yield RunningStore(store_id, address, process.pid or 0)
        finally:
            process.kill()
            process.join()


def _serve(folder: Path, parent: Connection) -> None:
    store = StoreServer(folder, _LIMITS)
    parent.send_bytes(f"{store.folder.store_id} {store.address}".encode())
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        parent.recv_bytes()


@contextlib.contextmanager
def delayed_link(address: str, delay_seconds: float) -> Iterator[str]:
    """Yields the address of a proxy to `address` that delays all data by `delay_seconds` in each direction."""
    host, _, port = address.rpartition(":")
    loop = asyncio.new_event_loop()

    async def forward(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 20):
                loop.call_later(delay_seconds, target.write, data)
        loop.call_later(delay_seconds, target.close)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port), limit=1 << 20)
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(join, "127.0.0.1", 0, limit=1 << 20))
    threading.Thread(target=loop.run_forever, name="evoke-delay", daemon=True).start()
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)
