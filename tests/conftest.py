import os

os.environ["HF_HUB_OFFLINE"] = "1"  # `make setup` has downloaded all that the tests use
os.environ["GOMP_SPINCOUNT"] = "3000"
for name in [name for name in os.environ if name.startswith("EVOKE_")]:
    del os.environ[name]
os.environ["EVOKE_CONFIG"] = os.devnull

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from evoke_dist.engine.executor import executor  # noqa: E402
from tests import tiny  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    return tiny.embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def start(tmp_path, tiny_model, tiny_embedder):
    """Starts an engine and a store on the test's data folder, after closing the last."""
    pytest.importorskip("lmdb", reason="a bare GPU machine runs only the tests that need no store")
    from tests.rig import Rig

    rigs = []

    def start(model=tiny_model, embedder=tiny_embedder, **settings):
        if rigs:
            rigs[-1].close()
        rigs.append(Rig(tmp_path / "data", model, embedder, **settings))
        return rigs[-1]

    yield start
    if rigs:
        assert rigs[-1].info().leases == 0
        rigs[-1].close()


@pytest.fixture
def rig(start):
    return start()


@pytest.fixture
def script(monkeypatch):
    """Has the model write this text, and then end its turn, whatever its logits."""

    def script(text):
        tokens = iter(tiny.tokenizer().encode(text))
        monkeypatch.setattr(executor, "sample", lambda logits, _: [(next(tokens, 2), None) for _ in logits])

    return script


@pytest.fixture
def sampled(monkeypatch):
    """The logits that the engine has sampled from."""
    seen, sample = [], executor.sample
    monkeypatch.setattr(executor, "sample", lambda x, params: seen.extend(x.float().cpu().clone()) or sample(x, params))
    return seen


@pytest.fixture
def steps(monkeypatch):
    """The forward passes of each step that has any."""
    seen, run = [], executor.Executor._run
    monkeypatch.setattr(executor.Executor, "_run", lambda *given: seen.append(given[1]) or run(*given))
    return seen


def pytest_configure(config):
    """Workers that run side by side get one compute thread each, and so do the engines that they start."""
    if hasattr(config, "workerinput"):
        os.environ.update(OMP_NUM_THREADS="1", EVOKE_THREADS="1", TOKENIZERS_PARALLELISM="false")
        torch.set_num_threads(1)
