"""A private one-node Ray that listens on loopback only, contacts nothing, and leaves no process behind."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from evoke_dist.actors import import_path, ray_internals
from evoke_dist.actors.instance import Instance

_LONGEST_TEMP_PATH = 20  # Ray's sockets lie deep under it, and a socket's path ends at about 100 bytes
_OBJECT_STORE_BYTES = 512 << 20  # only documents pass through it
_EXIT_SECONDS = 5.0
_SILENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}

_lock = threading.Lock()
_running = contextlib.ExitStack()
_users = 0
_starter = ThreadPoolExecutor(1, "evoke-ray")


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    """All embedded clients in a process share one Ray. If the program has started its own Ray, that one is used."""
    global _users
    with _lock:
        if not ray.is_initialized():
            with contextlib.ExitStack() as starting:
                starting.enter_context(ray_internals.loopback_only())
                starting.enter_context(_private_ray())
                _running.enter_context(starting.pop_all())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _running.close()


def join(instance: Instance) -> None:
    """Makes this process a driver on another process's Ray. If that Ray is loopback-only, so is this driver."""
    is_private = instance.ray_variables.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    with ray_internals.loopback_only() if is_private else contextlib.nullcontext(), _interrupt_deferred():
        init_ray(instance.ray_variables | _SILENT, address=instance.ray_address, namespace=instance.namespace)


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    home = Path(tempfile.mkdtemp(prefix="evoke-", dir=None if short else "/tmp"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes cloud metadata addresses
    me = psutil.Process()
    others, daemons = set(me.children()), set[psutil.Process]()
    try:
        with _reserved_port() as agent_port:
            with _interrupt_deferred():
                try:
                    if threading.current_thread() is threading.main_thread():
                        _start(home, agent_port)
                    else:  # the daemons die with the thread that starts them
                        _starter.submit(_start, home, agent_port).result()
                finally:
                    daemons = set(me.children()) - others
            yield
    finally:
        with _interrupt_deferred():
            _stop(daemons)
            ray_internals.forget_token()
            shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """A port that the system gives to no other program. Nothing listens on it, so a server may still ask for it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))  # BSD would not let a server share the same address
        yield holder.getsockname()[1]


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """While Ray starts or stops, a Ctrl-C would be swallowed, or leave daemons behind. It is raised afterwards."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    pressed = threading.Event()
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)


def _start(home: Path, agent_port: int) -> None:
    private = {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        **_SILENT,
        "RAY_worker_niceness": "0",
        # A raylet may connect to its own object store before that listens, and would then sleep for a second.
        "RAY_raylet_client_connect_timeout_milliseconds": "20",
        "RAY_raylet_client_num_connect_attempts": "500",
        "PYTHONPATH": import_path.python_path(),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with ray_internals.without_helper_daemons(), ray_internals.without_waiting_for_agents(agent_port):
        init_ray(
            private,
            address="local",
            num_cpus=3,  # the actors claim none; Ray starts this many workers ahead for them
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            **ray_internals.temp_folder_option(home),
        )


def init_ray(variables: dict[str, str], **options: Any) -> None:
    """Calls `ray.init` with these environment variables set."""
    on_termination = signal.getsignal(signal.SIGTERM)
    if not options["address"].startswith("ray://"):  # Ray Client adds no folder
        options["job_config"] = ray_internals.JobWithFewerFolders(import_path.provides_this_package)
    saved = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    ray_internals.forget_token()
    try:
        with warnings.catch_warnings(action="ignore"), ray_internals.ignoring_uv():
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        # Ray's native handler aborts the process three seconds after SIGTERM, which cuts a flush to disk short.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination or signal.getsignal(signal.SIGTERM))
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _stop(daemons: set[psutil.Process]) -> None:
    started = set(daemons)
    for daemon in daemons:
        with contextlib.suppress(psutil.Error):
            started.update(daemon.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in started:
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_runs, started)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
