"""What a request names is in view, whole and in one piece."""

import pytest

from tests import tiny


def clause(number, start=0):
    return f"{number}. Heading {'abcdefgh'[number]}\n\n{' '.join(tiny.text(220, start + number).split())} End{number}."


def function(name, lines, calls="nothing"):
    body = "".join(f"    total_{at} = {calls}({at})\n" for at in range(lines))
    return f"def {name}(value):\n{body}    return '{name} is done'\n"


@pytest.mark.parametrize(
    "question", ["Summarise section 3 of lease-2.txt", "Fasse Abschnitt 3 von lease-2.txt zusammen"]
)
def test_a_section_of_the_named_file(session, question):
    for name, start in (("lease-2.txt", 0), ("lease-1.txt", 7)):
        session.add("\n\n".join(clause(number, start) for number in range(1, 8)), name)
    assert clause(3) in session.shown(question, 450)


def test_a_page(session):
    pages = [f"{tiny.text(200, number).strip()} Last of {'abcdefgh'[number]}." for number in range(8)]
    session.add("\n\f".join(pages), "report.pdf")
    assert pages[3] in session.shown("What is on page 4?", 500)
    assert pages[3] not in session.shown("What is on page 4?", 500, policy="evoke(names=false)")


def test_a_range_of_lines(session):
    session.add("".join(f"entry {chr(97 + at % 26) * 3}{at * 7}\n" for at in range(1, 600)), "server.log")
    shown = session.shown("Explain lines 300-320 of server.log", 500)
    assert all(f"{chr(97 + at % 26) * 3}{at * 7}\n" in shown for at in range(300, 321))


@pytest.fixture
def code(session):
    session.add("\n\n".join(function(f"other_{at}", 6) for at in range(40)), "others.py")
    session.add(f"{function('settle_up', 70, 'round_off')}\n\n{function('round_off', 2)}", "money.py")
    session.add(f"{function('close_day', 2, 'settle_up')}\n\n{function('open_day', 2)}", "days.py")
    return session


def test_a_long_definition_with_its_caller_and_what_it_calls(code):
    shown = code.shown("Explain settle_up", 2400)
    assert function("settle_up", 70, "round_off").strip() in shown
    assert "def close_day" in shown and "def round_off" in shown
    assert code.view.named_share == 1


def test_two_definitions_and_those_in_a_diff(code):
    shown = code.shown("Compare other_7 and other_31", 600)
    assert function("other_7", 6).strip() in shown and function("other_31", 6).strip() in shown
    assert "def close_day" in code.shown("What does this break?\n\n-def settle_up(value):\n+def pay(value):", 2400)


def test_a_file_that_does_not_fit_gets_most_of_the_room_and_is_reported(code):
    code.shown("Review others.py", 1000)
    assert 0.1 < code.view.named_share < 0.5
    assert sum(len(span) for span in code.view.layout.passages if span.source == "others.py") > 600
