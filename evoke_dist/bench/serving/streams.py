"""Many HTTP clients on one engine: their total decoding rate, and what clients that disconnect cost the others."""

import asyncio
import contextlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench.report import Bar, Report, fresh_service, setting, spread

_STREAMS, _NEW_TOKENS, _LEAVERS = 64, 128, 50


def run(model: str, repeats: int, show: Callable[[Progress], None]) -> Report:
    rates, waits = defaultdict[str, list[float]](list), list[tuple[float, float, int]]()
    with fresh_service(model) as client:
        report = Report(f"Streamed chats of {_NEW_TOKENS} tokens ({setting(client)})", unit="tokens a second, in all")
        port = int(client.serve(port=0).url.rpartition(":")[2])
        asyncio.run(_rate(port, 1, "a warm-up"))
        for repeat in range(repeats):
            show(Progress("Streaming", repeat, repeats))
            for count in (1, _STREAMS):
                rates[f"{count} at once"].append(asyncio.run(_rate(port, count, f"{repeat} of {count}")))
            waits.append(asyncio.run(_after_disconnects(client, port)))
    (one, many), (alone, after, left) = map(statistics.median, rates.values()), zip(*waits, strict=True)
    report.plotted = rates
    report.rows = [{"streams": name, "tokens a second": spread(runs)} for name, runs in rates.items()]
    report.rows += [{"a short request alone, ms": spread(alone), f"after {_LEAVERS} clients left, ms": spread(after)}]
    report.bars = [
        Bar(f"{_STREAMS} streams' rate / one's", many / one, 5),
        Bar(f"sessions left by {_LEAVERS} clients that disconnected while waiting", max(left), 0, at_least=False),
    ]
    return report


async def _chat(port: int, text: str, max_tokens: int, budget: int = 1024) -> float:
    """Returns the milliseconds that the whole reply took."""
    fields = {"max_tokens": max_tokens, "budget": budget, "ignore_eos": True, "stream": True}
    body, started = json.dumps({"messages": [{"role": "user", "content": text}], **fields}), time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/chat/completions HTTP/1.0\r\nContent-Type: application/json"
    with contextlib.closing(writer):
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        if b'"finish_reason": "length"' not in (response := await reader.read()):
            raise EvokeError(f"a stream failed: {response[-200:]!r}")
    return 1000 * (time.perf_counter() - started)


async def _rate(port: int, count: int, label: str) -> float:
    """By the clients' clock, so prefilling the questions and storing the turns count too."""
    times = await asyncio.gather(*(_chat(port, f"Tell story {n}, {label}.", _NEW_TOKENS) for n in range(count)))
    return 1000 * count * _NEW_TOKENS / max(times)


async def _after_disconnects(client: Client, port: int) -> tuple[float, float, int]:
    """Times a short request beside long replies, before and just after clients that wait for room disconnect."""
    engine = client.info().engines[0]
    budget = min(engine.window_tokens, engine.hot_capacity_tokens) - 512
    count = engine.hot_capacity_tokens // budget
    long = [asyncio.create_task(_chat(port, f"Go on, {n}.", 10**6, budget)) for n in range(count)]
    await asyncio.sleep(2)
    alone, sessions = await _chat(port, "Hello.", 1), len(client.sessions())
    leavers = [asyncio.create_task(_chat(port, f"Wait, {n}.", 10**6, budget)) for n in range(_LEAVERS)]
    await asyncio.sleep(3)
    for task in leavers:
        task.cancel()
    after = await _chat(port, "Hello!", 1)
    await asyncio.sleep(1)
    left = len(client.sessions()) - sessions - 1
    for task in long:
        task.cancel()
    await asyncio.sleep(1)
    return alone, after, left
