"""The .gitignore rules that apply in a folder."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evoke_client.files.reading import decode_file

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class IgnoreRules:
    """For each .gitignore, the innermost first: the way from it to this folder, and its rules for files and folders."""

    levels: tuple[tuple[str, "GitIgnoreSpec", "GitIgnoreSpec"], ...] = ()

    @staticmethod
    def above(folder: Path) -> "IgnoreRules":
        """The rules that a folder inherits in its repository. An ignored folder that is asked for inherits none."""
        rules, folder = IgnoreRules(), Path(os.path.realpath(folder))
        top = next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), folder)
        for name in folder.relative_to(top).parts:
            rules = rules.with_file_in(top)
            rules, top = IgnoreRules() if rules.ignores(name, True) else rules.inside(name), top / name
        return rules

    def with_file_in(self, folder: Path) -> "IgnoreRules":
        if not os.path.isfile(folder / ".gitignore"):
            return self
        lines = [line.rstrip() for line in decode_file(folder / ".gitignore", None)[0].split("\n")]
        # pathspec cannot tell a folder from what is in it, so folders get rules of their own, without the last slash.
        files, folders = (line for line in lines if not line.endswith("/")), (line.rstrip("/") for line in lines)
        return IgnoreRules((("", _compile(list(files)), _compile(list(folders))), *self.levels))

    def inside(self, name: str) -> "IgnoreRules":
        return IgnoreRules(tuple((f"{way}{name}/", files, folders) for way, files, folders in self.levels))

    def ignores(self, name: str, is_folder: bool) -> bool:
        verdicts = ((folders if is_folder else files).check_file(way + name) for way, files, folders in self.levels)
        return next((verdict.include for verdict in verdicts if verdict.include is not None), False)


def _compile(lines: list[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # imported late, so that commands start faster

    valid: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError, re.error):  # git, too, passes over a line that is not a pattern
            valid += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(valid)
