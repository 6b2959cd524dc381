"""The checks at a GPU engine's start, on a CPU. Each fault must turn off its own path, and change no answer."""

import subprocess
import sys

import pytest
import torch

import evoke_kernels
from evoke_client.errors import ModelError
from evoke_dist.engine.executor import fast_paths, graphs
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.model import loading
from evoke_dist.serving import metrics
from evoke_dist.transport import inspection_pb2 as pb
from evoke_kernels import CheckedKernels, ReferenceKernels
from tests import tiny
from tests.model.families import checkpoint

WITH_ATTENTION = ["attention", "graphs", "run_ahead"]


class Fast(ReferenceKernels):
    """Stands in for Triton, whose interpreter is slow."""

    capturable = True


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setattr(
        loading, "best_kernels", lambda device, dtype: CheckedKernels(Fast(device, dtype, "fast"), dtype)
    )


def no_headers(*_):
    raise subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])


def attend_without_mass(self, *arguments):
    return ReferenceKernels.attend(self, *arguments[:6], None, *arguments[7:])


def attend_wrongly_when_decoding(self, queries, *others):
    return ReferenceKernels.attend(self, queries, *others) * (torch.nan if len(queries) == 1 else 1)


def unpack_no_int4(self, pool, pages, payload, bits):
    if bits != 4:
        ReferenceKernels.unpack(self, pool, pages, payload, bits)


def shifted_tables(first_pages, slots, tables=graphs._tables):
    return tables(first_pages, slots.roll(1, 1))


def no_capture(*_):
    raise RuntimeError("out of memory")


def copy_in_only_in_order(self, *arguments, copy_in=HotPages.copy_in):
    if "restore" in self._kernels.disabled:
        copy_in(self, *arguments)


FAULTS = {
    "headers": (Fast, "write", no_headers, WITH_ATTENTION, "Python.h"),
    "mass": (Fast, "attend", attend_without_mass, WITH_ATTENTION, "attend differs"),
    "decode": (Fast, "attend", attend_wrongly_when_decoding, WITH_ATTENTION, "attend differs"),
    "codec": (Fast, "unpack", unpack_no_int4, ["restore"], "unpack differs"),
    "stream": (HotPages, "copy_in", copy_in_only_in_order, ["restore"], "differs from the original"),
    "graph": (graphs, "_tables", shifted_tables, ["graphs", "run_ahead"], "differs from an eager pass"),
    "capture": (graphs._Graph, "__init__", no_capture, ["graphs", "run_ahead"], "could not be captured"),
    "move": (HotPages, "move_in_step", lambda *_: None, ["run_ahead"], "differs from an eager pass"),
}


def disabled_in_metrics(info):
    engine = pb.Engine(name="e", answers=True, counters=info.counters)
    lines = metrics.exposition(pb.Cluster(nodes=[pb.Node(engines=[engine])])).decode().splitlines()
    samples = [line for line in lines if line.startswith("evoke_fast_path_disabled{")]
    assert len(samples) == 4
    return [line.split('"')[3] for line in samples if line.endswith(" 1.0")]


def test_a_fault_turns_off_its_path_with_a_warning_and_a_metric_and_the_logits_stay_right(start, sampled, subtests):
    def logits(rig, tenant):
        session = rig.session(tenant=tenant, budget=256, codec="int4")
        session.add(tiny.text(100))
        session.release()
        sampled.clear()
        assert session.ask("What is this?", 4, ignore_eos=True).stats.restored_tokens
        return torch.stack(sampled)

    sound = start()
    expected = logits(sound, "sound")
    assert (sound.info().kernels, sound.info().warnings, disabled_in_metrics(sound.info())) == ("fast", [], [])
    for name, (owner, attribute, fault, paths, reason) in FAULTS.items():
        with subtests.test(name), pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, attribute, fault)
            rig = start()
            info = rig.info()
            assert disabled_in_metrics(info) == paths
            assert f"'{paths[0]}' is off" in info.warnings[0] and reason in info.warnings[0]
            assert info.kernels == ("torch reference" if "attention" in paths else "fast")
            torch.testing.assert_close(logits(rig, name), expected, atol=1e-4, rtol=0)


def check(folder, **options):
    model = loading.load_model(folder, device="cpu", **options)
    return fast_paths.check_fast_paths(model.decoder, HotPages(model))


def test_an_engine_whose_plainest_copies_are_wrong_does_not_start(tiny_model, monkeypatch):
    monkeypatch.setattr(HotPages, "copy_in", lambda *_: None)
    with pytest.raises(ModelError, match="KV changes when it is copied"):
        check(tiny_model)


def test_without_triton_the_warning_says_so(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "evoke_kernels.gpu", None)
    monkeypatch.setattr(loading, "best_kernels", evoke_kernels._triton_kernels)
    assert list(check(tiny_model).disabled) == ["attention"]
    assert "'attention' is off, because Triton cannot be imported" in caplog.text


def test_a_hybrid_on_the_modules_path_loads_although_its_fast_kernels_do_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Fast, "attend", no_headers)
    assert list(check(checkpoint(tmp_path, "lfm2")).disabled) == ["attention"]


def test_the_reference_setting_uses_no_fast_path(tiny_model):
    model = loading.load_model(tiny_model, device="cpu", uses_reference=True)
    assert type(model.decoder.kernels) is ReferenceKernels and not model.decoder.stack
    assert fast_paths.check_fast_paths(model.decoder, HotPages(model)) == (None, {})


def test_graphs_are_ready_for_the_longest_budget_alone_or_beside_short_replies(tmp_path):
    warmed = check(tiny.checkpoint(tmp_path, max_position_embeddings=20_000), hot_bytes=30_000 << 10).graphs.graphs
    assert {(batch, 32_768, mass) for batch in (1, 8, 64) for mass in (False, True)} <= warmed.keys()
