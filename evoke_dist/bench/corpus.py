"""Seeded texts for the benchmarks: real prose, a synthetic chat, and similar facts to hide in them."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any, TypeVar

T = TypeVar("T")
CountTokens = Callable[[str], int]

_COLOURS = [
    "amber", "azure", "bronze", "coral", "crimson", "emerald", "golden", "indigo", "ivory", "jade", "olive",
    "scarlet", "silver", "teal", "violet",
]  # fmt: skip
_ANIMALS = [
    "badger", "beaver", "bison", "condor", "crane", "dolphin", "falcon", "ferret", "gecko", "heron", "jackal",
    "lemur", "lynx", "marten", "moose", "otter", "panda", "pelican", "raven", "salmon", "tapir", "toucan", "walrus",
    "weasel", "wombat",
]  # fmt: skip
_FACTS = [
    ("The access code for the {subject} vault is {value}.", "What is the access code for the {subject} vault?"),
    ("The {subject} team's budget is {value} dollars.", "How many dollars is the {subject} team's budget?"),
    ("The {subject} server listens on port {value}.", "Which port does the {subject} server listen on?"),
]
_PASTIMES = [
    "baking bread", "learning the cello", "repainting the kitchen", "training for a race", "growing tomatoes",
    "fixing my bicycle", "sorting old photos", "planning a trip", "reading about volcanoes", "building a bookshelf",
    "sketching birds", "studying Spanish",
]  # fmt: skip
_TIMES = [
    "this morning", "last weekend", "all of Tuesday", "most of the evening", "my lunch break", "yesterday afternoon",
]  # fmt: skip
_FEELINGS = [
    "harder than I expected", "surprisingly relaxing", "a bit of a mess", "slow going", "great fun", "tiring",
]  # fmt: skip
_REQUESTS = [
    "How do I keep it up?", "Any tips for next time?", "Should I take a class?", "What would you try next?",
    "Is it worth buying better gear?", "How much time should I give it each week?",
]  # fmt: skip
_ADVICE = [
    "Short, regular sessions beat one long push.", "Keep notes on what worked, and change one thing at a time.",
    "Borrow what you need before you buy anything.", "Doing it with a friend makes it easier to stick with.",
    "Set one small goal for the week and stop when you reach it.", "Take a break as soon as it stops being fun.",
    "A local club is a cheap way to get feedback.", "Expect the first few tries to be rough.",
]  # fmt: skip


@dataclass(frozen=True)
class Fact:
    statement: str
    question: str
    value: str

    def is_in(self, reply: str) -> bool:
        """A model may write 9123 as 9,123."""
        return self.value in reply.replace(",", "")


def facts(seed: int, count: int) -> list[Fact]:
    """Facts that differ only in their subject and their number."""
    rng = random.Random(seed)
    statement, question = _FACTS[seed % len(_FACTS)]
    subjects = [f"{rng.choice(_COLOURS)} {animal}" for animal in rng.sample(_ANIMALS, count)]
    return [
        Fact(statement.format(subject=subject, value=value), question.format(subject=subject), str(value))
        for subject, value in zip(subjects, rng.sample(range(1000, 10000), count), strict=True)
    ]


def subjects(seed: int, count: int) -> list[str]:
    """Distinct subjects such as "amber otter". An animal repeats only when all of them have been used."""
    rng = random.Random(seed)
    colours, animals = rng.sample(_COLOURS, len(_COLOURS)), rng.sample(_ANIMALS, len(_ANIMALS))
    return [f"{colours[at % len(colours)]} {animals[at % len(animals)]}" for at in range(count)]


def paragraphs(seed: int, tokens: int, count_tokens: CountTokens) -> list[str]:
    """Paragraphs of Python's language reference, with the topics shuffled by the seed."""

    rng = random.Random(seed)
    shuffled = (topic for _ in itertools.count() for topic in rng.sample(sorted(topics), len(topics)))
    endless = (paragraph for topic in shuffled for paragraph in topics[topic].split("\n\n") if paragraph.strip())
    return _take_tokens(endless, tokens, lambda paragraph: count_tokens(paragraph + "\n\n"))


def prose(seed: int, tokens: int, count_tokens: CountTokens, planted: Sequence[str] = ()) -> str:
    text = paragraphs(seed, tokens, count_tokens)
    for place, statement in _scatter(seed, len(text), planted):
        text[place] = f"{text[place].rstrip()} {statement}"
    return "\n\n".join(text)


def question(seed: int) -> str:
    """A question about one topic of the language reference."""
    return f"What does the reference say about {random.Random(seed).choice(sorted(topics)).replace('-', ' ')}?"


def exactly(seed: int, tokens: int, tokenizer: Any) -> str:
    """Prose of exactly `tokens` tokens. The first line differs for each seed, so no prefix is shared."""
    text = f"Notes {seed}\n\n{prose(seed, 8 * tokens, len)}"
    return str(tokenizer.decode(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids[:tokens]))


def chat(seed: int, tokens: int, count_tokens: CountTokens, planted: list[Fact]) -> list[tuple[str, str]]:
    """Pairs of a user's message and the reply: small talk, sums, and questions about Python."""
    rng = random.Random(seed)
    pick = rng.choice

    def small_talk() -> tuple[str, str]:
        said = f"I spent {pick(_TIMES)} {pick(_PASTIMES)}, and it was {pick(_FEELINGS)}. {pick(_REQUESTS)}"
        return said, " ".join(rng.sample(_ADVICE, rng.randint(2, 4)))

    def arithmetic() -> tuple[str, str]:
        first, second = rng.randint(11, 99), rng.randint(3, 40)
        return f"What is {first} times {second}?", f"{first} times {second} is {first * second}."

    def python() -> tuple[str, str]:
        topic = pick(sorted(topics))
        passages = [" ".join(passage.split()) for passage in topics[topic].split("\n\n")]
        return f"Tell me something about {topic} in Python.", pick(sorted(passages, key=len)[-3:])[:500]

    endless = iter(lambda: pick((small_talk, arithmetic, python))(), None)
    turns = _take_tokens(endless, tokens, lambda turn: count_tokens(" ".join(turn)))
    for place, fact in _scatter(seed, len(turns), planted):
        turns[place] = (f"{fact.statement} {turns[place][0]}", turns[place][1])
    return turns


def _take_tokens(pieces: Iterator[T], tokens: int, size: Callable[[T], int]) -> list[T]:
    taken = []
    while tokens > 0:
        taken.append(next(pieces))
        tokens -= size(taken[-1])
    return taken


def _scatter(seed: int, places: int, planted: Sequence[T]) -> Iterator[tuple[int, T]]:
    """Pairs each item with a random position. The last 15% is avoided, because every policy keeps recent text."""
    return zip(random.Random(seed).sample(range(int(places * 0.85)), len(planted)), planted, strict=True)
