"""Reading folders, and keeping a session in step with them."""

import os
import shutil
from pathlib import Path

import pytest

from evoke_client.api import calls
from evoke_client.errors import InputError
from evoke_client.files.sync import source_name
from evoke_dist.cli.conversation import note_if_new, sync_files
from evoke_dist.documents.files import local_reader


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(path, **options):
    contents = local_reader((notes := []).append, **options).read(Path(path))
    return [str(each) for each in contents.texts], "\n".join(notes)


def sync(session, *paths, **options):
    sync_files(session, [(local_reader(print, **options).read(Path(path)), False) for path in paths])
    return {name: message.text for name, message in session.inner.transcript.named.items()}


def test_a_folder_gives_its_text_files_in_order_and_names_what_it_skips():
    write({"d/b.md": "B", "d/a/c.txt": "C", "d/.env": "X", "d/scan.pdf": "%PDF-1.7", "d/a/empty": ""})
    write({f"d/z/{number}.bin": bytes(range(256)) for number in range(100)})
    os.mkfifo("d/pipe")
    names, notes = read("d")
    assert names == ["d/b.md", "d/a/c.txt"] and len(notes.splitlines()) < 10
    for note in ("d/scan.pdf is a PDF", "empty: d/a/empty", "hidden: d/.env", "regular file: d/pipe", "and 91 more"):
        assert note in notes


def test_links_are_followed_once_and_loops_end():
    write({"d/z.txt": "Z", "far/x.txt": "X", "outside.txt": "O"})
    for link, target in {"d/a": "z.txt", "d/far": "../far", "far/back": "../d", "d/up": "..", "d/self": "self"}.items():
        os.symlink(target, link)
    names, notes = read("d", follow_links=True)
    assert names == ["d/z.txt", "d/far/x.txt"]
    assert all(link in notes for link in ("d/a", "d/far/back", "d/up", "cannot read d/self"))


def test_no_link_is_followed_out_of_the_folder_or_to_what_is_skipped():
    write({"d/a.txt": "A", "d/.git/config": "S", "d/.gitignore": "*.log", "d/x.log": "S", "d/app.env": "S"})
    write({"far/x.txt": "X", "d2/y.txt": "Y", "home/.netrc": "S", "home/.aws/login": "S", "home/prod.env": "S"})
    outside = {"d/far": "../far", "d/sibling": "../d2/y.txt"}
    secret = {"d/netrc": "../home/.netrc", "d/login": "../home/.aws/login", "d/prod": "../home/prod.env"}
    skipped = {"d/config": ".git/config", "d/git": ".git", "d/log": "x.log", "d/app": "app.env"}
    for link, target in (outside | secret | skipped).items():
        os.symlink(target, link)
    names, notes = read("d")
    assert names == ["d/a.txt"]
    noted = {line.rpartition(": ")[0]: set(line.rpartition(": ")[2].split(", ")) for line in notes.splitlines()}
    assert noted["Skipped as a link that leaves the folder (--follow-links reads them)"] == {*outside, *secret}
    assert noted["Skipped as a link to something that is hidden, ignored or secret"] == {*skipped}
    assert sorted(read("d", follow_links=True)[0]) == ["d/a.txt", "d/far/x.txt", "d/sibling"]
    assert read("d/netrc")[0] == ["d/netrc"] and read("d/far")[0] == ["d/far/x.txt"]


def test_private_keys_and_env_files_are_read_only_if_they_are_named():
    def armoured(kind, line_end="\n"):
        return line_end.join([f"-----BEGIN {kind}-----", "Qk9HVVM" * 9, f"-----END {kind}-----"])

    secrets = {
        "d/account.json": '{"private_key": "' + armoured("PRIVATE KEY", "\\n") + '"}',
        "d/id_ed25519": armoured("OPENSSH PRIVATE KEY"),
        "d/prod.ENV": "TOKEN=1",
        "d/tls.txt": armoured("RSA PRIVATE KEY", "\r\n").encode("utf-16"),
    }
    others = {"d/cert.pem": armoured("CERTIFICATE"), "d/check.py": "'-----BEGIN PRIVATE KEY-----'", "d/env.py": "A=1"}
    write(secrets | others)
    names, notes = read("d")
    assert names == list(others) and all(name in notes for name in secrets)
    assert all(read(name)[0] == [name] for name in secrets)


def test_gitignore_files_are_followed_as_git_follows_them():
    write(
        {"r/.git/HEAD": "x", "r/.gitignore": "\ufeffvendor/\r\n*.log\r\n/top.txt\r\n[z-a]\r\n!\r\nout/**\r\n!out/kept"}
    )
    write({"r/src/.gitignore": "!kept.log", "r/docs/.gitignore": "*\n!*/\n!*.md"})
    kept = ["r/docs/deep/a.md", "r/out/kept", "r/src/kept.log", "r/src/top.txt", "r/src/vendor"]
    ignored = ["r/top.txt", "r/vendor/x/a.js", "r/src/a.log", "r/docs/deep/a.py", "r/out/a"]
    write(dict.fromkeys(kept + ignored, "text"))
    names, notes = read("r")
    assert names == kept and "r/vendor" in notes and "r/vendor/x" not in notes
    assert read("r/src")[0] == kept[2:]
    assert read("r/vendor")[0] == ["r/vendor/x/a.js"]
    assert sorted(read("r", gitignore=False)[0]) == sorted(kept + ignored)


