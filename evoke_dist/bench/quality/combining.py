"""Whether the stored KV of a long prompt answers as well as the same text prefilled afresh."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evoke_client import Client
from evoke_client.api.results import Progress, Reply
from evoke_client.errors import InputError
from evoke_dist.bench.quality import qa_data
from evoke_dist.bench.quality.qa import MAX_TOKENS, PROMPT, Choices
from evoke_dist.bench.quality.qa_data import ENGLISH, Query, QuestionSet, without_space
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, tokenizer_of
from evoke_dist.blocks.summary import take_fitting
from evoke_dist.policies import Plan, Policy, Turn

_WHOLE, _PASSAGES = "1.5 budgets, shown whole", "4 budgets, a fifth shown"
_RUN_BLOCKS = 4
_PLACE = "(the question)"

Ask = Callable[[str], Reply]


@dataclass(frozen=True)
class EveryFifthRun(Policy):
    """Every question gets the same passages, in time order, so that the fresh prompt is prefilled only once."""

    uses_matches = False

    def plan(self, turn: Turn) -> Plan:
        blocks = turn.latest(2**30)
        chosen = (block for at, block in enumerate(blocks) if at // _RUN_BLOCKS % 5 == 2)
        return Plan(0, [take_fitting(chosen, turn.room_tokens)], placement="time")


def run(path: Path, choices: Choices, quantization: str | None, show: ShowProgress) -> Report:
    sets = [each for each in qa_data.read_sets(path, choices.sets) if each.language == ENGLISH]
    scores: dict[str, list[tuple[float, ...]]] = {_WHOLE: [], _PASSAGES: []}
    with fresh_service(choices.model, quantization=quantization) as client:
        report = Report(f"Texts that were read at a budget of {choices.budget:,} ({setting(client)})")
        for each in sets:
            questions = each.sample(None, None, choices.seed, choices.skip)
            for case, stored, fresh, shown in _cases(client, questions, choices, show):
                queries = [query for query in questions.queries if _is_answered_by(query, shown)][: choices.questions]
                for done, query in enumerate(queries):
                    show(Progress(f"Asking: {each.name}, {case}", done, len(queries)))
                    scores[case].append(_scores(query, stored, fresh))
    for case, found in scores.items():
        if not found:
            raise InputError(f"no question has its evidence in the text of {case}: raise the budget")
        means = [round(statistics.fmean(column), 3) for column in zip(*found, strict=True)]
        names = "F1, stored", "F1, fresh", "right, stored", "right, fresh", "tokens prefilled"
        report.rows.append({"text": case, "questions": len(found), **dict(zip(names, means, strict=True))})
        report.bars.append(Bar(f"F1 of {case}, stored / fresh", means[0] / max(means[1], 1e-9), 0.9))
    return report


def _cases(
    client: Client, questions: QuestionSet, choices: Choices, show: ShowProgress
) -> Iterator[tuple[str, Ask, Ask, str]]:
    """Each case's name, its ways to ask from stored and from fresh KV, and the text that they show."""
    budget = choices.budget
    tokenizer = tokenizer_of(choices.model).backend_tokenizer
    everything = "\n\n".join(questions.documents.values())
    ends = [end for _, end in tokenizer.encode(everything, add_special_tokens=False).offsets]
    whole, long = (everything[: ends[:tokens][-1]] for tokens in (budget * 3 // 2, 4 * budget))

    def asking(name: str, **options: Any) -> Ask:
        session = client.session(name)
        return lambda text: session.ask(text, MAX_TOKENS, False, **options)

    client.session("read", budget).add(whole, "text", progress=show)
    client.session("read", 2 * budget)
    client.session("in order", 2 * budget).add(whole, "text", progress=show)
    yield _WHOLE, asking("read", sources="text"), asking("in order", sources="text"), whole
    client.session("long", budget, f"{__name__}:{EveryFifthRun.__name__}").add(long, "text", progress=show)
    stored = asking("long", echo=True)
    before, after = (stored(_PLACE).prompt or "").split(_PLACE)

    def afresh(text: str) -> Reply:
        reply = client.complete(before + text + after, MAX_TOKENS, budget=2 * budget)
        assert isinstance(reply, Reply)
        return reply

    yield _PASSAGES, stored, afresh, before
    for name in ("read", "in order", "long"):
        client.session(name).delete()


def _is_answered_by(query: Query, shown: str) -> bool:
    return all(without_space(quote) in without_space(shown) for quote in query.evidence)


def _scores(query: Query, stored: Ask, fresh: Ask) -> tuple[float, ...]:
    replies: Sequence[Reply] = [ask(PROMPT.format(query.text)) for ask in (stored, fresh)]
    f1s = (qa_data.f1(reply.text, query) for reply in replies)
    rights = (qa_data.is_right(reply.text, query) for reply in replies)
    return *f1s, *rights, replies[0].stats.prefilled_tokens
