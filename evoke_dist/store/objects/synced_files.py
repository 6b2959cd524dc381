"""Writes and deletes in a folder that outlast a power cut. obstore syncs neither, and could leave empty objects."""

import contextlib
import os
import secrets
from pathlib import Path

from evoke_dist.store.folder import fsync_folder


def write(path: Path, content: bytes, replaces: bool) -> None:
    """Without `replaces`, it raises FileExistsError if the file exists."""
    make_folder(path.parent)
    draft = path.with_name(f"{path.name}#{secrets.randbits(48)}")  # obstore lists no such name
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replaces:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)
    fsync_folder(path.parent)


def delete(path: Path) -> None:
    """It also removes the folder, if that is then empty."""
    path.unlink()
    fsync_folder(path.parent)
    with contextlib.suppress(OSError):
        path.parent.rmdir()


def make_folder(path: Path, mode: int = 0o777) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        fsync_folder(path.parent)


def remove_drafts(root: Path) -> None:
    """A writer that is killed leaves its draft, which listings and erasures would miss."""
    for kind in ("logs", "blocks"):
        for path in root.glob(f"{kind}/*/*#*"):
            path.unlink(missing_ok=True)
