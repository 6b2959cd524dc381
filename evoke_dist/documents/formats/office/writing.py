"""Writes anydoc's model of a document as text. Its own Markdown would put a bullet before each clause's number."""

from collections.abc import Iterable, Iterator

import anydoc

from evoke_client.errors import InputError, TooLargeError
from evoke_dist.documents.formats import markdown
from evoke_dist.documents.formats.office import equations
from evoke_dist.documents.formats.office.package import SLIDE_START, prepared
from evoke_dist.documents.outline import BETWEEN_PAGES

_NUMERALS = [(1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl")]
_NUMERALS += [(10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")]
_MAX_INDENTS = 3
_MAX_SPELLED_NUMBER = 3999


def to_markdown(data: bytes, name: str) -> str:
    """Each slide is a page."""
    try:
        package, kind = prepared(data, name)
        document = anydoc.to_document(package, kind)
    except (InputError, MemoryError):
        raise
    except anydoc.ResourceLimitError as error:
        raise TooLargeError(f"{name} is too large to read: {error!s:.100}") from None
    except Exception as error:  # the zip and XML parsers share no base class of errors
        raise InputError(f"{name} is a damaged Office file or zip archive: {error!s:.100}") from None
    writer = _Writer(document.notes, is_workbook=kind == "xlsx")
    blocks = [*writer.blocks(document.blocks), *writer.notes()]
    text = "\n\n".join(blocks)
    if kind == "pptx":
        text = BETWEEN_PAGES.join(slide.strip("\n") for slide in text.removeprefix(SLIDE_START).split(SLIDE_START))
    return f"{text}\n" if text.strip() else ""


class _Writer:
    def __init__(self, notes: list[anydoc.Note], is_workbook: bool) -> None:
        self._notes = notes
        self._note_numbers = {note.id: number for number, note in enumerate(notes, 1)}
        self._is_workbook = is_workbook

    def blocks(self, blocks: Iterable[anydoc.Block] | None, depth: int = 0) -> Iterator[str]:
        for block in blocks or ():
            match block.kind:
                case "heading" if title := self._inline(block.content).strip():
                    yield markdown.heading(block.level or 1, title)
                case "paragraph" if text := self._inline(block.content).strip():
                    yield markdown.paragraph(text)
                case "list" if listed := block.list:
                    yield from self._list(listed, depth)
                case "table" if table := block.table:
                    yield from self._table(table)
                case "block_quote":
                    yield from self.blocks(block.blocks)
                case "code_block":
                    yield markdown.fenced(block.text or "")
                case "math":
                    yield f"$${equations.plain(block.text or '')}$$"

    def notes(self) -> Iterator[str]:
        for number, note in enumerate(self._notes, 1):
            yield f"[{number}] {' '.join(self.blocks(note.blocks))}"

    def _inline(self, content: Iterable[anydoc.Inline] | None) -> str:
        pieces = list[str]()
        for each in content or ():
            match each.kind:
                case "text":
                    is_struck = each.style and each.style.strike and (each.text or "").strip()
                    pieces.append(f"~~{each.text}~~" if is_struck else each.text or "")
                case "link":
                    pieces.append(self._inline(each.content))
                case "line_break":
                    pieces.append("\n")
                case "math":
                    pieces.append(f"${equations.plain(each.text or '')}$")
                case "checkbox":
                    pieces.append("[x]" if each.checked else "[ ]")
                case "note_ref" if each.note_id in self._note_numbers:
                    pieces.append(f"[{self._note_numbers[each.note_id]}]")
        return "".join(pieces).replace("\xad", "")

    def _list(self, listed: anydoc.List, depth: int) -> Iterator[str]:
        """Bullets stand on adjacent lines. A numbered item is a paragraph, since it may be a clause."""
        is_bulleted = listed.marker == "bullet"
        items = list[str]()
        for number, item in enumerate(listed.items, listed.start):
            label = "-" if is_bulleted else item.marker_label or f"{_spelled(number, listed.marker)}."
            blocks = item.blocks
            inner = list(self.blocks(blocks, depth + 1))
            own = inner.pop(0) if inner and blocks[0].kind != "list" else ""
            if blocks and blocks[0].kind == "heading" and own.startswith("#"):
                first = own.replace(" ", f" {label} ", 1)
            else:
                first = f"{'   ' * min(depth, _MAX_INDENTS)}{label} {own}"
            items += [first, *inner] if own else inner
        if items:
            yield ("\n" if is_bulleted else "\n\n").join(items)

    def _table(self, table: anydoc.Table) -> Iterator[str]:
        """A merged cell is repeated in each of its rows and columns, so that a row can be read by itself."""
        grid = table.grid
        if table.kind == "layout" or (len(grid) < 2 and not self._is_workbook):
            yield from (text for row in grid for slot in row if slot.cell for text in self.blocks(slot.cell.blocks))
            return
        rows = list[list[str]]()
        for slots in grid:
            rows.append([])
            for slot in slots:
                if cell := slot.cell:
                    rows[-1].append(" ".join(self.blocks(cell.blocks)))
                else:
                    rows[-1].append(rows[slot.origin_row or 0][slot.origin_col or 0])
        if filled := [row for row in rows if any(row)]:
            yield markdown.titled_table(filled)


def _spelled(number: int, marker: str) -> str:
    if marker == "decimal" or not 0 < number <= _MAX_SPELLED_NUMBER:
        return str(number)
    if marker.endswith("alpha"):
        repeats, letter = divmod(number - 1, 26)
        spelled = chr(ord("a") + letter) * (repeats + 1)
    else:
        spelled = ""
        for value, numeral in _NUMERALS:
            count, number = divmod(number, value)
            spelled += numeral * count
    return spelled.upper() if marker.startswith("upper") else spelled
