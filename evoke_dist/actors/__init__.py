"""Thin Ray wrappers around the engine and the store, and the router. Only this folder imports Ray."""

import os
import sys

DROPPED_FOLDERS = "_EVOKE_DROPPED_FOLDERS"  # see import_path.py

# An actor's process runs this before it imports any library.
for _folder in filter(None, os.environ.pop(DROPPED_FOLDERS, "").split(os.pathsep)):
    if _folder in sys.path:
        sys.path.remove(_folder)
