"""Keeps the user's folders off the actors' import path. Ray puts them first, so a library's import could run any file.

Only a custom policy is loaded from them, by policies/names.py.
"""

import os
import sys
from pathlib import Path
from typing import Any

from evoke_dist.actors import DROPPED_FOLDERS, ray_internals

_OWN_FOLDER = str(Path(__file__).resolve().parents[2])


def user_folders() -> tuple[str, ...]:
    """The working directory, and the folder of the running script."""
    script_folder = os.path.dirname(os.path.realpath(sys.argv[0]))
    return (os.getcwd(), script_folder) if script_folder in sys.path else (os.getcwd(),)


def python_path() -> str:
    """PYTHONPATH without the entries that mean the working directory, such as the empty one in `:/opt/lib`."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(each for each in entries if os.path.normpath(each) != "." or provides_this_package(each))


def actor_environment() -> dict[str, Any] | None:
    """On a Ray that the program started itself, the folders are already set, so each actor must drop them."""
    folders = [folder for folder in ray_internals.driver_folders() if not provides_this_package(folder)]
    return {"env_vars": {DROPPED_FOLDERS: os.pathsep.join(folders)}} if folders else None


def provides_this_package(folder: str) -> bool:
    """True for a checkout of EVOKE that this process runs from. The actors must run the same code."""
    return os.path.realpath(folder) == _OWN_FOLDER and _OWN_FOLDER in map(os.path.realpath, sys.path)
