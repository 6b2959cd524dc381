"""The summaries of a very long session: the memory that they take, and the time that a search of them does."""

import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable

import torch

from evoke_dist.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, spread, tokenizer_of
from evoke_dist.blocks.keys import KEY_BYTES, BlockKey
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model import hub
from evoke_dist.model.template import ChatTemplate
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.index import SummaryIndex

_DOCUMENT_TOKENS = 50_000
_QUESTIONS = 41


def run(model: str, tokens: int, show: Callable[[Progress], None]) -> Report:
    """The session is built from its log, as an engine opens one. No KV is needed, so none is computed."""
    tokenizer, embedder = tokenizer_of(model), Embedder(hub.fetch(DEFAULT_EMBEDDER), torch.device("cpu"))
    factory, embed, log = (
        MessageFactory(ChatTemplate(model, tokenizer), 0),
        functools.cache(lambda text: embedder([text])[0]),
        [],
    )
    for seed, start in enumerate(range(0, tokens, _DOCUMENT_TOKENS)):
        show(Progress("Embedding", start, tokens))
        message = factory.message(
            "user", corpus.exactly(seed, min(_DOCUMENT_TOKENS, tokens - start), tokenizer), f"{seed}.md"
        )
        for block in message.blocks:
            block.key, block.embedding = BlockKey(block.id.to_bytes(KEY_BYTES)), embed(block.text)
        log.append(Change(messages=[message]).encode())
    tracemalloc.start()
    transcript, index = Transcript(), SummaryIndex(embedder.width)
    for entry in log:
        transcript.apply(change := Change.decode(entry))
        index.add(change.messages[0].blocks)
    megabytes = tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    times = []
    for question in map(corpus.question, range(_QUESTIONS)):
        embedding, started = embed(question), time.perf_counter()
        index.search(question, embedding, 256)
        times.append(1000 * (time.perf_counter() - started))
    row = {
        "tokens": transcript.tokens,
        "blocks": len(transcript.spans),
        "search, ms": spread(times),
        "MB": round(megabytes),
    }
    bars = [
        Bar("milliseconds a search", statistics.median(times), 20, False),
        Bar("megabytes of summaries", megabytes, 100, False),
    ]
    return Report("One session's summaries", [row], bars)
