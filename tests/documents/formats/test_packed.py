"""PDFs and Office files: what is read, what is refused, and the limits."""

import subprocess
import sys

import pytest

from evoke_client.api import limits
from evoke_client.errors import InputError, TooLargeError
from evoke_dist.documents import bounded
from evoke_dist.documents.files import decode_document, local_reader
from evoke_dist.documents.formats import find_outline
from evoke_dist.documents.outline import PAGE_BREAK
from evoke_dist.jobs.file import parse_job
from evoke_dist.sandbox import Bounds
from tests.documents.samples import archive, docx, paragraph, pdf, strokes, table

FIRST = [(20, "Lease"), (14, "Rent"), (10, "The rent is 900 € a month, and is"), (10, "paid by Renée."), (10, "")]
LEASE = pdf([*FIRST, (10, "It is due on the first.")], [], [(14, "Pets"), (10, "One cat is allowed in the flat.")])
REPORT = docx(paragraph("Prices", "Heading1"), paragraph("In euros."), table(["Plan", "Price"], ["Team", "79"]))


def test_a_pdf_has_pages_headings_and_paragraphs():
    text = decode_document(LEASE, "lease.pdf")
    assert [page.strip() for page in text.split(PAGE_BREAK)] == [
        "# Lease\n\n## Rent\n\nThe rent is 900 € a month, and is\npaid by Renée.\n\nIt is due on the first.",
        "",
        "## Pets\n\nOne cat is allowed in the flat.",
    ]
    outline = find_outline(text, "LEASE.PDF")
    assert (outline.first_page, outline.first_line) == (1, None) and find_outline(text, None) == outline
    assert [section.title for section in outline.sections if section.title] == ["Lease", "Rent", "Pets"]


def test_a_word_document_has_headings_and_tables():
    text = decode_document(REPORT, "report.docx")
    assert text == "# Prices\n\nIn euros.\n\n| Plan | Price |\n| --- | --- |\n| Team | 79 |\n"
    outline = find_outline(text, "report.docx")
    assert (outline.first_page, outline.first_line, outline.sections[0].title) == (None, None, "Prices")


def test_tracked_changes_are_read_as_accepted():
    changed = (
        "<w:p><w:del><w:r><w:delText>Old.</w:delText></w:r></w:del><w:ins><w:r><w:t>New.</w:t></w:r></w:ins></w:p>"
    )
    assert decode_document(docx(changed), "a.docx") == "New.\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf(None, None), "is a scan"),
        (pdf([]), "is a PDF with no text"),
        (pdf(FIRST, locked=True), "is locked with a password"),
        (LEASE[:60], "is a PDF that is damaged"),
        (REPORT[:-30], "is a damaged Office file"),
        (docx("<w:p>"), "is a damaged Office file"),
        (archive({"notes/a.xml": "<a/>"}), "is a zip archive, but not"),
        (bounded.OLD_OFFICE_SIGNATURE + bytes(500), "is in an old Office format"),
        (bounded.OLD_OFFICE_SIGNATURE + "EncryptedPackage".encode("utf-16-le"), "is locked with a password"),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_file_and_the_cause(data, cause):
    with pytest.raises(InputError, match=f"^it {cause}"):
        decode_document(data, "it")


def test_the_limits_hold_for_what_a_file_unpacks_to(monkeypatch):
    with pytest.raises(TooLargeError, match="what it unpacks to is larger than the limit of 64 MiB"):
        decode_document(archive({"word/document.xml": bytes(65 << 20)}), "it")
    monkeypatch.setattr(limits, "TEXT_BYTES", 40)
    for data in (LEASE, REPORT):
        with pytest.raises(TooLargeError, match="the text in it is larger"):
            bounded._decode(data, "it", None)
    assert bounded._decode(pdf([(10, "Short.")]), "it", None) == ("Short.\n", None)


@pytest.mark.parametrize(
    ("data", "bounds", "cause"),
    [
        (strokes(3_000_000, 1), Bounds(128 << 20, 60), "needs more memory"),
        (strokes(100_000, 2000), Bounds(512 << 20, 0.3), "takes longer"),
        (docx(paragraph("a") * 300_000), Bounds(128 << 20, 60), "more (memory|than)"),
    ],
    ids=["huge page", "slow pages", "many paragraphs"],
)
def test_a_small_file_that_is_costly_to_read_is_refused(monkeypatch, data, bounds, cause):
    monkeypatch.setattr(bounded, "_bounds", lambda _: bounds)
    with pytest.raises(InputError, match=f"^reading it .*{cause}"):
        decode_document(data, "it")
    assert decode_document(REPORT, "it").startswith("# Prices")


def test_an_archive_that_understates_a_size_is_refused():
    data = bytearray(archive({"word/document.xml": "x" * 100_000}))
    size_at = data.rindex(b"PK\x01\x02") + 24
    data[size_at : size_at + 4] = (100).to_bytes(4, "little")
    with pytest.raises(InputError, match="damaged"):
        decode_document(bytes(data), "it")


def test_folders_and_jobs_read_them_and_note_what_is_left_out(tmp_path):
    for name, data in {"a.pdf": pdf(FIRST, None), "b.docx": REPORT, "c.pdf": pdf(None)}.items():
        (tmp_path / name).write_bytes(data)
    job = parse_job('{"documents": "."}', tmp_path, local_reader((notes := []).append))
    assert [(each.name, each.text.split("\n")[0]) for each in job["documents"]] == [
        ("a.pdf", "# Lease"),
        ("b.docx", "# Prices"),
    ]
    assert "c.pdf is a scan" in notes[0] and notes[1].startswith("Left out the pages that are scans")


def test_the_command_line_starts_without_the_readers_libraries():
    check = (
        "import sys, evoke_dist.cli.main; assert not {'lxml', 'anydoc', 'pypdfium2', 'tree_sitter'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
