"""Works out what to add and remove so that a session's sources match the files and folders that were just read.

A file is known by its real path. Its source keeps the name that it was first typed under; later names select it too.
"""

import dataclasses
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from evoke_client.api.requests import Addition, SourceFile, text_digest
from evoke_client.files.folders import Contents, list_some
from evoke_client.files.reading import path_name


class SyncPlan:
    """`sources` are the session's, by name. Each of `read` comes with whether it is to be pinned.

    `given_name` takes the place of the path that was read in the sources' names. Sources named otherwise are kept.
    Make the additions before the removals, so that a failure loses nothing.
    """

    def __init__(
        self, sources: Mapping[str, SourceFile], read: Sequence[tuple[Contents, bool]], given_name: str | None = None
    ) -> None:
        self._given_name = given_name
        self.additions: dict[str, Addition] = {}  # by real path
        self.removals: dict[str, None] = {}  # names, in order
        self.notes: list[str] = []
        self._sources, self._real = sources, functools.cache(os.path.realpath)
        self._taken = dict[str, None]()  # the names of the additions
        self._by_real, self._untracked = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for name, source in sources.items():
            if source.path:
                self._by_real[self._real(os.fsdecode(source.path))].append(name)
            elif "\0" not in name:  # its name may be a path, as typed in an unknown working directory
                self._by_real[self._real(name)].append(name)
                self._untracked[source.digest].append(name)
        counts = [
            Counter(self._add(contents, path, pinned) for path in (*contents.texts, *contents.links))
            for contents, pinned in read
        ]
        for (contents, _), count in zip(read, counts, strict=True):
            if contents.is_folder:
                self._remove_missing(contents, count)

    def _add(self, contents: Contents, path: Path, pinned: bool) -> str:
        """Returns whether the file is new, changed or unchanged, or "" if it adds no source."""
        if (text := contents.texts.get(contents.links.get(path, path))) is None:
            return ""
        typed, real, digest = path_name(path), self._real(str(path)), text_digest(text)
        if typed == "-":
            self.additions[f"-{len(self.additions)}"] = Addition(text, self._given_name, pinned)
            return ""
        file = SourceFile(digest, _absolute(path), _absolute(contents.path) if contents.is_folder else None)
        if earlier := self.additions.get(real):
            assert earlier.file
            file = _merged(earlier.file if earlier.file.folder else file, [earlier.file], [typed])
            self.additions[real] = dataclasses.replace(earlier, pinned=pinned or earlier.pinned, file=file)
            return ""
        if self._given_name is None:
            stored = self._stored_names(path, real, digest)
            name = stored[0] if stored else self._free_name(typed, real)
        else:
            name = typed = self._named(contents, path)
            stored = [name] if name in self._sources else []
        olds = [self._sources[each] for each in stored]
        self._taken[name] = None
        self.removals |= dict.fromkeys(stored[1:])
        self.additions[real] = Addition(text, name, pinned, file=_merged(file, olds, [*stored[1:], typed]))
        return "new" if not olds else "unchanged" if olds[0].digest == digest else "changed"

    def _named(self, contents: Contents, path: Path) -> str:
        assert self._given_name is not None
        inside = path_name(path.relative_to(contents.path))
        return f"{self._given_name.rstrip('/')}/{inside}" if contents.is_folder else self._given_name

    def _stored_names(self, path: Path, real: str, digest: str) -> list[str]:
        """The sources that hold this file. An untracked one may have been typed anywhere, so its text must match."""
        names = [*self._by_real.get(real, ())]
        for name in (path_name(path), os.fsencode(path).decode(errors="replace")):
            if (source := self._sources.get(name)) and (not source.path or _is_gone(source.path)):  # or it has moved
                names.append(name)
        if not any(self._sources[name].path for name in names):
            ends = {name: os.path.normpath(f"/{name}") for name in self._untracked.get(digest, ())}
            names += [name for name, end in ends.items() if real.endswith(end) and not os.path.exists(name)]
        return [name for name in dict.fromkeys(names) if name not in self._taken and name not in self.removals]

    def _free_name(self, typed: str, real: str) -> str:
        name = typed
        while name in self._sources or name in self._taken:
            name = path_name(real) if name == typed != path_name(real) else f"{name}~"
        if name != typed:
            self.notes.append(f"The source {typed} is another file, so this one is named {name}")
        return name

    def _remove_missing(self, contents: Contents, count: Counter[str]) -> None:
        root, removed, doubtful = self._real(str(contents.path)), [], []
        for name, source in self._sources.items():
            if name in self._taken or name in self.removals:
                continue
            if self._given_name is not None and not name.startswith(f"{self._given_name.rstrip('/')}/"):
                continue
            if not source.path:
                if "\0" not in name and self._inside(root, os.fsencode(name)) and "/" in name:
                    doubtful.append(name)
            elif source.folder and (inside := self._inside(root, source.path)):
                failed = any(contents.path / each in contents.unread for each in (inside, *inside.parents))
                if not failed and (self._real(os.fsdecode(source.folder)) == root or _is_gone(source.path)):
                    removed.append(name)
        self.removals |= dict.fromkeys(removed)
        if not removed:
            contents.check_not_empty()
        if removed or count["changed"] or count["unchanged"]:
            counted = ", ".join(f"{count[kind]:,} {kind}" for kind in ("new", "changed", "unchanged"))
            gone = f"{len(removed):,} removed" + f" ({list_some(removed)})" * bool(removed)
            self.notes.append(f"Updated {path_name(contents.path)}: {counted}, {gone}")
        if doubtful:
            self.notes.append(
                f"Kept, though not read now, since the session does not record their folder: {list_some(doubtful)} "
                "(`/remove NAME` in `evoke chat` removes one)"
            )

    def _inside(self, root: str, stored: bytes) -> Path | None:
        """The stored path relative to the folder `root`, if it leads through that folder."""
        path = Path(os.fsdecode(stored))
        return next((path.relative_to(each) for each in path.parents if self._real(str(each)) == root), None)


def source_name(typed: str, sources: Mapping[str, SourceFile]) -> str:
    """The name of the source whose file the path leads to from the working directory. Any other name is unchanged."""
    if "\0" in typed or (typed in sources and not sources[typed].path):
        return typed
    real = os.fsencode(os.path.realpath(os.path.expanduser(typed)))
    found = (name for name, source in sources.items() if source.path and os.path.realpath(source.path) == real)
    return next(found, path_name(typed))


def _merged(file: SourceFile, olds: Sequence[SourceFile], names: Sequence[str]) -> SourceFile:
    """A file that is read by itself still belongs to the folder that it came from."""
    base = next((each for each in (file, *olds) if each.folder and not _is_gone(each.path or b"")), file)
    typed = dict.fromkeys([*(name for old in olds for name in old.names), *names])
    return dataclasses.replace(base, digest=file.digest, names=tuple(typed))


def _absolute(path: Path) -> bytes:
    return os.fsencode(path.absolute())


def _is_gone(path: bytes) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
