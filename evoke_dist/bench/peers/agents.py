"""Agents whose histories have outgrown their KV memory work at once, here and in llama.cpp's server.

Both servers write replies of the recorded lengths, without drafts, which the loops of a forced reply would flatter.
The next step resends the recorded reply, so both prefill it.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError, InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.bench.context.data import AgentRuns, read_sets
from evoke_dist.bench.peers.llama_cpp import GREEDY, Json, LlamaCpp, Server
from evoke_dist.bench.peers.replay import Agent, Replay, Step
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture
from evoke_dist.model.template import ChatTemplate

_LLAMA_FLAGS: tuple[object, ...] = ("--cache-reuse", 16, "--flash-attn", "on", "--no-kv-unified")
# Otherwise the server copies idle slots to RAM, and may swap an agent's cache for another's with a longer prefix.
_LLAMA_FLAGS += ("--no-cache-idle-slots", "--slot-prompt-similarity", 0)


@dataclass(frozen=True)
class _Done:
    first_token_seconds: float
    prompt: str
    prefilled_tokens: int
    generated_tokens: int


Take = Callable[[int, Step], _Done]  # runs a step of the agent with this number


def run(
    path: Path,
    folder: Path,
    model: str,
    count: int,
    steps: int,
    budget: int,
    llama_flags: Sequence[str],
    show: ShowProgress,
) -> Report:
    peer = LlamaCpp(folder)
    runs = [recorded for each in read_sets(path).values() if isinstance(each, AgentRuns) for recorded in each.runs]
    if not runs:
        raise InputError(f"{path} has no agent runs")
    agents = Replay(ChatTemplate(model, tokenizer_of(model)), budget).agents(runs, count, steps)
    with _evoke(model, count, budget) as (take, engine):
        our_rate, ours = _measure("evoke", take, agents, show)
    with (
        peer.converted(model, "bf16") as file,
        peer.serving(file, count, budget, *_LLAMA_FLAGS, *llama_flags) as server,
    ):
        their_rate, theirs = _measure("llama.cpp", functools.partial(_llama_step, server), agents, show)
    title = f"{count} agents, {steps} steps each, in {budget:,} tokens of KV each ({engine})"
    return Report(title, [ours, theirs], [Bar("steps a minute / llama.cpp's", our_rate / their_rate, 3)])


def _measure(name: str, take: Take, agents: Sequence[Agent], show: ShowProgress) -> tuple[float, Json]:
    """Steps a minute, and the server's row. The clock runs from the agents' start until the last has finished."""
    for number, agent in enumerate(agents):
        show(Progress(f"Reading the histories: {name}", number, len(agents)))
        take(number, agent.warm_up)

    def work(number: int) -> list[_Done]:
        return [take(number, step) for step in agents[number].steps]

    show(Progress(f"Taking steps: {name}"))
    with ThreadPoolExecutor(len(agents)) as threads:
        started = time.perf_counter()
        results = [done for own in threads.map(work, range(len(agents))) for done in own]
        rate = 60 * len(results) / (time.perf_counter() - started)
    pairs = list(zip((step for agent in agents for step in agent.steps), results, strict=True))
    for step, done in pairs:
        if done.generated_tokens != step.reply_tokens:
            raise EvokeError(f"{name} wrote {done.generated_tokens} tokens of a reply of {step.reply_tokens}")
    in_view = [all(id in done.prompt for id in step.needs) for step, done in pairs if step.needs]
    return rate, {
        "server": name,
        "steps a minute": round(rate, 1),
        "first token, s": spread([done.first_token_seconds for done in results], 2),
        f"calls with all ids in view, of {len(in_view)}": sum(in_view),
        "prefilled a step": round(statistics.fmean(done.prefilled_tokens for done in results)),
        "generated a step": round(statistics.fmean(done.generated_tokens for done in results)),
    }


@contextlib.contextmanager
def _evoke(model: str, count: int, budget: int) -> Iterator[tuple[Take, str]]:
    """Also yields a description of the engine."""
    shape = read_architecture(model, hub.read_config(model))
    hot_bytes = count * budget * shape.kv_bytes_per_token(shape.stored_dtype)
    with fresh_service(model, hot_bytes=hot_bytes, budget=budget) as client:
        port = int(client.serve(port=0).url.rpartition(":")[2])
        yield functools.partial(_evoke_step, Server(port)), setting(client)


def _evoke_step(server: Server, number: int, step: Step) -> _Done:
    """The key tells the server whose history it is, as a reply that it had written itself would."""
    body = GREEDY | {
        "messages": list(map(_as_sent, step.messages)),
        "max_tokens": step.reply_tokens,
        "min_tokens": step.reply_tokens,
        "prompt_cache_key": f"agent {number}",
        "return_prompt": True,
        "stream_options": {"include_usage": True},
    }

    def text(event: Json) -> str:
        return "".join(choice["delta"].get("content") or "" for choice in event.get("choices", ()))

    seconds, last = _timed(server.stream("/v1/chat/completions", body), text)
    stats = last["evoke"]
    return _Done(seconds, stats["prompt"], stats["prefilled_tokens"], stats["generated_tokens"])


def _llama_step(server: Server, number: int, step: Step) -> _Done:
    """Each agent keeps its slot, so the server never has to find or load its cache."""
    body = GREEDY | {
        "prompt": step.truncated,
        "n_predict": step.reply_tokens,
        "ignore_eos": True,
        "cache_prompt": True,
        "id_slot": number,
    }
    seconds, last = _timed(server.stream("/completion", body), lambda event: event.get("content", ""))
    return _Done(seconds, step.truncated, last["timings"]["prompt_n"], last["timings"]["predicted_n"])


def _timed(events: Iterable[Json], text: Callable[[Json], str]) -> tuple[float, Json]:
    """The seconds to a stream's first text, or to its end if it has none, and its last event."""
    started = time.perf_counter()
    arrivals = [(time.perf_counter() - started, event) for event in events]
    seconds, last = arrivals[-1]
    if "error" in last:
        raise EvokeError(f"a step failed: {last['error']}")
    return next((at for at, event in arrivals if text(event)), seconds), last


def _as_sent(message: ChatMessage) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    return {"role": message.role, "content": message.text, "tool_calls": calls or None, "tool_call_id": message.call_id}
