from evoke_client.api.results import Recalled
from evoke_dist.cli.citations import citation_lines


def block(name, section=None, page=None, lines=(None, None)):
    return Recalled(name, "text", "hot", section, page, *lines)


def test_adjacent_places_are_merged_and_unnamed_text_is_not_cited():
    code = [block("shop.py", "pay", lines=lines) for lines in ((7, 9), (3, 6), (20, 20))]
    pages = [block("lease.pdf", "Rent", page) for page in (2, 2, 3)]
    assert citation_lines([*code, *pages, block("a.csv", lines=(4, 4)), block("b.docx"), block(None)]) == [
        "Sources:",
        "  shop.py: pay (lines 3-9, 20)",
        "  lease.pdf: Rent (pages 2-3)",
        "  a.csv (line 4)",
        "  b.docx",
    ]
    assert citation_lines([block(None, lines=(1, 2))]) == []


def test_a_blank_line_does_not_split_a_range():
    halves = [
        Recalled("a.py", text, "hot", "f", None, *lines) for text, lines in (("a\n\n  ", (1, 2)), ("b\n", (4, 5)))
    ]
    assert citation_lines(halves)[1:] == ["  a.py: f (lines 1-5)"]


def test_many_places_take_few_lines():
    assert citation_lines([block("a.pdf", f"Part {n}", n) for n in range(1, 9)])[1:] == ["  a.pdf (pages 1-8)"]
    assert citation_lines([block(f"{n}.md") for n in range(30)])[6:] == ["  and 25 more, which --json lists"]


def test_names_and_headings_cannot_control_the_terminal():
    assert citation_lines([block("a\x1b[2J\nb\x9b", "c\r\u202ed\x07")])[1:] == ["  a[2J b: c d"]
