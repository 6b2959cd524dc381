"""Restoring a session's KV from the store's warm tier, against prefilling the same tokens."""

import statistics
import time
from collections.abc import Callable

from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, fresh_service, setting, spread, tokenizer_of
from evoke_dist.errors import EvokeError
from evoke_dist.results import Progress

_SETTLE_SECONDS = 1.0  # for the store to finish copying to disk, which would slow whichever side came next


def run(model: str, tokens: int, repeats: int, show: Callable[[Progress], None]) -> Report:
    tokenizer = tokenizer_of(model)
    prefill_ms, restore_ms, first_ms, first_restored_ms = [], [], [], []
    with fresh_service(model) as client:
        report = Report(f"{tokens:,} tokens, in milliseconds ({setting(client)})")
        for repeat in range(-1, repeats):  # the first round warms up
            show(Progress("Prefilling and restoring", repeat + 1, repeats + 1))
            text = corpus.exactly(repeat, tokens, tokenizer)
            session = client.session(f"restore-{repeat}", budget=2 * tokens)
            computed = session.ask(text, max_tokens=1, remember=False).stats
            session.add(text)
            session.release()
            time.sleep(_SETTLE_SECONDS)
            restored = session.ask("Why?", max_tokens=1, remember=False).stats
            if restored.recomputed_tokens or restored.restored_tokens < tokens:
                raise EvokeError("the store did not keep the blocks: raise warm_bytes")
            if repeat >= 0:
                prefill_ms.append(1000 * computed.prefill_seconds * tokens / computed.prefilled_tokens)
                restore_ms.append(1000 * restored.restore_seconds * tokens / restored.restored_tokens)
                first_ms.append(1000 * computed.first_token_seconds)
                first_restored_ms.append(1000 * restored.first_token_seconds)
            session.delete()
        engine = client.info().engines[0]
    report.rows = [
        {"KV comes from": "prefill", "KV": spread(prefill_ms), "first token": spread(first_ms)},
        {
            "KV comes from": f"warm tier, {max(engine.moved_bytes, key=lambda name: name != 'grpc')}",
            "KV": spread(restore_ms),
            "first token": spread(first_restored_ms),
        },
    ]
    report.bars = [
        Bar("prefill time / restore time", statistics.median(prefill_ms) / statistics.median(restore_ms), 30)
    ]
    return report
