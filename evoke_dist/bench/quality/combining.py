"""Whether the stored KV of a long prompt answers as well as the same text prefilled afresh."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evoke_client import Client
from evoke_client.api.results import Progress, Reply
from evoke_client.errors import InputError
from evoke_dist.bench.quality import qa_data
from evoke_dist.bench.quality.qa import MAX_TOKENS, PROMPT, Choices
from evoke_dist.bench.quality.qa_data import ENGLISH, Query, QuestionSet, without_space
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, tokenizer_of

_WHOLE = "1.5 budgets, shown whole"
_PASSAGES = "4 budgets, the better passages"

Ask = Callable[[str], tuple[Reply, Reply]]  # a question's replies from stored KV, and from fresh KV


def run(path: Path, choices: Choices, quantization: str | None, show: ShowProgress) -> Report:
    sets = [each for each in qa_data.read_sets(path, choices.sets) if each.language == ENGLISH]
    scores: dict[str, list[tuple[float, ...]]] = {_WHOLE: [], _PASSAGES: []}
    with fresh_service(choices.model, quantization=quantization) as client:
        report = Report(f"Texts that were read at a budget of {choices.budget:,} ({setting(client)})")
        for each in sets:
            questions = each.sample(None, None, choices.seed, choices.skip)
            for case, budgets, prepare in ((_WHOLE, 1.5, _whole), (_PASSAGES, 4, _passages)):
                text = _beginning(questions, choices.model, int(budgets * choices.budget))
                queries = [query for query in questions.queries if _is_answered_by(query, text)][: choices.questions]
                with prepare(client, text, choices.budget, show) as ask:
                    for done, query in enumerate(queries):
                        show(Progress(f"Asking: {each.name}, {case}", done, len(queries)))
                        scores[case].append(_scores(query, ask))
    for case, found in scores.items():
        if not found:
            raise InputError(f"no question has its evidence in the text of {case}: raise the budget")
        means = [round(statistics.fmean(column), 3) for column in zip(*found, strict=True)]
        names = "F1, stored", "F1, fresh", "right, stored", "right, fresh", "tokens prefilled"
        report.rows.append({"text": case, "questions": len(found), **dict(zip(names, means, strict=True))})
        report.bars.append(Bar(f"F1 of {case}, stored / fresh", means[0] / max(means[1], 1e-9), 0.9))
    return report


def _beginning(questions: QuestionSet, model: str, tokens: int) -> str:
    everything = "\n\n".join(questions.documents.values())
    offsets = tokenizer_of(model).backend_tokenizer.encode(everything, add_special_tokens=False).offsets
    _, end = offsets[:tokens][-1]
    return everything[:end]


@contextmanager
def _whole(client: Client, text: str, budget: int, show: ShowProgress) -> Iterator[Ask]:
    client.session("read", budget).add(text, "text", progress=show)
    read = client.session("read", 2 * budget)
    in_order = client.session("in order", 2 * budget)
    in_order.add(text, "text", progress=show)

    def ask(question: str) -> tuple[Reply, Reply]:
        stored = read.ask(question, MAX_TOKENS, remember=False, sources="text")
        return stored, in_order.ask(question, MAX_TOKENS, remember=False, sources="text")

    yield ask
    read.delete()
    in_order.delete()


@contextmanager
def _passages(client: Client, text: str, budget: int, show: ShowProgress) -> Iterator[Ask]:
    session = client.session("long", budget, "evoke(placement=time, recall_again=false)")
    session.add(text, "text", progress=show)

    def ask(question: str) -> tuple[Reply, Reply]:
        stored = session.ask(question, MAX_TOKENS, remember=False, echo=True)
        assert stored.prompt
        fresh = client.complete(stored.prompt, MAX_TOKENS, budget=2 * budget)
        assert isinstance(fresh, Reply)
        return stored, fresh

    yield ask
    session.delete()


def _is_answered_by(query: Query, shown: str) -> bool:
    return all(without_space(quote) in without_space(shown) for quote in query.evidence)


def _scores(query: Query, ask: Ask) -> tuple[float, ...]:
    replies = ask(PROMPT.format(query.text))
    f1s = (qa_data.f1(reply.text, query) for reply in replies)
    rights = (qa_data.is_right(reply.text, query) for reply in replies)
    return *f1s, *rights, replies[0].stats.prefilled_tokens
