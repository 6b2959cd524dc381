"""Finds the lines of a text that begin a numbered clause or section, such as `3.1.`, `Article IV` or `§ 7`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from evoke_dist.documents.outline import PAGE_BREAK

ANNEX = "annex"
DECIMAL = "decimal"

_ANNEXES = "Annex|Annexe|Anexo|Anhang|Anlage|Allegato|Appendix|Attachment|Bijlage|Exhibit|Schedule"
_DIVISIONS = (
    "Abschnitt|Art\\.|Article|Articolo|Artigo|Artikel|Artículo|Capitolo|Capítulo|Chapitre|Chapter|Clause|Cláusula"
    "|Kapitel|Part|Partie|Rule|Sec\\.|Section|Teil|Title|Titre|Глава|Статья|§"
)
_ROMAN = "(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})"
_DOTTED = r"(?:\d{1,3}|[A-Z](?=\.\d))(?:\.\d{1,3}){0,6}"
_LABEL = re.compile(
    rf"(?:(?P<annex>(?i:{_ANNEXES}))\s+(?:{_DOTTED}|{_ROMAN}|[A-Z])\b[.:]?"
    rf"|(?P<division>(?i:{_DIVISIONS}))\s*(?:(?P<part>{_DOTTED})[a-z]?|{_ROMAN}|[A-Z])\b[.:]?"
    rf"|(?P<number>{_DOTTED})(?P<mark>[.)]?)"
    rf"|(?P<roman>{_ROMAN})\.)"
    r"(?:\s+|$)"
    r"|第\s?[\d一二三四五六七八九十百零]{1,6}\s?(?P<counter>[章节節条條])(?:\s+|$)"
)
_FIRST_LETTER = re.compile(r"[\W_]{0,4}([^\W\d_])")
_LONG_WORD = re.compile(r"[^\W\d_]{5,}")
_RUN_IN_TITLE = re.compile(r"[^.:;,]{2,60}[.:](?=\s)")
_ENDS_CLAUSE = re.compile(r"""(?:[.:;!?\u3002\uff1b\uff1a]["'\u201d\u2019)\]]*|[;,] \w{1,6})$""")
_PAGE_REFERENCE = re.compile(r"(?:(?:\. ?){3}|\u2026|\t)\s*\d{1,4}(?: \|)?$")
_UNDERLINES = {"=": 1, "-": 2}  # the levels that Markdown gives them
_MAX_TITLE_CHARACTERS = 120
_MAX_UNWRAPPED_CHARACTERS = 60  # a longer line with text right below it may just have been wrapped
_SHORT_LINE_CHARACTERS = 40
_MIN_CONTENTS_ENTRIES = 3


@dataclass(frozen=True, slots=True)
class Clause:
    """A line that looks like the start of a clause. Whether it is one also depends on the numbers around it."""

    line: int
    kind: str  # DECIMAL, ANNEX, or the word before the number
    number: tuple[int, ...]  # of a decimal clause
    mark: str  # the full stop or bracket after a number
    title: str  # its number, and its title if it has one
    title_lines: int  # how many lines hold only its title; 0 if its text begins beside the number
    is_bare: bool  # its line has nothing but its number, so its title may stand below
    header_columns: int  # how much of the first line is number and title
    level: int | None  # as a Markdown heading
    indent: int
    follows_gap: bool


def find_clauses(lines: Sequence[str], levels: Mapping[int, int]) -> list[Clause]:
    """`levels` has the lines that are Markdown headings, whose marks have been removed."""
    found = list[Clause]()
    for at, line in enumerate(lines):
        label = _LABEL.match(line, len(line) - len(line.lstrip()))
        if not label or _ends_in_page_number(lines, at, label):
            continue
        follows_clause = bool(found) and found[-1].line == at - 1
        if at in levels or follows_clause or not _is_wrapped(lines, at):
            found += _clause(lines, at, label, levels.get(at))
    return _without_contents(found, lines)


def _clause(lines: Sequence[str], at: int, label: re.Match[str], level: int | None) -> Iterator[Clause]:
    """Yields nothing for a number that only begins a sentence, as in "1.5 litres" or "Section 2 applies"."""
    rest = lines[at][label.end() :].rstrip()
    letter = _FIRST_LETTER.match(rest)
    is_listed = bool(label["mark"])
    if level is None and not is_listed and (letter[1].islower() if letter else rest or label["number"]):
        return
    title_lines = 1 if level else _title_lines(lines, at, rest)
    kind, number = _numbering(label)
    needs_title = label["annex"] or label["roman"] or (label["number"] and len(number) == 1 and not is_listed)
    if needs_title and not title_lines:
        return
    header_columns = len(label[0].rstrip()) + label.start()
    if title_lines:
        header_columns = len(lines[at])
    elif (run_in := _RUN_IN_TITLE.match(rest)) and _is_title_case(run_in[0]):
        header_columns = label.end() + run_in.end()
    title = " ".join([lines[at][:header_columns], *lines[at + 1 : at + title_lines]])
    underline = _underline(lines, at + title_lines) if title_lines else None
    yield Clause(
        line=at,
        kind=kind,
        number=number,
        mark=label["mark"] or "",
        title=" ".join(title.split()),
        title_lines=title_lines + bool(underline),
        is_bare=not rest and title_lines == 1,
        header_columns=header_columns,
        level=level or underline,
        indent=label.start(),
        follows_gap=not at or not lines[at - 1].strip(),
    )


def _numbering(label: re.Match[str]) -> tuple[str, tuple[int, ...]]:
    """`Section 2.01` is numbered like `2.1`. The letter of `A.1` counts as a number beyond all others."""
    digits = label["number"] or label["part"] or ""
    if label["number"] or "." in digits:
        return DECIMAL, tuple(int(each) if each.isdecimal() else 1000 + ord(each) for each in digits.split("."))
    if label["annex"]:
        return ANNEX, ()
    return (label["division"] or label["counter"] or "roman").casefold(), ()


def _ends_in_page_number(lines: Sequence[str], at: int, label: re.Match[str]) -> bool:
    """As a line of a table of contents does, or the line at the top of a page."""
    rest = lines[at][label.end() :].rstrip()[-40:]
    is_top = any(PAGE_BREAK in line for line in lines[max(at - 2, 0) : at])
    return bool(_PAGE_REFERENCE.search(rest)) or (is_top and not label["number"] and rest[-1:].isdecimal())


def _is_wrapped(lines: Sequence[str], at: int) -> bool:
    """Whether the line goes on with a sentence of the line above, as a reference to another clause may."""
    above = lines[at - 1].strip() if at else ""
    return len(above) > _SHORT_LINE_CHARACTERS and not _ENDS_CLAUSE.search(above[-12:]) and above[-1] not in _UNDERLINES


def _title_lines(lines: Sequence[str], at: int, rest: str) -> int:
    below, further = (*(line.strip() for line in lines[at + 1 : at + 3]), "", "")[:2]
    if not below or _underline(lines, at + 1) or _LABEL.match(below):
        return int(_is_title(rest))
    if not rest and _is_title_case(below) and len(below) <= _MAX_UNWRAPPED_CHARACTERS:
        return 2
    if len(lines[at].rstrip()) <= _MAX_UNWRAPPED_CHARACTERS:
        return int(_is_title(rest) and (not below[0].islower() or _is_title_case(rest)))
    both = f"{rest} {below}"
    return 2 if not further and _is_title(both) and _is_title_case(both) else 0


def _is_title(words: str) -> bool:
    if len(words) > _MAX_TITLE_CHARACTERS or words.endswith((",", ";", "\u3002")):
        return False
    if words.endswith((".", ":")):
        return _is_title_case(words)
    return not _ENDS_CLAUSE.search(words[-12:]) or words.endswith("?")


def _is_title_case(words: str) -> bool:
    long_words = _LONG_WORD.findall(words)
    if not long_words:
        return words.istitle() or words.isupper()
    capitals = sum(word[0].isupper() for word in long_words)
    return capitals == len(long_words) and 2 * sum(word[0].islower() for word in words.split()) <= len(words.split())


def _underline(lines: Sequence[str], at: int) -> int | None:
    marks = lines[at].strip() if at < len(lines) else ""
    return _UNDERLINES.get(marks[0]) if len(marks) > 2 and not marks.strip(marks[0]) else None


def _without_contents(clauses: Sequence[Clause], lines: Sequence[str]) -> list[Clause]:
    """A table of contents is a stretch of titles that have no text between them, and that all come again."""
    last_lines = {_name(clause): clause.line for clause in clauses}
    stretches = list[list[Clause]]()
    for clause in clauses:
        if not clause.title_lines or last_lines[_name(clause)] == clause.line:
            continue
        if stretches and not any(lines[at].strip() for at in range(stretches[-1][-1].line + 1, clause.line)):
            stretches[-1].append(clause)
        else:
            stretches.append([clause])
    entries = {clause.line for stretch in stretches if len(stretch) >= _MIN_CONTENTS_ENTRIES for clause in stretch}
    return [clause for clause in clauses if clause.line not in entries]


def _name(clause: Clause) -> tuple[str, ...]:
    """Its number and its first word, which are the same in a table of contents."""
    return tuple(word.strip(".:") for word in clause.title.casefold().split()[:2])
