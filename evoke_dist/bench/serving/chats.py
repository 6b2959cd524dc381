"""Time to first token at each turn of long chats. As OpenAI's clients do, they resend their history every time."""

import itertools
import json
import random
import statistics
import tempfile
import time
import urllib.request
from typing import Any, NamedTuple

from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, setting, spread, token_counter, tokenizer_of
from evoke_dist.client import connect

Json = dict[str, Any]

_BUDGET, _AGENT_BUDGET = 1024, 2048
_SYSTEM_TOKENS, _TOOLS_TOKENS, _REPLY_TOKENS, _CALL_TOKENS = 4000, 3000, 16, 64
_QUARTERS = 4
_THINGS = ("invoice", "parcel", "ticket", "server", "contract", "meeting", "payment", "vehicle", "patient", "recipe")
_ACTIONS = {"find": "Looks up", "cancel": "Cancels", "archive": "Archives", "approve": "Approves", "copy": "Copies"}


class _Turn(NamedTuple):
    message: Json
    milliseconds: float
    prompt_tokens: int
    prefilled_tokens: int
    sections: set[str | None]  # of the recalled blocks


def run(model: str, turns: int, agent_turns: int, show: ShowProgress) -> Report:
    """The server restarts half way through the chat."""
    (fact,), chat = corpus.facts(0, 1), list[_Turn]()
    asked = [fact.statement, *(said for said, _ in corpus.chat(0, 1000 * turns, len, [])[: turns - 2]), fact.question]
    messages = list[Json]()
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        for half in (asked[: turns // 2], asked[turns // 2 :]):
            with connect("", model=model, data_dir=folder, object_store="") as client:
                url, title = client.serve(port=0).url, setting(client)
                for text in half:
                    show(Progress("Chatting", len(chat), turns))
                    max_tokens = _REPLY_TOKENS * (2 if text == fact.question else 1)
                    chat.append(_take_turn(url, messages, _user(text), budget=_BUDGET, max_tokens=max_tokens))
                if len(chat) == turns:
                    changing = _changing_system(url, model, asked[: turns // 5], show)
                    calling, in_view = _calling_tools(url, model, agent_turns, show)
    report, times, costs = Report(f"Turns over HTTP ({title})", unit="milliseconds to the first token"), {}, []
    for name, taken in (
        (f"chat at a budget of {_BUDGET:,}", chat),
        ("agent, changing system prompt", changing),
        (f"agent with tools at a budget of {_AGENT_BUDGET:,}", calling),
    ):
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
        Bar("the first turn's fact is in the last reply", fact.is_in(chat[-1].message["content"]), 1),
        Bar("with tools, the first token, last quarter / second", medians[11] / medians[9], 1.2, at_least=False),
        Bar("with tools, the share of turns that see their task's tool", in_view, 0.95),
    ]
    return report


def _changing_system(url: str, model: str, asked: list[str], show: ShowProgress) -> list[_Turn]:
    system, messages, taken = corpus.exactly(0, _SYSTEM_TOKENS, tokenizer_of(model)), [Json()], list[_Turn]()
    for number, text in enumerate(asked):
        show(Progress("Changing the system prompt", number, len(asked)))
        messages[0] = {"role": "system", "content": f"{system}\nThis is step {number}."}
        taken.append(_take_turn(url, messages, _user(text)))
    return taken


def _calling_tools(url: str, model: str, turns: int, show: ShowProgress) -> tuple[list[_Turn], float]:
    """Each task takes three turns: two calls, which are required since the model is small, and an answer."""
    rng, tools, taken, in_view = random.Random(0), _tools(model), list[_Turn](), 0
    notes = itertools.cycle(said for said, _ in corpus.chat(1, 200_000, len, []))
    messages: list[Json] = [{"role": "system", "content": "You look after an office's records."}]
    for number in range(turns):
        show(Progress("Calling tools", number, turns))
        if number % 3 and (calls := messages[-1].get("tool_calls")):
            result = json.dumps({"record": rng.randrange(10**6), "state": "done", "note": next(notes)})
            sent = {"role": "tool", "tool_call_id": calls[0]["id"], "content": result}
        else:
            action, thing = (wanted := rng.choice(tools)["function"]["name"]).split("_")
            sent = _user(f"Please {action} {thing} number {rng.randrange(1000)}.")
        choice, most = ("auto", _REPLY_TOKENS) if number % 3 == 2 else ("required", _CALL_TOKENS)
        options = {"tools": tools, "tool_choice": choice, "max_tokens": most, "budget": _AGENT_BUDGET}
        taken.append(_take_turn(url, messages, sent, **options))
        in_view += wanted in taken[-1].sections
    return taken, in_view / turns


def _tools(model: str) -> list[Json]:
    count, tools = token_counter(model), list[Json]()
    for (action, doing), thing in itertools.product(_ACTIONS.items(), _THINGS):
        properties = {
            "number": {"type": "integer", "minimum": 0, "maximum": 999, "description": f"The {thing}'s number."},
            "notify": {"type": "boolean", "description": "Whether to tell its owner."},
        }
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": f"{action}_{thing}", "description": f"{doing} one {thing}.", "parameters": parameters}
        tools.append({"type": "function", "function": function})
        if sum(count(json.dumps(tool["function"])) for tool in tools) >= _TOOLS_TOKENS:
            break
    return tools


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _take_turn(url: str, messages: list[Json], sent: Json, **extra: Any) -> _Turn:
    """The first chunk comes when the first token has been sampled."""
    messages.append(sent)
    options = {"max_tokens": _REPLY_TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": messages} | options | extra).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as lines:
        *chunks, (_, last) = [(time.perf_counter(), json.loads(it[6:])) for it in lines if it.startswith(b"data: {")]
    deltas = [chunk["choices"][0]["delta"] for _, chunk in chunks]
    reply: Json = {"role": "assistant", "content": "".join(delta["content"] or "" for delta in deltas)}
    if pieces := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        pieces[0]["function"]["arguments"] = "".join(piece["function"]["arguments"] for piece in pieces)
        reply["tool_calls"] = pieces[:1]
    messages.append(reply)
    milliseconds, sections = 1000 * (chunks[0][0] - started), {it["section"] for it in last["evoke"]["recalled"]}
    return _Turn(reply, milliseconds, last["usage"]["prompt_tokens"], last["evoke"]["prefilled_tokens"], sections)
