"""Keeps the user's folders off the actors' import path. Ray puts them first, so a library's import could run any file.

Only a custom policy is loaded from them, by policies/names.py.
"""

import os
import sys
from pathlib import Path
from typing import Any

from ray._private.worker import global_worker
from ray.job_config import JobConfig

from evoke_dist.actors import DROPPED_FOLDERS

_OWN_FOLDER = str(Path(__file__).resolve().parents[2])


class JobWithoutUserFolders(JobConfig):
    def _serialize(self) -> Any:  # `ray.init` calls this just after it has added the folders
        self._py_driver_sys_path = list(filter(_provides_this_package, self._py_driver_sys_path))
        return super()._serialize()


def user_folders() -> tuple[str, ...]:
    """The working directory, and the folder of the running script."""
    script_folder = os.path.dirname(os.path.realpath(sys.argv[0]))
    return (os.getcwd(), script_folder) if script_folder in sys.path else (os.getcwd(),)


def python_path() -> str:
    """PYTHONPATH without the entries that mean the working directory, such as the empty one in `:/opt/lib`."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(each for each in entries if os.path.normpath(each) != "." or _provides_this_package(each))


def actor_environment() -> dict[str, Any] | None:
    """On a Ray that the program started itself, the folders are already set, so each actor must drop them."""
    worker = getattr(global_worker, "core_worker", None)  # Ray Client has none, and adds no folder
    added = worker.get_job_config().py_driver_sys_path if worker else ()
    folders = [folder for folder in added if not _provides_this_package(folder)]
    return {"env_vars": {DROPPED_FOLDERS: os.pathsep.join(folders)}} if folders else None


def _provides_this_package(folder: str) -> bool:
    """True for a checkout of EVOKE that this process runs from. The actors must run the same code."""
    return os.path.realpath(folder) == _OWN_FOLDER and _OWN_FOLDER in map(os.path.realpath, sys.path)
