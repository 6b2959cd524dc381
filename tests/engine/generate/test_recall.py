"""Questions that their own words do not answer."""

import pytest

from evoke_client.api import calls
from evoke_client.errors import InputError
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.recall.embedder import Embedder
from tests import tiny


def recalled(reply):
    return " ".join(block.text for block in reply.recalled if not block.is_filler and "?" not in block.text)


def scattered(*facts):
    return "\n\n".join(f"{tiny.text(300, start=number)}\n\n{fact}" for number, fact in enumerate((*facts, "")))


@pytest.mark.parametrize(("policy", "found"), [("evoke", True), ("evoke(follow_ups=false)", False)])
def test_a_follow_up_takes_its_subject_from_the_turns_before(rig, script, policy, found):
    session = rig.session(budget=400, policy=policy)
    session.add(scattered("The zebra festival opens in May.", "The walrus festival opens in June."))
    for question in ("Where is the zebra festival?", "Why there?"):
        script("In Oslo.")
        session.ask(question, 20, ignore_eos=False)
    assert ("May" in recalled(session.ask("And when?", remember=False))) == found
    assert "June" in session.ask("When does the walrus festival open?").recalled[-1].text


def test_a_follow_up_recalls_what_it_asks_of_its_own_subject_and_of_no_other(rig, script):
    session = rig.session(budget=600)
    prices = {"zebra": 4711, "walrus": 1234, "otter": 2345, "bison": 3456, "heron": 5678}
    session.add(
        scattered(
            "The zebra festival takes place in Oslo.",
            *(f"A ticket for the {name} festival costs {price} dollars." for name, price in prices.items()),
        )
    )
    script("The zebra festival takes place in Oslo.")
    session.ask("Where does the zebra festival take place?", 40, ignore_eos=False)
    reply = session.ask("And what does a ticket cost?", remember=False)
    assert [price for price in prices.values() if str(price) in recalled(reply)] == [4711]


def test_a_question_fetches_its_second_hop(rig):
    session = rig.session(budget=400)
    session.add(
        scattered("The zebra keeper's machine is called Vega.", "Vega is on port 4711.", "Mira is on port 1234.")
    )
    found = recalled(session.ask("What is the zebra keeper's machine called, and its port?", 1))
    assert ("4711" in found, "1234" in found) == (True, False)


@pytest.mark.parametrize(("policy", "found"), [("evoke", True), ("evoke(recall_again=false)", False)])
def test_a_reply_recalls_one_more_fact_without_a_prefill(rig, script, policy, found):
    session = rig.session(budget=400, policy=policy)
    question, ports = "What are the zebra keeper's machines called, and their ports?", {"Vega": 4711, "Mira": 1234}
    facts = (f"{name} is on port {port}." for name, port in (ports | {"Lyra": 5678}).items())
    session.add(scattered("The zebra keeper's machines are called Vega and Mira.", *facts))
    first = session.ask(question, 1, remember=False)
    script("They are Vega and Mira, and")
    reply = session.ask(question, 40, ignore_eos=False)
    assert [sum(str(port) in recalled(each) for port in ports.values()) for each in (first, reply)] == [1, 1 + found]
    assert "5678" not in recalled(reply)
    assert reply.stats.prefilled_tokens == first.stats.prefilled_tokens


def test_a_question_finds_its_source_by_title_or_is_limited_to_some_and_the_model_sees_the_name(rig, monkeypatch):
    session, shown, extend = rig.session(budget=500), [], WorkingSet.extend
    for number, animal in enumerate(("zebra", "walrus", "otter", "heron", "bison", "lemur")):
        session.add(
            f"Lease of the {animal} house\n\n{tiny.text(200)}\n\nThe monthly rent is {number}11.", f"{number}.md"
        )
    session.add(tiny.with_fact(2000, "The monthly rent is 911.", start=1), "long.md")
    monkeypatch.setattr(
        WorkingSet, "extend", lambda self, new, *a, **k: shown.extend(new) or extend(self, new, *a, **k)
    )
    reply = session.ask("What is the monthly rent of the otter house?", remember=False)
    assert [block.name for block in reply.recalled if "rent" in block.text] == ["2.md"]
    assert "From 2.md:" in tiny.tokenizer().decode([int(token) for part in shown for token in part.span.tokens])
    for name, rent in (("4.md", "411"), ("long.md", "911")):
        shown.clear()
        assert rent in recalled(session.ask("What is the monthly rent?", remember=False, sources=(name,)))
        assert {part.span.source for part in shown if not part.span.framing} == {name, None}
    with pytest.raises(InputError, match="no source named 'gone'"):
        session.ask("Why?", sources=("gone",))


def test_refreshing_prefills_only_the_best_blocks_and_changes_nothing_stored(rig):
    session, question = rig.session(budget=400), "What is the zebra keeper's code?"
    session.add(tiny.with_fact(2000, "The zebra keeper's code is 4711."))
    plain = session.ask(question, remember=False)
    fresh = rig.session(policy="evoke(refresh_blocks=1)").ask(question, remember=False)
    assert [block.tier for block in fresh.recalled].count("recomputed") == 1
    assert 0 < fresh.stats.prefilled_tokens - plain.stats.prefilled_tokens <= 64
    again = rig.session(policy="evoke").ask(question, remember=False)
    assert (again.text, again.stats.recomputed_tokens) == (plain.text, 0)


def test_no_blank_text_reaches_the_embedder(rig, monkeypatch):
    seen, embed = [], Embedder.__call__
    monkeypatch.setattr(Embedder, "__call__", lambda self, texts, *a: seen.extend(texts) or embed(self, texts, *a))
    session = rig.session(budget=400)
    session.add(tiny.text(500), "zebra.md")
    session.add("First." + "\n " * 300 + "Last.", "yak.md")
    session.ask("zebra.md")
    session.call(calls.Prefetch, "Hint" + " " * 3000)
    assert seen and all(text.strip() for text in seen)
