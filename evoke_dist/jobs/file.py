"""Job files: one JSON object a line, or a JSON array of them. docs/cluster.md lists the fields."""

import dataclasses
import difflib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evoke_client.api import limits
from evoke_client.api.requests import SAMPLING, Addition
from evoke_client.errors import InputError
from evoke_client.files.folders import Reader
from evoke_client.files.reading import path_name, read_text
from evoke_dist.documents.files import local_reader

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
    **{name: (float, int) if option.kind is float else (option.kind,) for name, option in SAMPLING.items()},
    "stop": (list, str),
    "logprobs": (int,),
    **dict.fromkeys(("logit_bias", "schema"), (dict,)),
    **dict.fromkeys(("regex", "reply_start", "scope"), (str,)),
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
# An array, or an object that goes on in the next line. In `[1]` with more lines after it, only that line is wrong.
_WHOLE_JSON = re.compile(r'\s*+(\[(?![^\n]*\][ \t]*\n\s*[\[{])|\{[^\n]*\n\s*")')
_BETWEEN_JOBS = re.compile(r"[\s,]*")
_READER = local_reader(logging.getLogger(__name__).warning)


def job_lines(path: Path, reader: Reader = _READER) -> Iterator[tuple[int, str]]:
    """Each job's JSON, with the number of the line that it begins on."""
    text = read_text(path, limit_bytes=limits.FILES_BYTES, encoding=reader.encoding, on_note=reader.on_note)
    if not _WHOLE_JSON.match(text):
        return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    limits.check_json(path_name(path), text.encode())
    try:
        if jobs := list(_split_values(text.rstrip())):
            return iter(jobs)
    except ValueError as error:
        raise InputError(f"{path_name(path)} is neither one job a line nor valid JSON: {error}") from None
    raise InputError(f"{path_name(path)} has no jobs")


def _split_values(text: str) -> Iterator[tuple[int, str]]:
    """The values of an array, or values that follow each other."""
    end, start, number, decoder = 0, 0, 1, json.JSONDecoder()
    if text.lstrip().startswith("["):
        decoder.decode(text)
        text, end = text[:-1], text.index("[") + 1
    while (gap := _BETWEEN_JOBS.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        end = decoder.raw_decode(text, start)[1]
        yield number, text[start:end]


def parse_job(line: str, folder: Path, reader: Reader = _READER) -> dict[str, Any]:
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
    added, places, renamed = list[Addition](), dict[str, int](), dict[str | None, str | None]()
    for real, addition in (pair for each in listed for pair in _documents(each, folder, reader)):
        if real is None or (at := places.setdefault(real, len(added))) == len(added):
            added.append(addition)
        else:  # a file that is listed twice is one source, which either name selects
            renamed[addition.name] = added[at].name
            added[at] = dataclasses.replace(addition, name=added[at].name, pinned=addition.pinned or added[at].pinned)
    fields["documents"] = added
    if renamed and (sources := fields.get("sources")):
        sources = sources if isinstance(sources, list) else [sources]
        fields["sources"] = [renamed.get(name, name) if isinstance(name, str) else name for name in sources]
    if "name" in fields:
        fields["name"] = str(fields["name"])
    return fields


def _documents(given: Any, folder: Path, reader: Reader) -> Iterator[tuple[str | None, Addition]]:
    """Each document comes with its file's real path, unless the job gives its text or its name."""
    fields = _checked({"path": given} if isinstance(given, str) else given, _DOCUMENT_FIELDS, "a document", {})
    if ("path" in fields) == ("text" in fields):
        raise InputError('a document needs either "path" or "text"')
    if (written := fields.pop("path", None)) is None:
        yield None, Addition(**fields)
        return
    path, named = (folder / os.path.expanduser(written)).absolute(), "name" in fields
    name, contents = fields.pop("name", written), reader.read(path)
    contents.check_not_empty()
    for file in (*contents.texts, *([] if named else contents.links)):
        if text := contents.texts.get(contents.links.get(file, file)):
            shown = path_name(name / file.relative_to(path)) if contents.is_folder else name
            yield None if named else os.path.realpath(file), Addition(text, shown, **fields)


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
