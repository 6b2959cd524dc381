"""An embedded service whose processes die."""

import json
import urllib.request

import psutil
import pytest

import evoke_dist
from tests import tiny
from tests.rig import listens, until

CRASHING_POLICY = """
import os
from evoke_dist.policies import Policy

class Crashing(Policy):
    def plan(self, turn):
        with open({log!r}, "a") as log:
            log.write("crash\\n")
        os._exit(1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restarts")
    (folder / "crashing.py").write_text(CRASHING_POLICY.format(log=str(folder / "crashes")))
    return folder


@pytest.fixture(scope="module")
def client(folder, tiny_model, tiny_embedder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        with evoke_dist.connect(model=tiny_model, embedder=tiny_embedder, data_dir=folder / "data") as client:
            yield client


def actor(kind):
    return next(each for each in psutil.Process().children(recursive=True) if each.name().startswith(f"ray::{kind}"))


def test_a_request_that_crashes_engines_is_refused_after_the_second(client, folder):
    session = client.session("crashing", 256, "crashing:Crashing")
    session.add(tiny.with_fact(600, "The code is 4711.", 0))
    with pytest.raises(evoke_dist.CrashError, match="2 engines crashed"):
        session.ask("What is the code?")
    assert (folder / "crashes").read_text().split() == ["crash", "crash"]


def test_the_router_and_the_http_server_come_back_at_their_ports(client):
    served = client.serve(port=0, grpc_port=0)
    answer = client.session("kept").ask("Hello?", 4, remember=False).text
    for process in (actor("Router"), actor("HttpActor")):
        process.kill()
        process.wait(10)
    for address in (served.url, served.grpc_address):
        until(lambda address=address: listens("127.0.0.1", int(address.rpartition(":")[2])), 120, address)
    with urllib.request.urlopen(f"{served.url}/health") as response:
        assert json.load(response) == {"status": "ok"}
    assert "kept" in client.sessions()
    assert client.session("kept").ask("Hello?", 4, remember=False).text == answer
    served.check()
