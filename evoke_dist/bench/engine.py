"""Prefill and decoding through the client, against transformers on the same device at its faster dtype."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, fresh_service, setting, spread, tokenizer_of
from evoke_dist.client import Session
from evoke_dist.machine import usable_cores
from evoke_dist.model import hub
from evoke_dist.results import Progress

_NEW_TOKENS = 64
_PAUSE_SECONDS = 0.2  # for the other side's threads to stop spinning


class _Clock:
    """A transformers streamer that notes when the prompt and then each new token pass."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run(model: str, context_tokens: int, repeats: int, show: Callable[[Progress], None]) -> Report:
    logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    tokenizer = tokenizer_of(model)
    speeds = defaultdict[str, list[tuple[float, float]]](list)
    with fresh_service(model) as client:
        report = Report(f"Tokens a second at {context_tokens:,} tokens of context ({setting(client)})")
        device = client.info().engines[0].device
        folder, loader = hub.fetch(model), cast(Any, AutoModelForCausalLM)
        peers = {
            f"transformers {dtype}": loader.from_pretrained(folder, dtype=dtype).to(device)
            for dtype in ("float32", "bfloat16")
        }
        session = client.session("engine", budget=context_tokens + 4 * _NEW_TOKENS)
        for repeat in range(-1, repeats):  # the first round warms up; the sides alternate, so that noise hits all
            show(Progress("Generating", repeat + 1, repeats + 1))
            text = corpus.exactly(repeat, context_tokens, tokenizer)
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt", return_dict=True
            ).to(device)
            measured = {name: _transformers(peer, prompt) for name, peer in peers.items()} | {
                "evoke": _evoke(session, text)
            }
            for name, speed in measured.items() if repeat >= 0 else ():
                speeds[name].append(speed)
    report.rows = [
        {"engine": name, "prefill": spread([run[0] for run in runs], 0), "decode": spread([run[1] for run in runs])}
        for name, runs in speeds.items()
    ]
    for column, (step, limit) in enumerate((("prefill", 0.9), ("decode", 2.0))):
        medians = {name: statistics.median(run[column] for run in runs) for name, runs in speeds.items()}
        report.bars.append(Bar(f"{step} / transformers' best", medians.pop("evoke") / max(medians.values()), limit))
    return report


def _transformers(model: Any, prompt: Any) -> tuple[float, float]:
    time.sleep(_PAUSE_SECONDS)
    clock = _Clock()
    with torch.inference_mode():
        model.generate(
            **prompt, do_sample=False, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, streamer=clock
        )
    started, first, *_, last = clock.times
    return prompt["input_ids"].shape[1] / (first - started), (_NEW_TOKENS - 1) / (last - first)


def _evoke(session: Session, text: str) -> tuple[float, float]:
    """Whatever the call takes beyond decoding, the way there and back included, counts as prefill."""
    time.sleep(_PAUSE_SECONDS)
    started = time.perf_counter()
    stats = session.ask(text, max_tokens=_NEW_TOKENS, remember=False, ignore_eos=True).stats
    seconds = time.perf_counter() - started
    return stats.prefilled_tokens / (seconds - stats.decode_seconds), (
        stats.generated_tokens - 1
    ) / stats.decode_seconds
