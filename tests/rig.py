"""A real engine and real stores in the test's own process, without Ray."""

import contextlib
import resource
import socket
import struct
import time

from evoke_dist.engine.engine import Engine
from evoke_dist.engine.inspector import EngineInspector
from evoke_dist.model.loading import Model, load_model
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool
from evoke_dist.store.server import Limits, StoreServer
from tests.local import LocalSession

LIMITS = Limits(warm_bytes=256 << 20, cold_bytes=256 << 20, log_bytes=64 << 20)


def pool_of(*stores, transport="auto", **roster):
    return StorePool(Roster({store.folder.store_id: store.address for store in stores}, **roster), transport)


class Rig:
    def __init__(
        self,
        folder,
        model,
        embedder,
        limits=LIMITS,
        device="cpu",
        dtype=None,
        hot_bytes=None,
        quantization=None,
        **engine,
    ):
        self.store = StoreServer(folder, limits)
        self.pool = pool_of(self.store)
        if not isinstance(model, Model):
            model = load_model(model, dtype, device, hot_bytes, quantization=quantization)
        self.engine = Engine(model, self.pool, embedder, **engine)
        self.info, self.closed = EngineInspector(self.engine).info, False

    def session(self, name="s", **options):
        return LocalSession(self.engine, name, **options)

    def close(self):
        if not self.closed:
            self.closed = True
            self.engine.close()
            self.pool.close()
            self.store.close()


def damage_free_pages(path):
    """Overwrites the header of the root of an LMDB file's tree of free pages, which only writers read."""
    with path.open("r+b") as file:
        metas = [struct.unpack_from("=80xQ56xQ", file.read(4096)) for _ in range(2)]
        file.seek(4096 * max(metas, key=lambda meta: meta[1])[0])
        file.write(b"\xff" * 16)


@contextlib.contextmanager
def files_limited_to(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def listens(host, port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((host, port)) == 0


def until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return value
