"""Checks that the engine's results are right. An error is a distance, relative to the expected vector's length."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from evoke_client.api import calls
from evoke_client.api.requests import CODECS, Addition, Question, SessionOptions
from evoke_client.api.results import Stats
from evoke_dist.bench.gpu.rig import DEVICE, ON_CUDA, Result, Rig
from evoke_dist.bench.gpu.stand_ins import text, tokenizer
from evoke_dist.engine.executor import executor, sampler
from evoke_dist.engine.executor.forward import BatchOutput, forward
from evoke_dist.engine.scheduler.needs import ForwardPass

_QUESTION = "What does the assert statement do?"
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.063}  # the second implies a cosine similarity above 0.998


def start(rig: Rig) -> Result:
    """The engine's own checks at its start have turned nothing off."""
    disabled = rig.engine.executor.disabled_paths
    return {"passed": not disabled, "kernels": rig.engine.model.decoder.kernels.name, **disabled}


@torch.inference_mode()
def logits(rig: Rig) -> Result:
    ours, _ = _ask_for_logits(rig, rig.session(2048), question := text(1200), 20)
    chat = tokenizer().apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    tokens = torch.tensor([chat["input_ids"] + ours[:-1].argmax(dim=1).tolist()], device=DEVICE)
    expected = rig.peer(tokens, logits_to_keep=20).logits[0]
    errors = {"prefill_error": _error(ours[0], expected[0]), "decode_error": _error(ours[1:], expected[1:])}
    return {"passed": max(errors.values()) < _TOLERANCES[rig.engine.model.dtype], **errors}


def restored(rig: Rig, codec: str) -> Result:
    hot, before = _ask_for_logits(rig, session := rig.session(2048, text(1500), codec=codec), _QUESTION, 4)
    rig.call(calls.Release(session))
    again, after = _ask_for_logits(rig, session, _QUESTION, 4)
    was_restored = before.restored_tokens == after.recomputed_tokens == 0 and after.restored_tokens > 1000
    passed = was_restored and torch.equal(again, hot)
    return {"passed": passed, "logits_error": _error(again, hot), "restored_tokens": after.restored_tokens}


def graphs(rig: Rig) -> Result:
    """Three replies of different lengths fill their budgets. Each replayed token is also decoded without a graph."""
    engine, graphs = rig.engine, rig.engine.executor.graphs
    assert graphs, "graphs were turned off at the start"
    replay, batches, errors = graphs.launch, set[int](), list[tuple[float, float]]()

    def compared(decodes: list[ForwardPass]) -> Callable[[], BatchOutput]:
        ours, masses = replay(decodes)()
        assert ours is not None
        batches.add(len(decodes))
        for each, row, mass in zip(decodes, ours, masses, strict=True):
            eager, (eager_mass,) = forward(engine.model.decoder, engine.pages, [each])
            errors.append((_error(row, eager), _error(mass[0], eager_mass[0])))
        return lambda: (ours, masses)

    asks = [calls.Ask(rig.session(300, text(1500, n + 1)), Question(_QUESTION, 330 - 110 * n)) for n in range(3)]
    with patch.object(graphs, "launch", compared):
        peak = max(handle.result().stats.peak_hot_tokens for handle in [engine.submit(ask) for ask in asks])
    logits_error, mass_error = map(max, zip(*errors, strict=True))
    were_used = batches == {1, 2, 3} and len(errors) > 600 and all(graphs.graphs.values())
    passed = were_used and peak == 300 and max(logits_error, mass_error) < _TOLERANCES[engine.model.dtype]
    counts = {"tokens": len(errors), "batches": sorted(batches), "peak_hot_tokens": peak}
    return {"passed": passed, "logits_error": logits_error, "mass_error": mass_error, **counts}


def memory(rig: Rig, policy: str) -> Result:
    """On CUDA a peak is what torch allocates. Torch counts nothing on a CPU, so there it is the session's hot KV."""
    session, peaks = rig.session(1024, policy=policy), []
    for start, tokens in enumerate((1500, 4000) if rig.is_tiny else (3000, 20_000), 5):
        if ON_CUDA:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rig.call(calls.Add(session, Addition(text(tokens, start))))
        hot_bytes = rig.ask(session, _QUESTION, remember=True).stats.peak_hot_tokens * rig.engine.pages.token_bytes
        peaks.append(torch.cuda.max_memory_allocated() - before if ON_CUDA else hot_bytes)
    return {"passed": peaks[1] < min(1.1 * peaks[0], 256 << 20), "peak_bytes": peaks}  # the 8B text's KV is 2.5 GiB


def _ask_for_logits(rig: Rig, session: SessionOptions, question: str, max_tokens: int) -> tuple[Tensor, Stats]:
    seen = list[Tensor]()

    def recorded(logits: Tensor, params: Any) -> Any:
        seen.append(logits.to("cpu", copy=True))  # the next replay overwrites them
        return sampler.sample(logits, params)

    with patch.object(executor, "sample", recorded):
        stats = rig.ask(session, question, max_tokens).stats
    return torch.cat(seen), stats


def _error(ours: Any, expected: Any) -> float:
    """The error of the worst row. NaN counts as 1."""
    ours, expected = (torch.as_tensor(each).float().cpu() for each in (ours, expected))
    return float(((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(1).max())


PARTS: dict[str, Callable[[Rig], Result]] = {"check start": start, "check logits": logits}
PARTS |= {f"check restore {codec}": partial(restored, codec=codec) for codec in CODECS} | {"check graphs": graphs}
PARTS |= {f"check memory {policy}": partial(memory, policy=policy) for policy in ("evoke", "h2o")}
