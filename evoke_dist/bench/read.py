"""Whether reading costs the same for each token, in time and in the engine's memory, however long the text."""

import time
from collections.abc import Callable

from evoke_dist.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, fresh_service, setting, token_counter


def run(model: str, short_tokens: int, long_tokens: int, budget: int, show: Callable[[Progress], None]) -> Report:
    count_tokens = token_counter(model)
    costs, growths = [], []
    with fresh_service(model) as client:
        report = Report(f"Reading at a budget of {budget:,} ({setting(client)})")
        engine = client.info().engines[0]
        # The short text is read before and after the long one, so that a drifting machine favours neither.
        for seed, tokens in enumerate((short_tokens, short_tokens, long_tokens, short_tokens)):
            text = corpus.prose(seed, tokens, count_tokens).replace("\n\n", f" ({seed})\n\n")  # so that none is reused
            session = client.session(f"read-{seed}", budget)
            before, started = client.info().engines[0].resident_bytes, time.perf_counter()
            added = session.add(text, progress=show)
            seconds, grown = time.perf_counter() - started, client.info().engines[0].resident_bytes - before
            if seed:  # the first read warms up
                costs.append(seconds / added.tokens)
                growths.append(grown / added.tokens)
                report.rows.append(
                    {
                        "tokens": added.tokens,
                        "ms a token": round(1000 * costs[-1], 3),
                        "engine growth, MB": round(grown / 1e6, 1),
                        "its KV, MB": round(added.tokens * engine.kv_bytes_per_token / 1e6),
                        "peak hot": session.info().peak_hot_tokens,
                    }
                )
            session.release()
    report.bars = [
        Bar("cost of a token, long / short", costs[1] / ((costs[0] + costs[2]) / 2), 1.2, at_least=False),
        Bar("engine growth / the long text's KV", growths[1] / engine.kv_bytes_per_token, 0.02, at_least=False),
    ]
    return report
