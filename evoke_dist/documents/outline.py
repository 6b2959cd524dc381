"""A text's structure. Every format is reduced to the same thing: nested sections, each with an optional header."""

from dataclasses import dataclass

PAGE_BREAK = "\f"
BETWEEN_PAGES = f"\n{PAGE_BREAK}\n\n"


@dataclass(frozen=True, slots=True)
class Section:
    """A range of characters. The field order is part of the stored format.

    `text[start:header_end]` is the header, which is shown with any block that is recalled from the section: a heading,
    a table's first row, or a definition's signature. It may be empty.
    """

    start: int
    header_end: int
    end: int
    title: str = ""  # for citations; untitled sections do not appear in them
    whole: bool = False  # a function, row, record or utterance, which is recalled as one piece if it fits

    def shifted(self, characters: int) -> "Section":
        return Section(
            self.start + characters, self.header_end + characters, self.end + characters, self.title, self.whole
        )


@dataclass(frozen=True, slots=True)
class Outline:
    """The field names are part of the stored format."""

    sections: tuple[Section, ...] = ()  # by start, the outer one first; two sections are nested or disjoint
    first_line: int | None = 1  # the number of the text's first line; None if its lines are not the file's
    first_page: int | None = None  # None if the format has no pages; otherwise PAGE_BREAK ends each one
