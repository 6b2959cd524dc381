import numpy as np

from evoke_client.api import calls
from evoke_dist.blocks.format import pack
from evoke_dist.blocks.summary import Match, Summary, Usage
from evoke_dist.engine.kv.prefetcher import Prefetcher
from evoke_dist.recall.predictor import Predictor
from tests import tiny

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


def settle(rig):
    assert rig.engine.store.prefetcher.wait_until_idle(10)


def test_the_predictor_favours_the_latest_matches_and_follows_links():
    spans, predictor = {id: Summary(id, np.zeros(1)) for id in range(100)}, Predictor()
    spans[50].usage = Usage(links=(80,))
    predictor.observe([Match(spans[10], 5)])
    predictor.observe([Match(spans[50], 5)])
    likeliest = [block.id for block in predictor.likeliest(spans)]
    assert likeliest[:2] == [50, 10]
    assert set(likeliest[2:]) == {49, 51, 80, 9, 11}


def test_what_a_turn_spoke_of_is_staged_for_the_next_and_changes_no_answer(start):
    replies = []
    for prefetch_bytes in (0, 1 << 24):
        rig = start(prefetch_bytes=prefetch_bytes)
        session = rig.session(str(prefetch_bytes), budget=300)
        session.add(tiny.with_fact(6000, FACT))
        session.add("Let us talk about the zebra keeper.", role="assistant")
        settle(rig)
        replies.append(session.ask(QUESTION))
    assert replies[0].text == replies[1].text
    assert replies[0].stats.prefetched_tokens == 0 < replies[1].stats.prefetched_tokens


def test_a_hint_stages_a_source_by_name_or_by_text(start):
    start().session(budget=300).add(tiny.with_fact(3000, FACT), "zoo")
    for hint in ("zoo", "the zebra keeper"):
        rig = start()
        session = rig.session()
        session.call(calls.Prefetch, hint)
        settle(rig)
        key = next(span.key for span in session.inner.transcript.spans.values() if "4711" in span.text)
        assert rig.engine.store.prefetcher.staged(key)[0] == "cold"


def test_a_recalled_source_is_hot_and_attended_to_until_a_turn_is_remembered(start):
    rig = start()
    session = rig.session(budget=400)
    session.add(FACT, "zoo")
    session.add(tiny.text(3000), "reference")
    session.call(calls.Recall, "zoo")

    def from_zoo(**asking):
        return [block.tier for block in session.ask("What is a class?", **asking).recalled if block.name == "zoo"]

    assert from_zoo(remember=False) == ["hot"]
    session = start().session()
    assert (from_zoo(), from_zoo()) == (["cold"], [])


def test_the_buffer_keeps_its_limit_and_waits_for_demand_reads(rig):
    keys = [bytes([number]) * 32 for number in range(10)]
    rig.pool.put([pack(key, bytes(1000)) for key in keys])
    prefetcher = Prefetcher(rig.pool, 3500)
    with prefetcher.paused():
        prefetcher.want("a", keys[:3])
        assert not prefetcher.wait_until_idle(0.1)
    assert prefetcher.wait_until_idle(10)
    prefetcher.want("b", [keys[0], *keys[8:]])
    assert prefetcher.wait_until_idle(10)
    assert [key[0] for key in keys if prefetcher.staged(key)] == [0, 8, 9]
    assert prefetcher.used_bytes == 3000
    prefetcher.close()
