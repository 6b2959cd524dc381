"""Times the engine in tokens a second, beside transformers and the device's limits. Medians leave out the warm-up."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from evoke_client.api import calls
from evoke_client.api.requests import CODECS, Question
from evoke_client.errors import CancelledError
from evoke_dist.api import internal
from evoke_dist.bench import limits
from evoke_dist.bench.gpu.rig import DEVICE, Result, Rig
from evoke_dist.bench.gpu.stand_ins import VOCABULARY, text
from evoke_dist.engine.executor.forward import BatchOutput
from evoke_dist.engine.scheduler.needs import ForwardPass

_RUNS = 4  # the first is a warm-up


def measure_limits(rig: Rig) -> Result:
    side = 512 if rig.is_tiny else 8192
    rig.limits["read_bytes_per_second"] = limits.read_bytes_per_second(DEVICE.type, 64 * side**2)
    rig.limits["operations_per_second"] = limits.operations_per_second(DEVICE.type, rig.engine.model.dtype, side)
    rig.limits["upload_bytes_per_second"] = limits.upload_bytes_per_second(DEVICE.type, 16 * side**2)
    return dict(rig.limits)


def prefill(rig: Rig) -> Result:
    session, question, shape = rig.session(8192), text(500 if rig.is_tiny else 4000), rig.shape
    tokens = rig.ask(session, question, 1).stats.prefilled_tokens  # a question is always prefilled afresh
    seconds = _median_seconds(lambda: rig.ask(session, question, 1))
    layers = shape.parameters - 2 * shape.vocabulary * shape.hidden
    operations = 2 * tokens * (layers + tokens * shape.query_width)
    return _rates(tokens, seconds, _peer_prefill(rig, tokens), operations / rig.limits["operations_per_second"])


def decode(rig: Rig, counts: dict[int, int]) -> Result:
    """Times the steps in which all replies take part, from one step's start to the next.

    `counts` has the number of prompts of each length, shortest first. Transformers would pad them all to the longest,
    so it decodes the prompts of each length as a batch of their own.
    """
    engine, graphs, steps, shape = rig.engine, rig.engine.executor.graphs, 4 if rig.is_tiny else 32, rig.shape
    assert graphs, "graphs were turned off at the start"
    prompts = [tokens // 25 if rig.is_tiny else tokens for tokens, count in counts.items() for _ in range(count)]
    batch, replay, starts, lengths = len(prompts), graphs.launch, list[float](), list[list[int]]()

    def timed(decodes: list[ForwardPass]) -> Callable[[], BatchOutput]:
        if len(decodes) == batch:
            starts.append(time.perf_counter())
            lengths.append(sorted(len(each.slots) for each in decodes))
            for handle in handles if len(starts) > steps + 1 else ():
                handle.cancel()
        return replay(decodes)

    reply_tokens = 3 * batch + sum(prompts) // 512 + 2 * steps  # so that every reply outlasts all prefills
    sessions = [rig.session(min(max(2 * tokens, 1024), shape.window_tokens)) for tokens in prompts]
    handles = []
    with patch.object(graphs, "launch", timed):
        for session, tokens in zip(sessions, prompts, strict=True):
            handles.append(engine.submit(calls.Ask(session, Question(text(tokens), reply_tokens, remember=False))))
        for handle in handles:
            with suppress(CancelledError):
                handle.result()
    if len(starts) < steps or not all(graphs.graphs.values()):
        return {"passed": False, "error": f"a graph was not captured, or only {len(starts)} steps had the whole batch"}
    groups = np.split(np.mean(lengths, axis=0), np.cumsum(list(counts.values()))[:-1])
    contexts = [int(group.mean()) for group in groups]
    weights = shape.parameters - shape.vocabulary * shape.hidden
    read_bytes = (
        weights * engine.model.dtype.itemsize + float(np.sum(lengths)) / len(lengths) * engine.pages.token_bytes
    )
    compute_seconds = 2 * batch * weights / rig.limits["operations_per_second"]
    limit = max(read_bytes / rig.limits["read_bytes_per_second"], compute_seconds)
    peer = 0.0
    for count, context in zip(counts.values(), contexts, strict=True):
        _peer_decode(rig, count, context - steps // 2, steps)  # warms each length
        peer += _peer_decode(rig, count, context - steps // 2, steps)
    return _rates(batch, float(np.median(np.diff(starts[1:]))), peer, limit) | {"context_tokens": contexts}


def restore(rig: Rig, codec: str) -> Result:
    """From host memory, checksums included. Transformers has no restore, so it prefills as many tokens."""
    session = rig.session(8192, text(500 if rig.is_tiny else 4000, 10), codec=codec)
    evict, recall = (partial(rig.call, kind(session, "text")) for kind in (internal.Evict, calls.Recall))
    counts, rig.storage.read_bytes = rig.engine.tiers.counters.counts, 0
    earlier_tokens, seconds = counts()["work/restored_tokens"], _median_seconds(recall, before=evict)
    tokens, size_bytes = int(counts()["work/restored_tokens"] - earlier_tokens) // _RUNS, rig.storage.read_bytes / _RUNS
    return _rates(tokens, seconds, _peer_prefill(rig, tokens), size_bytes / rig.limits["upload_bytes_per_second"])


@torch.inference_mode()
def _peer_prefill(rig: Rig, tokens: int) -> float:
    prompt = torch.randint(VOCABULARY, (1, tokens), device=DEVICE)
    return _median_seconds(lambda: rig.peer(prompt, logits_to_keep=1).logits.argmax().item())


@torch.inference_mode()
def _peer_decode(rig: Rig, batch: int, context_tokens: int, steps: int) -> float:
    cache = rig.peer(torch.randint(VOCABULARY, (1, context_tokens), device=DEVICE), logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(batch)
    tokens = torch.randint(VOCABULARY, (batch, 1), device=DEVICE)
    return _median_seconds(lambda: rig.peer(tokens, past_key_values=cache).logits.argmax(-1).tolist(), runs=steps)


def _median_seconds(
    work: Callable[[], object], before: Callable[[], object] = lambda: None, runs: int = _RUNS
) -> float:
    """`work` must wait for the device."""
    seconds = []
    for _ in range(runs):
        before()
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds[1:]))


def _rates(tokens: int, seconds: float, peer_seconds: float, limit_seconds: float) -> Result:
    rates = {"evoke": tokens / seconds, "transformers": tokens / peer_seconds, "limit": tokens / limit_seconds}
    return {"tokens": tokens, **rates, "of_transformers": peer_seconds / seconds, "of_limit": limit_seconds / seconds}


PARTS: dict[str, Callable[[Rig], Result]] = {"limits": measure_limits, "time prefill": prefill}
PARTS |= {f"time decode {batch}": partial(decode, counts={400: batch}) for batch in (1, 32, 64, 128)}
PARTS["time decode one long"] = partial(decode, counts={400: 63, 12_000: 1})
PARTS["time decode mixed"] = partial(decode, counts={400: 16, 1500: 8, 4000: 6, 10_000: 2})
PARTS |= {f"time restore {codec}": partial(restore, codec=codec) for codec in CODECS}
