"""Many sessions on one engine: batched decoding, a reply beside a long read, and more turns than the pool fits."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from evoke_client import Session
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, fresh_service, setting, spread, tokenizer_of
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture

SESSIONS = 8
_BUDGET, _CONTEXT_TOKENS, _NEW_TOKENS = 1024, 512, 128
_CROWD = 64
_QUESTION = "What does this text say about the order of evaluation?"


def run(model: str, repeats: int, show: Callable[[Progress], None]) -> Report:
    tokenizer, shape = tokenizer_of(model), read_architecture(model, hub.read_config(model))
    rates = defaultdict[str, list[float]](list)
    hot_bytes = SESSIONS * _BUDGET * shape.kv_bytes_per_token(shape.stored_dtype)
    with fresh_service(model, hot_bytes=hot_bytes, prefetch_bytes=0) as client:
        report = Report(
            f"Sessions of {_CONTEXT_TOKENS} tokens ({setting(client)})", unit="tokens decoded a second, in all"
        )
        sessions = [client.session(str(number), _BUDGET) for number in range(SESSIONS)]
        for seed, session in enumerate(sessions):
            session.add(corpus.exactly(seed, _CONTEXT_TOKENS, tokenizer))
        for repeat in range(repeats):
            show(Progress("Decoding", repeat, repeats))
            for count in (1, SESSIONS):
                rates[f"{count} at once"].append(decode_rate(sessions[:count]))

        show(Progress("Decoding beside a long read"))
        usual, begun = statistics.mean(_gaps(sessions[0])), threading.Event()
        with ThreadPoolExecutor(1) as threads:
            long_text, gaps = corpus.exactly(SESSIONS, 8 * _BUDGET, tokenizer), list[float]()
            reading = threads.submit(client.session("reader", _BUDGET).add, long_text, progress=lambda _: begun.set())
            begun.wait(60)
            while not reading.done() or not gaps:
                gaps += _gaps(sessions[0])
            reading.result()

        def crowded_turn(seed: int) -> bool:
            session = client.session(f"crowd {seed}", _BUDGET)
            session.add(long_text)
            return session.ask(f"{seed}. {_QUESTION}", max_tokens=16, ignore_eos=True).stats.generated_tokens == 16

        show(Progress(f"{_CROWD} turns at once"))
        with ThreadPoolExecutor(_CROWD) as threads:
            finished = sum(threads.map(crowded_turn, range(_CROWD)))
    worst, (one, many) = float(np.quantile(gaps, 0.99)), map(statistics.median, rates.values())
    report.plotted = rates
    report.rows = [{"sessions": name, "tokens a second": spread(runs)} for name, runs in rates.items()]
    report.bars = [
        Bar(f"{SESSIONS} sessions' rate / one's", many / one, 2.5),
        Bar(
            f"p99 gap beside a read / usual gap ({1000 * worst:.0f} / {1000 * usual:.0f} ms)",
            worst / usual,
            20,
            at_least=False,
        ),
        Bar(f"turns finished, of {_CROWD} at once on a pool that fits {SESSIONS}", finished, _CROWD),
    ]
    return report


def against_full(model: str, tokens: int, repeats: int, show: Callable[[Progress], None]) -> Report:
    """Different long sessions at a small budget, and the same under the policy `full`."""
    tokenizer, shape = tokenizer_of(model), read_architecture(model, hub.read_config(model))
    token_bytes, rates, peaks = shape.kv_bytes_per_token(shape.stored_dtype), dict[str, list[float]](), []
    with fresh_service(model, hot_bytes=SESSIONS * (tokens + 2 * _BUDGET) * token_bytes, prefetch_bytes=0) as client:
        report = Report(
            f"{SESSIONS} sessions of {tokens:,} tokens ({setting(client)})", unit="tokens decoded a second, in all"
        )
        groups = {
            policy: [client.session(f"{policy} {n}", _BUDGET, policy) for n in range(SESSIONS)]
            for policy in ("evoke", "full")
        }
        for policy, sessions in groups.items():
            for seed, session in enumerate(sessions):
                show(Progress(f"Reading under {policy}", seed, SESSIONS))
                session.add(
                    corpus.exactly(seed, tokens, tokenizer).replace("\n\n", f"{seed}\n")
                )  # so that none is shared
        for repeat in range(repeats):
            show(Progress("Decoding", repeat, repeats))
            for policy, sessions in groups.items():
                rates.setdefault(policy, []).append(decode_rate(sessions))
        peaks = [
            sum(session.info().peak_hot_tokens for session in sessions) * token_bytes for sessions in groups.values()
        ]
    report.plotted = rates
    report.rows = [
        {"policy": policy, "tokens a second": spread(runs), "peak hot memory, MB": round(peak / 1e6)}
        for (policy, runs), peak in zip(rates.items(), peaks, strict=True)
    ]
    ours, full = map(statistics.median, rates.values())
    report.bars = [
        Bar("evoke's rate / full's", ours / full, 2.4),
        Bar("full's memory / evoke's", peaks[1] / peaks[0], 6),
    ]
    return report


def decode_rate(sessions: Sequence[Session]) -> float:
    """By the client's clock, so the questions' own prefill counts against it."""
    with ThreadPoolExecutor(len(sessions)) as threads:
        started = time.perf_counter()
        replies = list(threads.map(lambda each: each.ask(_QUESTION, _NEW_TOKENS, False, ignore_eos=True), sessions))
        return sum(reply.stats.generated_tokens for reply in replies) / (time.perf_counter() - started)


def _gaps(session: Session) -> list[float]:
    times = [time.perf_counter() for _ in session.stream(_QUESTION, _NEW_TOKENS, False, ignore_eos=True)]
    return [float(gap) for gap in np.diff(times)]
