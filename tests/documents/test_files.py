import pytest

from evoke_client.errors import InputError
from evoke_client.files.encodings import check_encoding
from evoke_client.files.reading import read_text

TEXT = "The café\u2019s bill was 12 €.\n\nDéjà vu, but paid.\n"


@pytest.fixture
def read(tmp_path):
    def read(data, encoding=None):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", encoding=encoding, on_note=(notes := []).append), "".join(notes)

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_files_read_the_same_however_they_were_saved(read, encoding, line_end):
    text, note = read(TEXT.replace("\n", line_end).encode(encoding))
    assert (text, "a guess" in note) == (TEXT, encoding in ("utf-16-le", "utf-16-be", "cp1252"))


@pytest.mark.parametrize(
    "frame", ["The parcel goes to %s.", '{"questions": ["%s"], "budget": 512}', "x = 1\n" * 50_000 + "%s"], ids=range(3)
)
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gb18030", "上海的仓库"),
        ("big5", "台北的倉庫"),
        ("shift_jis", "大阪の倉庫"),
        ("iso2022_jp", "大阪の倉庫"),
        ("euc_kr", "서울 창고"),
        ("cp1251", "Новосибирск"),
        ("cp1250", "Wrocławia i Gdańska"),
        ("cp1253", "Θεσσαλονίκη"),
        ("cp1252", "München für £5"),
    ],
)
def test_a_few_words_in_a_legacy_encoding_are_read_right_and_the_guess_is_named(read, encoding, words, frame):
    text, note = read((frame % words).encode(encoding))
    assert text == frame % words and "which is a guess (--encoding" in note


def test_a_given_encoding_is_used_except_on_unicode(read):
    assert read("Grüße".encode("mac_roman"), "mac_roman") == ("Grüße", "")
    assert read("Grüße".encode("utf-16"), "cp1251") == ("Grüße", "")
    assert read(b"Plain", "utf-16") == ("Plain", "")
    text, note = read("Grüße".encode(), "cp1251")
    assert text == "Grüße" and "UTF-8, not cp1251" in note
    with pytest.raises(InputError, match="not valid utf-8 on line 2"):
        read("Hi\nGrüße".encode("cp1252"), "utf-8")


@pytest.mark.parametrize("text", ['<meta charset="koi8-r">é', "\x1b[1mbold\x1b(B\x1b[m", "a+AOk-b ~{<:~}"])
def test_valid_utf8_is_never_guessed_at(read, text):
    assert read(text.encode()) == (text, "")


@pytest.mark.parametrize("name", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_named(name):
    with pytest.raises(InputError, match=f"unknown encoding '{name}'"):
        check_encoding(name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"%PDF-1.7", "is a PDF"),
        (bytes(range(256)) * 4, "not a text file"),
        (b"First line.\nSecond\0 line.", "a NUL character on line 2"),
        ("Zürich, Genève, Łódź.\n東京".encode()[:-1], "not valid utf-8 on line 2"),
    ],
)
def test_what_is_not_text_is_refused_by_name(read, content, message):
    with pytest.raises(InputError, match=f"file .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("head", "encoding", "words"),
    [
        ('<meta charset="iso-8859-15">', "iso8859-15", "9 \u20ac, c\u0153ur"),
        ("<!-- <meta charset=koi8-r> --><META CHARSET=latin1>", "cp1252", "\u201cd\u00e9j\u00e0\u201d"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=windows-1257">', "cp1257", "R\u012bga"),
        ("<?xml version='1.0' encoding='ISO-8859-7'?>", "iso8859-7", "\u03bd\u03b1\u03b9"),
        ('<meta charset="iso-8859-1">', "utf-8", "Z\u00fcrich"),
    ],
)
def test_a_page_is_read_in_the_encoding_that_it_declares(tmp_path, head, encoding, words):
    (path := tmp_path / "page").write_bytes(f"{head}<p>{words}".encode(encoding))
    assert read_text(path, on_note=pytest.fail) == f"{head}<p>{words}"


def test_a_wrong_declaration_gives_way_to_a_guess_or_to_the_encoding_that_is_named(tmp_path):
    page = '<meta charset="utf-8"><p>Gr\u00fc\u00dfe aus K\u00f6ln und M\u00fcnchen'
    (path := tmp_path / "a.html").write_bytes(page.encode("cp1252"))
    assert read_text(path, on_note=(notes := []).append) == page and "guess" in notes[0]
    path.write_bytes((page := page.replace("utf-8", "koi8-r")).encode("cp1252"))
    assert read_text(path, encoding="cp1252") == page
