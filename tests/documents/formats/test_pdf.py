"""The facts in a PDF: forms, hyphens, accents, right-to-left text and tables."""

import pytest

from evoke_dist.documents.formats.pdf.writing import to_markdown
from evoke_dist.documents.outline import PAGE_BREAK
from tests.documents.samples import at, drawn, pdf

LEDGER = [["Item", "Paid out", "Paid in"], ["Paint", "61", ""], ["Quiz night", "", "61"], ["Tea", "", "7"]]
LEDGER_TEXT = (
    "| Item | Paid out | Paid in |\n| --- | --- | --- |\n| Paint | 61 |  |\n| Quiz night |  | 61 |\n| Tea |  | 7 |"
)


def read(data):
    return to_markdown(data, "a.pdf")[0].strip()


def cells(rows, top=700, indent=0):
    """Each cell as its column and its drawing. With an indent, figures do not reach under their headers."""
    return [
        (column, at(75 + 120 * column + indent * cell.isdigit(), top - 20 * row, cell))
        for row, texts in enumerate(rows)
        for column, cell in enumerate(texts)
        if cell
    ]


def by_rows(rows, **options):
    return "".join(drawing for _, drawing in cells(rows, **options))


def grid(heights, lefts):
    across = (f"{lefts[0]} {y} m {lefts[-1]} {y} l S " for y in heights)
    return "".join([*across, *(f"{x} {heights[0]} m {x} {heights[-1]} l S " for x in lefts)])


def field(kind, x, y, entries, width=100):
    return f"/FT /{kind} /T (f{x}-{y}) /Rect [{x} {y - 4} {x + width} {y + 12}] {entries}"


def test_a_forms_values_and_ticks_stand_by_their_labels():
    labels = at(72, 700, "Boat:") + at(72, 670, "Dock:") + at(90, 640, "Water") + at(190, 640, "Power")
    labels += at(72, 600, "Town") + at(300, 600, "County") + at(72, 540, "Phone:")
    widgets = [
        field("Tx", 200, 700, "/V (Arctic Tern)"),
        field("Ch", 200, 670, "/Ff 131072 /Opt [[(n) (North)] [(s) (South)]] /V (s)"),
        field("Btn", 72, 640, "/V /Off /AS /Off", 12),
        field("Btn", 172, 640, "/V /Yes /AS /Yes", 12),
        field("Tx", 72, 584, ""),
        field("Tx", 300, 584, "/V (Mayo)"),
        field("Tx", 200, 540, "/V (0123) /F 2"),
        field("Tx", 400, 300, "/V (R-9) /TU (Reference)"),
    ]
    lines = [line for line in read(drawn(labels, widgets=widgets)).split("\n") if line]
    assert lines == [
        "Boat: Arctic Tern",
        "Dock: South",
        "[ ] Water [x] Power",
        "Town: ____ County: Mayo",
        "Phone:",
        "Reference: R-9",
    ]


def test_a_grid_of_fields_is_a_table():
    values = {(72, 680): "Oars", (192, 680): "", (312, 680): "4", (72, 660): "Rope", (192, 660): "2", (312, 660): ""}
    widgets = [field("Tx", x, y, f"/V ({value})") for (x, y), value in values.items()]
    text = read(drawn(by_rows([["Item", "Lent", "Sold"]]), widgets=widgets))
    assert text == "| Item | Lent | Sold |\n| --- | --- | --- |\n| Oars | ____ | 4 |\n| Rope | 2 | ____ |"


@pytest.mark.parametrize(
    ("before", "after", "joined"),
    [
        ("TR-", "8820", "TR-8820"),
        ("1990-", "1995", "1990-1995"),
        ("Franco-", "German", "Franco-German"),
        ("NATO-", "led", "NATO-led"),
        ("long-", "range", "long-range"),
        ("up-to-", "date", "up-to-date"),
        ("pre-", "and", "pre- and"),
        ("zorp-", "blat", "zorp-blat"),
        ("mainte-", "nance", "maintenance"),
        ("thous-", "and", "thousand"),
        ("with-", "out", "without"),
        ("WAR-", "RANTY", "WARRANTY"),
        ("Verwal-", "tung", "Verwaltung"),
    ],
)
def test_a_hyphen_at_a_lines_end_stays_only_if_it_is_the_words_own(before, after, joined):
    text = read(pdf([(10, f"A zorp-blat has the {before}"), (10, f"{after} in it.")]))
    assert text == f"A zorp-blat has the {joined} in it."


def test_accents_join_their_letters_and_powers_stay_apart():
    content = at(72, 700, "Gr") + at(84.2, 700, "\xa8") + at(83.1, 700, "un `a` ") + at(120, 700, "Ecole")
    content += at(122, 702.5, "\xb4") + at(150, 700, "10") + at(161.1, 704, "3", 7)
    assert read(drawn(content)) == "Grün `a` École 10^3"


