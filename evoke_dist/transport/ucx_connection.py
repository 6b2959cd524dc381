"""One side of a UCX connection. The caller's thread makes progress on it, so an idle one uses no thread or CPU."""

import contextlib
import functools
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from evoke_client.errors import EvokeError
from evoke_dist.blocks.format import Buffer

_SEGMENT_SIZE = "1m"
_POLL_SECONDS = 0.02
_SPIN_SECONDS = 0.001  # spin first: waking from poll() takes about as long as transferring a block
_calls: dict[int, float] = {}  # by thread: when it called into UCX, for as long as it has not come back


class UcxError(Exception):
    """UCX cannot transfer blocks. The store itself may be healthy, so callers fall back to gRPC."""


@functools.cache
def _load_ucxx(host: str) -> tuple[Any, Any]:
    """Returns ucxx's low-level module and its array type. UCX_* variables override the defaults."""
    devices = [name for name, found in psutil.net_if_addrs().items() if any(each.address == host for each in found)]
    if not devices:
        raise UcxError(f"no network device has the address {host}")
    defaults = {
        "UCX_TLS": "tcp",  # no shared memory: SameHost covers that case, and UCX's spins when a peer exits
        "UCX_NET_DEVICES": devices[0],
        "UCX_TCP_TX_SEG_SIZE": _SEGMENT_SIZE,
        "UCX_TCP_RX_SEG_SIZE": _SEGMENT_SIZE,
        "UCX_RNDV_FRAG_MEM_TYPE": "host",
        "UCX_HANDLE_ERRORS": "none",
        "UCX_WARN_UNUSED_ENV_VARS": "n",  # ucxx sets an unused variable, and UCX would warn on stdout
    }
    os.environ.update(defaults | {name: os.environ[name] for name in defaults if name in os.environ})
    try:
        from ucxx._lib import arr, libucxx  # the public asyncio layer is several times slower

        return libucxx, arr.Array
    except ModuleNotFoundError:
        raise UcxError("ucxx is not installed") from None
    except Exception as error:
        raise UcxError(f"ucxx does not load: {error}") from None


def address_towards(peer: str) -> str:
    """Returns the local IP address that this host uses to reach `host:port`. No packet is sent."""
    host, _, port = peer.rpartition(":")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return str(probe.getsockname()[0])


def longest_call_seconds() -> float:
    """Returns the age of this process's oldest unfinished call into UCX. No call should block, so it is near zero."""
    now = time.monotonic()
    return now - min(_calls.copy().values(), default=now)


class Connection:
    """Not thread-safe. After any error, close it and do not reuse its buffers: UCX may still write to them."""

    def __init__(self, host: str) -> None:
        self._ucx, self._array = _load_ucxx(host)
        # Peers with different segment sizes crash each other, so the handshake compares these settings.
        self.settings = " ".join(os.environ[f"UCX_TCP_{side}_SEG_SIZE"] for side in ("TX", "RX"))
        with _calling_ucx():
            # ucxx does not ask UCX to lock a context, so workers that run on different threads must not share one.
            context = self._ucx.UCXContext(feature_flags=(self._ucx.Feature.TAG, self._ucx.Feature.WAKEUP))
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
        with _calling_ucx():
            peer = self._ucx.UCXAddress.create_from_buffer(address)
            # Without error handling, a peer's death aborts this process.
            self._endpoint = self._worker.create_endpoint_from_worker_address(peer, endpoint_error_handling=True)

    def send(self, buffer: Buffer, tag: int) -> Any:
        return self._post(self._endpoint.tag_send, buffer, tag)

    def receive(self, buffer: Buffer, tag: int) -> Any:
        return self._post(self._endpoint.tag_recv, buffer, tag)

    def wait(self, request: Any, deadline: float, check: Callable[[], object] = lambda: None) -> None:
        """Makes progress until the request completes. While nothing arrives it calls `check`, which may raise."""
        busy_until = time.monotonic() + _SPIN_SECONDS
        with _calling_ucx():
            while not request.completed:
                self._progress()
                if request.completed or time.monotonic() < busy_until:
                    continue
                if self._worker.arm() and not self._events.poll(1000 * _POLL_SECONDS):
                    check()
                    if time.monotonic() > deadline:
                        raise UcxError("a transfer timed out")
            request.check_error()
        del self._in_flight[request]

    def progress_until(self, done: Callable[[], bool]) -> None:
        """Makes progress until `done()`. A send completes once its buffer is free, maybe before all bytes are sent."""
        with _calling_ucx():
            while not done():
                self._progress()
                if self._worker.arm():
                    self._events.poll(1)

    def is_alive(self) -> bool:
        """False once the peer has closed its end, or has died."""
        with contextlib.suppress(UcxError), _calling_ucx():
            self._progress()
            return bool(self._endpoint.alive)
        return False

    def close(self) -> None:
        with contextlib.suppress(UcxError), _calling_ucx():
            if self._endpoint is not None:
                self._endpoint.close_blocking()
            self._worker.cancel_inflight_requests()
            self._progress()
        buffers = list(self._in_flight.values())
        self._in_flight, self._endpoint, self._worker = {}, None, None
        del buffers  # freed last, when UCX can no longer write to them

    def _progress(self) -> None:
        _calls[threading.get_ident()] = time.monotonic()
        self._worker.progress()

    def _post(self, operation: Any, buffer: Buffer, tag: int) -> Any:
        with _calling_ucx():
            request = operation(self._array(buffer), tag=self._ucx.UCXXTag(tag))
        self._in_flight[request] = buffer
        return request


@contextlib.contextmanager
def _calling_ucx() -> Iterator[None]:
    _calls[thread := threading.get_ident()] = time.monotonic()
    try:
        yield
    except (UcxError, EvokeError):
        raise
    except Exception as error:  # ucxx raises both its own exception classes and RuntimeError
        raise UcxError(f"{type(error).__name__}: {error}") from None
    finally:
        _calls.pop(thread, None)
