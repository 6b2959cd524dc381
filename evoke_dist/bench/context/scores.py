"""Runs each kind of set on an engine in this process, and scores the prompts."""

import contextlib
import importlib.util
import itertools
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from evoke_client.api.calls import Add, Ask, Open
from evoke_client.api.requests import Addition, Question, SessionOptions
from evoke_client.api.results import Progress, Reply
from evoke_client.errors import InputError
from evoke_dist.api.history import Owner
from evoke_dist.api.internal import Chat
from evoke_dist.bench import tiny_models
from evoke_dist.bench.context import rivals
from evoke_dist.bench.context.data import AgentRuns, CodeQuestions, FollowUps, HistorySet, read_sets
from evoke_dist.bench.quality.qa_data import without_space
from evoke_dist.bench.remote_store import separate_store
from evoke_dist.bench.report import Bar, Report, ShowProgress, token_counter
from evoke_dist.engine.engine import Engine
from evoke_dist.model import hub
from evoke_dist.model.loading import load_model
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.serving.history import Offer, build_history
from evoke_dist.serving.parts import Sent
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool

_BUDGETS = {AgentRuns: (3072, 4096), FollowUps: (4096,), CodeQuestions: (4096, 16384)}
_MEASURES = {AgentRuns: "steps with all ids", FollowUps: "text of the passages", CodeQuestions: "definitions"}
_WINDOW_TOKENS = 65536

Scores = Iterator[tuple[float, float]]  # for each case: EVOKE's, and the rival's


def run(path: Path, budgets: Sequence[int], policy: str, code: Path | None, show: ShowProgress) -> Report:
    """`code` is the folder of the package that a set asks about, if that is not the installed one."""
    sets = read_sets(path)
    report = Report(f"The share in view, under the policy {policy}")
    with _engine() as engine:
        embed = Embedder(hub.fetch(DEFAULT_EMBEDDER), torch.device("cpu"))
        trials = Trials(engine, policy, embed, token_counter(tiny_models.TOKENIZER), code, show)
        for name, each in sets.items():
            for budget in budgets or _BUDGETS[type(each)]:
                pairs = list(trials.scores(name, each, budget))
                if pairs:
                    _add_row(report, name, each, budget, pairs)
    return report


def _add_row(report: Report, name: str, kind: HistorySet, budget: int, pairs: list[tuple[float, float]]) -> None:
    ours, theirs = map(statistics.fmean, zip(*pairs, strict=True))
    rival = "truncation" if isinstance(kind, AgentRuns) else "plain search"
    row: dict[str, Any] = {"set": name, "in view": _MEASURES[type(kind)], "budget": budget, "cases": len(pairs)}
    report.rows.append(row | {"evoke": round(ours, 3), "rival": rival, "its share": round(theirs, 3)})
    report.bars.append(Bar(f"{name} at {budget:,}, evoke / {rival}", ours / max(theirs, 1e-9), 1.0))


@contextlib.contextmanager
def _engine() -> Iterator[Engine]:
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder, separate_store() as store:
        model, _ = tiny_models.save(Path(folder), window_tokens=_WINDOW_TOKENS)
        with (
            contextlib.closing(StorePool(Roster({store.store_id: store.address}), "auto")) as pool,
            contextlib.closing(Engine(load_model(model, device="cpu"), pool)) as engine,
        ):
            yield engine


