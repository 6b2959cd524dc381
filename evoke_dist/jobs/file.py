"""Job files: one JSON object a line. docs/cluster.md lists the fields."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evoke_dist.errors import InputError
from evoke_dist.files import read_text
from evoke_dist.requests import Addition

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
    return ((number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip())


def parse_job(line: str, folder: Path) -> dict[str, Any]:
    """The arguments of `Client.submit`. Paths are relative to `folder`."""
    try:
        given = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg} at column {error.colno}") from None
    except (RecursionError, ValueError):
        raise InputError("not valid JSON: it is nested too deeply, or has too long a number") from None
    fields = _checked(given, _FIELDS, "a job", _ALIASES)
    documents = fields.get("documents", [])
    fields["documents"] = [
        _document(each, folder) for each in (documents if isinstance(documents, list) else [documents])
    ]
    if "name" in fields:
        fields["name"] = str(fields["name"])
    return fields


def _document(given: Any, folder: Path) -> Addition:
    fields = _checked({"path": given} if isinstance(given, str) else given, _DOCUMENT_FIELDS, "a document", {})
    if ("path" in fields) == ("text" in fields):
        raise InputError('a document needs either "path" or "text"')
    if (path := fields.pop("path", None)) is not None:
        fields = {"name": path, "text": read_text((folder / Path(path).expanduser()).absolute())} | fields
    return Addition(**fields)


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
        if value is not None:
            if type(value) not in known[name]:
                raise InputError(f"{written!r} must be {_JSON_NAMES[known[name][0]]}, not {json.dumps(value)[:40]}")
            fields[name] = value
    return fields
