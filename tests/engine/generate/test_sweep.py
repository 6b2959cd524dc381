"""Questions about everything."""

import re

import pytest

from evoke_client.errors import BudgetError
from evoke_dist.engine.generate.map_reduce import MapReduce
from evoke_dist.engine.session.message import joined
from tests import tiny


def test_scope_all_attends_to_every_block_without_prefilling_any(rig):
    session = rig.session(budget=500)
    for name in "ab":
        session.add(tiny.text(1000, start=ord(name) - 97), name)
    session.release()
    reply = session.ask("Summarise this.", 30, scope="all", echo=True)
    assert all(block.text in reply.prompt for name in "ab" for block in session.inner.transcript.named[name].blocks)
    assert (reply.stats.context_share, reply.stats.recomputed_tokens, reply.stats.generated_tokens) == (1, 0, 30)
    assert reply.stats.restored_tokens >= 1700 and reply.stats.peak_hot_tokens <= 500
    assert session.ask("And then?").stats.recomputed_tokens == 0
    with pytest.raises(BudgetError, match="needs a budget of at least"):
        session.ask(tiny.text(400), scope="all")


@pytest.mark.parametrize("rows", [60, 900])
def test_subtotals_are_kept_and_combined_at_any_length(rig, monkeypatch, rows):
    """The model's part is played by a function that adds up what it is shown."""

    def total(text):
        return sum(map(int, re.findall(r"(?:,|= )(\d+)\b", text)))

    async def answer(self, context):
        text = tiny.tokenizer().decode(joined([part.span for part in context]))
        assert "invoice,amount" in text or "Combine" in text
        return f"Having added up each of the amounts that are in this part, I get = {total(text)}"

    monkeypatch.setattr(MapReduce, "_answer", answer)
    amounts = [1000 + 37 * row for row in range(rows)]
    session = rig.session(budget=500)
    session.add("invoice,amount\n" + "".join(f"INV-{at},{amount}\n" for at, amount in enumerate(amounts)), "bills.csv")
    assert total(session.ask("What is the total?", 1, scope="all", echo=True).prompt) == sum(amounts)


@pytest.mark.parametrize(
    ("question", "policy", "is_swept"),
    [
        ("List all deadlines", "evoke", True),
        ("List all deadlines", "evoke(sweeps_lists=false)", False),
        ("List every zebra", "evoke", False),
    ],
)
def test_a_list_that_no_search_can_complete_is_swept_for(rig, question, policy, is_swept):
    session = rig.session(budget=500, policy=policy)
    session.add(tiny.with_fact(900, "The zebra must be fed within three days."), "rules.txt")
    assert (session.ask(question, 1).stats.context_share == 1) == is_swept
