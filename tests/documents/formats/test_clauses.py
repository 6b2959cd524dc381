"""Numbered headings and clauses."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.documents.formats.test_outlines import outline

LICENCE = """\
Harbour Licence
===============

1. Definitions
--------------

1.1. "Berth"
    means the water beside a pontoon.

2. Duties
---------

2.1. Mooring Lines

The holder checks the lines after each storm, as is set out in Section
2.2. Nothing else is asked of the holder in the winter.

2.2. The holder pays for water and for power by the first day of every
month, and does these things:

1. reads the meter;
2. signs the book;
3. tells the office.

*****************************************
*                                       *
*  3. No Warranty                       *
*  --------------                       *
*                                       *
*  The berth may silt up.               *
*                                       *
*****************************************

4. Disputes
-----------

They go to the harbour master.

Exhibit A - Notice
------------------

Pin this to the mast.
"""

STANDARD = """\
Table of Contents

   1.  Introduction
   2.  Frames
     2.1.  Size
   3.  Errors ........................ 4

1.  Introduction

   Peers swap frames.

2.  Frames

   Each has a head.

Lamb                     Standards Track                  Page 2
\f
Memo 12                     Frames                      May 2020

2.1.  Size

   At most 9 bytes.

Padding

   It is zero.

2.1.1.  Jumbo frames

   They are rare.

3.  Errors

   Close the link.

Author's Address

   The old mill.
"""

DEED = """\
ARTICLE I

THE SALE

Section 1.01 Price. The buyer pays 900 crowns on the day on which this deed is signed.

Section 1.02 The seller keeps the boat until then.

ARTICLE II
RISK

Section 2.01 It passes with the keys.

Section 2 of the Act does not apply.
"""


def titles(text, words, name="a.txt"):
    at = text.index(words)
    return [each.title for each in outline(text, name) if each.title and each.start <= at < each.end]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        (LICENCE, "means the", ["Harbour Licence", "1. Definitions", '1.1. "Berth"']),
        (LICENCE, "Nothing else", ["Harbour Licence", "2. Duties", "2.1. Mooring Lines"]),
        (LICENCE, "tells the", ["Harbour Licence", "2. Duties", "2.2."]),
        (LICENCE, "silt", ["Harbour Licence", "3. No Warranty"]),
        (LICENCE, "harbour master", ["Harbour Licence", "4. Disputes"]),
        (LICENCE, "mast.", ["Harbour Licence", "Exhibit A - Notice"]),
        (STANDARD, "swap", ["1. Introduction"]),
        (STANDARD, "zero", ["2. Frames", "2.1. Size", "Padding"]),
        (STANDARD, "rare", ["2. Frames", "2.1. Size", "2.1.1. Jumbo frames"]),
        (STANDARD, "mill", ["Author's Address"]),
        (DEED, "crowns", ["ARTICLE I THE SALE", "Section 1.01 Price."]),
        (DEED, "boat", ["ARTICLE I THE SALE", "Section 1.02"]),
        (DEED, "the Act", ["ARTICLE II RISK", "Section 2.01"]),
        ("§ 1 Miete\nSie beträgt 9 Euro.\n\n§ 2 Tiere\nKeine Hunde.\n", "Hunde", ["§ 2 Tiere"]),
        ("1 Rent\n1.1 It is 5.\n1.2 It is due in May.\n2 Pets\n2.1 No dogs.\n", "May", ["1 Rent", "1.2"]),
        ("1. The rent is 5.\n\n2. No dogs may stay.\n\n(a) Cats may.\n\nSigned, Ola.\n", "Cats", ["2."]),
        ("1. The rent is 5.\n\n2. No dogs may stay.\n\n(a) Cats may.\n\nSigned, Ola.\n", "Ola", []),
        ("Buy these:\n1. Eggs\n2. Milk\n3. Tea\n", "Milk", []),
        ("Add these.\n\n1.1 kg of flour.\n\n1.2 kg of sugar.\n", "sugar", []),
        ("Run it.\n\n```\n1.1 Start\n\n1.2 Stop\n```\n", "Stop", []),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_text_stands_under_its_own_numbers(text, words, expected, line_end):
    found = titles(text.replace("\n", line_end), words)
    assert [title for title in found if title != "Table of Contents"] == expected


def test_a_table_of_contents_is_not_the_sections():
    numbers = [each.title.split()[0] for each in outline(STANDARD, "a.txt") if each.title[:1].isdecimal()]
    assert numbers == ["1.", "2.", "2.1.", "2.1.1.", "3."]


@pytest.mark.parametrize("name", ["a.pdf", "a.docx"])
def test_numbers_nest_headings_that_look_alike(name):
    text = "# 1 Rent\n\n# 1.1 Amount\n\nIt is 5.\n\n# Note\n\nIn cash.\n\n1.2 It is due in May.\n\n# 2 Pets\n\nNone.\n"
    assert titles(text, "cash", name) == ["1 Rent", "1.1 Amount", "Note"]
    assert titles(text, "May", name) == ["1 Rent", "1.2"]
    assert titles(text, "None", name) == ["2 Pets"]


LINES = [
    *("", "", "\f", "Text.", "Title", "---", "===", "```", "- item", "* 2. Box *", "| a | b |", "| - | - |", "A: b"),
    *("1. One", "2. Two.", "1.1 It is so.", "1.2.", "2.1 Go", "3 Three", "Article 1", "Annex B", "II. Two", '{"a": 1}'),
]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(["", "", "# ", "## ", "    "]), st.sampled_from(LINES)).map("".join)))
def test_any_mix_of_numbers_and_marks_has_a_valid_outline(lines):
    outline("\n".join(lines), "a.txt")
