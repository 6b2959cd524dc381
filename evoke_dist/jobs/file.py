"""Job files: one JSON object a line. docs/cluster.md lists the fields."""

import difflib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evoke_dist.api import limits
from evoke_dist.api.requests import Addition
from evoke_dist.documents.files import read_documents, read_text
from evoke_dist.errors import InputError

_FIELDS: dict[str, tuple[type, ...]] = {
    "name": (str, int),
    "documents": (list, str, dict),
    "questions": (list, str),
    "session": (str,),
    "budget": (int,),
    "policy": (str,),
    "codec": (str,),
    "system": (str,),
    "max_tokens": (int,),
    "remember": (bool,),
    "temperature": (float, int),
    "top_p": (float, int),
    "seed": (int,),
    "stop": (list, str),
    "scope": (str,),
    "sources": (list, str),
}
_DOCUMENT_FIELDS: dict[str, tuple[type, ...]] = {
    "path": (str,),
    "text": (str,),
    "name": (str,),
    "pinned": (bool,),
    "priority": (float, int),
}
_ALIASES = {"id": "name", "files": "documents", "document": "documents", "question": "questions"}
_JSON_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def job_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return (
        (number, line)
        for number, line in enumerate(read_text(path, limit_bytes=limits.FILES_BYTES).split("\n"), 1)
        if line.strip()
    )


def parse_job(line: str, folder: Path, on_skip: Callable[[str], None] = lambda _: None) -> dict[str, Any]:
    """The arguments of `Client.submit`. Paths are relative to `folder`."""
    limits.check_json("the line", line.encode())
    try:
        given = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg} at column {error.colno}") from None
    except ValueError:
        raise InputError("not valid JSON: it has too long a number") from None
    fields = _checked(given, _FIELDS, "a job", _ALIASES)
    documents = fields.get("documents", [])
    listed = documents if isinstance(documents, list) else [documents]
    fields["documents"] = [addition for each in listed for addition in _documents(each, folder, on_skip)]
    if "name" in fields:
        fields["name"] = str(fields["name"])
    return fields


def _documents(given: Any, folder: Path, on_skip: Callable[[str], None]) -> list[Addition]:
    fields = _checked({"path": given} if isinstance(given, str) else given, _DOCUMENT_FIELDS, "a document", {})
    if ("path" in fields) == ("text" in fields):
        raise InputError('a document needs either "path" or "text"')
    if (written := fields.pop("path", None)) is None:
        return [Addition(**fields)]
    path, name = (folder / Path(written).expanduser()).absolute(), fields.pop("name", written)
    texts = read_documents(path, on_skip)
    inside = {file: Path(file).relative_to(path) for file in texts} if path.is_dir() else {}
    return [Addition(text, str(name / inside[file]) if inside else name, **fields) for file, text in texts.items()]


def _checked(given: Any, known: dict[str, tuple[type, ...]], what: str, aliases: dict[str, str]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{what} must be a JSON object")
    fields = {}
    for written, value in given.items():
        if (name := aliases.get(written, str(written))) not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise InputError(f"unknown field {written!r} in {what}: the nearest is {nearest!r}")
        if name in fields:
            raise InputError(f"{what} gives {name!r} twice, once as {written!r}")
        if int in known[name] and isinstance(value, float) and value.is_integer():  # as spreadsheets write them
            value = int(value)
        if value is not None:
            if type(value) not in known[name]:
                raise InputError(f"{written!r} must be {_JSON_NAMES[known[name][0]]}, not {json.dumps(value)[:40]}")
            fields[name] = value
    return fields
