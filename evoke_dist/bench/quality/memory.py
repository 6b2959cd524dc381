"""What a long conversation must not lose: corrections, what the user said about themselves, and instructions."""

import random
from typing import NamedTuple

from evoke_client import Session
from evoke_dist.bench import corpus

Exchange = tuple[str, str]

_NOTED = "Noted."
_STANDING = [
    ("Good morning! I am {}, a site engineer from Leeds.", "Good morning! How can I help?", "What am I called?"),
    ("Give every length in metres, never in feet.", "I will.", "How long is a tennis court?"),
    ("I cannot eat {}, by the way.", "I will keep that in mind.", "Suggest a dish for tonight."),
]


class Correction(NamedTuple):
    groups: list[list[Exchange]]  # small talk comes between the groups
    question: str
    answer: str


class Conversation(NamedTuple):
    exchanges: list[Exchange]
    corrections: list[Correction]
    standing: dict[str, str]  # by question, the statement that must be in view


class Score(NamedTuple):
    recalled: int  # corrections
    answered: int  # with the corrected value
    standing: int  # statements in view


def conversation(seed: int, tokens: int, count_tokens: corpus.CountTokens) -> Conversation:
    rng, talk = random.Random(seed), corpus.chat(seed, tokens, count_tokens, [])
    corrections, value = _corrections(rng), iter([rng.choice(["Odile", "Ravi", "Sunniva"]), "", "peanuts"])
    stated = {question: (said.format(next(value)), reply) for said, reply, question in _STANDING}
    first, *later = stated.values()
    planted = list[tuple[int, list[Exchange]]]()
    for groups in [*(each.groups for each in corrections), *([[exchange]] for exchange in later)]:
        planted += zip(sorted(rng.sample(range(int(len(talk) * 0.85)), len(groups))), groups, strict=True)
    for place, group in sorted(planted, key=lambda pair: -pair[0]):
        talk[place:place] = group
    return Conversation([first, *talk], corrections, {question: said for question, (said, _) in stated.items()})


def run(session: Session, talk: Conversation) -> Score:
    for said, answered in talk.exchanges:
        session.add(said, role="user")
        session.add(answered, role="assistant")

    def ask(question: str) -> tuple[str, str]:
        reply = session.ask(question, max_tokens=32, remember=False)
        return "".join(block.text for block in reply.recalled), reply.text

    results = [(each.answer, *ask(each.question)) for each in talk.corrections]
    return Score(
        sum(answer in recalled for answer, recalled, _ in results),
        sum(answer in reply for answer, _, reply in results),
        sum(said in ask(question)[0] for question, said in talk.standing.items()),
    )


def _corrections(rng: random.Random) -> list[Correction]:
    """One each: in the same words, in other words, at once, after an answer, twice, and in German."""
    days, cities = rng.sample(["Monday", "Wednesday", "Thursday", "Saturday"], 2), ["Porto", "Faro", "Bilbao", "Nantes"]
    old_city, city = rng.sample(cities, 2)
    old_room, room = rng.sample(["Linden", "Juniper", "Hawthorn", "Sycamore"], 2)
    old_lead, lead = rng.sample(["Haddad", "Moreau", "Tanaka", "Novak"], 2)
    sums, codes = ([str(number) for number in rng.sample(range(1000, 9999), 3)] for _ in range(2))

    def apart(*statements: str) -> list[list[Exchange]]:
        return [[(statement, _NOTED)] for statement in statements]

    booking = [(f"I booked the {old_room} room for the retrospective.", _NOTED), (f"No wait, {room}.", _NOTED)]
    handover = [("Who leads the audit?", f"Dr {old_lead}."), (f"Not any more: Dr {lead} replaced her.", _NOTED)]
    return [
        Correction(apart(*(f"We release on {day} evenings." for day in days)), "On which day do we release?", days[1]),
        Correction(
            apart(f"My flight in May lands in {old_city}.", f"Change of plan, I was rebooked on a flight to {city}."),
            "Where does my flight in May land?",
            city,
        ),
        Correction([booking], "Which room did I book for the retrospective?", room),
        Correction([*apart(f"The audit is led by Dr {old_lead}."), handover], "Who leads the audit?", lead),
        Correction(
            apart(
                f"The plumber's quote for the boiler is {sums[0]} euros.",
                f"The plumber rang, and now wants {sums[1]}.",
                f"We settled on {sums[2]} euros with the plumber in the end.",
            ),
            "How much is the plumber's quote for the boiler?",
            sums[2],
        ),
        Correction(
            apart(f"Der Code für das Hoftor ist {codes[0]}.", f"Seit gestern öffnet das Hoftor nur mit {codes[1]}."),
            "Wie lautet der Code für das Hoftor?",
            codes[1],
        ),
    ]
