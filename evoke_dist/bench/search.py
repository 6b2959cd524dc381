"""The summaries of a very long session: the memory that they take, and the time to plan a prompt."""

import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import torch

from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, spread, tokenizer_of
from evoke_dist.blocks.keys import KEY_BYTES, BlockKey
from evoke_dist.context.catalog import Catalog
from evoke_dist.context.planner import plan_view
from evoke_dist.context.standing import TOPICS, Standing
from evoke_dist.engine.generate.layout import Layout
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model import hub
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies import Turn
from evoke_dist.policies.evoke import EvokePolicy
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.index import Query, SummaryIndex

_DOCUMENT_TOKENS = 50_000
_QUESTIONS = 41
_BUDGET = 4096


def run(model: str, tokens: int, show: Callable[[Progress], None]) -> Report:
    """The session is built from its log, as an engine opens one. No KV is needed, so none is computed."""
    tokenizer, embedder = tokenizer_of(model), Embedder(hub.fetch(DEFAULT_EMBEDDER), torch.device("cpu"))
    template = ChatTemplate(model, tokenizer)
    factory = MessageFactory(template, 0)
    embed = functools.cache(lambda text: embedder([text])[0])
    log = []
    for seed, start in enumerate(range(0, tokens, _DOCUMENT_TOKENS)):
        show(Progress("Embedding", start, tokens))
        message = factory.message(
            "user", corpus.exactly(seed, min(_DOCUMENT_TOKENS, tokens - start), tokenizer), f"{seed}.md"
        )
        for block in message.blocks:
            block.key, block.embedding = BlockKey(block.id.to_bytes(KEY_BYTES)), embed(block.text)
        log.append(Change(messages=[message]).encode())
    tracemalloc.start()
    transcript = Transcript()
    index = SummaryIndex(embedder.width)
    catalog = Catalog(Standing(embedder(list(TOPICS), is_query=True).astype("float32")))
    for entry in log:
        transcript.apply(change := Change.decode(entry))
        index.add(change.messages[0].blocks)
        catalog.add(change.messages[0])
    megabytes = tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    searches, plans = list[float](), list[float]()
    for question in map(corpus.question, range(_QUESTIONS)):
        embeddings = embed(question)[None]
        layout = Layout(
            template, transcript, catalog, factory.message("user", question), _BUDGET, np.empty(0, np.int32)
        )
        started = time.perf_counter()
        found = index.search([Query(question)], embeddings, _BUDGET * 3 // 2)
        searched = time.perf_counter()
        plan_view(layout.request(found, _BUDGET), EvokePolicy().plan(Turn(_BUDGET, transcript.latest, found.copy)))
        searches.append(1000 * (searched - started))
        plans.append(1000 * (time.perf_counter() - searched))
    row = {
        "tokens": transcript.tokens,
        "blocks": len(transcript.spans),
        "search, ms": spread(searches),
        "plan, ms": spread(plans),
        "MB": round(megabytes),
    }
    bars = [
        Bar("milliseconds to search and plan", statistics.median(np.add(searches, plans).tolist()), 20, False),
        Bar("megabytes of summaries", megabytes, 100, False),
    ]
    return Report(f"One session's summaries, and prompts for a budget of {_BUDGET:,}", [row], bars)