@dataclass(frozen=True)
class Trials:
    engine: Engine
    policy: str
    embed: Embedder
    count_tokens: rivals.CountTokens
    code: Path | None
    show: ShowProgress

    def scores(self, name: str, cases: HistorySet, budget: int) -> Scores:
        session = SessionOptions(f"{name} {budget}", budget, self.policy)
        if isinstance(cases, AgentRuns):
            return self._agent_runs(session, cases, budget)
        if isinstance(cases, FollowUps):
            return self._follow_ups(session, cases, budget)
        return self._code(session, cases, budget)

    def _agent_runs(self, session: SessionOptions, cases: AgentRuns, budget: int) -> Scores:
        """Only the steps whose history is over the budget count."""
        for number, recorded in enumerate(cases.runs):
            self.show(Progress(session.name, number, len(cases.runs)))
            own = replace(session, name=f"{session.name} {number}")
            for at, needs in recorded.needs.items():
                sent = recorded.messages[:at]
                history, _ = build_history(itertools.starmap(Sent, enumerate(sent)), "messages", Offer(), {}, Owner())
                counted = self.engine.submit(Chat(own, history, Question("?", 1, echo=True))).result()
                if counted.prompt_tokens > budget:
                    ours = counted.reply.prompt or ""
                    theirs = rivals.truncated(sent, budget, self.count_tokens)
                    yield all(id in ours for id in needs), all(id in theirs for id in needs)

    def _follow_ups(self, session: SessionOptions, cases: FollowUps, budget: int) -> Scores:
        """All the conversations take place in one session, one after another."""
        search = self._read(session, cases.documents)
        for number, conversation in enumerate(cases.conversations):
            self.show(Progress(session.name, number, len(cases.conversations)))
            *earlier, question = conversation.messages
            for message in earlier:
                self._add(session, Addition(message.text, role=message.role))
            ours = [block.text for block in self._ask(session, question.text).recalled if block.name]
            theirs = search.shown(question.text, " ".join(each.text for each in earlier[-2:]), budget)
            wanted = [cases.documents[name] for name in conversation.sources]
            yield _covered(wanted, ours), _covered(wanted, theirs)
            self._add(session, Addition(question.text, role="user"))
            self._add(session, Addition(conversation.answer, role="assistant"))

    def _code(self, session: SessionOptions, cases: CodeQuestions, budget: int) -> Scores:
        folder = self.code or _installed(cases.package)
        files = {str(file.relative_to(folder)): file.read_text() for file in sorted(folder.rglob("*.py"))}
        if not files:
            raise InputError(f"{folder} has no .py files")
        search = self._read(session, {name: text for name, text in files.items() if text.strip()})
        for number, (question, lines) in enumerate(cases.evidence.items()):
            self.show(Progress(session.name, number, len(cases.evidence)))
            ours = self._ask(session, question).prompt or ""
            theirs = "\n".join(search.shown(question, "", budget))
            yield statistics.fmean(line in ours for line in lines), statistics.fmean(line in theirs for line in lines)

    def _read(self, session: SessionOptions, documents: Mapping[str, str]) -> rivals.PlainSearch:
        self.engine.submit(Open(session)).result()
        for number, (name, text) in enumerate(documents.items()):
            self.show(Progress(f"Reading: {session.name}", number, len(documents)))
            self._add(session, Addition(text, name))
        return rivals.PlainSearch(documents, self.embed, self.count_tokens)

    def _add(self, session: SessionOptions, addition: Addition) -> None:
        self.engine.submit(Add(session, addition)).result()

    def _ask(self, session: SessionOptions, question: str) -> Reply:
        return self.engine.submit(Ask(session, Question(question, 1, remember=False, echo=True))).result()


def _covered(wanted: Sequence[str], shown: Sequence[str]) -> float:
    """The share of the wanted texts' characters that stand in a piece which is shown, white space ignored."""
    pieces = list(filter(None, map(without_space, shown)))
    found = total = 0
    for text in map(without_space, wanted):
        is_shown = bytearray(len(text))
        for piece in pieces:
            start = text.find(piece)
            if start >= 0:
                is_shown[start : start + len(piece)] = b"\1" * len(piece)
        found += sum(is_shown)
        total += len(text)
    return found / total


def _installed(package: str) -> Path:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if not spec or not spec.submodule_search_locations:
        raise InputError(f"the package {package!r} is not installed: give its folder with --code")
    return Path(spec.submodule_search_locations[0])