HEBREW = dict(zip("ABCDEF", "\u05d0\u05d1\u05d2\u05d3\u05d4\u05d5", strict=True))
ARABIC = {"A": "\u0633", "B": "\u0644\u0627", "C": "\u0645", "D": "\ufefb", "E": "\ufe91", "F": "\u062f"}


@pytest.mark.parametrize(
    ("letters", "from_the_left", "expected"),
    [
        (HEBREW, ".FE jet pro 40 DC BA", "AB CD jet pro 40 EF."),
        (HEBREW, "FE 1,250.50 (DC) 15% BA", "AB 15% (CD) 1,250.50 EF"),
        (HEBREW, "it says DC BA in red", "it says AB CD in red"),
        (ARABIC, "FE CBA", "ABC \u0628F"),
        (ARABIC, "CA D", "\u0644\u0627 AC"),
    ],
    ids=["latin", "numbers", "quoted", "ligature", "shaped ligature"],
)
def test_right_to_left_text_is_in_reading_order(letters, from_the_left, expected):
    assert read(drawn(at(72, 700, from_the_left), meanings=letters)) == expected.translate(str.maketrans(letters))


@pytest.mark.parametrize(
    "content",
    [
        by_rows(LEDGER),
        by_rows(LEDGER, indent=80),
        by_rows(LEDGER, indent=80) + grid([714, 694, 674, 654, 634], [70, 190, 310, 430]),
        by_rows(LEDGER) + grid([714, 694, 634], [70, 190, 310, 430]),
        "".join(drawing for _, drawing in sorted(cells(LEDGER), key=lambda cell: cell[0])),
        f"0 1 -1 0 750 0 cm {by_rows(LEDGER)}",
    ],
    ids=["plain", "figures on the right", "ruled", "ruled columns", "column by column", "turned"],
)
def test_a_tables_cells_stay_under_their_headers(content):
    assert read(drawn(content)) == LEDGER_TEXT


@pytest.mark.parametrize("rules", ["", grid([714, 694, 662, 642], [70, 190, 310, 430])], ids=["plain", "ruled"])
def test_a_wrapped_cell_is_one_cell(rules):
    content = by_rows([["Item", "Note", "Sum"], ["Paint", "two tins of", ""]]) + at(195, 668, "dark green")
    content += at(315, 680, "61") + by_rows([["Tea", "", "7"]], top=648)
    assert read(drawn(content + rules)).split("\n")[2:] == ["| Paint | two tins of dark green | 61 |", "| Tea |  | 7 |"]


@pytest.mark.parametrize("corner", ["Job", ""])
def test_cells_on_the_left_stay_under_headers_in_the_middle(corner):
    header = "".join(at(125 + 120 * column, 700, text) for column, text in enumerate([corner, "Ann", "Bob"]))
    text = read(drawn(header + by_rows([["Cook", "4", ""], ["Wash", "", "6"], ["Dry", "1", "2"]], top=680)))
    assert text.split("\n")[::3] == [f"| {corner} | Ann | Bob |", "| Wash |  | 6 |"]


def test_rows_of_words_need_no_lines_between_them():
    rows = [["Job", "Ann", "Bob"], ["Cook", "yes", ""], ["Wash", "", "yes"]]
    text = read(drawn(by_rows(rows) + grid([714, 694, 654], [70, 190, 310, 430])))
    assert text.split("\n")[2:] == ["| Cook | yes |  |", "| Wash |  | yes |"]


def test_the_values_of_a_flattened_form_follow_their_labels():
    content = by_rows([["Boat:"], ["Dock:"], ["Town:"]]) + by_rows([["", "Arctic Tern"], ["", ""], ["", "Cork"]])
    assert read(drawn(content)) == "Boat: Arctic Tern\nDock:\nTown: Cork"


def test_a_table_that_goes_on_gets_its_header_again():
    pages = read(drawn(by_rows(LEDGER), by_rows([["Fair", "", "90"], ["Gift", "", "5"], ["Sale", "", "8"]])))
    assert pages.split(PAGE_BREAK)[1].split("\n")[2:5] == [*LEDGER_TEXT.split("\n")[:2], "| Fair |  | 90 |"]


def test_columns_of_text_and_numbered_clauses_are_no_tables():
    columns = [[f"Line {number} of the {side} column goes on" for number in range(9)] for side in ("left", "right")]
    content = "".join(at(72 + 250 * x, 700 - 12 * y, columns[x][y]) for x in (0, 1) for y in range(9))
    assert read(drawn(content)) == "\n\n".join(map("\n".join, columns))
    clauses = [["1.1", "Pay in May."], ["1.2", "Keep it dry."], ["(a)", "No dogs."]]
    assert read(drawn(by_rows(clauses))) == "\n".join(map(" ".join, clauses))
