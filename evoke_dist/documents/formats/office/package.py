"""Copies an Office file without its pictures, and spells out in its XML what anydoc would leave out."""

import copy
import io
import re
import zipfile
from collections.abc import Callable
from typing import Any, Literal

from lxml import etree

from evoke_client.api import limits
from evoke_client.errors import InputError

Kind = Literal["docx", "xlsx", "pptx"]

SLIDE_START = "\ue000"  # the text of a shape that is put first on each slide

_KINDS: dict[str, Kind] = {"word/": "docx", "xl/": "xlsx", "ppt/": "pptx"}
_MAX_XML_BYTES = 64 << 20
_CONTENT = re.compile(r"word/document|xl/worksheets/sheet|xl/sharedStrings")
_RAISED = re.compile(rb"superscript|baseline=\"[1-9]")
_HIDDEN = re.compile(rb"""(<(?:\w+:)?(?:row|col|sheet) [^<>]*?)\b(?:hidden|state)=["']\w+["']""")
_UNCALCULATED = re.compile(rb"</(?:\w+:)?f>(?:<(?:\w+:)?v ?/>|<(?:\w+:)?v></(?:\w+:)?v>)?</")
_DRAWING = "http://schemas.openxmlformats.org/drawingml/2006/main"


class _Discarded:
    """The target of a parser that only checks the XML."""

    def close(self) -> None:
        pass


def prepared(data: bytes, name: str) -> tuple[bytes, Kind]:
    """No part is unpacked past the size that the archive gives for it."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(result, "w") as slim:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        folder = next((each for each in _KINDS if any(part.filename.startswith(each) for part in parts)), None)
        if folder is None:
            raise InputError(f"{name} is a zip archive, but not a .docx, .xlsx or .pptx file: unpack or convert it")
        limits.check_bytes(f"what {name} unpacks to", sum(part.file_size for part in parts), _MAX_XML_BYTES)
        for part in parts:
            with archive.open(part) as file:
                slim.writestr(part.filename, _spelled_out(part.filename, file.read(part.file_size)))
    return result.getvalue(), _KINDS[folder]


def _spelled_out(path: str, xml: bytes) -> bytes:
    edits = list[Callable[[Any], None]]()
    if path.startswith("xl/"):
        xml = _HIDDEN.sub(rb"\1", xml)  # a filter hides rows that are still data
        if _UNCALCULATED.search(xml):
            edits.append(_show_formulas)
    if _RAISED.search(xml):
        edits.append(_mark_powers)
    if path.startswith("ppt/slides/") and path.endswith(".xml"):
        edits.append(_mark_slide)
    if not edits:
        if _CONTENT.match(path):  # anydoc would read what it can of damaged XML, and say nothing
            etree.fromstring(xml, etree.XMLParser(target=_Discarded(), resolve_entities=False, huge_tree=True))
        return xml
    root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, huge_tree=True))
    for edit in edits:
        edit(root)
    return bytes(etree.tostring(root))


def _mark_powers(root: Any) -> None:
    """Otherwise a power, or the number of a note that was typed by hand, would join the number before it."""
    for run in root.iter("{*}r"):
        text = run.find("{*}t")
        if text is not None and _is_raised(run) and not _is_raised(run.getprevious()):
            is_ordinal = (text.text or "").strip() in ("", "st", "nd", "rd", "th")
            text.text = text.text if is_ordinal else f"^{text.text}"


def _is_raised(run: Any) -> bool:
    style = None if run is None else run.find("{*}rPr")
    if style is None:
        return False
    alignment = style.find("{*}vertAlign")
    if alignment is not None:
        return "superscript" in alignment.values()
    return not style.get("baseline", "0").startswith(("0", "-"))


def _show_formulas(root: Any) -> None:
    """A workbook that a program wrote has no results for its formulas until a spreadsheet has saved it."""
    for formula in list(root.iter("{*}f")):
        cell = formula.getparent()
        if formula.text and etree.QName(cell).localname == "c" and not cell.findtext("{*}v") and cell.get("t") != "str":
            cell.set("t", "str")
            value = copy.copy(formula)
            value.tag = f"{formula.tag[:-1]}v"
            value.text = f"={formula.text}"
            cell[:] = [value]


def _mark_slide(root: Any) -> None:
    shapes = root.find(".//{*}spTree")
    if shapes is not None:
        body = f"<p:txBody><a:p><a:r><a:t>{SLIDE_START}</a:t></a:r></a:p></p:txBody>"
        namespaces = f'xmlns:p="{etree.QName(shapes).namespace}" xmlns:a="{_DRAWING}"'
        shapes.insert(0, etree.fromstring(f"<p:sp {namespaces}>{body}</p:sp>"))
