"""One `evoke serve` with TLS and keys, under a memory cap: commands that attach to it, and requests past the limits."""

import http.client
import json
import resource
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import evoke_dist
from evoke_client.api import limits
from tests import tiny
from tests.command import EVOKE, evoke, serving
from tests.operations.site import FACT, KEYS, QUESTION, fetch, printed, write_keys
from tests.rig import until

SPARE_BYTES = 1 << 30  # that each actor may take beyond what it has at rest


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model, tiny_embedder):
    folder = tmp_path_factory.mktemp("served")
    names = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(
        f"openssl req -x509 -newkey rsa:2048 -nodes {names}".split(), cwd=folder, check=True, capture_output=True
    )
    flags = ["--keys-file", write_keys(folder), "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVOKE_EMBEDDER", tiny_embedder)
        with serving("--port", 0, "--grpc-port", 0, "--model", tiny_model, "--data-dir", folder / "data", *flags) as it:
            it.folder, it.trust = folder, ssl.create_default_context(cafile=folder / "cert.pem")
            it.actors = [
                p for p in psutil.Process(it.pid).children(True) if p.name().startswith(("ray::Http", "ray::Engine"))
            ]
            assert len(it.actors) == 2
            for actor in it.actors:
                actor.rlimit(resource.RLIMIT_DATA, (actor.memory_info().data + SPARE_BYTES,) * 2)
            yield it
            assert all(actor.is_running() for actor in it.actors)
            it.actors[0].suspend()  # so that ending takes long, as it does with much to write
            threading.Timer(4, it.actors[0].resume).start()


def post(server, body, path="/v1/chat/completions", **headers):
    return fetch(server.url + path, KEYS["admin"], body, server.trust, **headers)


def chat(*texts, **others):
    return {"messages": [{"role": "user", "content": text} for text in texts], "max_tokens": 2} | others


def test_http_and_grpc_speak_tls_and_nothing_else(server):
    assert server.url.startswith("https://") and post(server, chat("Hello"))[0] == 200
    with pytest.raises((OSError, http.client.HTTPException)):
        fetch(server.url.replace("https", "http") + "/health")
    flags = ["inspect", "cluster", "--address", server.grpc_address, "--api-key", KEYS["admin"]]
    assert printed(*flags, "--tls-ca", server.folder / "cert.pem")["nodes"][0]["state"] == "up"
    assert "--tls-ca" in evoke(*flags, status=1).stderr


def test_a_second_command_attaches_to_the_folders_owner(server, tmp_path, tiny_model):
    (tmp_path / "notes.md").write_text(tiny.with_fact(1500, FACT))
    at = ["--data-dir", server.folder / "data"]
    answer = printed(
        "ask", tmp_path, "-q", QUESTION, "--session", "../../x", "--budget", 400, "--model", tiny_model, *at
    )
    assert str(tmp_path / "notes.md") in [block["name"] for block in answer["recalled"]]
    assert printed("inspect", "session", "../../x", *at)["context_tokens"] == answer["context_tokens"]
    assert {path.name for path in server.folder.rglob("*")}.isdisjoint({"x"})
    assert "has dtype float32, not float16" in evoke("ask", "-q", "Hi", "--dtype", "float16", *at, status=2).stderr
    assert (server.folder / "data/instance.json").stat().st_mode & 0o077 == 0
    with pytest.raises(evoke_dist.StoreError, match="in use by another EVOKE"):
        evoke_dist.connect(model=tiny_model, data_dir=at[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: chat("x" * limits.BODY_BYTES), "the body is larger"),
        (lambda: iter([b" " * (1 << 20)] * 200), "the body is larger"),
        (lambda: chat("word " * (limits.TEXT_BYTES // 4)), r"messages[0] is larger"),
        (lambda: b'{"metadata": ' + b"[" * 30_000_000, "nested deeper"),
        (lambda: b'{"metadata": [' + b"{}," * 20_000_000 + b"0]}", "more values"),
        (lambda: chat(*["a"] * (limits.MESSAGES + 1)), "at most 100000"),
        (lambda: chat("Hi", stop=list(map(str, range(100)))), "stop strings"),
    ],
)
def test_a_request_past_a_limit_is_refused_within_the_memory_cap(server, make, message):
    with ThreadPoolExecutor(3) as threads:
        for status, text, _ in threads.map(lambda _: post(server, make()), range(3)):
            assert status == 413 and message in text
    assert post(server, chat("Still there?"))[0] == 200


def test_the_largest_document_is_cut_into_blocks_within_the_memory_cap(server):
    text = (tiny.TEXT * 100).encode()[: limits.TEXT_BYTES - 100].decode(errors="ignore")
    status, answer, _ = fetch(f"{server.url}/v1/chat/completions", KEYS["small"], chat(text), server.trust)
    assert status == 429 and "quota" in answer  # which is known only once its tokens are


def test_a_full_queue_refuses_at_once_and_health_still_answers(server):
    port, waiting = int(server.url.rpartition(":")[2]), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for _ in range(limits.QUEUED_REQUESTS):
        waiting.append(connection := http.client.HTTPSConnection("127.0.0.1", port, context=server.trust))
        connection.request(
            "POST", "/generate", headers={"Authorization": f"Bearer {KEYS['acme']}", "Content-Length": "9"}
        )
    status, text, headers = until(lambda: (reply := post(server, chat("Hello")))[0] != 200 and reply, 30, "a refusal")
    assert (status, headers["Retry-After"]) == (429, "1") and "try again" in json.loads(text)["error"]["message"]
    assert fetch(f"{server.url}/health", context=server.trust)[0] == 200
    for connection in waiting:
        connection.close()


@pytest.mark.parametrize("command", [["serve", "--host", "0.0.0.0"], ["deploy", "--grpc-address", "0.0.0.0:50051"]])
def test_listening_beyond_loopback_without_keys_is_refused(command, tmp_path):
    assert "without authentication" in evoke(*command, "--data-dir", tmp_path, status=2).stderr


def test_a_second_terminal_asks_and_inspects_while_chat_runs_and_is_told_when_it_ends(
    tmp_path, tiny_model, tiny_embedder, monkeypatch
):
    for name, value in {"MODEL": tiny_model, "EMBEDDER": tiny_embedder, "DATA_DIR": tmp_path}.items():
        monkeypatch.setenv(f"EVOKE_{name}", str(value))
    assert "no EVOKE" in evoke("inspect", "sessions", "--data-dir", tmp_path, status=1).stderr
    command, pipes = (
        [*EVOKE, "chat", "--session", "s", "--max-tokens", "2"],
        dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )
    with subprocess.Popen(command, text=True, **pipes) as owner:
        next(line for line in owner.stderr if "/quit" in line)
        with subprocess.Popen(command, text=True, **pipes) as guest:
            print("Hello.", file=guest.stdin, flush=True)
            next(line for line in guest.stderr if "first token" in line)
            assert [each["turns"] for each in printed("inspect", "sessions")] == [1]
            asking = [*EVOKE, "ask", "--max-tokens", "400", "--json", *["-q", "Go on."] * 8]
            with subprocess.Popen(asking, stdout=subprocess.PIPE) as other:
                other.stdout.readline()
                owner.communicate("/quit\n", 120)
                assert (len(other.stdout.readlines()), other.wait()) == (7, 0)
            assert "has ended" in guest.communicate("Hello?\n", 60)[1]
    assert (owner.returncode, guest.returncode) == (0, 1)
