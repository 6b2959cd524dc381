"""Each `evoke bench` command from start to end, on a tiny model and at a tiny size. It checks no figure."""

import json
import math
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from evoke_dist.actors.embedded import local_ray
from evoke_dist.bench import tiny_models
from evoke_dist.cli import benchmarks

PEERS = Path(__file__).parents[2] / ".venv-peers"
TESTED_ELSEWHERE = {"context", "locomo", "qa", "all"}  # in tests/bench
FLAGS = {
    "recall": "--model MODEL --seed 0 --tokens 4000 --no-hard",
    "weights": "--model MODEL --tokens 4000",
    "restore": "--model MODEL --tokens 128 --repeats 1",
    "shipping": "--model MODEL --tokens 128 --repeats 1",
    "engine": "--model MODEL --tokens 64 --repeats 1",
    "llama": f"--peers {PEERS} --tokens 64 --repeats 1 --model {benchmarks.SMALL_MODEL}",
    "turns": f"--peers {PEERS} --sessions 2 --tokens 1200 --model {benchmarks.SMALL_MODEL}",
    "agents": f"runs.json --peers {PEERS} --agents 2 --steps 2 --budget 512 --model {benchmarks.SMALL_MODEL}",
    "drafts": "--model MODEL",
    "sessions": "--model MODEL --repeats 1",
    "streams": "--model MODEL --repeats 1",
    "client": "--model MODEL --tokens 8 --repeats 1",
    "full": "--model MODEL --tokens 1200 --repeats 1",
    "latency": "--model MODEL --tokens 20000 --repeats 1",
    "chat": "--model MODEL --turns 40 --agent-turns 40",
    "schemas": "--model MODEL --count 2",
    "search": "--model MODEL --tokens 50000",
    "listing": "--blocks 100 --repeats 1",
    "start": "--model MODEL --repeats 1",
    "read": "--model MODEL --short 1200 --long 2400",
    "share": "--model MODEL --tokens 4000",
    "transfer": "--repeats 1",
    "prefetch": "locomo.json --model MODEL --turns 2",
    "scale": "--small 5 --large 6 --sessions 10",
    "age": "--repeats 1",
    "trace": "trace.jsonl",
}
SIZES = {  # of what has no flag
    "cluster.age": {"_REWRITES": 2, "_DELETED": 4, "_FEW_TURNS": 4, "_MANY_TURNS": 8, "_UNSEEN_MESSAGES": 8},
    "serving.drafts": {"_REPLY_TOKENS": 8},
    "serving.streams": {"_STREAMS": 2, "_NEW_TOKENS": 8, "_LEAVERS": 2},
    "sessions": {"_NEW_TOKENS": 16, "_CROWD": 10},
    "transfer": {"_SETTLE_SECONDS": 0.1, "_IDLE_SECONDS": 0.1},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The benchmarks' services share one Ray."""
    model, embedder = tiny_models.save(tmp_path_factory.mktemp("models"), window_tokens=8192)
    with pytest.MonkeyPatch.context() as patch, local_ray():
        patch.setenv("EVOKE_EMBEDDER", embedder)
        yield model


def agent_run(depot):
    messages = [{"role": "system", "content": "You weigh crates."}, {"role": "user", "content": f"Begin in {depot}."}]
    for n in range(6):
        call = {"id": str(n), "function": {"name": "weigh", "arguments": json.dumps({"crate": f"CR{n}X"})}}
        result = f"{depot} has weighed it. " * 12 + f"The next is CR{n + 1}X."
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(n), "content": result})
    return {"messages": messages, "steps": [{"at": 2 + 2 * n, "needs": [f"CR{n}X"]} for n in range(1, 6)]}


def write_inputs():
    turns = [
        {"speaker": "AB"[n % 2], "dia_id": f"D1:{n}", "text": f"Crate {n} weighs {7 * n} kilos."} for n in range(150)
    ]
    asked = [{"question": "Crate 3?", "answer": 21, "evidence": ["D1:3"], "category": 1}]
    Path("locomo.json").write_text(json.dumps([{"conversation": {"session_1": turns}, "qa": asked}]))
    Path("runs.json").write_text(json.dumps([agent_run("North"), agent_run("South")]))
    Path("trace.jsonl").write_text("\n".join(json.dumps({"hash_ids": [0, 1, 2 + n % 3]}) for n in range(8)))


def test_no_command_is_left_out():
    names = {command.name or command.callback.__name__ for command in benchmarks.app.registered_commands}
    assert names == FLAGS.keys() | TESTED_ELSEWHERE


@pytest.mark.parametrize("name", FLAGS)
def test_a_benchmark_runs_and_reports_figures(name, model, tmp_path, monkeypatch):
    if "--peers" in FLAGS[name] and not PEERS.exists():
        pytest.skip("it needs `make peers`")
    if name == "transfer" and not (shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("it needs Redis or Valkey")
    for module, sizes in SIZES.items():
        for constant, size in sizes.items():
            monkeypatch.setattr(f"evoke_dist.bench.{module}.{constant}", size)
    monkeypatch.chdir(tmp_path)
    write_inputs()
    flags = FLAGS[name].replace("MODEL", model).split()
    report = json.loads(CliRunner().invoke(benchmarks.app, [name, "--json", *flags], catch_exceptions=False).stdout)
    assert report["rows"] or report["bars"]
    assert all(math.isfinite(bar["value"]) for bar in report["bars"])
