"""Prefill and decode speed through the client, compared with transformers at its faster dtype on the same device."""

import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from evoke_client import Session
from evoke_client.api.results import EngineInfo, Progress
from evoke_dist.bench import corpus, limits, tiny_models
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture
from evoke_dist.telemetry.machine import usable_cores

_NEW_TOKENS = 64
_LIMIT = "physical limit"
_AS_PROMPT = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
_PAUSE_SECONDS = 0.2  # lets the other engine's threads stop spinning

Speeds = dict[int, dict[str, list[tuple[float, float]]]]  # by context and engine: each run's prefill and decode rates


def run(model: str, contexts_tokens: Sequence[int], repeats: int, show: ShowProgress) -> Report:
    described, speeds = _measure(model, contexts_tokens, repeats, show, with_limit=True)
    report = Report(f"Tokens a second ({described})", _rows(speeds), unit="tokens decoded a second")
    report.plotted = {
        f"{name}, {tokens:,}": [run[1] for run in runs] for tokens in speeds for name, runs in speeds[tokens].items()
    }
    for tokens, found in speeds.items():
        report.bars += [
            Bar(f"prefill at {tokens:,} / transformers' best", _lead(found, 0, "transformers"), 1.0),
            Bar(
                f"decode at {tokens:,} / transformers' best",
                _lead(found, 1, "transformers"),
                3.6 if tokens < 2048 else 3.2,
            ),
            Bar(f"the goal: decode at {tokens:,} / the memory's limit", _lead(found, 1, _LIMIT), 0.7),
        ]
    return report


def run_modules(contexts_tokens: Sequence[int], repeats: int, show: ShowProgress) -> Report:
    """The models are so narrow that the time goes to the code between the kernels."""
    report = Report("Tokens a second on the modules path, with narrow models of real depth and random weights")
    for name in tiny_models.DEEP_MODELS:
        with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
            model = tiny_models.save_deep(Path(folder), name)
            _, speeds = _measure(model, contexts_tokens, repeats, show, with_limit=False)
        report.rows += [{"model": name} | row for row in _rows(speeds)]
        for tokens, found in speeds.items():
            lead = _lead(found, 1, "transformers")
            report.bars.append(Bar(f"{name}: decode at {tokens:,} / transformers' best", lead, 2.0))
    return report


def _measure(
    model: str, contexts_tokens: Sequence[int], repeats: int, show: ShowProgress, with_limit: bool
) -> tuple[str, Speeds]:
    """Returns a description of the engine, and the speeds."""
    logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    tokenizer = tokenizer_of(model)
    speeds: Speeds = {tokens: defaultdict(list) for tokens in contexts_tokens}
    with fresh_service(model) as client:
        engine = client.info().engines[0]
        loader = cast(Any, AutoModelForCausalLM)
        baselines = {
            f"transformers {name}": loader.from_pretrained(hub.fetch(model), dtype=name).to(engine.device)
            for name in ("float32", "bfloat16")
        }
        # The first round is a warm-up. The engines alternate, so that noise affects all of them equally.
        rounds = [(-1, min(contexts_tokens)), *itertools.product(range(repeats), contexts_tokens)]
        for done, (repeat, tokens) in enumerate(rounds):
            show(Progress("Generating", done, len(rounds)))
            text = corpus.exactly(repeat, tokens, tokenizer)
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, **_AS_PROMPT).to(engine.device)
            measured = {name: _transformers(baseline, prompt) for name, baseline in baselines.items()}
            measured["evoke"] = _evoke(client.session(f"engine {tokens}", budget=tokens + 4 * _NEW_TOKENS), text)
            if with_limit:
                measured[_LIMIT] = _limit(model, engine, tokens)
            for name, speed in measured.items() if repeat >= 0 else ():
                speeds[tokens][name].append(speed)
        return setting(client), speeds


def _rows(speeds: Speeds) -> list[dict[str, Any]]:
    rows = []
    for tokens, found in speeds.items():
        for name, runs in found.items():
            prefill, decode = zip(*runs, strict=True)
            rows.append({"context": tokens, "engine": name, "prefill": spread(prefill, 0), "decode": spread(decode)})
    return rows


def _lead(found: dict[str, list[tuple[float, float]]], column: int, rivals: str) -> float:
    """Our median rate, over the best of the engines whose names begin so."""
    medians = {name: statistics.median(run[column] for run in runs) for name, runs in found.items()}
    return medians["evoke"] / max(rate for name, rate in medians.items() if name.startswith(rivals))


def _limit(model: str, engine: EngineInfo, tokens: int) -> tuple[float, float]:
    shape = read_architecture(model, hub.read_config(model))
    dtype = getattr(torch, engine.dtype)
    head = shape.vocabulary * shape.hidden
    operations = 2 * (shape.parameters - 2 * head + tokens * shape.query_width)
    read_bytes = (shape.parameters - head) * dtype.itemsize + tokens * engine.kv_bytes_per_token
    return (
        limits.operations_per_second(engine.device, dtype) / operations,
        limits.read_bytes_per_second(engine.device) / read_bytes,
    )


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
