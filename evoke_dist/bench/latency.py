"""Time to first token: for single questions, and for each turn of long chats over HTTP."""

import json
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from typing import Any, NamedTuple

from evoke_dist.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of
from evoke_dist.client import Session, connect

_BUDGET, _RECALLED_TOKENS = 1024, 512
_SETTLE_SECONDS = 2.0
_SYSTEM_TOKENS, _REPLY_TOKENS = 4000, 16
_QUARTERS = 4


def first_token(model: str, long_tokens: int, repeats: int, show: ShowProgress) -> Report:
    """Measures three cases: the blocks are remote, the session is very long, and no KV is ever reused."""
    tokenizer, times = tokenizer_of(model), defaultdict[str, list[float]](list)
    lengths = (long_tokens // 10, long_tokens)
    with fresh_service(model, prefetch_bytes=0) as client:
        report = Report(f"From the client's call to its first token ({setting(client)})", unit="milliseconds")
        sessions = {tokens: client.session(str(tokens), _BUDGET) for tokens in lengths}
        for tokens, session in sessions.items():
            session.add(corpus.exactly(0, tokens, tokenizer), progress=show)
        (small := client.session("small", _BUDGET)).add(corpus.exactly(1, 2 * _BUDGET, tokenizer))
        small.add(corpus.exactly(2, _RECALLED_TOKENS, tokenizer), "wanted")
        time.sleep(_SETTLE_SECONDS)
        for repeat in range(repeats):  # the cases alternate, so that noise affects all of them equally
            show(Progress("Asking", repeat, repeats))
            question = corpus.question(repeat)
            _ttft_ms(small, question, sources="wanted")
            times[f"{_RECALLED_TOKENS} recalled tokens, hot"].append(_ttft_ms(small, question, sources="wanted"))
            small.release()
            small.info()  # reopens the session, so that only its KV is remote
            times[f"{_RECALLED_TOKENS} recalled tokens, remote"].append(_ttft_ms(small, question, sources="wanted"))
            for tokens, session in sessions.items():
                times[f"{tokens:,} tokens of context"].append(_ttft_ms(session, question))
        for repeat in range(repeats):
            show(Progress("Prefilling", repeat, repeats))
            untiered, tiered = (corpus.exactly(10 + 2 * repeat + side, _RECALLED_TOKENS, tokenizer) for side in (0, 1))
            time.sleep(_SETTLE_SECONDS / 4)
            stats = client.session(f"bare {repeat}").ask(untiered, 1, remember=False).stats
            times["new text, the model's passes alone"].append(1000 * stats.prefill_seconds)
            client.session(f"before {repeat}").ask(untiered, 1)  # its blocks are still being saved during the next call
            times["new text, tiered"].append(_ttft_ms(client.session(f"new {repeat}"), tiered, remember=True))
    report.plotted = times
    report.rows = [{"case": name, "milliseconds": spread(runs)} for name, runs in times.items()]
    hot, remote, short, long, bare, stored = map(statistics.median, times.values())
    report.bars = [
        Bar("remote / hot", remote / hot, 1.3, at_least=False),
        Bar(f"{lengths[1]:,} / {lengths[0]:,} tokens of context", long / short, 1.3, at_least=False),
        Bar("percent added by tiering when nothing is reused", 100 * (stored / bare - 1), 10, at_least=False),
    ]
    return report


def _ttft_ms(session: Session, question: str, remember: bool = False, **options: Any) -> float:
    started = time.perf_counter()
    times = [time.perf_counter() for _ in session.stream(question, 1, remember, ignore_eos=True, **options)]
    return 1000 * ([*times, time.perf_counter()][0] - started)


class _Turn(NamedTuple):
    text: str
    milliseconds: float
    prompt_tokens: int
    prefilled_tokens: int


def long_chats(model: str, turns: int, show: ShowProgress) -> Report:
    """Chats over HTTP, resending the history each turn as OpenAI's clients do. The server restarts half way."""
    (fact,), chat, agent = corpus.facts(0, 1), list[_Turn](), list[_Turn]()
    asked = [fact.statement, *(said for said, _ in corpus.chat(0, 1000 * turns, len, [])[: turns - 2]), fact.question]
    system, messages = corpus.exactly(0, _SYSTEM_TOKENS, tokenizer_of(model)), list[dict[str, str]]()
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        for half in (asked[: turns // 2], asked[turns // 2 :]):
            with connect("", model=model, data_dir=folder) as client:
                url, title = client.serve(port=0).url, setting(client)
                for text in half:
                    show(Progress("Chatting", len(chat), turns))
                    max_tokens = _REPLY_TOKENS * (2 if text == fact.question else 1)
                    chat.append(_take_turn(url, messages, text, budget=_BUDGET, max_tokens=max_tokens))
                if len(chat) == turns:
                    messages = [{}]
                    for number, text in enumerate(asked[: turns // 5]):
                        show(Progress("Playing the agent", number, turns // 5))
                        messages[0] = {"role": "system", "content": f"{system}\nThis is step {number}."}
                        agent.append(_take_turn(url, messages, text))
    report, times, costs = Report(f"Turns over HTTP ({title})", unit="milliseconds to the first token"), {}, []
    for name, taken in ((f"chat at a budget of {_BUDGET:,}", chat), ("agent, changing system prompt", agent)):
        for start in range(0, _QUARTERS * (size := len(taken) // _QUARTERS), size):
            label, quarter = f"{name}, turns {start + 1}-{start + size}", taken[start:][:size]
            times[label] = [turn.milliseconds for turn in quarter[not start :]]  # skip turn 1: it prefills the prompt
            costs.append(statistics.mean(turn.prefilled_tokens for turn in quarter[not start :]))
            row = {"turns": label, "history, tokens": quarter[-1].prompt_tokens, "prefilled a turn": round(costs[-1])}
            report.rows.append(row | {"first token, ms": spread(times[label], 0)})
    report.plotted, medians = times, [statistics.median(each) for each in times.values()]
    report.bars = [
        Bar("the chat's first token, last quarter / second", medians[3] / medians[1], 1.3, at_least=False),
        Bar("the agent's prefill a turn, last quarter / second", costs[7] / costs[5], 1.3, at_least=False),
        Bar("the first turn's fact is in the last reply", fact.value in chat[-1].text, 1),
    ]
    return report


def _take_turn(url: str, messages: list[dict[str, str]], text: str, **extra: Any) -> _Turn:
    messages.append({"role": "user", "content": text})
    options = {"max_tokens": _REPLY_TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": messages} | options | extra).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as lines:
        *chunks, (_, last) = [(time.perf_counter(), json.loads(it[6:])) for it in lines if it.startswith(b"data: {")]
    reply = "".join(each["choices"][0]["delta"]["content"] for _, each in chunks)
    messages.append({"role": "assistant", "content": reply})
    milliseconds = 1000 * (chunks[0][0] - started)
    return _Turn(reply, milliseconds, last["usage"]["prompt_tokens"], last["evoke"]["prefilled_tokens"])
