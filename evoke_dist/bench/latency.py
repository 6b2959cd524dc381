"""Time to first token of single questions."""

import statistics
import time
from collections import defaultdict
from typing import Any

from evoke_client import Session
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, tokenizer_of

_BUDGET, _RECALLED_TOKENS = 1024, 512
_SETTLE_SECONDS = 2.0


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
