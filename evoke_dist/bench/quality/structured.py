"""Files whose parts look alike, so that only a part's place tells it from the others: a manual, a table, code, JSON."""

import json
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from evoke_dist.bench import corpus

_PARTS = 30
_GIVEN = ["Ada", "Boris", "Chloe", "Dev", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jun"]
_FAMILY = ["Okafor", "Silva", "Novak", "Tanaka", "Berg", "Haddad", "Moreau", "Kowal"]
_SECTION = """## {name} fan

Switch off the supply and wait until the blades have stopped. Keep loose clothing away from the intake.

### Mounting

Hang the unit from four rods, and check that it is level. Tighten the hanger nuts to {torque} Nm.

### Servicing

Clean the housing at every visit, and note the belt's tension. The spare belt is part {belt}.

"""
_FUNCTION = '''def sync_{name}(store, key):
    """Copies one entry to the mirror, and records the attempt."""
    entry = store.load(key)
    entry.attempts += 1

    for mirror in store.mirrors:
        mirror.push(entry, timeout=store.timeout)

    if not store.confirm(entry):
        raise {error}(key)
    return entry


'''


class Case(NamedTuple):
    question: str
    answer: str
    passage: str  # all that the answer needs


class File(NamedTuple):
    name: str
    text: str
    cases: list[Case]


def files(seed: int, questions: int) -> Iterator[File]:
    makers: list[Callable[[random.Random, list[str]], File]] = [_manual, _table, _code, _records]
    for make in makers:
        rng = random.Random(seed)
        made = make(rng, list(dict.fromkeys(each.split()[-1] for each in corpus.subjects(seed, 4 * _PARTS)))[:_PARTS])
        yield made._replace(cases=rng.sample(made.cases, questions))


def _manual(rng: random.Random, names: list[str]) -> File:
    sections, cases = [], []
    for name in map(str.title, names):
        torque, belt = str(rng.randrange(11, 99)), f"VB-{rng.randrange(1000, 9999)}"
        sections.append(section := _SECTION.format(name=name, torque=torque, belt=belt))
        cases.append(Case(f"Which spare belt does the {name} fan take?", belt, section))
        cases.append(Case(f"How tight must the hanger nuts of the {name} fan be?", torque, section))
    return File("fans.md", f"# Fan handbook\n\n{''.join(sections)}", cases)


def _table(rng: random.Random, _: list[str]) -> File:
    header, rows, cases = "badge,employee,office,extension,team\n", [], []
    people = [f"{given} {family}" for given in _GIVEN for family in _FAMILY]
    for badge, person in enumerate(rng.sample(people, len(people)), 501):
        office, extension = rng.choice(["Lyon", "Kyoto", "Lagos", "Tromso", "Austin"]), str(rng.randrange(2000, 9999))
        rows.append(row := f"{badge},{person},{office},{extension},{rng.choice(['sales', 'legal', 'support'])}\n")
        cases.append(Case(f"What is {person}'s extension?", extension, header + row))
        cases.append(Case(f"Which office does {person} work in?", office, header + row))
    return File("staff.csv", header + "".join(rows), cases)


def _code(rng: random.Random, names: list[str]) -> File:
    functions, cases = [], []
    for name, colour in zip(names, rng.sample([a + b for a in _FAMILY for b in _GIVEN], len(names)), strict=True):
        functions.append(function := _FUNCTION.format(name=name, error=f"{colour}Error"))
        cases.append(Case(f"Which exception does sync_{name} raise?", f"{colour}Error", function))
        cases.append(Case(f"Which function raises {colour}Error?", f"sync_{name}", function))
    return File("mirror.py", "".join(functions), cases)


def _records(rng: random.Random, names: list[str]) -> File:
    records, cases = [], []
    for name in names:
        owner, port = rng.choice(_FAMILY), rng.randrange(2000, 9999)
        record = {"service": name, "replicas": rng.randrange(2, 9), "owner": owner, "port": port}
        records.append(record := record | {"region": rng.choice(["north", "south"]), "public": rng.random() < 0.5})
        cases.append(Case(f"Which port does the {name} service use?", str(port), json.dumps(record, indent=2)))
        cases.append(Case(f"Who owns the {name} service?", owner, json.dumps(record, indent=2)))
    return File("services.json", json.dumps({"services": records}, indent=2), cases)
