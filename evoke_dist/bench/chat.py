"""Long chats over HTTP, resent whole each turn as OpenAI's clients do, with the server restarted half way."""

import json
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from typing import Any, NamedTuple

from evoke_dist.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, setting, spread, tokenizer_of
from evoke_dist.client import connect

_BUDGET, _SYSTEM_TOKENS = 1024, 4000
_REPLY_TOKENS = 16
_QUARTERS = 4


class _Turn(NamedTuple):
    text: str
    milliseconds: float
    prompt_tokens: int
    prefilled_tokens: int


def run(model: str, turns: int, show: Callable[[Progress], None]) -> Report:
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
            times[label] = [turn.milliseconds for turn in quarter[not start :]]  # the first reads the system prompt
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
    body = {
        "messages": messages,
        "max_tokens": _REPLY_TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body | extra).encode(), {"Content-Type": "application/json"}
    )
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as lines:
        *chunks, (_, last) = [
            (time.perf_counter(), json.loads(line[6:])) for line in lines if line.startswith(b"data: {")
        ]
    messages.append(
        {"role": "assistant", "content": "".join(each["choices"][0]["delta"]["content"] for _, each in chunks)}
    )
    return _Turn(
        messages[-1]["content"],
        1000 * (chunks[0][0] - started),
        last["usage"]["prompt_tokens"],
        last["evoke"]["prefilled_tokens"],
    )
