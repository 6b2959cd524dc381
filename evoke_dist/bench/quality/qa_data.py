"""Reads and samples question sets, which users download themselves, and scores replies and evidence."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evoke_client.errors import InputError
from evoke_dist.bench.quality import locomo_data

ENGLISH = "en"
_LANGUAGE_SUFFIX = re.compile(r"-([a-z]{2})$")


@dataclass(frozen=True)
class Query:
    text: str
    answers: tuple[str, ...]
    evidence: tuple[str, ...]  # quotations from the documents; the answer needs all of them


@dataclass(frozen=True)
class QuestionSet:
    name: str
    language: str  # an ISO 639-1 code
    documents: dict[str, str]  # texts by name
    queries: list[Query]

    def sample(self, questions: int | None, documents: int | None, seed: int, skip: int = 0) -> "QuestionSet":
        """Samples documents, then questions whose evidence they hold. A larger sample contains every smaller one."""
        names = random.Random(seed).sample(list(self.documents), len(self.documents))[:documents]
        kept = {name: text for name, text in self.documents.items() if name in names}
        queries = random.Random(seed).sample(self.queries, len(self.queries))
        if len(kept) < len(self.documents):
            whole = without_space("".join(kept.values()))
            queries = [each for each in queries if all(without_space(quote) in whole for quote in each.evidence)]
        if not queries:
            raise InputError(f"no question of {self.name!r} has its evidence in {len(kept)} documents: allow more")
        if len(queries) <= skip:
            raise InputError(f"{self.name!r} has only {len(queries)} questions: skip fewer, or choose other sets")
        return replace(self, documents=kept, queries=queries[skip:][:questions])


def read_sets(path: Path, names: Sequence[str] = ()) -> list[QuestionSet]:
    """Reads one file or a folder of them, English sets first. If `names` are given, it reads only those sets."""
    files = {file.stem: file for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])}
    if not files:
        raise InputError(f"{path} has no .json files")
    for name in names:
        if name not in files:
            raise InputError(f"{path} has no set {name!r}: choose from {', '.join(files)}")
    found = [_read_set(files[name]) for name in dict.fromkeys(names or files)]
    return sorted(found, key=lambda each: each.language != ENGLISH)


def f1(reply: str, query: Query) -> float:
    return max(locomo_data.f1(reply, answer) for answer in query.answers)


def is_right(reply: str, query: Query) -> bool:
    return any(answer.casefold() in reply.casefold() for answer in query.answers)


def evidence_found(shown: Sequence[str], query: Query, documents: Sequence[str]) -> float:
    """The share of the query's evidence that stands in the pieces of text shown, white space ignored.

    A quotation may span pieces that are neighbours in their document, even if they are shown apart or out of order.
    """
    pieces, whole = [without_space(piece) for piece in shown], without_space("".join(documents))
    joined, covered = "".join(pieces), bytearray(len(whole))
    for piece in filter(None, pieces):
        for start in _places(piece, whole):
            covered[start : start + len(piece)] = b"\1" * len(piece)
    found = [
        quote in joined or any(all(covered[start : start + len(quote)]) for start in _places(quote, whole))
        for quote in map(without_space, query.evidence)
    ]
    return sum(found) / len(found)


def without_space(text: str) -> str:
    return "".join(text.split())


def _places(part: str, whole: str) -> Iterator[int]:
    start = -1
    while (start := whole.find(part, start + 1)) >= 0:
        yield start


def _read_set(file: Path) -> QuestionSet:
    try:
        content = json.loads(file.read_bytes())
        documents = dict(_texts([each["name"], each["text"]]) for each in content["documents"])
        queries = [
            Query(_texts([each["question"]])[0], tuple(_texts(each["answers"])), tuple(_texts(each["evidence"])))
            for each in content["questions"]
        ]
        if not queries or not documents or len(documents) < len(content["documents"]):
            raise ValueError("it needs questions, and documents with different names")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not a question set ({type(error).__name__}: {error})") from None
    suffix = _LANGUAGE_SUFFIX.search(file.stem)
    return QuestionSet(file.stem, str(content.get("language", suffix[1] if suffix else ENGLISH)), documents, queries)


def _texts(value: object) -> list[str]:
    if not (isinstance(value, list) and value and all(isinstance(each, str) and each.strip() for each in value)):
        raise ValueError(f"expected one or more texts that are not blank, not {value!r:.60}")
    return value
