"""Questions about manuals, tables, records and code. The embedder is the real one, and the model is random."""

import json

import pytest

from evoke_dist.bench.quality import structured
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER
from tests import tiny

FILES = {file.name: file for file in structured.files(seed=5, questions=8)}


@pytest.fixture
def rig(start):
    return start(embedder=DEFAULT_EMBEDDER)


@pytest.fixture
def prompts(monkeypatch):
    """The text of each run of parts that was put into a working set."""
    seen, extend, decode = [], WorkingSet.extend, tiny.tokenizer().decode

    def spy(self, new, *arguments, **named):
        seen.append(decode([int(token) for part in new for token in part.span.tokens]))
        return extend(self, new, *arguments, **named)

    monkeypatch.setattr(WorkingSet, "extend", spy)
    return seen


def recalled(reply):
    return "".join(block.text for block in reply.recalled)


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("name", FILES)
def test_the_right_part_comes_last_with_its_header_and_its_lines(rig, name):
    file, session = FILES[name], rig.session(budget=700)
    session.add(file.text, name)
    lines = file.text.split("\n")
    for case in file.cases:
        reply = session.ask(case.question, 1, remember=False)
        assert case.answer in recalled(reply) and reply.stats.recomputed_tokens == 0
        for block in reply.recalled:
            assert block.text.strip() in "\n".join(lines[block.first_line - 1 : block.last_line])
        if name == "fans.md":
            fan = case.passage.partition("\n")[0].removeprefix("## ")
            assert any(fan in block.section and case.answer in block.text for block in reply.recalled)
        elif name == "staff.csv":
            assert recalled(reply).startswith(lines[0]) and case.passage.split("\n")[1] in recalled(reply)
        else:
            assert words(case.passage).strip("{ }") in words(recalled(reply))


def test_json_in_a_message_is_recalled_as_whole_records(rig):
    records = [{"host": f"web-{n}", "region": "north", "state": "ok" if n % 20 else "degraded"} for n in range(1, 61)]
    session = rig.session(budget=600)
    session.add(f"Tool result:\n{json.dumps(records)}")
    found = recalled(session.ask("Which hosts are degraded?", 1))
    assert all(json.dumps(each).strip("{}") in found for each in records[19::20])


@pytest.mark.parametrize("budget", [300, 2000])
def test_a_files_name_is_searched_and_shown_within_the_budget_and_past_it(rig, prompts, budget):
    session = rig.session(budget=budget)
    for number, person in enumerate(("Ada Berg", "Femi Novak", "Jun Silva")):
        session.add(f"Locker: {number}17", f"staff/{person}.md")
    session.add(tiny.text(600), "other.txt")
    prompts.clear()
    session.ask("Which locker does Femi Novak have?", 1)
    assert "From staff/Femi Novak.md:\nLocker: 117" in prompts[0]


def test_equal_text_is_recalled_once(rig):
    session = rig.session(budget=300)
    session.add("On holidays the tram to the harbour leaves at noon instead.", "change.txt")
    for number in range(6):
        session.add("The tram to the harbour leaves from the square at six." + " " * number, f"copy {number}.txt")
    session.add(tiny.text(600), "other.txt")
    found = recalled(session.ask("When does the tram to the harbour leave?", 1))
    assert (found.count("at six"), found.count("at noon")) == (1, 1)


def test_places_outlast_a_restart(start):
    def places(session):
        reply = session.ask(FILES["fans.md"].cases[0].question, 1, remember=False)
        return [(block.text, block.section, block.first_line, block.is_header) for block in reply.recalled]

    (session := start().session(budget=700)).add(FILES["fans.md"].text, "fans.md")
    before = places(session)
    assert any(is_header for *_, is_header in before)
    assert places(start().session()) == before


def test_a_reranker_puts_the_answer_before_a_passage_with_more_of_the_questions_words(start):
    def last_recalled(**settings):
        session = start(embedder=DEFAULT_EMBEDDER, **settings).session(budget=300)
        session.add("Berlin has a population of 3,520,031.", "a")
        session.add("People in Berlin love live music.", "b")
        session.add(tiny.text(600), "c")
        return session.ask("How many people live in Berlin?", 1, remember=False).recalled[-1].name

    assert (last_recalled(), last_recalled(reranker="cross-encoder/ms-marco-MiniLM-L6-v2")) == ("b", "a")
