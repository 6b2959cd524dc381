"""Every use of Ray's private APIs. Check this file against Ray's source before widening its range in pyproject.toml."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ray import ObjectRef
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.state import state
from ray._private.worker import global_worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig

_HELPER_DAEMONS = ("start_monitor", "start_api_server", "start_log_monitor")
_NO_PORT = -1


class JobWithFewerFolders(JobConfig):
    """Of the driver's folders, which Ray puts on each actor's import path, it keeps only some."""

    def __init__(self, keeps: Callable[[str], bool]) -> None:
        super().__init__()
        self._keeps = keeps

    def _serialize(self) -> Any:  # `ray.init` calls this just after it has added the folders
        self._py_driver_sys_path = list(filter(self._keeps, self._py_driver_sys_path))
        return super()._serialize()


def driver_folders() -> list[str]:
    """Those that Ray puts on each actor's import path. Ray Client adds none."""
    worker = getattr(global_worker, "core_worker", None)
    return list(worker.get_job_config().py_driver_sys_path) if worker else []


def temp_folder_option(folder: Path) -> dict[str, Any]:
    """For `ray.init`."""
    return {"_temp_dir": str(folder)}


def pending_id(reference: "ObjectRef[Any]") -> Future[Any] | None:
    """Ray Client learns a reference's id a round trip later, and `reference.future()` would block until then."""
    return getattr(reference, "_id_future", None)


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def has_restarted(actor: Any) -> bool:
    """Not for Ray Client."""
    return bool(state.actor_table(actor._actor_id.hex()).get("NumRestarts"))


def forget_token() -> None:
    """Ray keeps the first token that a process uses, and would offer it to the next cluster too."""
    AuthenticationTokenLoader.instance().reset_cache()


def loopback_only() -> contextlib.AbstractContextManager[None]:
    return _replaced(ray_constants, {"ENABLE_RAY_CLUSTER": False})


def ignoring_uv() -> contextlib.AbstractContextManager[None]:
    """Under `uv run`, Ray would upload the working folder, and start each actor in a new environment."""
    return _replaced(ray_constants, {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False})


def without_helper_daemons() -> contextlib.AbstractContextManager[None]:
    """`ray.init` has no option to leave out the autoscaler, the dashboard and the log monitor, which cost seconds."""
    return _replaced(Node, dict.fromkeys(_HELPER_DAEMONS, lambda *_, **__: None))


def without_waiting_for_agents(agent_port: int) -> contextlib.AbstractContextManager[None]:
    """A raylet starts no worker until it knows the ports of its two agents, which take most of a second to tell it.

    So the agent for runtime environments is given its port, and starts at a low priority. The dashboard's agent serves
    nothing here, but a raylet must have one: `cat` stands in, and ends when the raylet does.
    """
    start_raylet: Callable[..., Any] = services.start_raylet
    start_process = services.start_ray_process

    def start_with_ports(*arguments: Any, **named: Any) -> Any:
        ports = {"runtime_env_agent_port": agent_port, "metrics_agent_port": _NO_PORT, "metrics_export_port": _NO_PORT}
        return start_raylet(*arguments, **named | ports)

    def start_without_dashboard(command: list[str], kind: str, *arguments: Any, **named: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:  # of two equal flags, the last counts
            command = [flag.replace("_agent_command=", "_agent_command=nice ") for flag in command]
            command += ["--dashboard_agent_command=cat", f"--dashboard_agent_listen_port={_NO_PORT}"]
        return start_process(command, kind, *arguments, **named)

    return _replaced(services, {"start_raylet": start_with_ports, "start_ray_process": start_without_dashboard})


@contextlib.contextmanager
def _replaced(owner: object, values: dict[str, object]) -> Iterator[None]:
    saved = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in saved.items():
            setattr(owner, name, value)
