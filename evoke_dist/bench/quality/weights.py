"""What quantized weights cost in perplexity, and what they gain in speed."""

import math
import statistics

from evoke_client.api.requests import QUANTIZATIONS
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, tokenizer_of

_WINDOW_TOKENS, _NEW_TOKENS, _TIMED_REPLIES = 512, 32, 3


def run(model: str, tokens: int, show: ShowProgress) -> Report:
    """Each kind of weights scores the same windows of Python's language reference."""
    ids = tokenizer_of(model).encode(corpus.prose(0, 6 * tokens, len), add_special_tokens=False)[:tokens]
    windows, report = [ids[at : at + _WINDOW_TOKENS] for at in range(0, len(ids), _WINDOW_TOKENS)], Report("")
    perplexities = list[float]()
    for number, quantization in enumerate((None, *QUANTIZATIONS)):
        show(Progress("Scoring", number, 1 + len(QUANTIZATIONS)))
        with fresh_service(model, quantization=quantization) as client:
            report.title = f"Perplexity on {len(ids):,} tokens ({setting(client)})"
            scored = client.complete(windows, 1, echo=True, logprobs=0)
            timed = [client.complete(windows[0], _NEW_TOKENS, ignore_eos=True).stats for _ in range(_TIMED_REPLIES)]
        perplexities.append(
            math.exp(-statistics.mean(it.logprob for reply in scored for it in reply.prompt_logprobs[1:]))
        )
        row = {"weights": quantization or "as stored", "perplexity": round(perplexities[-1], 3)}
        row["change"] = f"{perplexities[-1] / perplexities[0] - 1:+.2%}"
        rate = statistics.median((each.generated_tokens - 1) / each.decode_seconds for each in timed)
        report.rows.append(row | {"decode, tokens a second": round(rate, 1)})
    report.bars = [
        Bar("percent of perplexity that int8 costs", 100 * (perplexities[1] / perplexities[0] - 1), 1, False)
    ]
    return report
