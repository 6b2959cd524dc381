"""Asks questions about real documents of EVOKE, of a retrieval pipeline, and of the model given the gold evidence."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from evoke_client import Client, Session
from evoke_client.api.results import Progress, Reply
from evoke_client.errors import InputError
from evoke_dist.bench.quality import qa_chunks, qa_data, qa_report, qa_rival
from evoke_dist.bench.quality.qa_chunks import Chunk
from evoke_dist.bench.quality.qa_data import ENGLISH, Query, QuestionSet
from evoke_dist.bench.quality.qa_report import CEILING, OURS, RIVAL, Answer, SetResult
from evoke_dist.bench.report import Report, ShowProgress, fresh_service, setting
from evoke_dist.client import connect
from evoke_dist.model import hub
from evoke_dist.recall.embedder import Embedder
from evoke_dist.recall.reranker import Reranker
from evoke_dist.telemetry.machine import usable_cores

PROMPT = "Answer in a few words. {}"
MAX_TOKENS = 20
_WARM_UP = "What is this about?"


@dataclass(frozen=True)
class Choices:
    model: str
    budget: int
    sets: Sequence[str]  # empty means all
    questions: int | None  # in each set
    documents: int | None  # in each set
    seed: int
    evidence_only: bool
    data_dir: Path | None
    answers: Path | None
    skip: int = 0  # how many questions of each set to leave out, in the order of the seed


def run(path: Path, choices: Choices, on_set: Callable[[Report], None], show: ShowProgress) -> Report:
    """`on_set` gets each set's figures as soon as they are known."""
    sets = [
        each.sample(choices.questions, choices.documents, choices.seed, choices.skip)
        for each in qa_data.read_sets(path, choices.sets)
    ]
    folders, results = (hub.fetch(qa_rival.EMBEDDER), hub.fetch(qa_rival.RERANKER)), []
    torch.set_num_threads(usable_cores())
    with _open_answers(choices.answers) as journal, _service(choices) as client:
        device = torch.device(client.info().engines[0].device)
        embed, rerank = Embedder(folders[0], device), Reranker(folders[1], device)
        for each in sets:
            session, chunks = _ingest(client, each, choices.budget, show), qa_chunks.cut(each.documents)
            retriever = qa_rival.Retriever(chunks, each.language, embed, rerank)
            replies = each.language == ENGLISH and not choices.evidence_only
            empty = client.session("bench qa", policy="full")
            systems = _Systems(session, empty, retriever, chunks, list(each.documents.values()), replies)
            results.append(result := _ask_all(systems, each, journal, show))
            on_set(Report(f"Finished {each.name}", list(qa_report.rows(each.name, [result]))))
            session.release()
            empty.delete()
        title = f"Answers at a budget of {choices.budget:,} ({setting(client)})"
    return qa_report.report(f"{title}. In brackets: the paired 95% interval, by bootstrap.", results)


@dataclass(frozen=True)
class _Systems:
    """The three systems, set up for one set. They share an engine, so they prefill and decode equally fast."""

    session: Session  # holds the documents
    empty: Session  # holds nothing, so it prefills all that it is asked
    retriever: qa_rival.Retriever
    chunks: list[Chunk]
    documents: list[str]
    replies: bool  # if not, only evidence is measured

    def warm_up(self) -> None:
        self.session.ask(_WARM_UP, max_tokens=1, remember=False)
        self.empty.ask(_WARM_UP, max_tokens=1, remember=False)
        self.retriever.retrieve(_WARM_UP)

    def ask(self, query: Query) -> Iterator[tuple[str, Answer]]:
        max_tokens = MAX_TOKENS if self.replies else 1
        reply = self.session.ask(PROMPT.format(query.text), max_tokens=max_tokens, remember=False)
        saw_all = reply.stats.context_share >= 1  # documents that fit the budget are shown without being recalled
        shown = self.documents if saw_all else [block.text for block in reply.recalled]
        yield OURS, self._score(query, shown, reply if self.replies else None, 0.0)
        started = time.perf_counter()
        retrieved = self.retriever.retrieve(query.text)
        yield RIVAL, self._from_chunks(query, retrieved, time.perf_counter() - started)
        if self.replies:
            yield CEILING, self._from_chunks(query, qa_chunks.holding(query.evidence, self.chunks), 0.0)

    def _from_chunks(self, query: Query, chunks: list[Chunk], search_seconds: float) -> Answer:
        prompt = "\n\n".join([*(chunk.shown for chunk in chunks), PROMPT.format(query.text)])
        reply = self.empty.ask(prompt, max_tokens=MAX_TOKENS, remember=False) if self.replies else None
        shown = [piece for chunk in chunks for piece in (chunk.heading, chunk.text)]
        return self._score(query, shown, reply, search_seconds)

    def _score(self, query: Query, shown: list[str], reply: Reply | None, search_seconds: float) -> Answer:
        scores = {"evidence": qa_data.evidence_found(shown, query, self.documents)}
        if reply is None:
            return Answer(scores, shown)
        scores |= {"F1": qa_data.f1(reply.text, query), "right": float(qa_data.is_right(reply.text, query))}
        return Answer(scores, shown, reply.text, search_seconds + reply.stats.first_token_seconds)


def _ask_all(systems: _Systems, questions: QuestionSet, journal: TextIO, show: ShowProgress) -> SetResult:
    result = SetResult(questions.name, questions.language, {})
    systems.warm_up()
    for done, query in enumerate(questions.queries):
        show(Progress(f"Asking: {questions.name}", done, len(questions.queries)))
        about = {"set": questions.name, "question": query.text, "answers": query.answers, "evidence": query.evidence}
        for system, answer in systems.ask(query):
            result.answers.setdefault(system, []).append(answer)
            print(json.dumps(about | {"system": system} | dataclasses.asdict(answer)), file=journal, flush=True)
    return result


def _ingest(client: Client, questions: QuestionSet, budget: int, show: ShowProgress) -> Session:
    """Builds the session anew, so that today's code cuts and indexes it. KV that is already stored is reused."""
    if (name := f"bench qa {questions.name}") in client.sessions():
        client.session(name).delete()
    session = client.session(name, budget)
    for done, (source, text) in enumerate(questions.documents.items()):
        show(Progress(f"Reading: {questions.name}", done, len(questions.documents)))
        session.add(text, source)
    return session


def _service(choices: Choices) -> contextlib.AbstractContextManager[Client]:
    if choices.data_dir:
        return connect("", model=choices.model, data_dir=choices.data_dir, object_store="")
    return fresh_service(choices.model)


def _open_answers(path: Path | None) -> TextIO:
    try:
        return Path(path or os.devnull).open("w")
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None