def test_reading_a_folder_again_makes_the_session_match_it(start, capsys):
    write({f"d/{name}": name for name in ("same", "changed", "deleted", "emptied", "damaged", "ignored", "sub/gone")})
    write({"d/.named": "named", "d/.own/x": "x", "d2/other": "other", "mount/linked": "linked"})
    os.symlink("../mount", "d/link")
    session = start().session()
    session.add("An idea.", "d/idea")
    sync(session, "d/.named", "d", "d/.own", "d2", "d/sub", follow_links=True)
    write({"d/changed": "newer", "d/emptied": "", "d/damaged": "a\0b", "d/new": "new", "d/.gitignore": "ignored"})
    for name in ("d/deleted", "d/sub/gone", "d2/other"):
        os.remove(name)
    os.rename("mount", "unmounted")
    session = start().session()
    held = sync(session, Path("d").absolute())
    assert held.pop(str(Path("d/new").absolute())) == "new"
    assert held == {"d/changed": "newer", "d/idea": "An idea."} | {
        name: name.split("/")[-1].lstrip(".")
        for name in ("d/same", "d/damaged", "d/.named", "d/.own/x", "d2/other", "d/link/linked")
    }
    assert "1 new, 1 changed, 1 unchanged, 4 removed (d/deleted, " in capsys.readouterr().err
    assert "d2/other" not in sync(session, "d2")
    with pytest.raises(InputError, match="has no text files"):
        sync(session, "d2")


def test_one_file_is_one_source_and_every_typed_name_selects_it(rig):
    write({"d/a.txt": "A", "d/b.txt": "B"})
    os.symlink("d", "link")
    session, typed = rig.session(), ["d/a.txt", str(Path("d/a.txt").absolute()), "d/../d/a.txt", "link/a.txt"]
    sync_files(session, [(local_reader(print).read(Path(path)), path == typed[0]) for path in (*typed[:2], "d")])
    assert [message.name for message in session.inner.transcript.pinned] == ["d/a.txt"]
    assert list(sync(session, typed[2], "link")) == ["d/b.txt", "d/a.txt"]
    session.release()
    for name in typed:
        session.call(calls.Recall, name)
        session.ask("What?", sources=(name,))
    session.add("From a program.", typed[1])
    assert session.info().sources == ["d/b.txt", "d/a.txt"]
    session.remove(typed[3])
    assert list(session.files()) == ["d/b.txt"]


def test_the_same_relative_path_in_another_directory_is_another_source_unless_it_moved(rig):
    write({"one/d/a": "A1", "one/d/b": "B1", "two/d/a": "A2"})
    session, second = rig.session(), str(Path("two/d/a").absolute())
    os.chdir("one")
    sync(session, "d")
    os.chdir("../two")
    assert sync(session, "d") == sync(session, "d") == {"d/a": "A1", "d/b": "B1", second: "A2"}
    assert source_name("d/a", session.files()) == second
    shutil.move("../one", "../moved")
    os.chdir("../moved")
    assert sync(session, "d") == {"d/a": "A1", "d/b": "B1", second: "A2"}
    assert source_name("d/a", session.files()) == "d/a"


def test_names_that_are_not_utf8_stay_apart(rig):
    write({os.fsdecode(b"d/caf\xe9"): "1", os.fsdecode(b"d/caf\xe8"): "2", "d/caf\\xe9": "3"})
    session = rig.session()
    session.add("1", "d/caf\ufffd")
    assert sorted(sync(session, "d").values()) == sorted(sync(session, "d").values()) == ["1", "2", "3"]


@pytest.mark.parametrize(("directory", "typed"), [(".", "d"), (".", "d/../d"), ("d", ".")])
def test_sources_stored_with_only_a_typed_name_are_not_duplicated_or_lost(rig, directory, typed):
    write({"d/a": "A", "d/b": "B"})
    session, absolute = rig.session(), str(Path("d/a").absolute())
    for name, text in {"d/a": "A", absolute: "A", "d/b": "B", "d/elsewhere": "E"}.items():
        session.add(text, name)
    os.chdir(directory)
    assert sorted(sync(session, typed).values()) == ["A", "B", "E"]
    session.ask("What?", sources=("d/a", absolute, "d/b"))
    os.remove(f"{typed}/b")
    assert sorted(sync(session, typed).values()) == ["A", "E"]


def test_a_new_session_is_announced_with_the_nearest_stored_name(capsys):
    note_if_new("review", ["review"])
    note_if_new("reveiw", ["other", "review"])
    assert capsys.readouterr().err == "The session 'reveiw' is new. A stored one is named 'review'.\n"
