"""`Session.add_file`, over HTTP to an engine in the test's own process."""

import asyncio
from pathlib import Path

import pytest

import evoke_client
from evoke_client.errors import InputError, TooLargeError
from evoke_dist.documents import bounded
from evoke_dist.sandbox import Bounds
from tests.documents.samples import pdf


@pytest.fixture
def rig(served):
    return served.rig


@pytest.fixture
def session(served, tmp_path, monkeypatch):
    (tmp_path / "here/d").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    Path("d/a.txt").write_text("The first note.")
    Path("d/b.pdf").write_bytes(pdf([(10, "The second note.")]))
    with evoke_client.connect(served.url) as client:
        yield client.session("s")


def test_a_file_is_one_source_however_its_path_is_written(session):
    added = session.add_file("d/b.pdf")
    assert session.add_file(Path("d/b.pdf").absolute()).context_tokens == added.context_tokens >= added.tokens > 0
    assert {name: file.path for name, file in session.files().items()} == {"d/b.pdf": bytes(Path("d/b.pdf").absolute())}


@pytest.mark.parametrize("name", [None, "notes"])
def test_adding_a_folder_again_makes_the_session_match_it(session, name):
    session.add_file("d", name)
    assert session.info().sources == [f"{name or 'd'}/a.txt", f"{name or 'd'}/b.pdf"]
    Path("d/a.txt").unlink()
    assert session.add_file("d", name).context_tokens == session.info().context_tokens
    assert session.info().sources == [f"{name or 'd'}/b.pdf"]


def test_a_file_that_is_added_under_two_names_is_two_sources(session, rig):
    session.add_file("d/a.txt", "old", pinned=True, priority=2)
    Path("d/a.txt").write_text("A newer note.")
    session.add_file("d/a.txt", "new")
    named = rig.session("s").inner.transcript.named
    assert {name: (each.text, each.pinned, each.priority) for name, each in named.items()} == {
        "old": ("The first note.", True, 2),
        "new": ("A newer note.", False, 1),
    }


@pytest.mark.parametrize(("path", "cause"), [("", "must name a file"), (None, "must name"), ("gone", "cannot read")])
def test_a_wrong_path_is_refused(session, path, cause):
    with pytest.raises(InputError, match=cause):
        session.add_file(path)


def test_a_link_out_of_the_folder_is_followed_only_when_asked(session):
    Path("far.txt").write_text("A far note.")
    Path("d/far.txt").symlink_to("../far.txt")
    session.add_file("d", follow_links=True)
    assert "d/far.txt" in session.info().sources
    session.add_file("d")
    assert session.info().sources == ["d/a.txt", "d/b.pdf"]


def test_a_text_whose_parsing_passes_the_bounds_is_kept_without_sections(session, rig, monkeypatch):
    text = "def pay():\n    return 1\n"
    session.add(text, "a.py")
    monkeypatch.setattr(bounded, "_bounds", lambda _: Bounds(1 << 20, 5))
    session.add(text, "b.py")
    named = rig.session("s").inner.transcript.named
    assert [each.title for each in named["a.py"].outline.sections] == ["pay"]
    assert (named["b.py"].text, named["b.py"].outline.sections) == (text, ())
    with pytest.raises(TooLargeError, match=r"reading a\.html needs more memory"):
        session.add("<p>Hello", "a.html")


def test_more_files_than_a_pool_has_threads_are_read_at_once(session, served):
    Path("old.txt").write_bytes("Das Gepäck.".encode("cp1252"))

    async def add_all():
        async with evoke_client.AsyncClient(served.url) as client, asyncio.timeout(60):
            same = await client.session("s")
            await asyncio.gather(*(same.add_file("old.txt", f"copy {n}", encoding="cp1252") for n in range(40)))

    asyncio.run(add_all())
    assert len(session.info().sources) == 40
