"""Runs a function on untrusted input in a worker process, whose memory and time are bounded.

A task starts as a *quick* one, in a worker that is used again. Once it has had half a second of CPU time it is *slow*:
it goes on at a lower priority, and its worker ends with it. Only a few slow tasks run at a time. Any other is stopped,
and starts again when there is room, so slow tasks never hold the places of quick ones.

This guards against inputs that are costly or that crash a parser. A worker has the same rights as its parent.
"""

import contextlib
import fcntl
import importlib
import os
import resource
import signal
import site
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import psutil

from evoke_client import errors
from evoke_client.errors import BusyError, EvokeError, InputError, TooLargeError
from evoke_client.units import format_bytes

T = TypeVar("T")

QUICK_TASKS = 4
SLOW_TASKS = 4
SLOW_TASKS_PER_CALLER = 2

_QUICK_CPU_SECONDS = 0.5
_NICENESS = 5  # added for every worker, and once more for a slow task
_DEADLINE_PER_CPU_SECOND = 20  # on a busy machine, a task at a low priority gets about a tenth of a core
_START_SECONDS = 20.0
_IDLE_SECONDS = 300.0
_POLL_SECONDS = 0.02
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Bounds:
    memory_bytes: int  # of the whole worker, with its libraries and its arguments
    cpu_seconds: float  # unlike the time on the clock, this does not depend on what else the machine does


def submit(
    function: Callable[..., T], *arguments: Any, what: str, bounds: Bounds, caller: Hashable = None
) -> Future[T]:
    """Starts `function(*arguments)`. Cancelling the future ends the work, even if it has begun.

    The function must be at the top level of a module, and may be run twice. Its module should import the libraries
    that it needs, because that time is not counted. Arguments and results travel as msgpack, and lists become tuples.
    `what` names the work in errors, like "reading a.pdf". `caller` is whose work it is: callers take turns.

    The future fails with an `EvokeError` that the function raised, with `TooLargeError` if a bound was passed, with
    `InputError` if the function crashed, and with `BusyError` if the machine had no time for it.
    """
    request = _pack([function.__module__, function.__qualname__, bounds.memory_bytes, arguments])
    deadline = time.monotonic() + _START_SECONDS + _DEADLINE_PER_CPU_SECOND * bounds.cpu_seconds
    task = _Task(function.__module__, request, what, bounds, caller, deadline)
    _pool.add(task)
    return task.future


def run(function: Callable[..., T], *arguments: Any, what: str, bounds: Bounds, caller: Hashable = None) -> T:
    """Like `submit`, but waits for the result. From asyncio, await `asyncio.wrap_future(submit(...))` instead."""
    future = submit(function, *arguments, what=what, bounds=bounds, caller=caller)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


@dataclass(eq=False)
class _Task:
    module: str
    request: bytes
    what: str
    bounds: Bounds
    caller: Hashable
    deadline: float
    is_slow: bool = False
    future: Future[Any] = field(default_factory=Future)  # never marked as running, so that it can be cancelled

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def succeed(self, result: Any) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(result)


class _Interrupted(Exception):
    """The task was cancelled, or must wait for room among the slow ones."""


