"""The engine at the shapes of Llama 3 8B, with random weights. It needs 40 GB of GPU memory, and no store."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

from evoke_dist.blocks.format import key_of, unpack
from evoke_dist.engine.engine import Engine
from evoke_dist.engine.executor.forward import run_passes
from evoke_dist.engine.executor.graphs import DecodeGraphs
from evoke_dist.model.architecture import read_architecture
from evoke_dist.model.decoder import Decoder
from evoke_dist.model.loading import Model
from evoke_dist.model.template import ChatTemplate
from evoke_kernels import best_kernels
from tests import tiny
from tests.local import LocalSession

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 39e9, reason="needs a GPU of 40 GB"
)
FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
SHAPE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "initializer_range": 0.01,
}


class HostMemory(dict):
    """Where blocks go on a machine that has torch, but neither gRPC nor LMDB."""

    def put(self, blocks):
        self.update({key_of(block): block for block in blocks})

    def has(self, keys):
        return self.keys() & keys

    def get(self, keys, deliver):
        for key in self.has(keys):
            deliver(key, "warm", unpack(key, self[key]))

    def moved_bytes(self):
        return {}

    def open_log(self, tenant, name):
        entries = self.setdefault(name, [])
        return SimpleNamespace(read=lambda: iter(entries), append=lambda id, payload, *_: entries.append((id, payload)))


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**SHAPE), dtype=torch.bfloat16
        ).eval()


@pytest.fixture(scope="module")
def engine(peer, tiny_embedder):
    class Weights(dict):
        def read(self, name, *_):
            return self[name]

    kernels = best_kernels(torch.device("cuda"), torch.bfloat16)
    assert kernels.name == "triton"
    decoder = Decoder(read_architecture("8B", SHAPE), Weights(peer.state_dict()), kernels, 8192)
    model = Model("8B", decoder, ChatTemplate("8B", tiny.tokenizer()), torch.bfloat16, frozenset(), "random", 16384)
    engine = Engine(model, HostMemory(), tiny_embedder, prefetch_bytes=0)
    yield engine
    engine.close()


def similarity(ours, expected):
    return torch.cosine_similarity(
        torch.as_tensor(ours).float().cpu(), torch.as_tensor(expected).float().cpu(), dim=-1
    ).min()


def test_bfloat16_logits_match_transformers(engine, peer, sampled):
    LocalSession.open(engine, "logits", budget=2048).ask(text := tiny.text(1200), max_tokens=20, remember=False)
    prompt = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=True
    )["input_ids"]
    with torch.inference_mode():
        expected = peer(torch.tensor([prompt + [int(each.argmax()) for each in sampled[:-1]]]).cuda()).logits[0, -20:]
    assert similarity(torch.stack(sampled), expected) > 0.998


@pytest.mark.parametrize("codec", ["raw", "int8", "int4"])
def test_restored_blocks_give_the_same_logits_as_hot_ones(engine, sampled, codec):
    session = LocalSession.open(engine, codec, budget=2048, codec=codec)
    session.add(tiny.text(1500))
    hot = session.ask(QUESTION, remember=False)
    session.release()
    restored = session.ask(QUESTION, remember=False)
    assert (hot.stats.restored_tokens, restored.stats.recomputed_tokens) == (0, 0)
    assert restored.stats.restored_tokens > 1000
    assert torch.equal(torch.stack(sampled[:4]), torch.stack(sampled[4:]))
    session.release()


def test_graphs_stay_right_after_evictions_and_in_batches(engine, monkeypatch):
    runner, replay, agreement, batches = engine.runtime.runner, DecodeGraphs.run, [], set()

    def checked(self, passes):
        outputs = replay(self, passes)
        if all(len(each.tokens) == 1 and each.wants_logits for each in passes):
            batches.add(len(passes))
            for each, ours in zip(passes, outputs, strict=True):
                (eager,) = run_passes(runner.model.decoder, runner.pages, [each])
                agreement.append(min(similarity(ours.logits, eager.logits), similarity(ours.mass[0], eager.mass[0])))
        return outputs

    def converse(index):
        session = LocalSession.open(engine, f"graphs {index}", budget=300)
        session.add(tiny.with_fact(1500, FACT, start=index))
        return session.ask(QUESTION, max_tokens=330 - 110 * index).stats.peak_hot_tokens

    monkeypatch.setattr(DecodeGraphs, "run", checked)
    with ThreadPoolExecutor(3) as threads:
        assert max(threads.map(converse, range(3))) == 300
    assert batches == {1, 2, 3} and all(runner.graphs.graphs.values())
    assert len(agreement) > 600 and min(agreement) > 0.998


@pytest.mark.parametrize("policy", ["evoke", "h2o"])
def test_peak_memory_stays_flat_as_the_context_grows(engine, policy):
    session, peaks = LocalSession.open(engine, f"flat {policy}", budget=1024, policy=policy), []
    for index, tokens in enumerate((3000, 20_000)):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        session.add(tiny.text(tokens, start=5 + index))
        session.ask(QUESTION)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < min(1.1 * peaks[0], 256 << 20)  # the text's KV is 2.5 GiB
