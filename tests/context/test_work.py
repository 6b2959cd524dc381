"""A conversation stays one, and an agent keeps its work."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny

TASK = "Fix the rounding in shop.py. The ticket is ZEBRA-7719."


def chat(session, exchanges, tokens=40):
    for number in range(exchanges):
        session.say("user", f"Q{number:03}. {tiny.text(tokens, number % 9).strip()}")
        session.say("assistant", f"A{number:03}. {tiny.text(tokens, number % 7).strip()}")


def test_one_token_over_the_budget_loses_little(session):
    chat(session, 20)
    session.shown("And now?", session.transcript.tokens - 1)
    assert session.view.layout.tokens > 0.93 * session.transcript.tokens


def test_the_last_reply_is_whole(session):
    chat(session, 30)
    session.say("user", "Write a story.")
    session.say("assistant", story := tiny.text(700, 3).strip())
    assert story in session.shown("Make it shorter.", 1000)


def test_an_old_turn_keeps_its_role_and_its_place_and_the_gaps_are_marked(session):
    chat(session, 10)
    session.say("user", "The zebra's code is 4711.")
    session.say("assistant", "Noted.")
    chat(session, 30)
    shown = session.shown("What is the zebra's code?", 600)
    assert re.search(
        r"<\|im_start\|>user\n\s*\[turns left out\]\s*The zebra's code is 4711.*?assistant\nNoted", shown, re.S
    )
    assert not session.view.layout.passages


@pytest.mark.parametrize("instructions", [[], [tiny.text(900, 4)]])
def test_the_task_and_the_file_that_was_read_outlast_later_steps(session, instructions):
    for text in (TASK, *instructions):
        session.say("user", text)
    session.call('Read("shop.py")', file := tiny.text(400, 1).strip())
    for number in range(12):
        session.call(f'Bash("make step{"abcdefghijkl"[number]}")', tiny.text(150, number + 2))
    session.call('Bash("pwd")')
    shown = session.shown("home", 2000, "tool")
    assert TASK in shown and file in shown
    assert all(f"step{letter}" in shown for letter in "ijkl")  # old results leave their calls behind


@pytest.mark.parametrize(("policy", "is_shown"), [("evoke", True), ("evoke(ids=false)", False)])
def test_an_id_from_an_old_result_stays_in_view(session, policy, is_shown):
    session.say("user", "Move my trip.")
    session.call("lookup()", f"{tiny.text(100, 1)} booking QX81ZT {tiny.text(100, 2)}")
    for number in range(8):
        session.call("search()", f"trip {tiny.text(200, number + 3)}")
    session.call("search()")
    assert ("QX81ZT" in session.shown("No trip.", 700, "tool", policy)) == is_shown


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("ucd"), st.integers(1, 250)), max_size=14), st.integers(0, 900))
def test_any_view_fits_and_keeps_turns_in_order_and_calls_with_their_results(new_session, steps, room_tokens):
    session = new_session()
    session.say("user", "Begin.")
    for number, (kind, tokens) in enumerate(steps):
        text = tiny.text(tokens, number) + "."
        if kind == "d":
            session.add(text, f"{number}.txt")
        elif kind == "c":
            session.call(f"call({number})", text)
        else:
            session.say("assistant", text)
            session.say("user", "Go on.")
    session.shown("What about the harbour?", room_tokens)
    spans = [span for span in session.view.layout.conversation if span.id >= 0]
    assert [span.id for span in spans] == sorted({span.id for span in spans})
    shown = {span.message for span in spans}
    for id in shown:
        message = session.transcript.messages[id]
        partners = session.transcript.results_of(message) if message.role == "assistant" else []
        partners += [session.transcript.call_of(message)] if message.role == "tool" else []
        assert {partner.id for partner in partners} <= shown


def test_a_look_up_among_like_turns_shows_none_of_the_others(session):
    animals = ["zebra", "otter", "heron", "bison", "lemur", "tapir", "gecko", "raven", "moose"]
    for number, animal in enumerate(animals):
        session.say("user", f"The access code for the {animal} vault is {number}417.")
        session.say("assistant", "Noted.")
        chat(session, 5)
    shown = session.shown("What is the access code for the heron vault?", 800)
    assert [animal for animal in animals[1:] if animal in shown] == ["heron"]
