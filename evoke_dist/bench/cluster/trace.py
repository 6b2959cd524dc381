"""Replays a trace in Mooncake's format on three engines, with the store pool and without it."""

import contextlib
import functools
import json
import random
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from evoke_client.api.requests import Question, SessionOptions
from evoke_client.api.results import CountedReply, Progress
from evoke_client.background import RequestHandle
from evoke_client.errors import InputError
from evoke_client.files.reading import read_text
from evoke_dist.actors.router.routing_table import RoutingTable
from evoke_dist.api.history import ChatMessage, History
from evoke_dist.api.internal import Chat
from evoke_dist.bench import tiny_models
from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.bench.report import Bar, Report, ShowProgress, tokenizer_of
from evoke_dist.blocks.format import Buffer
from evoke_dist.engine.engine import Engine
from evoke_dist.model.loading import load_model
from evoke_dist.store.pool import StorePool
from evoke_dist.store.server import Limits
from evoke_dist.telemetry.counters import Counters

_ENGINES, _AT_ONCE = 3, 4
_BLOCK_WORDS = 40  # a block of the trace, which has 512 tokens, becomes a paragraph of this many tokens
_HOT_TOKENS, _KV_BYTES = 16_384, 256  # of each engine, and of one token of the tiny model
_LIMITS = Limits(warm_bytes=64 << 20, cold_bytes=1 << 30, log_bytes=1 << 30)


class _Outcome(NamedTuple):
    prompt_tokens: int
    hit_tokens: int


class _NoBlocks(StorePool):
    """Keeps logs only, so a block that leaves an engine's hot tier is lost."""

    def put(self, blocks: Sequence[Buffer]) -> None:
        pass


def run(path: Path, requests: int | None, show: ShowProgress) -> Report:
    trace = _read(path)[:requests]
    distinct, blocks = len({id for ids in trace for id in ids}), sum(map(len, trace))
    unbounded = 1 - distinct / blocks  # equal ids have equal prefixes, so every repeat can hit
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        models = tiny_models.save(Path(folder), window_tokens=_HOT_TOKENS)
        pooled, alone = (
            _replay(trace, Path(folder, kind.__name__), models, kind, show) for kind in (StorePool, _NoBlocks)
        )
    rates = {
        "a cache without bounds": unbounded,
        "three engines and the store pool": pooled.hit_tokens / pooled.prompt_tokens,
        "the same engines with no store pool": alone.hit_tokens / alone.prompt_tokens,
    }
    rows = [{"cache": name, "hit rate": f"{rate:.1%}"} for name, rate in rates.items()]
    share = _ENGINES * _HOT_TOKENS / (distinct * _BLOCK_WORDS)
    title = f"{len(trace):,} requests of {path.name}; the hot tiers together hold {share:.1%} of their distinct text"
    return Report(
        title,
        rows,
        [Bar("the pool's hit rate / the unbounded one", list(rates.values())[1] / max(unbounded, 1e-9), 0.9)],
    )


def _read(path: Path) -> list[list[int]]:
    """Returns each request's block ids."""
    trace = []
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        for number, line in enumerate(read_text(file).splitlines(), 1):
            try:
                trace += [[int(id) for id in json.loads(line)["hash_ids"]]] if line.strip() else []
            except (ValueError, LookupError, TypeError):
                raise InputError(f"line {number} of {file} is not a JSON object with a list of hash_ids") from None
    if not any(trace):
        raise InputError(f"{path} has no requests: give a .jsonl trace, or a folder with one")
    return list(filter(None, trace))


def _replay(
    trace: list[list[int]], folder: Path, models: tuple[str, str], kind: type[StorePool], show: ShowProgress
) -> _Outcome:
    """Each request is a new chat. The template's own tokens, which always hit or always miss, are not counted."""
    with contextlib.ExitStack() as opened:
        roster, engines = opened.enter_context(contextlib.closing(LocalPool(folder, _ENGINES, _LIMITS))).roster, {}
        for name in map(str, range(_ENGINES)):
            storage = opened.enter_context(contextlib.closing(kind(roster)))
            model = load_model(models[0], "float32", "cpu", _HOT_TOKENS * _KV_BYTES)
            engines[name] = opened.enter_context(
                contextlib.closing(Engine(model, storage, models[1], prefetch_bytes=0))
            )
        table = RoutingTable(lambda: {name: len(each.scheduler.requests) for name, each in engines.items()}, Counters())
        running, counts = deque[RequestHandle[CountedReply]](), list[CountedReply]()
        for number, ids in enumerate(trace):
            show(Progress("Replaying", number, len(trace)))
            message = ChatMessage("user", "".join(map(_paragraph, ids)))
            call = Chat(
                SessionOptions(str(number), _HOT_TOKENS), History((message,), (message.key,)), Question(message.text, 1)
            )
            route = table.route((call.options.tenant, call.options.name), None, call.prefix)
            table.new_sessions.clear()  # the loads are current
            assert route
            running.append(engines[route.engine].submit(call))
            while len(running) >= (_AT_ONCE if number < len(trace) - 1 else 1):
                counts.append(running.popleft().result())
    preamble = len(model.template.preamble(None))
    hits = (max(each.prompt_tokens - each.reply.stats.prefilled_tokens - preamble, 0) for each in counts)
    return _Outcome(sum(map(len, trace)) * _BLOCK_WORDS, sum(hits))


def _paragraph(id: int) -> str:
    return "".join(random.Random(id).choices(_words(), k=_BLOCK_WORDS - 3)) + ".\n\n"


@functools.cache
def _words() -> list[str]:
    """Words of one token each, with their leading space."""
    tokenizer = tokenizer_of(tiny_models.TOKENIZER)
    return [word for id in range(2000, 6000) if (word := tokenizer.decode([id]))[1:].isalpha() and word[0] == " "]
