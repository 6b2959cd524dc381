"""What a document costs a second session, and what an edit costs."""

import time
from collections.abc import Callable

from evoke_dist.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, fresh_service, setting, token_counter

_BUDGET = 1024
_EDITS = 5


def run(model: str, tokens: int, show: Callable[[Progress], None]) -> Report:
    paragraphs = corpus.paragraphs(0, tokens, token_counter(model))
    with fresh_service(model) as client:
        report = Report(f"Taking in one document, at a budget of {_BUDGET:,} ({setting(client)})")

        def read(case: str, text: list[str]) -> tuple[float, float]:
            session = client.session(case, _BUDGET)
            session.add(f"These notes were gathered for the {case}.")
            started = time.perf_counter()
            added = session.add("\n\n".join(text), progress=show)
            seconds = time.perf_counter() - started
            row = {
                "case": case,
                "tokens": added.tokens,
                "prefilled": added.prefilled_tokens,
                "seconds": round(seconds, 2),
            }
            report.rows.append(row)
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
