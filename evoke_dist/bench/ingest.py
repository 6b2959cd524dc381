"""The cost of ingesting documents: how it grows with their length, and how much of it other sessions can reuse."""

import statistics
import time

from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, token_counter, tokenizer_of

_BUDGET = 1024
_EDITS = 5


def cost_per_token(model: str, short_tokens: int, long_tokens: int, budget: int, show: ShowProgress) -> Report:
    """Checks that the time and the engine's memory per token do not grow with the length of the text."""
    count_tokens = token_counter(model)
    tokenizer, costs, growths, plain_costs = tokenizer_of(model), [], [], []
    with fresh_service(model) as client:
        report = Report(f"Reading at a budget of {budget:,} ({setting(client)})")
        engine = client.info().engines[0]
        # The short text runs before and after the long one, so that drift in machine speed favours neither.
        for seed, tokens in enumerate((short_tokens, short_tokens, long_tokens, short_tokens)):
            text = corpus.prose(seed, tokens, count_tokens).replace("\n\n", f" ({seed})\n\n")  # prevents KV reuse
            session = client.session(f"read-{seed}", budget)
            before, started = client.info().engines[0].resident_bytes, time.perf_counter()
            added = session.add(text, progress=show)
            seconds, grown = time.perf_counter() - started, client.info().engines[0].resident_bytes - before
            if seed:  # the first text is a warm-up
                costs.append(seconds / added.tokens)
                growths.append(grown / added.tokens)
                row = {"tokens": added.tokens, "ms a token": round(1000 * costs[-1], 3)}
                row["engine growth, MB"] = round(grown / 1e6, 1)
                row["its KV, MB"] = round(added.tokens * engine.kv_bytes_per_token / 1e6)
                report.rows.append(row | {"peak hot": session.info().peak_hot_tokens})
            session.release()
            alone = client.session(f"plain-{seed}", 2 * budget)
            stats = alone.ask(corpus.exactly(seed, budget, tokenizer), max_tokens=1, remember=False).stats
            plain_costs.append(stats.prefill_seconds / stats.prefilled_tokens)
            alone.delete()
    report.bars = [
        Bar("cost of a token, long / short", costs[1] / ((costs[0] + costs[2]) / 2), 1.2, at_least=False),
        Bar("the long text's rate / a plain prefill's", statistics.median(plain_costs) / costs[1], 0.85),
        Bar("engine growth / the long text's KV", growths[1] / engine.kv_bytes_per_token, 0.02, at_least=False),
    ]
    return report


def reuse(model: str, tokens: int, show: ShowProgress) -> Report:
    """Measures what the same document costs a second session, and what an edited copy costs."""
    paragraphs = corpus.paragraphs(0, tokens, token_counter(model))
    with fresh_service(model) as client:
        report = Report(f"Taking in one document, at a budget of {_BUDGET:,} ({setting(client)})")

        def read(case: str, text: list[str]) -> tuple[float, float]:
            session = client.session(case, _BUDGET)
            session.add(f"These notes were gathered for the {case}.")
            started = time.perf_counter()
            added = session.add("\n\n".join(text), progress=show)
            seconds = time.perf_counter() - started
            row = {"case": case, "tokens": added.tokens, "prefilled": added.prefilled_tokens}
            report.rows.append(row | {"seconds": round(seconds, 2)})
            return seconds, added.prefilled_tokens / added.tokens

        first, second, shares = read("first session", paragraphs), read("second session", paragraphs), []
        for edit in range(1, _EDITS + 1):
            at = edit * len(paragraphs) // (_EDITS + 1)
            edited = [*paragraphs[:at], f"This paragraph was rewritten in edit {edit}.", *paragraphs[at + 1 :]]
            shares.append(read(f"edit {edit}", edited)[1])
    report.bars = [
        Bar("first session's time / second's", first[0] / second[0], 10),
        Bar("percent read again after the worst edit", 100 * max(shares), 15, at_least=False),
    ]
    return report
