"""The facts in Word documents, workbooks, slides and notebooks."""

import json

import pytest

from evoke_dist.documents.files import decode_document
from evoke_dist.documents.formats import find_outline, visible_text
from evoke_dist.documents.formats.office import equations
from evoke_dist.documents.outline import PAGE_BREAK
from tests.documents.formats.test_clauses import titles
from tests.documents.samples import docx, paragraph, pptx, xlsx


def test_equations_and_powers_reach_the_text():
    def run(text):
        return f"<m:r><m:t>{text}</m:t></m:r>"

    fraction = f"<m:f><m:num>{run('90')}</m:num><m:den>{run('k-2')}</m:den></m:f>"
    raised = '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>1</w:t></w:r>'
    content = f"<m:oMath>{run('v&gt;')}{fraction}</m:oMath><w:r><w:t>, or 10</w:t></w:r>{raised}{raised}"
    assert decode_document(docx(f"<w:p>{content}</w:p>"), "a.docx") == "$v>90/(k-2)$, or 10^11\n"


@pytest.mark.parametrize(
    ("latex", "plain"),
    [
        (r"\frac{1}{2}x", "(1/2)x"),
        (r"y\mathrm{=}\frac{\frac{a}{b}}{2c^{2}}+1", "y = (a/b)/(2c^{2})+1"),
        (r"3\frac{1}{2}", "3(1/2)"),
    ],
)
def test_a_fraction_gets_the_brackets_that_it_needs(latex, plain):
    assert equations.plain(latex) == plain


def test_clauses_have_the_numbers_that_word_shows():
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{shown}"/></w:lvl>'
        for level, (kind, shown) in enumerate([("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)")])
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'

    def clause(level, text):
        number = f'<w:pPr><w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr></w:pPr>'
        return paragraph(text).replace("<w:p>", f"<w:p>{number}")

    blocks = [clause(0, "Hire"), clause(1, "It is paid weekly."), paragraph("See the list."), clause(0, "Care")]
    blocks += [clause(1, "Oil the chain."), clause(1, "We replace these:"), clause(2, "tyres;"), clause(2, "brakes.")]
    text = decode_document(docx(*blocks, numbering=numbering), "a.docx")
    labels = [line.split()[0] for line in text.split("\n\n")]
    assert labels == ["1.", "1.1", "See", "2.", "2.1", "2.2", "(i)", "(ii)"]
    assert titles(text, "brakes", "a.docx") == ["2. Care", "2.2"]


def test_a_workbook_has_a_table_for_each_sheet_with_values_as_they_are_shown():
    def words(row, *texts):
        cells = (f'<c r="{"ABCD"[at]}{row}" t="str"><v>{text}</v></c>' for at, text in enumerate(texts))
        return f'<row r="{row}">{"".join(cells)}</row>'

    rows = words(1, "Sales in May") + words(3, "Day", "Units", "Rate", "Sum")
    rows += '<row r="4"><c r="A4" s="1"><v>45413</v></c><c r="C4" s="2"><v>0.15</v></c>'
    rows += '<c r="D4"><f>2*3</f><v>6</v></c></row>'
    rows += '<row r="5" hidden="1"><c r="B5"><v>7</v></c><c r="D5"><f>B5*2</f><v/></c></row>'
    assert decode_document(xlsx(Sales=rows, Staff=words(1, "Name") + words(2, "Ola")), "a.xlsx") == (
        "## Sales\n\nSales in May\n\n| Day | Units | Rate | Sum |\n| --- | --- | --- | --- |\n"
        "| 2024-05-01 |  | 15% | 6 |\n|  | 7 |  | =B5*2 |\n\n## Staff\n\n| Name |\n| --- |\n| Ola |\n"
    )


def test_each_slide_is_a_page():
    text = decode_document(pptx(("", ""), ("Plan", "Buy rope."), ("", "No title.")), "a.pptx")
    assert [page.strip() for page in text.split(PAGE_BREAK)] == ["", "## Plan\n\nBuy rope.", "No title."]
    assert find_outline(text, "a.pptx").first_page == 1


def test_a_notebook_gives_its_text_its_code_and_what_that_printed():
    table = "<table><tr><th>a<th>b<tr><td><td>2</table>"
    outputs = [
        {"output_type": "stream", "text": ["4", "2\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA"}},
        {"output_type": "execute_result", "data": {"text/plain": "a ...", "text/html": [table]}},
        {"output_type": "error", "ename": "KeyError", "evalue": "7", "traceback": ["\x1b[31mKeyError\x1b[0m: 7"]},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Tides\n", "![](data:image/png;base64,AAAA)"]},
        {"cell_type": "code", "source": "# no heading\nrun()", "outputs": outputs},
    ]
    text = visible_text(json.dumps({"cells": cells, "nbformat": 4}), "a.ipynb")
    assert text == (
        "# Tides\n![]()\n\n```\n# no heading\nrun()\n```\n\nOutput:\n\n```\n42\n```\n\n"
        "Output:\n\n| a | b |\n| --- | --- |\n|  | 2 |\n\nOutput:\n\n```\nKeyError: 7\n```\n"
    )
    assert titles(text, "KeyError", "a.ipynb") == ["Tides"]
    assert visible_text('{"cells": [1]}', "a.ipynb") == '{"cells": [1]}'
