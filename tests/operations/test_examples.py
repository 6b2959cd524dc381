"""The programs in examples/, on a cluster of one node with a real model."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from evoke_dist.bench import corpus
from evoke_dist.model import hub
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER
from tests.command import evoke, serving
from tests.multinode import Nodes

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_examples_do_their_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("papers")).mkdir()
    (folder / "notes.txt").write_text(corpus.prose(0, 9000, len))
    (folder / "lease.md").write_text("# Lease\n\nThis contract was signed by the harbour board in 1987.\n")
    monkeypatch.setenv("EVOKE_EMBEDDER", str(hub.fetch(DEFAULT_EMBEDDER)))  # the nodes have a home of their own
    with contextlib.closing(Nodes(1, monkeypatch)) as nodes:
        model = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
        evoke("deploy", "--address", nodes.address, "--model", model, "--data-dir", tmp_path / "data", status=0)
        (found,) = map(json.loads, run("cluster_job.py", nodes.address, "papers/lease.md").splitlines())
        assert (found["document"], found["year"]) == ("papers/lease.md", 1987)
        monkeypatch.setenv("EVOKE_ADDRESS", nodes.address)
        assert "lease.md, Lease, line 3" in run("folder_questions.py", "papers", "Who signed the contract?")
        with serving("--port", 0, "--grpc-port", 0) as server:
            call, *_, answer = run("agent.py", "How many crates of plums do we have?", "--url", server.url).splitlines()
        assert call == 'count_crates({"fruit": "plums"}) = 7 crates' and answer.strip()
