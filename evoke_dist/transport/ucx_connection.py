"""One end of a UCX connection. Whoever uses it drives it, so an idle one costs no thread and no CPU."""

import contextlib
import functools
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from evoke_dist.blocks.format import Buffer
from evoke_dist.errors import EvokeError

_SEGMENT = "1m"
_NAP_SECONDS = 0.02
_SPIN_SECONDS = 0.001  # waking from a nap takes about as long as a block does


class UcxError(Exception):
    """UCX cannot carry blocks here, though the store may be well."""


@functools.cache
def _library(host: str) -> tuple[Any, Any, Any]:
    """ucxx's low-level module, its array type, and this process's context. UCX_* variables override the defaults."""
    devices = [name for name, found in psutil.net_if_addrs().items() if any(each.address == host for each in found)]
    if not devices:
        raise UcxError(f"no network device has the address {host}")
    defaults = {
        "UCX_TLS": "tcp",  # on one host the arena is read directly, and UCX's shared memory spins when a peer goes
        "UCX_NET_DEVICES": devices[0],
        "UCX_TCP_TX_SEG_SIZE": _SEGMENT,
        "UCX_TCP_RX_SEG_SIZE": _SEGMENT,
        "UCX_RNDV_FRAG_MEM_TYPE": "host",
        "UCX_HANDLE_ERRORS": "none",
        "UCX_WARN_UNUSED_ENV_VARS": "n",  # ucxx sets one, and UCX warns on standard output
    }
    os.environ.update(defaults | {name: os.environ[name] for name in defaults if name in os.environ})
    try:
        from ucxx._lib import arr, libucxx  # the public asyncio layer is several times slower

        return libucxx, arr.Array, libucxx.UCXContext(feature_flags=(libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
    except ModuleNotFoundError:
        raise UcxError("ucxx is not installed") from None
    except Exception as error:
        raise UcxError(f"ucxx does not load: {error}") from None


def address_towards(peer: str) -> str:
    """This host's address on its route to a peer's `host:port`. Nothing is sent."""
    host, _, port = peer.rpartition(":")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return str(probe.getsockname()[0])


class Connection:
    """Not thread-safe. After any error it must be closed, and its buffers never used again: bytes may still land."""

    def __init__(self, host: str) -> None:
        self._ucx, self._array, context = _library(host)
        # Peers whose segment sizes differ crash one another, so the handshake compares these.
        self.settings = " ".join(os.environ[f"UCX_TCP_{side}_SEG_SIZE"] for side in ("TX", "RX"))
        with _translated():
            self._worker = self._ucx.UCXWorker(context)
            self._worker.init_blocking_progress_mode()
            self.address: bytes = self._worker.address.tobytes()
        self._events = select.poll()
        self._events.register(self._worker.epoll_file_descriptor, select.POLLIN)
        self._endpoint: Any = None
        self._in_flight: dict[Any, Buffer] = {}  # keeps each request's buffer alive

    def connect(self, address: bytes, settings: str) -> None:
        if settings != self.settings:
            raise UcxError(f"UCX segment sizes differ: {self.settings} here, {settings} there")
        with _translated():
            peer = self._ucx.UCXAddress.create_from_buffer(address)
            # Without error handling, a peer's death aborts this process.
            self._endpoint = self._worker.create_endpoint_from_worker_address(peer, endpoint_error_handling=True)

    def send(self, buffer: Buffer, tag: int) -> Any:
        return self._post(self._endpoint.tag_send, buffer, tag)

    def receive(self, buffer: Buffer, tag: int) -> Any:
        return self._post(self._endpoint.tag_recv, buffer, tag)

    def wait(self, request: Any, deadline: float, check: Callable[[], object] = lambda: None) -> None:
        """Drives the connection until the request is complete. While nothing moves, `check` may raise."""
        busy_until = time.monotonic() + _SPIN_SECONDS
        with _translated():
            while not request.completed:
                self._worker.progress()
                if request.completed or time.monotonic() < busy_until:
                    continue
                if self._worker.arm() and not self._events.poll(1000 * _NAP_SECONDS):
                    check()
                    if time.monotonic() > deadline:
                        raise UcxError("a transfer passed its deadline")
            request.check_error()
        del self._in_flight[request]

    def drive_until(self, done: Callable[[], bool]) -> None:
        """A send is complete once its buffer is free, which may be before the last bytes have left."""
        with _translated():
            while not done():
                self._worker.progress()
                if self._worker.arm():
                    self._events.poll(1)

    def is_alive(self) -> bool:
        """False once the peer has closed its end, or has died."""
        with contextlib.suppress(UcxError), _translated():
            self._worker.progress()
            return bool(self._endpoint.alive)
        return False

    def close(self) -> None:
        with contextlib.suppress(Exception):
            if self._endpoint is not None:
                self._endpoint.close_blocking()
            self._worker.cancel_inflight_requests()
            self._worker.progress()
        buffers = list(self._in_flight.values())
        self._in_flight, self._endpoint, self._worker = {}, None, None
        del buffers  # only now that nothing can write to them

    def _post(self, operation: Any, buffer: Buffer, tag: int) -> Any:
        with _translated():
            request = operation(self._array(buffer), tag=self._ucx.UCXXTag(tag))
        self._in_flight[request] = buffer
        return request


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (UcxError, EvokeError):
        raise
    except Exception as error:  # ucxx raises its own kinds, and RuntimeError
        raise UcxError(f"{type(error).__name__}: {error}") from None
