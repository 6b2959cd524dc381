"""The command line, run as users run it."""

import json
import os
import signal
import socket
import subprocess
import time

import psutil
import pytest

from tests import tiny
from tests.command import EVOKE, evoke

QUESTION = "What is the zebra keeper's code?"


@pytest.fixture(autouse=True)
def workplace(tmp_path, tiny_model, tiny_embedder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MODEL": tiny_model, "EMBEDDER": tiny_embedder, "DATA_DIR": "data"}.items():
        monkeypatch.setenv(f"EVOKE_{name}", value)
    (tmp_path / "notes.md").write_text(tiny.with_fact(3000, "The zebra keeper's code is 4711."))
    (tmp_path / "empty.txt").touch()


def interrupted(*arguments, once_it_answers, stdin=None):
    """Presses Ctrl-C in an `evoke ask`, checks that it leaves no process behind, and returns its standard error."""
    command = [*EVOKE, "ask", *arguments, *["-q", "Go on."] * 500]
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL), **pipes
    ) as run:
        if once_it_answers:
            run.stdout.read(1)
        while len(started := run.children(recursive=True)) < 3:
            assert run.poll() is None
            time.sleep(0.02)
        os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        errors = run.communicate(timeout=60)[1].decode()
    assert run.returncode == 130
    assert "Traceback" not in errors
    assert not [process for process in started if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    return errors


def test_ask_prints_json_chat_resumes_the_session_from_disk_and_ctrl_c_ends_an_answer():
    done = evoke(
        "ask", "notes.md", "-q", QUESTION, "-q", "Why?", "--session", "s", "--budget", "400", "--json", "--no-remember"
    )
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["question"], second["question"]) == (QUESTION, "Why?")
    assert first["context_tokens"] == second["context_tokens"] > 2500
    assert first["prefilled_tokens"] < 60 < first["restored_tokens"] + first["peak_hot_tokens"]
    assert first["peak_hot_tokens"] <= 400
    assert first["generated_tokens"] > 0 < first["first_token_seconds"]
    assert [(b["name"], b["tier"]) for b in first["recalled"] if "4711" in b["text"]] == [("notes.md", "warm")]
    assert "kernels: native" in done.stderr and "The session 's' is new" in done.stderr

    done = evoke(
        "chat", "--session", "s", "--max-tokens", "256", typed=f"{QUESTION}\n/add gone.txt\n/remove ./notes.md\n"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == first["answer"].split()
    assert "cold" in done.stderr
    assert first["finish_reason"] == "length" and "cut after 256 tokens: raise --max-tokens" in done.stderr
    assert "cannot read gone.txt" in done.stderr
    assert "is new" not in done.stderr and "no source named" not in done.stderr

    # This also checks Ctrl-C in mid-answer, which would otherwise need a start of its own.
    with subprocess.Popen(["echo", "Piped."], stdout=subprocess.PIPE) as echo:
        errors = interrupted("-", "--session", "s", "--dtype", "float16", once_it_answers=True, stdin=echo.stdout)
    assert "stored with another model, dtype or codec" in errors and "Read standard input" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.txt"], "cannot read gone.txt: No such file"),
        (["empty.txt"], "empty.txt is empty"),
        (["notes.md", "--encoding", "klingon"], "unknown encoding 'klingon'"),
        (["notes.md", "--ttl-seconds", "60"], "--ttl-seconds needs --session"),
        (["notes.md", "--policy", "lru"], "unknown policy 'lru': choose from evoke"),
        (["notes.md", "--model", "nobody/nothing"], "unknown model 'nobody/nothing'"),
    ],
)
def test_a_mistake_gets_one_clear_line(arguments, message):
    done = evoke("ask", *arguments, "-q", "Why?")
    assert (done.returncode != 0, done.stdout) == (True, "")
    (line,) = done.stderr.splitlines()
    assert message in line


def test_ctrl_c_while_it_starts_leaves_no_process_behind():
    interrupted("notes.md", once_it_answers=False)


@pytest.mark.parametrize("listens", [False, True])
def test_inspect_says_so_when_no_server_is_there_or_one_never_answers(listens):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        if listens:
            taken.listen()
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"no EVOKE answers at {address}" in evoke("inspect", "sessions", "--address", address, status=1).stderr