class _Pool:
    """Decides which tasks run. Each running task has a thread that watches its worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Task] = []
        self._running: list[_Task] = []
        self._idle: list[_Worker] = []

    def add(self, task: _Task) -> None:
        with self._lock:
            self._waiting.append(task)
            self._start_tasks()

    def _start_tasks(self) -> None:
        self._waiting = [task for task in self._waiting if not task.future.done()]
        while task := self._next_task():
            self._waiting.remove(task)
            self._running.append(task)
            threading.Thread(target=self._run, args=[task], name="evoke-sandbox", daemon=True).start()

    def _next_task(self) -> _Task | None:
        """Prefers the caller with the fewest tasks, and the latest new task, so that a burst delays no later one."""
        has_quick_room = sum(not task.is_slow for task in self._running) < QUICK_TASKS
        ready = [task for task in self._waiting if task.is_slow and self._has_slow_room(task.caller)]
        if has_quick_room:
            ready += [task for task in reversed(self._waiting) if not task.is_slow]
        tasks_by_caller = Counter(task.caller for task in self._waiting + self._running)
        return min(ready, key=lambda task: tasks_by_caller[task.caller], default=None)

    def _has_slow_room(self, caller: Hashable) -> bool:
        callers = [task.caller for task in self._running if task.is_slow]
        return len(callers) < SLOW_TASKS and callers.count(caller) < SLOW_TASKS_PER_CALLER

    def _run(self, task: _Task) -> None:
        try:
            task.succeed(self._call(task))
        except _Interrupted:
            pass
        except Exception as error:
            task.fail(error)
        with self._lock:
            self._running.remove(task)
            self._waiting.append(task)  # it is dropped if it is done
            self._start_tasks()

    def _call(self, task: _Task) -> Any:
        worker = self._take_worker(task.module)
        try:
            error_name, value = worker.call(task, lambda: self._watch(task, worker))
        except BaseException:
            worker.close()
            self._keep_spare(task.module)
            raise
        if worker.is_slow or error_name in ("MemoryError", "Exception"):
            worker.close()
            self._keep_spare(task.module)
        else:
            self._keep(worker)
        if error_name is None:
            return value
        if error_name == "MemoryError":
            raise _out_of_memory(task)
        if error_name == "Exception":
            raise InputError(f"{task.what} failed: {value}")
        raise _ERRORS[error_name](value)

    def _watch(self, task: _Task, worker: "_Worker") -> None:
        """Raises if the worker must stop."""
        self._expire()
        if task.future.done():
            raise _Interrupted
        memory_bytes, cpu_seconds = worker.usage()
        if memory_bytes > task.bounds.memory_bytes:
            raise _out_of_memory(task)
        if cpu_seconds > task.bounds.cpu_seconds:
            raise TooLargeError(f"{task.what} takes longer than the limit of {task.bounds.cpu_seconds:g} s")
        if cpu_seconds > _QUICK_CPU_SECONDS and not task.is_slow:
            self._mark_slow(task)
        if task.is_slow and not worker.is_slow:
            worker.is_slow = True
            worker.lower_priority()
            self._keep_spare(task.module)

    def _mark_slow(self, task: _Task) -> None:
        with self._lock:
            has_room = self._has_slow_room(task.caller)
            task.is_slow = True
            if not has_room:
                raise _Interrupted
            self._start_tasks()

    def _expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            late = [task for task in self._waiting + self._running if task.deadline < now]
        for task in late:
            task.fail(BusyError(f"the machine is too busy for {task.what}: try again later"))

    def _take_worker(self, module: str) -> "_Worker":
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.is_ready():
                    return worker
                worker.close()
        return _Worker(module)

    def _keep_spare(self, module: str) -> None:
        """So that the next quick task need not wait for a worker to start."""
        if not self._idle:
            self._keep(_Worker(module))

    def _keep(self, worker: "_Worker") -> None:
        worker.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(worker)


class _Worker:
    """The parent's side of a worker process."""

    def __init__(self, module: str) -> None:
        self._socket, workers_end = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        descriptor = workers_end.fileno()
        with workers_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({descriptor}, {module!r})"],
                pass_fds=[descriptor],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=_environment(),
                process_group=0,  # Ctrl-C is for the parent alone
            )
        self._meter = psutil.Process(self._process.pid)
        self.lower_priority()
        self._cpu_seconds_before: float | None = None  # when the function was called
        self.is_slow = False
        self.idle_since = time.monotonic()

    def is_ready(self) -> bool:
        """A worker ends by itself when it has long been idle, so one that is near that time is not used."""
        return self._process.poll() is None and time.monotonic() - self.idle_since < _IDLE_SECONDS - _START_SECONDS

    def call(self, task: _Task, watch: Callable[[], None]) -> tuple[str | None, Any]:
        """Returns an error's name and message, or None and the result. It calls `watch` many times a second."""
        self._cpu_seconds_before = None
        replies = self._replies(watch)
        try:
            self._send(task.request, watch)
            import_error = next(replies)
            if import_error:
                raise EvokeError(f"the worker process for {task.what} could not start: {import_error}")
            self._cpu_seconds_before = self._cpu_seconds()
            error_name, value = next(replies)
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise self._crash(task) from None
        return error_name, value

    def usage(self) -> tuple[int, float]:
        """The worker's memory in bytes, and the CPU seconds that the function has had."""
        cpu_seconds = 0.0 if self._cpu_seconds_before is None else self._cpu_seconds() - self._cpu_seconds_before
        return self._meter.memory_info().rss, cpu_seconds

    def lower_priority(self) -> None:
        """Only root could raise it again."""
        self._meter.nice(min(self._meter.nice() + _NICENESS, 19))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._socket.close()

    def _cpu_seconds(self) -> float:
        times = self._meter.cpu_times()
        return times.user + times.system

    def _send(self, data: bytes, watch: Callable[[], None]) -> None:
        left = memoryview(data)
        while left:
            watch()
            with contextlib.suppress(TimeoutError):
                left = left[self._socket.send(left) :]

    def _replies(self, watch: Callable[[], None]) -> Iterator[Any]:
        unpacker = _unpacker()
        while True:
            try:
                piece = self._socket.recv(_PIECE_BYTES)
            except TimeoutError:
                watch()
                continue
            if not piece:
                raise EOFError
            unpacker.feed(piece)
            yield from unpacker

    def _crash(self, task: _Task) -> EvokeError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        if self._cpu_seconds_before is None:
            return EvokeError(f"the worker process for {task.what} could not start ({cause})")
        limit = format_bytes(task.bounds.memory_bytes)
        return InputError(
            f"{task.what} crashed ({cause}): the input is malformed, or needs more than {limit} of memory"
        )


