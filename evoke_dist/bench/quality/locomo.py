"""Asks LoCoMo's questions under each policy, budget and codec. Each answer is saved at once, so a run can resume."""

import contextlib
import dataclasses
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from evoke_client import Client, Session
from evoke_client.api.requests import SessionOptions
from evoke_client.api.results import Progress
from evoke_client.errors import InputError
from evoke_dist.bench.quality import locomo_report
from evoke_dist.bench.quality.locomo_data import Conversation, Query, f1, read_conversations
from evoke_dist.bench.quality.locomo_report import Answer, Contender
from evoke_dist.bench.report import Report, ShowProgress, fresh_service, setting, token_counter
from evoke_dist.blocks.keys import digest
from evoke_dist.policies import POLICIES, check_policy

# The RAG baseline: it uses the same search, but prefills the retrieved text instead of restoring its KV.
_RETRIEVAL = "evoke(refresh_blocks=100000, recent_share=0, recall_again=false)"
_PROMPT = "Answer in a few words. {}"
_MAX_TOKENS = 24
_TIMED_QUESTIONS, _COPIES = 8, 8
_TURN_TOKENS = 160  # room for the preamble, a question and its answer


@dataclass(frozen=True)
class Choices:
    model: str
    policies: Sequence[str]  # empty means all
    budgets: Sequence[int]
    codecs: Sequence[str]
    conversations: int | None
    questions: int | None
    cut_tokens: int | None
    seed: int


def run(path: Path, output: Path, choices: Choices, show: ShowProgress) -> Report:
    contenders = list(_contenders(choices))
    conversations = _sample(read_conversations(path)[: choices.conversations], choices)
    try:
        output.mkdir(parents=True, exist_ok=True)
        journal = (output / "answers.jsonl").open("a+")
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}") from None
    with journal, fresh_service(choices.model) as client:
        journal.seek(0)
        known, answers = {answer.id: answer for answer in _saved_answers(journal.read())}, []
        title, engine = setting(client), client.info().engines[0]
        longest = max(map(token_counter(choices.model), (each.text for each in conversations)))
        if longest + _TURN_TOKENS > min(engine.window_tokens, engine.hot_capacity_tokens):
            contenders = [each for each in contenders if each.policy != "full"]
        for done, (conversation, contender) in enumerate(itertools.product(conversations, contenders)):
            show(Progress(f"{conversation.name}: {contender.policy}", done, len(conversations) * len(contenders)))
            for answer in _ask(client, title, conversation, contender, known):
                if answer.id not in known:
                    print(f"\n{json.dumps(dataclasses.asdict(answer))}", end="", file=journal, flush=True)
                answers.append(answer)
    if not answers:
        raise InputError(f"`full` cannot hold {longest:,} tokens: give --cut, or another policy")
    count = f"{sum(len(each.queries) for each in conversations)} questions on {len(conversations)} conversations"
    return locomo_report.write(output, f"F1 of {count} of up to {longest:,} tokens ({title})", answers)


def _contenders(choices: Choices) -> Iterator[Contender]:
    for policy in dict.fromkeys(choices.policies or (*POLICIES, "retrieval")):
        check_policy(_RETRIEVAL if policy == "retrieval" else policy)
        for budget, codec in itertools.product([None] if policy == "full" else choices.budgets, choices.codecs):
            SessionOptions("check", budget, codec=codec)
            yield Contender(policy, budget, codec)


def _sample(conversations: list[Conversation], choices: Choices) -> list[Conversation]:
    """Samples the questions. With the same seed, a larger sample contains every smaller one."""
    if choices.cut_tokens:
        count_tokens = token_counter(choices.model)
        conversations = [each.cut(choices.cut_tokens, count_tokens) for each in conversations]
    every = [(each.name, query) for each in conversations for query in each.queries]
    if not every:
        raise InputError("these conversations have no questions, or none whose evidence is within the cut")
    random.Random(choices.seed).shuffle(every)
    chosen = set(every[: choices.questions])
    kept = (dataclasses.replace(c, queries=[q for q in c.queries if (c.name, q) in chosen]) for c in conversations)
    return [each for each in kept if each.queries]


def _saved_answers(journal: str) -> Iterator[Answer]:
    for line in journal.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # a killed run may leave an incomplete last line
            yield Answer(**json.loads(line))


def _ask(
    client: Client, title: str, conversation: Conversation, contender: Contender, known: dict[str, Answer]
) -> Iterator[Answer]:
    """Asks the first few questions one at a time, to time them. The rest run concurrently in copies of the session."""
    text = conversation.text
    inputs = {it: (title, text, contender, _PROMPT.format(it.text), it.answer) for it in conversation.queries}
    ids = {query: digest(repr(each).encode()).hex()[:24] for query, each in inputs.items()}
    yield from (known[id] for id in ids.values() if id in known)
    if not (left := [query for query, id in ids.items() if id not in known]):
        return
    policy = _RETRIEVAL if contender.policy == "retrieval" else contender.policy
    sessions = [client.session(f"copy {n}", contender.budget, policy, contender.codec) for n in range(_COPIES)]
    before, added = client.info().engines[0], sessions[0].add(text)
    moved = sum(client.info().engines[0].moved_bytes.values()) - sum(before.moved_bytes.values())
    (idle := SimpleQueue[Session]()).put(sessions[0])

    def answer(query: Query, timed: bool = False) -> Answer:
        session = idle.get()
        try:
            stats = (reply := session.ask(_PROMPT.format(query.text), max_tokens=_MAX_TOKENS, remember=False)).stats
        finally:
            idle.put(session)
        return Answer(
            ids[query],
            *contender,
            conversation=conversation.name,
            category=query.category,
            question=query.text,
            answer=reply.text,
            f1=f1(reply.text, query.answer),
            peak_bytes=stats.peak_hot_tokens * before.kv_bytes_per_token,
            stored_bytes=moved / added.tokens if added.prefilled_tokens >= added.tokens else 0.0,
            timed=timed,
            first_token_seconds=stats.first_token_seconds,
            decode_seconds=stats.decode_seconds,
            decoded_tokens=stats.generated_tokens - (reply.finish_reason == "length"),
        )

    yield from (answer(query, timed=True) for query in left[:_TIMED_QUESTIONS])
    for session in sessions[1 : len(left[_TIMED_QUESTIONS:])]:
        session.add(text)
        idle.put(session)
    with ThreadPoolExecutor(_COPIES) as threads:
        yield from threads.map(answer, left[_TIMED_QUESTIONS:])
    for session in sessions:
        session.delete()
