"""Compares what a request costs after long use with what it costs at first."""

import contextlib
import itertools
import json
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus, tiny_models
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, spread, tokenizer_of
from evoke_dist.store import survey
from evoke_dist.store.members import Members, Roster

Json = dict[str, Any]
Timed = tuple[list[float], list[float]]  # milliseconds: young, and old

_BUDGET, _SOURCE_TOKENS, _REWRITES, _DELETED = 1024, 4000, 100, 2000
_FEW_TURNS, _MANY_TURNS, _UNSEEN_MESSAGES = 300, 3000, 600
_MINILM_WIDTH = 384  # so that logs are as large as with the default embedder
_TURN_TOKENS = 63


def run(repeats: int, show: ShowProgress) -> Report:
    report = Report("A service after long use, with a tiny model and a budget of 1,024")
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        model, embedder = tiny_models.save(Path(folder), _MINILM_WIDTH)
        with fresh_service(model, embedder=embedder, budget=_BUDGET) as client:
            url = client.serve(port=0).url
            cases: dict[str, Callable[[], Timed]] = {
                f"listing after {_DELETED:,} deleted sessions / none": lambda: _listing(client, repeats),
                f"reopening a source rewritten {_REWRITES} times / once": lambda: _reopening(client, repeats),
                f"a turn with {_MANY_TURNS:,} resent turns / {_FEW_TURNS}": lambda: _turns(url, repeats, False, False),
                "a turn in a named session": lambda: _turns(url, repeats, True, False),
                "regenerating the last reply": lambda: _turns(url, repeats, False, True),
                "regenerating it in a named session": lambda: _turns(url, repeats, True, True),
                f"an unseen history of {_UNSEEN_MESSAGES} messages / a document": lambda: _unseen(client, url, repeats),
            }
            for name, measure in cases.items():
                show(Progress(name))
                young, old = measure()
                report.rows.append({"case": name, "the first, ms": spread(old), "the second, ms": spread(young)})
                report.bars.append(Bar(name, statistics.median(old) / statistics.median(young), 2, at_least=False))
            report.bars.append(
                Bar(f"kilobytes logged for a turn of {_TURN_TOKENS} tokens", _turn_bytes(client, url) / 1000, 4, False)
            )
    return report


def _in_turns(repeats: int, young: Callable[[], object], old: Callable[[], object]) -> Timed:
    times: Timed = [], []
    for _, (runs, operation) in itertools.product(range(repeats), zip(times, (young, old), strict=True)):
        runs.append(_milliseconds(operation))
    return times


def _milliseconds(operation: Callable[[], object]) -> float:
    started = time.perf_counter()
    operation()
    return 1000 * (time.perf_counter() - started)


def _listing(client: Client, repeats: int) -> Timed:
    client.session("kept")
    young = [_milliseconds(client.sessions) for _ in range(5 * repeats)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: client.session(f"gone {number}").delete(), range(_DELETED)))
    return young, [_milliseconds(client.sessions) for _ in range(5 * repeats)]


def _reopening(client: Client, repeats: int) -> Timed:
    text = corpus.exactly(0, _SOURCE_TOKENS, tokenizer_of(tiny_models.TOKENIZER))
    times: Timed = [], []
    sessions = [client.session(f"written {count} times") for count in (1, _REWRITES)]
    for session, count in zip(sessions, (1, _REWRITES), strict=True):
        for version in range(count):
            session.add(f"{text}\n\nVersion {version}.", "notes.md")
    for _, (runs, session) in itertools.product(range(repeats), zip(times, sessions, strict=True)):
        session.release()
        runs.append(_milliseconds(session.info))
    return times


def _history(seed: int, messages: int) -> list[Json]:
    pairs = itertools.islice(itertools.cycle(corpus.chat(seed, 100_000, len, [])), messages // 2)
    texts = [f"{text[:120]} ({seed}.{number})" for number, text in enumerate(itertools.chain.from_iterable(pairs))]
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


def _request(url: str, body: bytes | None = None, session: str | None = None) -> Json:
    headers = {"Content-Type": "application/json"} | ({"X-Evoke-Session": session} if session else {})
    request = urllib.request.Request(url, body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return dict(json.load(response))


def _chat(url: str, messages: list[Json], session: str | None = None) -> Json:
    body = json.dumps({"messages": messages, "max_tokens": 8}).encode()
    return dict(_request(f"{url}/v1/chat/completions", body, session)["choices"][0]["message"])


def _turns(url: str, repeats: int, is_named: bool, regenerates: bool) -> Timed:
    """A turn here is one message. The time includes the client's own encoding of the history."""

    def conversation(length: int) -> Callable[[], None]:
        seed = length + 2 * is_named + regenerates
        messages, session = _history(seed, length), f"chat-{seed}" if is_named else None

        def turn() -> None:
            if regenerates and len(messages) > length:
                messages.pop()
            else:
                messages.append({"role": "user", "content": corpus.question(len(messages))})
            messages.append({"role": "assistant", "content": _chat(url, messages, session)["content"]})

        turn()
        return turn

    return _in_turns(5 * repeats, conversation(_FEW_TURNS), conversation(_MANY_TURNS))


def _unseen(client: Client, url: str, repeats: int) -> Timed:
    """The document has as many tokens as the history has with its role headers. Both get one question."""
    tokenizer, question = tokenizer_of(tiny_models.TOKENIZER), {"role": "user", "content": corpus.question(0)}
    histories = [_history(seed, _UNSEEN_MESSAGES) for seed in range(repeats)]
    texts = (tokenizer.apply_chat_template(each, tokenize=False) for each in histories)
    lengths = (len(tokenizer.encode(text, verbose=False)) for text in texts)
    documents = [corpus.exactly(100 + seed, tokens, tokenizer) for seed, tokens in enumerate(lengths)]

    def read_document() -> None:
        (session := client.session(f"document {len(documents)}")).add(documents.pop())
        session.ask(question["content"], 8)

    return _in_turns(repeats, read_document, lambda: _chat(url, [*histories.pop(), question]))


def _turn_bytes(client: Client, url: str) -> float:
    """The median size of a turn's whole log entry, in a session that has outgrown its budget and recalls."""
    session, tokenizer = client.session("turns"), tokenizer_of(tiny_models.TOKENIZER)
    session.add(corpus.exactly(1, _SOURCE_TOKENS, tokenizer), "notes.md")
    framing = len(tokenizer.encode("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"))
    with contextlib.closing(Members(Roster(**_request(f"{url}/stores")))) as members:
        sizes = []
        for question in map(corpus.question, range(11)):
            session.ask(question, _TURN_TOKENS - framing - len(tokenizer.encode(question)), ignore_eos=True)
            sizes += [
                entry.ByteSize() for entry in survey.read_log(members, client.tenant, "turns") if entry.request_id
            ][-1:]
    return statistics.median(sizes)
