"""Reads LoCoMo conversations (Maharana et al., 2024), which users download themselves, and scores answers."""

import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evoke_client.errors import InputError
from evoke_client.files.reading import read_text

CATEGORIES = {4: "single-hop", 1: "multi-hop", 2: "temporal", 3: "open-domain"}  # 5, adversarial, is left out
_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Utterance:
    id: str
    day: str
    text: str  # begins with its speaker's name


@dataclass(frozen=True)
class Query:
    text: str
    answer: str
    category: str
    evidence: frozenset[str]  # utterances' ids


@dataclass(frozen=True)
class Conversation:
    name: str
    utterances: list[Utterance]
    queries: list[Query]

    @property
    def text(self) -> str:
        days = itertools.groupby(self.utterances, lambda utterance: utterance.day)
        return "\n\n".join("\n".join([f"Date: {day}", *(each.text for each in said)]) for day, said in days)

    def cut(self, tokens: int, count_tokens: Callable[[str], int]) -> "Conversation":
        """Truncates the conversation to `tokens`, and keeps only the questions whose evidence remains."""
        kept = list(self.utterances)
        while kept and (excess := count_tokens(Conversation("", kept, []).text) - tokens) > 0:
            del kept[-1 - excess // 200 :]
        ids = {utterance.id for utterance in kept}
        return Conversation(self.name, kept, [each for each in self.queries if each.evidence and each.evidence <= ids])


def read_conversations(path: Path) -> list[Conversation]:
    """Reads a file that holds one conversation or a list of them, or a folder of such files."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} has no .json files")
    found = []
    for file in files:
        text = read_text(file)
        try:
            content = json.loads(text)
            samples = content if isinstance(content, list) else [content]
            found += [_conversation(sample, f"{file.stem} {number}") for number, sample in enumerate(samples)]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not in LoCoMo's format ({type(error).__name__}: {error})") from None
    return found


def f1(answer: str, expected: str) -> float:
    """Word-level F1, ignoring case, punctuation and articles."""
    given, wanted = (
        Counter(word for word in text.lower().translate(_PUNCTUATION).split() if word not in ("a", "an", "the"))
        for text in (answer, expected)
    )
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def _conversation(sample: dict[str, Any], name: str) -> Conversation:
    days = sample["conversation"]
    said = [
        Utterance(turn.get("dia_id", ""), days.get(f"{day}_date_time", day), f"{turn['speaker']}: {turn['text']}")
        for day in itertools.takewhile(days.get, (f"session_{number}" for number in itertools.count(1)))
        for turn in days[day]
    ]
    if not said:
        raise KeyError("session_1")
    queries = []
    for each in sample.get("qa", ()):
        if each["category"] in CATEGORIES:
            evidence = frozenset(re.findall(r"D\d+:\d+", str(each.get("evidence"))))
            queries.append(Query(each["question"], str(each["answer"]), CATEGORIES[each["category"]], evidence))
    return Conversation(str(sample.get("sample_id", name)), said, queries)
