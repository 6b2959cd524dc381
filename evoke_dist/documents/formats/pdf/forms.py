"""Reads what was filled in on a form, and puts each value beside its label."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pypdfium2 import raw

from evoke_dist.documents.formats.pdf import direction
from evoke_dist.documents.formats.pdf.page import Box, Line, Word

_BLANK = "____"
_TICKED = "[x]"
_UNTICKED = "[ ]"
_TICK_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICES = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_WITHOUT_VALUE = (raw.FPDF_FORMFIELD_PUSHBUTTON, raw.FPDF_FORMFIELD_SIGNATURE)
_NEAR_POINTS = 12.0
_TOUCHING_POINTS = 4.0


@dataclass(slots=True, eq=False)
class Field:
    value: str
    name: str  # for a field that has no label on the page
    box: Box

    @property
    def is_tick(self) -> bool:
        return self.value in (_TICKED, _UNTICKED)


def read_fields(page: Any, form: Any, quarter_turns: int) -> Iterator[Field]:
    """Text that was typed onto the page, as people do with a form that has no fields, counts too."""
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, at)
        try:
            value, name = _filled_in(annotation, form)
            rectangle = raw.FS_RECTF()
            if value is not None and raw.FPDFAnnot_GetRect(annotation, rectangle):
                left, right = sorted((rectangle.left, rectangle.right))
                bottom, top = sorted((rectangle.bottom, rectangle.top))
                yield Field(value or _BLANK, name, Box(left, bottom, right, top).upright(quarter_turns))
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _filled_in(annotation: Any, form: Any) -> tuple[str | None, str]:
    """Its value, or None if it is not a field that shows one, and its name."""
    subtype = raw.FPDFAnnot_GetSubtype(annotation)
    if subtype not in (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_WIDGET):
        return None, ""
    if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return None, ""
    if subtype == raw.FPDF_ANNOT_FREETEXT:
        return _entry(annotation, b"Contents") or None, ""
    kind = raw.FPDFAnnot_GetFormFieldType(form, annotation) if form else -1
    if kind < 0:  # merging PDFs often loses the list of a form's fields
        return _unlisted_value(annotation), _entry(annotation, b"TU") or _entry(annotation, b"T")
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
    is_password = raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    if kind in _WITHOUT_VALUE or (kind == raw.FPDF_FORMFIELD_TEXTFIELD and is_password):
        return None, name
    if kind in _TICK_BOXES:
        return _tick(annotation), name
    options = range(raw.FPDFAnnot_GetOptionCount(form, annotation) if kind in _CHOICES else 0)
    chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, at)]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, at) for at in chosen)
    return labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation), name


def _unlisted_value(annotation: Any) -> str | None:
    return _tick(annotation) if _entry(annotation, b"AS") else _entry(annotation, b"V") or None


def _tick(annotation: Any) -> str:
    """Programs that fill in a form set the box's value, or the state that it shows, or both."""
    states = {_entry(annotation, b"V"), _entry(annotation, b"AS")}
    return _TICKED if states - {"", "Off"} else _UNTICKED


def _entry(annotation: Any, key: bytes) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, annotation, key)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size_bytes = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size_bytes)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size_bytes)
    return " ".join(buffer.raw.decode("utf-16-le", "replace").replace("\0", "").split())


def fill_in(lines: list[Line], fields: Sequence[Field]) -> None:
    """A value follows the label above it, or else takes its place among the words that are level with it."""
    values = set[int]()  # the ids of the words that are values
    size_points = min((line.size_points for line in lines), default=_NEAR_POINTS)
    for field in sorted(fields, key=lambda each: (-round(each.box.top), each.box.left)):
        box = field.box
        word = Word(direction.drawn_order(field.value), box.left, box.right, (box.bottom + box.top) / 2, True)
        values.add(id(word))
        level = _level_lines(field, lines)
        label = _label_above(field, fields, lines, level)
        if label:
            label.text = f"{label.text.removesuffix(':')}: {word.text}"
        elif level:
            line = min(level, key=lambda each: _distance(each, box))
            line.words = sorted([*line.words, word], key=lambda each: each.left + each.right)
            line.is_running = not any(id(one) in values and id(other) in values for one, other in pairwise(line.words))
        else:
            if field.name and not _is_in_column(field, fields):
                word.text = direction.drawn_order(f"{field.name}: {field.value}")
            above = [at for at, line in enumerate(lines) if line.baseline > word.middle]
            nearest = min(above, key=lambda at: (lines[at].baseline, -at), default=-1)
            lines.insert(nearest + 1, Line([word], word.middle - size_points / 3, size_points))


def _level_lines(field: Field, lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if field.box.bottom <= (line.bottom + line.top) / 2 <= field.box.top]


def _distance(line: Line, box: Box) -> tuple[float, float]:
    """Across the page, and then down from the top. A label is more often on the left."""
    across = min(max(box.left - word.right, 2 * (word.left - box.right), 0) for word in line.words)
    return across // _NEAR_POINTS, -line.baseline


def _label_above(field: Field, fields: Sequence[Field], lines: Sequence[Line], level: Sequence[Line]) -> Word | None:
    """The last word of the label. A field that has one on its left has none above, nor has a table's cell."""
    box = field.box
    if field.is_tick or _is_in_column(field, fields):
        return None
    if any(_ends_before(word, box, fields) for line in level for word in line.words):
        return None
    for line in sorted(lines, key=lambda each: each.baseline):
        if (box.bottom + box.top) / 2 < line.baseline < box.top + _NEAR_POINTS:
            words = [word for word in line.words if box.left - _NEAR_POINTS < word.left < box.right]
            if words:
                return words[-1]
    return None


def _ends_before(word: Word, box: Box, fields: Sequence[Field]) -> bool:
    """Whether the word is the nearest thing on the box's left."""
    if word.right > box.left + _TOUCHING_POINTS:
        return False
    others = (each.box for each in fields if each.box.bottom < word.middle < each.box.top)
    return not any(word.left - _TOUCHING_POINTS <= other.left < box.left for other in others)


def _is_in_column(field: Field, fields: Sequence[Field]) -> bool:
    """Whether another field stands right above or below it, with no room for a label between them."""
    box = field.box
    for other in (each.box for each in fields if each is not field):
        gap = max(box.bottom - other.top, other.bottom - box.top)
        if abs(other.left - box.left) < _TOUCHING_POINTS and gap < _TOUCHING_POINTS + 2:
            return True
    return False
