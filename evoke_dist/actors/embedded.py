"""A private one-node Ray that listens on loopback only, contacts nothing, and leaves no process behind."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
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
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from evoke_dist.actors import import_path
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
            _running.enter_context(_private_ray())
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
    was_cluster = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER &= instance.ray_variables.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
    try:
        with _interrupt_deferred():
            init_ray(instance.ray_variables | _SILENT, address=instance.ray_address, namespace=instance.namespace)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_cluster


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    home = Path(tempfile.mkdtemp(prefix="evoke-", dir=None if short else "/tmp"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes cloud metadata addresses
    me = psutil.Process()
    others, daemons = set(me.children()), set[psutil.Process]()
    was_cluster, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with _interrupt_deferred():
            try:
                if threading.current_thread() is threading.main_thread():
                    _start(home)
                else:  # the daemons die with the thread that starts them
                    _starter.submit(_start, home).result()
            finally:
                daemons = set(me.children()) - others
        yield
    finally:
        with _interrupt_deferred():
            _stop(daemons)
            _forget_token()
            ray_constants.ENABLE_RAY_CLUSTER = was_cluster
            shutil.rmtree(home, ignore_errors=True)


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


def _forget_token() -> None:
    """Ray keeps the first token that a process uses, and would offer it to the next cluster too."""
    AuthenticationTokenLoader.instance().reset_cache()


def _start(home: Path) -> None:
    private = {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        **_SILENT,
        "RAY_worker_niceness": "0",
        "PYTHONPATH": import_path.python_path(),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with _without_helper_daemons():
        init_ray(
            private,
            address="local",
            num_cpus=3,  # the actors claim none; Ray starts this many workers ahead for them
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(home),
        )


@contextlib.contextmanager
def _without_helper_daemons() -> Iterator[None]:
    """`ray.init` has no option to leave out the autoscaler, the dashboard and the log monitor, which cost seconds."""
    starters = {name: getattr(Node, name, None) for name in ("start_monitor", "start_api_server", "start_log_monitor")}
    try:
        for name in starters:
            setattr(Node, name, lambda *_, **__: None)
        yield
    finally:
        for name, start in starters.items():
            setattr(Node, name, start)


def init_ray(variables: dict[str, str], **options: Any) -> None:
    """Calls `ray.init` with these environment variables set."""
    on_termination = signal.getsignal(signal.SIGTERM)
    if not options["address"].startswith("ray://"):  # Ray Client adds no folder
        options["job_config"] = import_path.JobWithoutUserFolders()
    saved = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    _forget_token()
    # Under `uv run`, Ray would upload the working folder, and start each actor in a new environment.
    follows_uv, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV, False
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        # Ray's native handler aborts the process three seconds after SIGTERM, which cuts a flush to disk short.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination or signal.getsignal(signal.SIGTERM))
    finally:
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = follows_uv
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
