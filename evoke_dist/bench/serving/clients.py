"""The Python client's decoding rate over HTTP, compared with that over Ray."""

import statistics
import time

import evoke_client
from evoke_client import Progress, Session
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread


def run(model: str, tokens: int, repeats: int, show: ShowProgress) -> Report:
    with fresh_service(model) as over_ray, evoke_client.connect(over_ray.serve(port=0).url) as over_http:
        report = Report(f"A stream of {tokens} tokens ({setting(over_ray)})")
        sessions = {"Ray": over_ray.session("stream"), "HTTP": over_http.session("stream")}
        rates: dict[str, list[float]] = {name: [] for name in sessions}
        _rate(sessions["HTTP"], tokens)  # a warm-up
        for repeat in range(repeats):
            show(Progress("Streaming", repeat, repeats))
            for name, session in sessions.items():
                rates[name].append(_rate(session, tokens))
    report.rows = [{"transport": name, "tokens a second": spread(runs)} for name, runs in rates.items()]
    ratios = [http / ray for http, ray in zip(rates["HTTP"], rates["Ray"], strict=True)]
    report.bars = [Bar("over HTTP / over Ray", statistics.median(ratios), 0.95)]
    return report


def _rate(session: Session, tokens: int) -> float:
    """By the client's clock, from the call to the last piece."""
    started = time.perf_counter()
    list(session.stream("Tell a long story.", tokens, remember=False, ignore_eos=True))
    return tokens / (time.perf_counter() - started)