def _out_of_memory(task: _Task) -> TooLargeError:
    return TooLargeError(f"{task.what} needs more memory than the limit of {format_bytes(task.bounds.memory_bytes)}")


def _environment() -> dict[str, str]:
    """The worker imports this copy of EVOKE, and nothing from the working directory or the script's folder."""
    folders = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.isabs(entry)]
    own_folder = str(Path(__file__).parents[1])
    if own_folder not in (*site.getsitepackages(), site.getusersitepackages()):
        folders.insert(0, own_folder)
    # Each thread of a numerical library, and each arena, would reserve a part of the bounded address space.
    frugal = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    return {**os.environ, **frugal, "PYTHONPATH": os.pathsep.join(folders)}


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


def _unpacker() -> Any:
    return msgpack.Unpacker(use_list=False, strict_map_key=False, unicode_errors="surrogatepass", max_buffer_size=0)


def _serve(descriptor: int, module: str) -> None:
    """The worker's main function. `descriptor` is its socket to the parent."""
    _end_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would put the input on the disk
    with contextlib.suppress(Exception):  # the first task reports it
        importlib.import_module(module)
    parent = socket.socket(fileno=descriptor)
    while True:
        _serve_one(parent)


def _end_with_parent() -> None:
    """Standard input is a pipe that the parent never writes to. When it closes, SIGIO ends even native code."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def _serve_one(parent: socket.socket) -> None:
    module, name, memory_bytes, arguments = _receive(parent)
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:
        parent.sendall(_pack(_describe(error)))
        return
    parent.sendall(_pack(None))
    with _bounded(memory_bytes):
        reply = _reply(function, arguments)
    parent.sendall(reply)


def _receive(parent: socket.socket) -> Any:
    unpacker = _unpacker()
    parent.settimeout(_IDLE_SECONDS)
    while piece := parent.recv(_PIECE_BYTES):
        unpacker.feed(piece)
        for request in unpacker:
            return request
    sys.exit()


@contextlib.contextmanager
def _bounded(memory_bytes: int) -> Iterator[None]:
    """The parent measures the memory in use, but would be too late for a sudden large allocation."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (2 * memory_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _reply(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        return _pack([None, function(*arguments)])
    except MemoryError:
        return _OUT_OF_MEMORY
    except EvokeError as error:
        name = next(kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values())
        return _pack([name, str(error)])
    except BaseException as error:  # a panic in Rust is no `Exception`
        return _pack(["Exception", _describe(error)])


def _describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, EvokeError)}
_OUT_OF_MEMORY = _pack(["MemoryError", None])

_pool = _Pool()
os.register_at_fork(after_in_child=lambda: globals().update(_pool=_Pool()))
