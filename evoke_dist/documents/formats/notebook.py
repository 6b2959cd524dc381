"""Turns a Jupyter notebook into Markdown: its text, its code, and what the code printed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from evoke_dist.documents.formats import html, markdown

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PICTURE = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=]+")


def to_markdown(text: str) -> str:
    """Returns nothing for a text that is not a notebook."""
    try:
        blocks = [block for cell in json.loads(text)["cells"] for block in _cell(cell)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""
    return "\n\n".join(blocks).encode(errors="replace").decode() + "\n" if blocks else ""


def _cell(cell: dict[str, Any]) -> Iterator[str]:
    if source := _joined(cell["source"]):
        yield _PICTURE.sub("", source) if cell["cell_type"] == "markdown" else markdown.fenced(source)
    for output in cell.get("outputs", ()):
        if shown := _output(output):
            yield f"Output:\n\n{shown}"


def _output(output: dict[str, Any]) -> str:
    """A table is taken from its HTML, where it has all its columns."""
    forms = output.get("data", {})
    if "<table" in (page := _joined(forms.get("text/html", ""))):
        return html.to_markdown(page).strip()
    if written := _joined(forms.get("text/markdown") or forms.get("text/latex") or ""):
        return written
    if output["output_type"] == "error":
        printed = "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    else:
        printed = _joined(output.get("text") or forms.get("text/plain", ""))
    return markdown.fenced(_COLOUR.sub("", printed)) if printed else ""


def _joined(lines: str | list[str]) -> str:
    return "".join(lines).strip("\n")
