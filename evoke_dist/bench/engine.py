"""Prefill and decode speed through the client, compared with transformers at its faster dtype on the same device."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from evoke_client import Session
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus, limits
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture
from evoke_dist.telemetry.machine import usable_cores

_NEW_TOKENS = 64
_LIMIT = "physical limit"
_AS_PROMPT = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
_PAUSE_SECONDS = 0.2  # lets the other engine's threads stop spinning


def run(model: str, contexts_tokens: Sequence[int], repeats: int, show: ShowProgress) -> Report:
    logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    tokenizer, shape = tokenizer_of(model), read_architecture(model, hub.read_config(model))
    speeds = {tokens: defaultdict[str, list[tuple[float, float]]](list) for tokens in contexts_tokens}
    with fresh_service(model) as client:
        report = Report(f"Tokens a second ({setting(client)})", unit="tokens decoded a second")
        engine = client.info().engines[0]
        folder, loader, dtype = hub.fetch(model), cast(Any, AutoModelForCausalLM), getattr(torch, engine.dtype)
        baselines = {
            f"transformers {name}": loader.from_pretrained(folder, dtype=name).to(engine.device)
            for name in ("float32", "bfloat16")
        }
        head = shape.vocabulary * shape.hidden
        # The first round is a warm-up. The engines alternate, so that noise affects all of them equally.
        rounds = [(-1, min(contexts_tokens)), *itertools.product(range(repeats), contexts_tokens)]
        for done, (repeat, tokens) in enumerate(rounds):
            show(Progress("Generating", done, len(rounds)))
            text = corpus.exactly(repeat, tokens, tokenizer)
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, **_AS_PROMPT).to(engine.device)
            measured = {name: _transformers(baseline, prompt) for name, baseline in baselines.items()}
            measured["evoke"] = _evoke(client.session(f"engine {tokens}", budget=tokens + 4 * _NEW_TOKENS), text)
            operations = 2 * (shape.parameters - 2 * head + tokens * shape.query_width)
            read_bytes = (shape.parameters - head) * dtype.itemsize + tokens * engine.kv_bytes_per_token
            measured[_LIMIT] = (
                limits.operations_per_second(engine.device, dtype) / operations,
                limits.read_bytes_per_second(engine.device) / read_bytes,
            )
            for name, speed in measured.items() if repeat >= 0 else ():
                speeds[tokens][name].append(speed)
    report.plotted = {
        f"{name}, {tokens:,}": [run[1] for run in runs] for tokens in speeds for name, runs in speeds[tokens].items()
    }
    for tokens, found in speeds.items():
        for name, runs in found.items():
            prefill, decode = zip(*runs, strict=True)
            row = {"context": tokens, "engine": name, "prefill": spread(prefill, 0), "decode": spread(decode)}
            report.rows.append(row)
        for column, (step, bar) in enumerate((("prefill", 1.0), ("decode", 3.6 if tokens < 2048 else 3.2))):
            medians = {name: statistics.median(run[column] for run in runs) for name, runs in found.items()}
            ours, limit = medians.pop("evoke"), medians.pop(_LIMIT)
            report.bars.append(Bar(f"{step} at {tokens:,} / transformers' best", ours / max(medians.values()), bar))
        report.bars.append(Bar(f"the goal: decode at {tokens:,} / the memory's limit", ours / limit, 0.7))
    return report


def _transformers(model: Any, prompt: Any) -> tuple[float, float]:
    time.sleep(_PAUSE_SECONDS)
    times, length = list[float](), {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    # generate() calls the streamer once for the prompt, then once for each new token.
    streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    with torch.inference_mode():
        model.generate(**prompt, do_sample=False, streamer=streamer, **length)
    started, first, *_, last = times
    return prompt["input_ids"].shape[1] / (first - started), (_NEW_TOKENS - 1) / (last - first)


def _evoke(session: Session, text: str) -> tuple[float, float]:
    """Returns the prefill and decode rates. All time not spent decoding, RPC included, counts as prefill."""
    time.sleep(_PAUSE_SECONDS)
    started = time.perf_counter()
    stats = session.ask(text, max_tokens=_NEW_TOKENS, remember=False, ignore_eos=True).stats
    prefill_seconds = time.perf_counter() - started - stats.decode_seconds
    return stats.prefilled_tokens / prefill_seconds, (stats.generated_tokens - 1) / stats.decode_seconds
