"""Prefetch on real conversations: its hit rate against LRU's, and what it saves over a slow link."""

import contextlib
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from evoke_client.api.calls import Add, Ask
from evoke_client.api.requests import Addition, Question, SessionOptions
from evoke_client.api.results import Progress
from evoke_client.errors import InputError
from evoke_dist.bench.quality.locomo_data import Conversation, read_conversations
from evoke_dist.bench.remote_store import delayed_link, separate_store
from evoke_dist.bench.report import Bar, Report
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.engine import Engine
from evoke_dist.engine.kv.session_prefetcher import MATCH_TOKENS, MATCHES, STAGED_BLOCKS
from evoke_dist.engine.scheduler.needs import embed
from evoke_dist.engine.session.change import Change, Scores
from evoke_dist.engine.session.embedding import embed_blocks
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.loading import load_model
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies.evoke import EvokePolicy
from evoke_dist.policies.interface import Turn
from evoke_dist.recall.index import Query, SummaryIndex
from evoke_dist.recall.predictor import Predictor
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool

_DELAY_SECONDS = 0.005
_BUDGET = 1024


@dataclass
class _Hits:
    needed: int = 0
    lru: int = 0
    predicted: int = 0


def run(path: Path, model: str, turns: int, show: Callable[[Progress], None]) -> Report:
    conversations, loaded = read_conversations(path), load_model(model)
    with (
        separate_store() as store,
        delayed_link(store.address, _DELAY_SECONDS) as address,
        contextlib.ExitStack() as opened,
    ):
        engines = {}
        for name, prefetch_bytes in (("off", 0), ("on", 256 << 20)):
            pool = opened.enter_context(contextlib.closing(StorePool(Roster({store.store_id: address}), "grpc")))
            engines[name] = opened.enter_context(
                contextlib.closing(Engine(loaded, pool, prefetch_bytes=prefetch_bytes))
            )
        hits = {}
        for done, conversation in enumerate(conversations):
            show(Progress("Replaying", done, len(conversations)))
            hits[conversation.name] = engines["on"].start(_replay(loaded.template, conversation)).result()
        hits["all"] = total = _Hits(*(sum(getattr(each, name) for each in hits.values()) for name in vars(_Hits())))
        if not total.lru:
            raise InputError(f"the conversations in {path} are too short to need recall at a budget of {_BUDGET}")
        milliseconds = _first_tokens(engines, conversations[0], turns, show)
    report = Report(f"Share of recalled blocks found in a buffer of {STAGED_BLOCKS}, at a budget of {_BUDGET:,}")
    report.rows = [
        {"conversation": name, "blocks needed": each.needed}
        | {
            label: round(count / max(each.needed, 1), 3)
            for label, count in (("LRU", each.lru), ("prefetch", each.predicted))
        }
        for name, each in hits.items()
    ]
    means = {name: statistics.mean(times) for name, times in milliseconds.items()}
    timed = f"first token over a 5 ms link, prefetch on / off ({means['on']:.1f} / {means['off']:.1f} ms)"
    report.bars = [
        Bar("hit rate / LRU's", total.predicted / total.lru, 1.2),
        Bar(timed, means["on"] / means["off"], 1, at_least=False),
    ]
    return report


async def _replay(template: ChatTemplate, conversation: Conversation) -> _Hits:
    """Utterances alternate as question and reply. No KV is needed to tell which blocks each question recalls."""
    transcript, index, predictor = Transcript(), SummaryIndex((await embed(["a"])).shape[1]), Predictor()
    lru, hits = OrderedDict[Summary, None](), _Hits()
    for number, text in enumerate(each.text for each in conversation.utterances):
        message = MessageFactory(template, transcript.next_id).message(("user", "assistant")[number % 2], text)
        await embed_blocks(message.blocks)
        matches, scores = index.search([Query(text)], await embed([text]), MATCH_TOKENS)[:MATCHES], None
        if message.role == "user" and transcript.tokens > _BUDGET:
            plan = EvokePolicy().plan(Turn(_BUDGET - message.tokens, transcript.latest, matches.copy))
            recent = set(transcript.latest(plan.recent_tokens))  # hot, so neither buffer spends room on them
            needed = [block for passage in plan.recalled for block in passage if block not in recent]
            staged = [block for block in predictor.likeliest(transcript.spans) if block not in recent][:STAGED_BLOCKS]
            kept = [block for block in lru if block not in recent][-STAGED_BLOCKS:]
            hits.needed += len(needed)
            hits.predicted += sum(block in staged for block in needed)
            hits.lru += sum(block in kept for block in needed)
            scores = Scores({}, {}, [block.id for passage in plan.recalled for block in passage])
            for block in needed:
                lru[block] = lru.pop(block, None)
        predictor.observe(matches)
        transcript.apply(Change(messages=[message], scores=scores))
        index.add(message.blocks)
        lru.update(dict.fromkeys(message.blocks))
    return hits


def _first_tokens(
    engines: dict[str, Engine], conversation: Conversation, turns: int, show: Callable[[Progress], None]
) -> dict[str, list[float]]:
    """The conversation's last turns, live, on each engine in turn."""
    said = [each.text for each in conversation.utterances]
    start = max(1, len(said) - 2 * turns)
    milliseconds: dict[str, list[float]] = {name: [] for name in engines}
    for name, engine in engines.items():
        show(Progress("Reading the conversation's beginning"))
        engine.submit(Add(SessionOptions(name, _BUDGET), Addition("\n".join(said[:start])))).result()
    for at in range(start, len(said) - 1, 2):
        show(Progress("Timing first tokens", at - start, len(said) - start))
        for name in sorted(engines, reverse=at % 4 < 2):
            engine, session = engines[name], SessionOptions(name)
            reply = engine.submit(Ask(session, Question(said[at], max_tokens=1, remember=False))).result()
            milliseconds[name].append(1000 * reply.stats.first_token_seconds)
            for role, text in (("user", said[at]), ("assistant", said[at + 1])):
                engine.submit(Add(session, Addition(text, role=role))).result()
            engine.store.prefetcher.wait_until_idle(10)  # people take longer than this to type
            time.sleep(0.02)
    return milliseconds
