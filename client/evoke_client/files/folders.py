"""Reads the documents that a path names: one file, or those in a folder."""

import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evoke_client.api import limits
from evoke_client.errors import InputError, TooLargeError
from evoke_client.files.gitignore import IgnoreRules
from evoke_client.files.reading import Decode, OnNote, cannot_read, path_name, read_document

_LISTED = 5
_ENVIRONMENT_FILE = re.compile(r"\.env$|(?:^|\.)env\.(?:local|dev\w*|prod\w*|stag\w+|test|bak|backup|old)$", re.I)
_PRIVATE_KEY = re.compile(  # the key itself must follow, so that code and docs about keys are read
    r"BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)? ?-{4,5}(?s:.{0,300}?)[A-Za-z0-9+/]{40}"
    r"|PuTTY-User-Key-File-\d: \S+\nEncryption: |AGE-SECRET-KEY-1[A-Z0-9]{50}"
)
_AS_SECRET = "Skipped as a private key or a .env file (name one to read it)"


@dataclass
class Contents:
    """What was found at a path. Every path in it begins with `path`, as that was typed."""

    path: Path
    is_folder: bool
    texts: dict[Path, str] = field(default_factory=dict)
    links: dict[Path, Path] = field(default_factory=dict)  # further paths to files in `texts`
    unread: dict[Path, str] = field(default_factory=dict)  # the reason for each file or folder that failed

    def check_not_empty(self) -> None:
        if not self.texts:
            raise InputError(f"the folder {path_name(self.path)} has no text files")


@dataclass(frozen=True)
class Reader:
    decode: Decode
    on_note: OnNote
    encoding: str | None = None
    gitignore: bool = True
    follow_links: bool = False  # out of the folder

    def read(self, path: Path) -> Contents:
        """In a folder, a file that cannot be used gets a note instead of an error. Notes of one kind share a line."""
        if not os.path.isdir(path):
            return Contents(path, False, {path: self._read_file(path)})
        contents, notes, size_bytes = Contents(path, True), defaultdict[str, list[Path]](list), 0
        for file in self._walk(contents, notes):
            try:
                text, remark = read_document(file, self.encoding, self.decode)
            except TooLargeError:
                raise
            except InputError as error:
                contents.unread[file] = str(error)
                continue
            if _PRIVATE_KEY.search(text):
                notes[_AS_SECRET].append(file)
                continue
            if text.strip():
                contents.texts[file], size_bytes = text, size_bytes + len(text)
                limits.check_bytes(f"the text in {path_name(path)}", size_bytes, limits.FILES_BYTES)
            if remark := remark if text.strip() else "Skipped as empty":
                notes[remark].append(file)
        for reason in list(contents.unread.values())[:_LISTED]:
            self.on_note(f"Skipped: {reason}")
        notes["Also skipped, as unreadable or not text"] = list(contents.unread)[_LISTED:]
        for remark, paths in notes.items():
            if paths:
                self.on_note(f"{remark}: {list_some([path_name(each) for each in paths])}")
        return contents

    def _read_file(self, path: Path) -> str:
        text, remark = read_document(path, self.encoding, self.decode)
        if not text.strip():
            raise InputError(f"{path_name(path)} is empty")
        if remark:
            self.on_note(f"{remark}: {path_name(path)}")
        return text

    def _walk(self, contents: Contents, notes: dict[str, list[Path]]) -> Iterator[Path]:
        """Yields each file once, in order of name. Links come last, so that a file keeps its own name."""
        root, seen = contents.path, dict[str, Path]()
        real_root = Path(os.path.realpath(root))
        holders = {str(each) for each in real_root.parents}
        waiting = deque([(root, IgnoreRules.above(root) if self.gitignore else IgnoreRules())])
        while waiting:
            path, rules = waiting.popleft()
            try:
                mode, real = path.stat().st_mode, os.path.realpath(path)
                is_new_link = path != root and real not in seen and real not in holders and path.is_symlink()
                if is_new_link and (refusal := self._refusal(Path(real), real_root)):
                    notes[refusal].append(path)
                elif real in holders or seen.setdefault(real, path) != path:
                    notes["Skipped as a link to what is read already, or to a parent folder"].append(path)
                    if stat.S_ISREG(mode):
                        contents.links[path] = seen[real]
                elif stat.S_ISREG(mode):
                    yield path
                elif stat.S_ISDIR(mode):
                    rules = rules.with_file_in(path) if self.gitignore else rules
                    for entry in self._entries(path, rules, notes)[::-1]:
                        inner = rules.inside(entry.name)
                        (waiting.append if entry.is_symlink() else waiting.appendleft)((path / entry.name, inner))
                else:
                    notes["Skipped as not a regular file"].append(path)
            except (OSError, InputError) as error:
                failure = error if isinstance(error, InputError) else cannot_read(path, error)
                if path == root:
                    raise failure from None
                contents.unread[path] = str(failure)

    def _refusal(self, target: Path, root: Path) -> str | None:
        """Why a link is not followed. By now, whatever is inside the folder has been either read or skipped."""
        is_inside = target.is_relative_to(root)
        if not is_inside and not self.follow_links:
            return "Skipped as a link that leaves the folder (--follow-links reads them)"
        way = target.relative_to(os.path.commonpath([target, root])).parts
        if is_inside or any(name.startswith(".") for name in way) or _ENVIRONMENT_FILE.search(target.name):
            return "Skipped as a link to something that is hidden, ignored or secret"
        return None

    def _entries(self, folder: Path, rules: IgnoreRules, notes: dict[str, list[Path]]) -> list[os.DirEntry[str]]:
        kept = []
        for entry in sorted(os.scandir(folder), key=lambda entry: (os.path.isdir(entry), entry.name)):
            if entry.name.startswith("."):
                notes["Skipped as hidden"].append(folder / entry.name)
            elif _ENVIRONMENT_FILE.search(entry.name) and not os.path.isdir(entry):
                notes[_AS_SECRET].append(folder / entry.name)
            elif rules.ignores(entry.name, os.path.isdir(entry)):
                notes["Skipped by .gitignore (--no-gitignore reads them)"].append(folder / entry.name)
            else:
                kept.append(entry)
        return kept


def list_some(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
