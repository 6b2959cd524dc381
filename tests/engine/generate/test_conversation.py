"""What a long conversation keeps in view. The embedder is the real one, and the model is random."""

import pytest

from evoke_dist.bench.quality import memory
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER

TOPICS = ["kites", "soup", "chess", "tents", "violins", "ferns", "glue", "maps", "owls", "skates", "tea", "wool"]


@pytest.fixture
def rig(start):
    return start(embedder=DEFAULT_EMBEDDER)


def say(session, *statements, reply="Noted."):
    for statement in statements:
        session.add(statement, role="user")
        session.add(reply, role="assistant")


def chat(session):
    for topic in TOPICS:
        say(session, f"Tell me of {topic}.", reply=f"There is much to learn about {topic}, so begin with a good book.")


def prompt_for(session, question):
    return session.ask(question, 1, remember=False, echo=True).prompt


def test_corrections_of_each_kind_are_recalled_and_standing_statements_stay_in_view(rig):
    talk = memory.conversation(7, 2500, lambda text: len(text) // 3)
    score = memory.run(rig.session(budget=1536), talk)
    assert (score.recalled, score.standing) == (len(talk.corrections), len(talk.standing))


@pytest.mark.parametrize(("policy", "corrected"), [("evoke", True), ("evoke(corrections=false)", False)])
def test_a_correction_in_other_words_comes_after_what_it_corrects(rig, policy, corrected):
    session = rig.session(budget=500, policy=policy)
    say(session, "Hello.", "The spare key of the boat shed is under the red bucket.", "No, the crate.")
    chat(session)
    prompt = prompt_for(session, "Where is the spare key of the boat shed?")
    assert (prompt.find("No, the crate.") > prompt.index("red bucket")) == corrected


def test_a_later_statement_with_the_same_punctuation_is_not_taken_for_another_row(rig):
    session = rig.session(budget=500)
    say(session, "Hello.", "The choir rehearsal starts at 18:00 in the chapel.", "I like kites.")
    say(session, "Our rehearsal was put back to 19:45.")
    chat(session)
    assert "19:45" in prompt_for(session, "When is the choir rehearsal?")


def test_the_statement_before_a_question_is_searched_for(rig):
    session = rig.session(budget=500)
    faults = [
        f"## Fault F{code}\n\nThe display shows F{code}. Replace fuse number {code + 300}." for code in range(10, 70)
    ]
    session.add("\n\n".join(faults), name="oven.md")
    say(session, "Tell me of kites.", reply="Begin with a small one, in a steady wind.")
    assert "fuse number 343" in prompt_for(session, "The oven shows F43. What should I do?")


def test_a_prompt_does_not_depend_on_the_day_or_the_time_zone(rig, monkeypatch):
    session = rig.session(budget=500)
    say(session, "Hello.", "The vet gave the parrot its vaccine today.")
    chat(session)
    before = prompt_for(session, "When did the parrot get its vaccine?")
    monkeypatch.setattr("evoke_dist.engine.session.message.time", type("Clock", (), {"time": lambda: 4e9}))
    assert "The vet" in before == prompt_for(session, "When did the parrot get its vaccine?")


@pytest.mark.parametrize(("policy", "kept"), [("evoke", True), ("evoke(standing_share=0)", False)])
def test_the_first_turn_and_an_instruction_stay_in_view_without_a_pin(rig, policy, kept):
    session = rig.session(budget=900, policy=policy)
    say(session, "We are planning a wedding.", "Always reply in Dutch from now on.")
    for _ in range(2):
        chat(session)
    prompt = prompt_for(session, "Which planet is the largest?")
    assert ("wedding" in prompt, "Dutch" in prompt) == (kept, kept)
