import pytest

from evoke_dist.documents.files import check_encoding, read_text
from evoke_dist.errors import InputError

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
