"""The GPU command at its tiny shape, as on a host that has only the engine's dependencies."""

import json
import subprocess
import sys

import pytest
import torch

ABSENT = ("ray", "lmdb", "grpc", "typer", "fastapi", "pydantic", "pytest")
CODECS = ("raw", "int8", "int4")
CHECKS = ["start", "logits", *(f"restore {codec}" for codec in CODECS), "graphs", "memory evoke", "memory h2o"]
BATCHES = (1, 32, 64, 128, "one long", "mixed")
TIMINGS = ["prefill", *(f"decode {batch}" for batch in BATCHES), *(f"restore {codec}" for codec in CODECS)]

# Long graphs read their slots in the wrong order, int4 blocks cannot be saved, and the process dies after the checks.
FAULTS = """
import os
from evoke_dist.bench import limits
from evoke_dist.engine.executor import graphs
from evoke_dist.engine.kv.hot_pages import HotPages

tables, to_block = graphs._tables, HotPages.to_block
graphs._tables = lambda first_pages, slots: tables(first_pages, slots.roll(int(slots[0, 200] != 0), 1))
HotPages.to_block = lambda self, key, table, bits=0: 1 / 0 if bits == 4 else to_block(self, key, table, bits)
limits.read_bytes_per_second = lambda *_: os._exit(9)
"""


def run(output, prelude="", absent=ABSENT):
    block = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent!r}))"
    script = f"{block}\n{prelude}\nrunpy.run_module('evoke_dist.bench.gpu', run_name='__main__')"
    command = [sys.executable, "-c", script, "--shape", "tiny", "--output", output]
    return subprocess.run(command, capture_output=True, text=True)


def failed(output):
    return {name: part for name, part in json.loads(output.read_text())["parts"].items() if not part["passed"]}


def test_every_check_passes_and_every_timing_has_its_ratios(tmp_path):
    done = run(output := tmp_path / "new" / "gpu.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(output.read_text())
    parts = report["parts"]
    assert list(parts) == [*(f"check {name}" for name in CHECKS), "limits", *(f"time {name}" for name in TIMINGS)]
    assert report["finished"] and not failed(output) and all(name in done.stdout for name in parts)
    assert report["device"] and torch.__version__.startswith(report["torch"])
    assert parts["check graphs"]["batches"] == [1, 2, 3]
    for timing in (parts[f"time {name}"] for name in TIMINGS):
        assert timing["evoke"] > 0
        assert timing["of_transformers"] == pytest.approx(timing["evoke"] / timing["transformers"])
        assert timing["of_limit"] == pytest.approx(timing["evoke"] / timing["limit"])
    short, long = parts["time decode one long"]["context_tokens"]
    assert long > 2 * short and len(parts["time decode mixed"]["context_tokens"]) == 4
    raw, int8, int4 = (parts[f"time restore {codec}"]["limit"] for codec in CODECS)
    assert raw < int8 < int4


def test_faults_are_reported_and_a_run_that_is_cut_off_leaves_its_results(tmp_path):
    done = run(output := tmp_path / "gpu.json", FAULTS)
    report, failures = json.loads(output.read_text()), failed(output)
    assert (done.returncode, report["finished"], len(report["parts"])) == (9, False, len(CHECKS))
    assert list(failures) == ["check logits", "check restore int4", "check graphs"]
    assert failures["check logits"]["prefill_error"] < 1e-4 < failures["check logits"]["decode_error"]
    assert "ZeroDivisionError" in failures["check restore int4"]["error"]
    assert done.stdout.count("FAILED") == 3


def test_a_restore_that_changes_the_kv_fails_its_check_and_the_command(tmp_path):
    prelude = """
from evoke_dist.bench.gpu import checks, stand_ins, timings
checks.PARTS, timings.PARTS = {name: checks.PARTS[name] for name in ("check restore raw", "check start")}, {}
unpack = stand_ins.unpack
stand_ins.unpack = lambda key, block: memoryview(bytes(len(unpack(key, block))))
"""
    assert run(output := tmp_path / "gpu.json", prelude).returncode == 1
    assert list(failed(output)) == ["check restore raw"]
    assert failed(output)["check restore raw"]["logits_error"] > 0.01


def test_missing_packages_are_named(tmp_path):
    done = run(tmp_path / "gpu.json", absent=("msgpack", "psutil", "xxhash"))
    assert done.returncode == 2 and "pip install msgpack psutil xxhash" in done.stderr
