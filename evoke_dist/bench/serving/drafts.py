"""The decoding rate with drafts and without, on replies that copy from their prompt and on replies that do not."""

import importlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator

from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting
from evoke_dist.config import Settings

_REPLY_TOKENS = 128
_TARGETS = {"quoting": 1.8, "code edits": 1.8, "free text": 0.97}
_FUNCTIONS = ("bisect:insort_right", "colorsys:rgb_to_hsv", "textwrap:indent", "shlex:quote", "fnmatch:filter")
_FREE = (
    "Write a story about a lighthouse keeper.",
    "Why is the sky blue?",
    "What should I think about before I adopt a dog?",
    "Write a letter that thanks a neighbour for watering my plants.",
    "How did the printing press change Europe?",
)


def run(model: str, show: ShowProgress) -> Report:
    prompts, tokens, seconds, same = list(_prompts()), Counter[str](), dict[tuple[str, bool], float](), 0
    with fresh_service(model) as plain, fresh_service(model, draft_tokens=Settings().draft_tokens) as drafting:
        report = Report(f"Tokens decoded a second ({setting(plain)})")
        for done, (kind, prompt) in enumerate(prompts):
            show(Progress("Replying", done, len(prompts)))
            replies = [each.session(str(done), 2048).ask(prompt, _REPLY_TOKENS, False) for each in (plain, drafting)]
            same += replies[0].text == replies[1].text
            tokens[kind] += replies[0].stats.generated_tokens
            for drafts, reply in zip((False, True), replies, strict=True):
                seconds[kind, drafts] = seconds.get((kind, drafts), 0) + reply.stats.decode_seconds
    for kind, target in _TARGETS.items():
        without, with_drafts = (tokens[kind] / seconds[kind, drafts] for drafts in (False, True))
        row = {"replies": kind, "tokens": tokens[kind], "without drafts": round(without, 1)}
        report.rows.append(row | {"with drafts": round(with_drafts, 1)})
        report.bars.append(Bar(f"{kind}, with / without", with_drafts / without, target))
    report.bars.append(Bar(f"replies that are the same, of {len(prompts)}", same, len(prompts)))
    return report


def _prompts() -> Iterator[tuple[str, str]]:
    for seed, (function, free) in enumerate(zip(_FUNCTIONS, _FREE, strict=True)):
        passage = " ".join(max(corpus.paragraphs(seed, 4000, len), key=len).split())
        yield "quoting", f"{passage}\n\nRepeat the text above, word for word."
        module, name = function.split(":")
        source = inspect.getsource(importlib.import_module(module))  # the function itself may be a built-in
        code = re.search(rf"^def {name}\((\w+).*?(?=^\S)", source, re.DOTALL | re.MULTILINE)
        assert code
        yield (
            "code edits",
            f"```python\n{code[0].strip()}\n```\n\nRename `{code[1]}` to `value`, and write the whole function.",
        )
        yield "free text", free
