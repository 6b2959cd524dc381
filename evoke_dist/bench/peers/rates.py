"""Prefill, decode and batched decode, side by side with llama.cpp's server, with 16-bit and with 8-bit weights."""

import contextlib
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus, limits
from evoke_dist.bench.peers.llama_cpp import GREEDY, LlamaCpp, Server
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture

# Continues token ids in one of the batch's slots, or else in a spare one. Returns the prefill and decode rates.
Complete = Callable[[list[int], int], tuple[float, float]]

_WEIGHTS = {"bf16": (None, 2.0), "q8_0": ("int8", 34 / 32)}  # by llama.cpp's name: ours, and the bytes of a weight
_NEW_TOKENS, _BATCH, _BATCH_CONTEXT_TOKENS = 64, 8, 512
_PAUSE_SECONDS = 0.3  # lets the other server's threads stop spinning
_TARGETS = {"prefill": 1.5, "decode": 1.15, f"{_BATCH} at once": 1.2}


def run(folder: Path, model: str, contexts_tokens: Sequence[int], repeats: int, show: ShowProgress) -> Report:
    peer, tokenizer, report = LlamaCpp(folder), tokenizer_of(model), Report("")
    shape, slot_tokens = read_architecture(model, hub.read_config(model)), max(contexts_tokens) + 4 * _NEW_TOKENS

    def prompt(seed: int, tokens: int) -> list[int]:
        return list(tokenizer.encode(corpus.exactly(seed, tokens, tokenizer).replace("\n\n", f"{seed}\n"))[:tokens])

    batch = [prompt(seed, _BATCH_CONTEXT_TOKENS) for seed in range(_BATCH)]
    for weights, (quantization, weight_bytes) in _WEIGHTS.items():
        rates = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))  # by case, then by server
        with contextlib.ExitStack() as running:
            client = running.enter_context(fresh_service(model, quantization=quantization))
            report.title, file = (
                f"Tokens a second ({setting(client)})",
                running.enter_context(peer.converted(model, weights)),
            )
            servers: dict[str, Complete] = {"evoke": functools.partial(_evoke, client, slot_tokens)}
            for flash in ("on", "off"):
                serving = peer.serving(file, _BATCH + 1, slot_tokens, "--flash-attn", flash, "--cache-ram", 0)
                servers[f"llama.cpp, flash attention {flash}"] = functools.partial(
                    _llama, running.enter_context(serving)
                )
            for complete in servers.values():
                _batch_rate(complete, batch)  # warms up, and caches the prompts
            for repeat in range(repeats):
                show(Progress(f"Generating with {weights}", repeat, repeats))
                for tokens in contexts_tokens:
                    for name, complete in servers.items():
                        time.sleep(_PAUSE_SECONDS)
                        prefill, decode = complete(prompt(1000 * tokens + repeat, tokens), _BATCH)
                        rates[f"prefill, {tokens:,}"][name].append(prefill)
                        rates[f"decode, {tokens:,}"][name].append(decode)
                    read_bytes = (shape.parameters - shape.vocabulary * shape.hidden) * weight_bytes
                    read_bytes += tokens * shape.kv_bytes_per_token(shape.stored_dtype)
                    rates[f"decode, {tokens:,}"]["limit"].append(limits.read_bytes_per_second("cpu") / read_bytes)
                for name, complete in servers.items():
                    rates[f"{_BATCH} at once, {_BATCH_CONTEXT_TOKENS}"][name].append(_batch_rate(complete, batch))
        for case, runs in rates.items():
            _compare(report, f"{weights} {case}", runs, _TARGETS[case.partition(",")[0]])
    return report


def _compare(report: Report, case: str, runs: dict[str, list[float]], target: float) -> None:
    limit = runs.pop("limit", None)
    cells = {name: spread(each, 0) for name, each in runs.items()} | {
        "the memory's limit": spread(limit, 0) if limit else ""
    }
    report.rows.append({"weights, step and context": case} | cells)
    ours, *theirs = map(statistics.median, runs.values())
    report.bars.append(Bar(f"{case} / llama.cpp's best", ours / max(theirs), target))
    if limit:
        report.bars.append(Bar(f"{case} / the memory's limit", ours / statistics.median(limit), 0.7))


def _batch_rate(complete: Complete, prompts: list[list[int]]) -> float:
    time.sleep(_PAUSE_SECONDS)
    with ThreadPoolExecutor(len(prompts)) as threads:
        started = time.perf_counter()
        list(threads.map(complete, prompts, range(len(prompts))))
        return len(prompts) * _NEW_TOKENS / (time.perf_counter() - started)


def _evoke(client: Client, budget: int, prompt: list[int], _: int) -> tuple[float, float]:
    stats = client.complete(prompt, _NEW_TOKENS, budget=budget, ignore_eos=True).stats
    return stats.prefilled_tokens / stats.first_token_seconds, (stats.generated_tokens - 1) / stats.decode_seconds


def _llama(server: Server, prompt: list[int], slot: int) -> tuple[float, float]:
    body = GREEDY | {"prompt": prompt, "n_predict": _NEW_TOKENS, "ignore_eos": True, "id_slot": slot}
    timings = server.call("/completion", body)["timings"]
    return timings["prompt_per_second"], 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
