"""Prefill, decode and batched decode, side by side with llama.cpp's server, with 16-bit and with 8-bit weights."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus, limits
from evoke_dist.bench.peers.llama_cpp import GREEDY, LlamaCpp, Server
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture


class Rates(NamedTuple):
    prefill: float | None  # None if the server had the prompt's KV already
    decode: float


Complete = Callable[[list[int], int], Rates]  # continues token ids in one of llama.cpp's slots
Runs = defaultdict[str, list[float]]  # the rates of each server

_WEIGHTS = {"bf16": (None, 2.0), "q8_0": ("int8", 34 / 32)}  # by llama.cpp's name: ours, and the bytes of a weight
# On long contexts the first prefills faster, and the second decodes faster. Other KV types gain nothing.
_FLASH = "llama.cpp, flash attention on"
_PLAIN = "llama.cpp, flash attention off"
_FLAGS = {_FLASH: ("--flash-attn", "on", "--ubatch-size", 1024), _PLAIN: ("--flash-attn", "off")}
_NEW_TOKENS = 32
_BATCH = 8
_BATCH_CONTEXT_TOKENS = 128
_LONG_TOKENS = 4096  # llama.cpp takes most of a minute for such a prompt, so its prefill is not repeated
_PAUSE_SECONDS = 0.2  # lets the other server's threads stop spinning


def run(folder: Path, model: str, contexts_tokens: Sequence[int], repeats: int, show: ShowProgress) -> Report:
    report = Report("")
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as saved:
        for weights, (quantization, _) in _WEIGHTS.items():
            peer = LlamaCpp(folder)
            with peer.converted(model, weights) as file, fresh_service(model, quantization=quantization) as client:
                report.title = f"Tokens a second ({setting(client)})"
                contest = _Contest(model, weights, client, peer, file, Path(saved), report)
                for done, tokens in enumerate(contexts_tokens):
                    show(Progress(f"Generating with {weights}", done, len(contexts_tokens)))
                    contest.one_at_a_time(tokens, repeats)
                contest.batched()
    return report


class _Contest:
    """Times the servers in turn with one type of weights, and adds the results to a report."""

    def __init__(
        self, model: str, weights: str, client: Client, peer: LlamaCpp, file: Path, saved: Path, report: Report
    ) -> None:
        self._tokenizer = tokenizer_of(model)
        self._shape = read_architecture(model, hub.read_config(model))
        self._weights = weights
        self._client = client
        self._peer = peer
        self._file = file
        self._saved = saved
        self._report = report

    def one_at_a_time(self, tokens: int, repeats: int) -> None:
        is_long = tokens >= _LONG_TOKENS
        prefills = Runs(list)
        decodes = Runs(list)
        allowed = []
        saved = self._saved / f"{tokens}.kv"
        with self._serving(1, tokens) as (servers, peers):
            # The slowest prefill is done for the first weights only. Decoding takes as long with any KV.
            if saved.exists():
                peers[_PLAIN].call("/slots/0?action=restore", {"filename": saved.name})
            for repeat in range(repeats):
                prompt = self._prompt(1000 * tokens + (0 if is_long else repeat), tokens)
                for name, complete in servers.items():
                    time.sleep(_PAUSE_SECONDS)
                    rates = complete(prompt, 0)
                    decodes[name].append(rates.decode)
                    if rates.prefill:
                        prefills[name].append(rates.prefill)
                allowed.append(limits.read_bytes_per_second("cpu") / self._step_bytes(tokens))
            if is_long:
                peers[_PLAIN].call("/slots/0?action=save", {"filename": saved.name})
        self._compare(f"prefill, {tokens:,}", prefills, 1.5)
        self._compare(f"decode, {tokens:,}", decodes, 1.6 if is_long else 1.3, allowed)

    def batched(self) -> None:
        prompts = [self._prompt(seed, _BATCH_CONTEXT_TOKENS) for seed in range(_BATCH)]
        runs = Runs(list)
        with self._serving(_BATCH, _BATCH_CONTEXT_TOKENS) as (servers, _):
            for name, complete in servers.items():
                _batch_rate(complete, prompts)  # caches the prompts
                runs[name].append(_batch_rate(complete, prompts))
        self._compare(f"{_BATCH} at once, {_BATCH_CONTEXT_TOKENS}", runs, 1.2)

    @contextlib.contextmanager
    def _serving(self, slots: int, tokens: int) -> Iterator[tuple[dict[str, Complete], dict[str, Server]]]:
        """Yields how to complete on each server, and llama.cpp's servers themselves."""
        slot_tokens = tokens + 256
        common = ("--cache-ram", 0, "--slot-save-path", self._saved)
        with contextlib.ExitStack() as running:
            peers = {
                name: running.enter_context(self._peer.serving(self._file, slots, slot_tokens, *common, *flags))
                for name, flags in _FLAGS.items()
            }
            servers: dict[str, Complete] = {"evoke": functools.partial(_evoke, self._client, slot_tokens)}
            servers |= {name: functools.partial(_llama, server) for name, server in peers.items()}
            yield servers, peers

    def _prompt(self, seed: int, tokens: int) -> list[int]:
        text = corpus.exactly(seed, tokens, self._tokenizer).replace("\n\n", f"{seed}\n")
        return list(self._tokenizer.encode(text)[:tokens])

    def _step_bytes(self, tokens: int) -> float:
        """What decoding one token must read: every weight but the embedding, and the context's KV."""
        shape = self._shape
        weight_bytes = (shape.parameters - shape.vocabulary * shape.hidden) * _WEIGHTS[self._weights][1]
        return weight_bytes + tokens * shape.kv_bytes_per_token(shape.stored_dtype)

    def _compare(self, step: str, runs: Runs, target: float, allowed: Sequence[float] = ()) -> None:
        case = f"{self._weights} {step}"
        cells = {name: spread(runs[name]) if name in runs else "" for name in ("evoke", *_FLAGS)}
        cells["the memory's limit"] = spread(allowed) if allowed else ""
        self._report.rows.append({"weights, step and context": case} | cells)
        ours = statistics.median(runs["evoke"])
        theirs = max(statistics.median(runs[name]) for name in _FLAGS if name in runs)
        self._report.bars.append(Bar(f"{case} / llama.cpp's best", ours / theirs, target))
        if allowed:
            self._report.bars.append(Bar(f"{case} / the memory's limit", ours / statistics.median(allowed), 0.65))


def _batch_rate(complete: Complete, prompts: list[list[int]]) -> float:
    time.sleep(_PAUSE_SECONDS)
    with ThreadPoolExecutor(len(prompts)) as threads:
        started = time.perf_counter()
        list(threads.map(complete, prompts, range(len(prompts))))
        return len(prompts) * _NEW_TOKENS / (time.perf_counter() - started)


def _evoke(client: Client, budget: int, prompt: list[int], _: int) -> Rates:
    stats = client.complete(prompt, _NEW_TOKENS, budget=budget, ignore_eos=True).stats
    is_new = 2 * stats.prefilled_tokens > len(prompt)
    prefill = stats.prefilled_tokens / stats.first_token_seconds if is_new else None
    return Rates(prefill, (stats.generated_tokens - 1) / stats.decode_seconds)


def _llama(server: Server, prompt: list[int], slot: int) -> Rates:
    body = GREEDY | {"prompt": prompt, "n_predict": _NEW_TOKENS, "ignore_eos": True, "id_slot": slot}
    timings = server.call("/completion", body)["timings"]
    prefill = timings["prompt_per_second"] if 2 * timings["prompt_n"] > len(prompt) else None
    return Rates(prefill, 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"])
