"""A deployment as a shared cluster has it: TLS between nodes, fixed ports, some of the nodes, and HTTP replicas."""

import os
import random
import subprocess
import time

import grpc
import openai
import pytest

import evoke_dist
from evoke_client.errors import UnavailableError
from evoke_dist.transport import rpc, store_pb2, wire
from tests import tiny
from tests.command import evoke
from tests.multinode import PORTS, Nodes
from tests.rig import until

STORE_PORT = random.choice(PORTS)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, tiny_model, tiny_embedder):
    folder = tmp_path_factory.mktemp("deployment")
    names = "-subj /CN=ray -addext subjectAltName=IP:127.0.0.1,DNS:localhost -keyout key.pem -out cert.pem"
    subprocess.run(
        f"openssl req -x509 -newkey rsa:2048 -nodes {names}".split(), cwd=folder, check=True, capture_output=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USE_TLS", "1")
        for name, file in {"SERVER_CERT": "cert.pem", "SERVER_KEY": "key.pem", "CA_CERT": "cert.pem"}.items():
            patch.setenv(f"RAY_TLS_{name}", str(folder / file))
        for name, value in {"EMBEDDER": tiny_embedder, "THREADS": 1, "DEVICE": "cpu", "TRANSPORT": "ucx"}.items():
            patch.setenv(f"EVOKE_{name}", str(value))
        nodes = Nodes(3, patch)
        try:
            nodes.tell("add theirs")
            flags = ["--model", tiny_model, "--data-dir", folder, "--store-port", STORE_PORT, "--budget", 256]
            flags += ["--node-labels", "team=ours", "--max-engines", 2, "--http-address", "127.0.0.1:0"]
            done = evoke("deploy", "--address", nodes.address, *flags)
            assert done.returncode == 0 and "HTTP at http://127.0.0.1:" in done.stdout, done.stderr
            yield nodes
        finally:
            nodes.close()


@pytest.fixture(scope="module")
def client(nodes):
    with evoke_dist.connect(nodes.address) as client:
        yield client


def whole(client):
    def is_whole():
        info = client.info()
        return (len(info.engines), len(info.stores), len(info.http_urls), info.whole) == (2, 3, 2, True) and info

    return until(is_whole, 120, "the whole deployment")


def turn(url, messages):
    messages.append({"role": "user", "content": tiny.text(60, len(messages))})
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=60) as http:
        response = http.chat.completions.create(model="any", messages=messages, max_tokens=4)
    messages.append({"role": "assistant", "content": response.choices[0].message.content})
    return response.evoke


def test_stores_listen_on_the_fixed_ports_only_with_tls_and_blocks_avoid_ucx(client):
    stores = whole(client).stores
    assert sorted(store.address for store in stores) == [f"127.0.0.1:{STORE_PORT + slot}" for slot in range(3)]
    client.session("encrypted", 256).add(tiny.text(1000))
    assert {name for engine in client.info().engines for name in engine.moved_bytes} == {"grpc"}
    with open(os.environ["RAY_TLS_CA_CERT"], "rb") as file:
        anonymous = grpc.ssl_channel_credentials(file.read())
    for channel in (
        grpc.insecure_channel(stores[0].address, rpc.OPTIONS),
        grpc.secure_channel(stores[0].address, anonymous, rpc.OPTIONS),
    ):
        with channel, pytest.raises(UnavailableError):  # a call without the secret alone would raise AccessError
            rpc.Stub(channel, wire.SERVICE, "it", "", {}).call("Describe", store_pb2.Empty(), 5)


def test_a_conversation_goes_on_through_any_replica_without_the_router_and_without_the_other_replica(client, nodes):
    urls, messages = whole(client).http_urls, []
    turns = [turn(urls[number % 2], messages) for number in range(6)]
    assert len([name for name in client.sessions() if name.startswith("~http/")]) == 1
    assert max(each["prefilled_tokens"] for each in turns[1:]) < 140

    (router,) = nodes.actors("Router")
    router.suspend()
    try:
        assert max(turn(url, messages)["prefilled_tokens"] for url in urls) < 140
    finally:
        router.kill()
    port = int(urls[0].rpartition(":")[2])
    next(each for each in nodes.actors("HttpActor") if port in [it.laddr.port for it in each.net_connections()]).kill()
    assert turn(urls[1], messages)["prefilled_tokens"] < 140
    until(lambda: len(set(client.info().http_urls) - set(urls)) == 1, 60, "the replica to return")
    assert len(nodes.actors("EngineActor")) == len(nodes.actors("HttpActor")) == 2


@pytest.mark.parametrize("adds_first", [False, True])
def test_a_turn_moves_off_an_engine_that_falls_silent(client, nodes, adds_first):
    whole(client)
    session = client.session(f"silent {adds_first}", 256)
    session.add(tiny.text(1000))
    name = session.info().engine
    (engine := next(each for each in nodes.actors("EngineActor") if name.endswith(f":{each.pid}"))).suspend()
    try:
        began = time.monotonic()
        if adds_first:
            added = session.add("A short note is not waited for like an upload.")
            assert added.prefilled_tokens <= added.tokens and session.info().engine != name
        reply = session.ask("What is this?", 4)
        print(f"resumed after {time.monotonic() - began:.1f} s")
        assert reply.stats.recomputed_tokens == 0 and session.info().engine != name
        assert name not in {client.session(f"new {adds_first} {number}").info().engine for number in range(3)}
    finally:
        engine.resume()
