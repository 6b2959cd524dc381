"""Questions that a single search for their words cannot answer. Each is asked with plain recall and with EVOKE's."""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from evoke_client import Client, Session
from evoke_dist.bench import corpus

COUNT = 20
_PLAIN = "evoke(follow_ups=false, recall_again=false)"
_DOCUMENTS = 50
_CITIES = [
    "Lisbon", "Oslo", "Nairobi", "Quito", "Hanoi", "Tallinn", "Perth", "Dakar", "Osaka", "Calgary", "Porto", "Riga",
    "Tunis", "Cusco", "Malmo", "Ghent", "Turin", "Busan", "Accra", "Leeds",
]  # fmt: skip
_STARS = [
    "Sirius", "Vega", "Rigel", "Altair", "Deneb", "Antares", "Capella", "Pollux", "Castor", "Spica", "Regulus", "Mira",
    "Polaris", "Canopus", "Arcturus", "Procyon", "Bellatrix", "Aldebaran", "Electra", "Maia",
]  # fmt: skip
_LEASE = """Lease of the {subject} warehouse

The landlord lets the premises to the tenant for three years. The tenant keeps them in good repair, and makes no \
structural change without the landlord's written consent. Either party may end the lease with six months' notice.

The tenant insures the goods that it stores, and the landlord insures the building. Water, power and waste are billed \
to the tenant by meter. The landlord may inspect the premises on any working day, after giving two days' notice.

The monthly rent is {value} dollars, due on the first day of each month. Late payments bear interest."""


class Score(NamedTuple):
    kind: str
    plain: int
    ours: int


def run(client: Client, seed: int, tokens: int, budget: int, count_tokens: corpus.CountTokens) -> Iterator[Score]:
    rng, subjects = random.Random(seed), corpus.subjects(seed, COUNT)
    numbers = [str(number) for number in rng.sample(range(1000, 10000), 3 * COUNT + _DOCUMENTS)]
    cities, stars = rng.sample(_CITIES, COUNT), rng.sample(_STARS, COUNT)

    def read(kind: str, planted: list[str]) -> Callable[[str], Session]:
        """Returns a function that creates a session with the given policy and adds the text to it."""
        text = corpus.prose(seed, tokens, count_tokens, planted)

        def opened(policy: str) -> Session:
            (session := client.session(f"{kind} {seed} {policy}", budget, policy)).add(text)
            return session

        return opened

    prices, ports, tickets = (numbers[at * COUNT :][:COUNT] for at in range(3))
    opened = read(
        "pairs",
        [f"The {subject} festival takes place in {city}." for subject, city in zip(subjects, cities, strict=True)]
        + [f"A pass for the {subject} festival costs {n} dollars." for subject, n in zip(subjects, prices, strict=True)]
        + [f"The {subject} team's server is called {star}." for subject, star in zip(subjects, stars, strict=True)]
        + [f"{star} listens on port {port}." for star, port in zip(stars, ports, strict=True)],
    )
    sessions = [opened(_PLAIN), opened("evoke")]
    yield Score("two-step facts", *(_two_steps(session, subjects, ports) for session in sessions))
    yield Score("follow-ups", *(_follow_ups(session, subjects, prices) for session in sessions))
    yield from _sources(client, seed, budget, numbers[-_DOCUMENTS:])
    items = [f"Ticket {n} is overdue: the {s} report is missing." for n, s in zip(tickets, subjects, strict=True)]
    session, question = read("items", items)("evoke"), "List every overdue ticket."
    lists = [session.ask(question, max_tokens=512, remember=False, scope=scope).text for scope in ("recall", "all")]
    yield Score('scattered items, scope="all"', *(sum(ticket in text for ticket in tickets) for text in lists))


def _two_steps(session: Session, subjects: list[str], ports: list[str]) -> int:
    question = "What is the {} team's server called, and which port does it listen on?"
    replies = (session.ask(question.format(subject), max_tokens=48, remember=False) for subject in subjects)
    return sum(port in reply.text for port, reply in zip(ports, replies, strict=True))


def _follow_ups(session: Session, subjects: list[str], prices: list[str]) -> int:
    found = 0
    for subject, price in zip(subjects, prices, strict=True):
        session.ask(f"Where does the {subject} festival take place?", max_tokens=24)
        found += price in session.ask("And how much does a pass cost?", max_tokens=32, remember=False).text
    return found


def _sources(client: Client, seed: int, budget: int, rents: list[str]) -> Iterator[Score]:
    """The leases differ only in title, file name and rent. Plain recall gets them without file names."""
    subjects = corpus.subjects(seed, _DOCUMENTS)
    names = [f"{subject.replace(' ', '-')}.md" for subject in subjects]
    plain, named = (client.session(f"leases {seed} {kind}", budget) for kind in ("plain", "named"))
    for subject, name, rent in zip(subjects, names, rents, strict=True):
        plain.add(text := _LEASE.format(subject=subject, value=rent))
        named.add(text, name)

    def is_answered(session: Session, at: int, limited: bool) -> bool:
        question = f"What is the monthly rent of the {subjects[at]} warehouse?"
        reply = session.ask(question, max_tokens=32, remember=False, sources=[names[at]] if limited else None)
        return rents[at] in reply.text

    def found(session: Session, limited: bool = False) -> int:
        return sum(is_answered(session, at, limited) for at in random.Random(seed).sample(range(_DOCUMENTS), COUNT))

    yield Score(f"the right one of {_DOCUMENTS} sources", without_names := found(plain), found(named))
    yield Score("the same, with sources=[...]", without_names, found(named, limited=True))
