"""SGLang's cache controller, in an environment without Ray, against a real service. `make test-sglang` runs this."""

import contextlib
import functools
import shutil

import pytest

from tests import tiny
from tests.other_engines import engine, service
from tests.rig import until

pytestmark = pytest.mark.timeout(1200)

BACKEND = {"backend_name": "evoke", "module_path": "evoke_dist.integrations.sglang", "class_name": "EvokeStorage"}


@pytest.fixture(scope="module")
def evoke(tmp_path_factory, tiny_model, tiny_embedder):
    """It has no room on disk for a page, so one that is damaged in RAM is lost."""
    data_dir = tmp_path_factory.mktemp("data")
    with service(tiny_model, tiny_embedder, data_dir, warm_bytes="64MiB", cold_bytes="64KiB") as running:
        yield running


@pytest.fixture(scope="module")
def processes():
    with (
        engine("sglang", "cache.py", PYTHONHASHSEED="1") as writer,
        engine("sglang", "cache.py", PYTHONHASHSEED="2") as reader,
    ):
        yield writer, reader


@pytest.fixture
def model(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "model")


@contextlib.contextmanager
def server(ask, url, model, extra=None, **settings):
    """Each test is a tenant of its own."""
    extra = BACKEND | {"url": url, "interface_v1": 1, "tenant": model.parent.name} | (extra or {})
    assert ask(call="start", extra=extra, model_path=str(model), **settings) is None
    yield lambda call, **arguments: ask(call=call, **arguments)
    ask(call="stop")


@pytest.fixture
def writer(processes, evoke, model):
    return functools.partial(server, processes[0], evoke.url, model)


@pytest.fixture
def reader(processes, evoke, model):
    return functools.partial(server, processes[1], evoke.url, model)


@pytest.mark.parametrize("interface_v1", [0, 1])
@pytest.mark.parametrize(
    "settings",
    [{"layout": "page_first"}, {"layout": "layer_first"}, {"layout": "page_first_direct"}, {"kind": "mla"}],
    ids=str,
)
def test_another_process_restores_the_same_bytes(writer, reader, settings, interface_v1):
    with writer({"interface_v1": interface_v1}, **settings) as call:
        assert call("find", pages=150) == 0
        saved = call("save", pages=150)  # more than one of SGLang's batches
    with reader({"interface_v1": interface_v1}, **settings) as call:
        assert call("find", pages=160) == len(set(saved["kv"])) == 150
        assert call("load") == saved


@pytest.mark.parametrize(
    "settings",
    [{"sides": ["swa"]}, {"sides": ["mamba"]}, {"sides": ["swa", "mamba"], "side_state": True}],
    ids=str,
)
def test_a_hybrid_resumes_only_where_its_windows_and_states_were_saved(writer, reader, settings):
    with writer(**settings) as call:
        short = call("save", pages=4)
        long = call("save", pages=9)
    with reader(**settings) as call:
        assert call("find", pages=3) == 0
        assert call("find", pages=7) == 4
        assert call("load") == short
        assert call("find", pages=12) == 9
        assert call("load") == long | {"kv": short["kv"] + long["kv"][4:]}


def test_the_ranks_of_an_mla_hybrid_share_pages_but_not_states(writer, reader):
    settings = {"kind": "mla", "sides": ["mamba"], "tp_size": 2}
    with writer(rank=0, **settings) as call:
        first = call("save", pages=4)
    with reader(rank=1, **settings) as call:
        assert call("find", pages=4) == 0
        second = call("save", pages=4)
        assert call("find", pages=4) == 4
        assert call("load") == {"kv": first["kv"], "mamba": second["mamba"]}


def test_nothing_is_shared_by_servers_whose_kv_differs(writer, reader, model):
    same = {"tp_size": 2, "dtype": "float8_e4m3fn"}
    with writer(**same) as call:
        call("save", pages=4)
    differences = [
        {"dtype": "float8_e5m2"},
        {"layout": "layer_first"},
        {"page_size": 32},
        {"rank": 1},
        {"tp_size": 4},
        {"quantization": "fp8"},
        {"json_model_override_args": '{"rope_theta": 5}'},
        {"extra": {"tenant": "other"}},
        {"extra": {"interface_v1": 0}},
    ]
    for difference in differences:
        with reader(**same | difference) as call:
            assert call("find", pages=4) == 0, difference
    with reader(**same) as call:
        assert call("find", pages=4) == 4
        assert call("find", pages=4, salt="another user") == 0
    shutil.copy(f"{tiny.checkpoint(model.with_name('other'), seed=1)}/model.safetensors", model)
    with reader(**same) as call:
        assert call("find", pages=4) == 0


@pytest.mark.parametrize("change", ["clear", "weight_version", "model_path"])
def test_a_server_whose_weights_changed_in_memory_shares_nothing(writer, reader, model, change):
    with writer() as call:
        call("save", pages=4)
        call("clear") if change == "clear" else call("override", **{change: str(model)})
        assert call("find", pages=4) == 0
        call("save", pages=8)
        assert call("find", pages=8) == 8
    with reader() as call:
        assert call("find", pages=8) == 4


def test_weights_that_cannot_be_identified_are_refused(processes, evoke, model):
    extra = BACKEND | {"url": evoke.url}
    refusal = processes[0](call="start", extra=extra, model_path=str(model), load_format="dummy")
    assert "cannot tell which weights" in refusal


@pytest.mark.parametrize("interface_v1", [0, 1])
def test_a_damaged_page_ends_the_prefix(writer, evoke, interface_v1):
    with writer({"interface_v1": interface_v1}, page_size=256) as call:
        start = evoke.warm_bytes
        saved = call("save", pages=5)
        middle = (start + evoke.warm_bytes) // 2
        evoke.damage(middle, middle + 1)
        assert call("find", pages=5) == 5
        assert call("load") == {"kv": saved["kv"][:2]}


def test_a_store_that_freezes_or_dies_is_a_miss(writer, evoke):
    with writer(sides=["mamba"]) as call:
        saved = call("save", pages=4)
        assert call("find", pages=4) == 4
        with evoke.frozen():
            assert call("load") == {"kv": [], "mamba": []}
            assert call("find", pages=4) == 0
            assert call("save", pages=4, salt="new")["kv"] == []
        until(lambda: call("find", pages=4) == 4)
        assert call("load") == saved

        assert call("find", pages=4) == 4
        evoke.store.kill()  # the last test, since the others share this store
        assert call("load") == {"kv": [], "mamba": []}
