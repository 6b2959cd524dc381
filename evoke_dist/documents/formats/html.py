"""Turns a web page into the text that a browser shows, with its headings, lists and tables in Markdown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from evoke_dist.documents.formats import markdown

_INVISIBLE = {"script", "style", "template", "noscript", "svg", "iframe", "datalist", "annotation", "rp"}
_HIDING_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_HEADINGS = {"title": 1, **{f"h{level}": level for level in range(1, 7)}}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "dialog", "div", "dl"),
    *("dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main", "nav", "ol"),
    *("p", "pre", "section", "summary", "table", "td", "th", "tr", "ul", *_HEADINGS),
}
_SPACED = {"button", "img", "input", "label", "option", "select"}
_SPACE = re.compile(r"[\s\x00-\x1f]+")
_MAX_DEPTH = 2048  # the parser searches the open elements at each tag
_MAX_INDENTS = 6
_MAX_SPAN = 1000


def to_markdown(page: str) -> str:
    """Returns nothing for a page that cannot be parsed."""
    from lxml import etree  # imported late, so that commands start faster

    parser = etree.HTMLParser(target=_Writer(len(page)), encoding="utf-8", huge_tree=True, no_network=True)
    try:
        data = page.encode(errors="replace")
        for start in range(0, len(data), 1 << 16):
            parser.feed(data[start : start + (1 << 16)])
        return str(parser.close())
    except (etree.LxmlError, _TooDeepError):
        return ""


class _TooDeepError(Exception):
    pass


@dataclass(slots=True)
class _Block:
    text: str
    kind: str = "paragraph"  # or "item", or "structure": a heading, a table or code


@dataclass(slots=True)
class _Cell:
    columns: int
    rows: int
    blocks: list[_Block] = field(default_factory=list)


@dataclass(slots=True)
class _Table:
    outside: list[_Block]
    rows: list[list[_Cell]] = field(default_factory=list)


class _Writer:
    """The target of lxml's parser, which ends every element that it starts."""

    def __init__(self, spare_characters: int) -> None:
        self._spare_characters = spare_characters  # for repeating merged cells, so that the output stays linear
        self._page = self._blocks = list[_Block]()
        self._pieces = list[str]()  # of the block that is being read
        self._tables = list[_Table]()
        self._lists = list[int | None]()  # the next number of each open list; None for bullets
        self._marker = ""  # of a list item that has no text yet
        self._depth = 0
        self._hidden_at: int | None = None  # the depth of the open element that hides its content
        self._verbatim_at: int | None = None  # the depth of the open heading or `pre`, which is one block

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise _TooDeepError
        if self._hidden_at is not None:
            return
        # A hidden body is waiting for a script to show it.
        if tag not in ("html", "body") and _is_hidden(tag, attributes):
            self._hidden_at = self._depth
        elif tag == "br":
            self._pieces.append("\n")
        elif tag in _SPACED or (tag in _BLOCKS and self._verbatim_at is not None):
            self._pieces.append(" " if tag in _SPACED else "\n")
        elif tag == "sup":  # otherwise a power or a footnote's number would join the number before it
            self._pieces.append("^")
        elif tag in _BLOCKS:
            self._end_paragraph()
            self._open(tag, attributes)

    def end(self, tag: str) -> None:
        depth, self._depth = self._depth, self._depth - 1
        if self._hidden_at is not None:
            self._hidden_at = None if self._hidden_at == depth else self._hidden_at
        elif self._verbatim_at == depth:
            text, self._pieces, self._verbatim_at = "".join(self._pieces), [], None
            if text.strip():
                text = markdown.fenced(text.strip("\n")) if tag == "pre" else markdown.heading(_HEADINGS[tag], text)
                self._blocks.append(_Block(text, "structure"))
        elif tag in _SPACED:
            self._pieces.append(" ")
        elif tag in _BLOCKS and self._verbatim_at is None:
            self._end_paragraph()
            if tag in ("ol", "ul") and self._lists:
                self._lists.pop()
            elif tag == "li":
                self._marker = ""
            elif tag == "table" and self._tables:
                self._end_table(self._tables.pop())

    def data(self, text: str) -> None:
        if self._hidden_at is None:
            self._pieces.append(text if self._verbatim_at is not None else _SPACE.sub(" ", text))

    def close(self) -> str:
        self._end_paragraph()
        while self._tables:
            self._end_table(self._tables.pop())
        pieces, previous = list[str](), ""
        for block in self._page:
            pieces += ("\n" if previous == block.kind == "item" else "\n\n", block.text)
            previous = block.kind
        return "".join([*pieces[1:], "\n"]).replace("\xad", "") if pieces else ""

    def _open(self, tag: str, attributes: Mapping[str, str]) -> None:
        if tag == "pre" or tag in _HEADINGS:
            self._verbatim_at = self._depth
        elif tag in ("ol", "ul"):
            self._lists.append(_number(attributes, "start") if tag == "ol" else None)
        elif tag == "li":
            self._marker = "- "
            if self._lists and (number := self._lists[-1]) is not None:
                self._marker, self._lists[-1] = f"{number}. ", number + 1
        elif tag == "table":
            self._tables.append(_Table(self._blocks))
        elif tag in ("tr", "td", "th") and self._tables:
            rows = self._tables[-1].rows
            if tag == "tr" or not rows:
                rows.append([])
            if tag != "tr":
                width, height = (min(_number(attributes, key), _MAX_SPAN) for key in ("colspan", "rowspan"))
                rows[-1].append(_Cell(width, height))
                self._blocks = rows[-1][-1].blocks

    def _end_paragraph(self) -> None:
        lines = (" ".join(line.split()) for line in "".join(self._pieces).split("\n"))
        self._pieces = []
        if text := markdown.paragraph("\n".join(filter(None, lines))):
            indent = "   " * min(len(self._lists) - bool(self._marker), _MAX_INDENTS)
            self._blocks.append(_Block(indent + self._marker + text, "item" if indent or self._marker else "paragraph"))
            self._marker = ""

    def _end_table(self, table: _Table) -> None:
        """A table that only lays out the page gives its cells' blocks in order."""
        self._blocks, rows = table.outside, [row for row in table.rows if any(cell.blocks for cell in row)]
        blocks = [block for row in rows for cell in row for block in cell.blocks]
        if len(rows) < 2 or max(map(len, rows)) < 2 or any(block.kind == "structure" for block in blocks):
            self._blocks += blocks
            return
        if len(rows[0]) == 1 and rows[0][0].rows == 1:  # a title across the columns
            self._blocks += rows.pop(0)[0].blocks
        self._blocks.append(_Block(markdown.table(self._grid(rows)), "structure"))

    def _grid(self, rows: list[list[_Cell]]) -> list[list[str]]:
        """Repeats a merged cell in each of its rows and columns, so that a row can be read by itself."""
        grid = [dict[int, str]() for _ in rows]
        for at, row in enumerate(rows):
            column = 0
            for cell in row:
                while column in grid[at]:
                    column += 1
                text = " ".join(block.text for block in cell.blocks)
                cost = (cell.rows * cell.columns - 1) * (len(text) + 3)
                height, width = (cell.rows, cell.columns) if cost <= self._spare_characters else (1, 1)
                self._spare_characters -= cost if cost <= self._spare_characters else 0
                for line in grid[at : at + height]:
                    line.update(dict.fromkeys(range(column, column + width), text))
        return [[line[column] for column in sorted(line)] for line in grid]


def _is_hidden(tag: str, attributes: Mapping[str, str]) -> bool:
    return tag in _INVISIBLE or "hidden" in attributes or bool(_HIDING_STYLE.search(_value(attributes, "style")))


def _value(attributes: Mapping[str, str], key: str) -> str:
    return attributes.get(key) or ""


def _number(attributes: Mapping[str, str], key: str) -> int:
    written = _value(attributes, key).strip()
    return max(int(written), 1) if written.isdecimal() and len(written) < 10 else 1
