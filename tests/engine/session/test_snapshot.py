"""A compacted log gives the same session, without the text that was removed."""

import dataclasses

import pytest

from evoke_client.api import calls
from evoke_client.errors import RerouteError
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.change import Change
from evoke_dist.store import collection
from tests import tiny

SECRET, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


def state(session):
    transcript, durable = session.inner.transcript, session.inner.durable
    spans = {
        id: (span.key, span.text, span.place, dataclasses.astuple(span.usage)) for id, span in transcript.spans.items()
    }
    messages = [(each.id, each.wide_blocks, each.time, each.pinned, each.name) for each in transcript.messages.values()]
    pinned, standing = ([each.id for each in some] for some in (transcript.pinned, durable.catalog.standing.best()))
    counts = transcript.turns, transcript.next_id, transcript.tokens, transcript.focus and transcript.focus.id
    return spans, messages, pinned, standing, counts, transcript.setup, transcript.files, list(durable.outcomes)


def logged(rig):
    return [Change.decode(payload) for payload in rig.pool.peek_log("default", "s")]


@pytest.mark.parametrize("policy", ["evoke", "h2o"])
def test_a_session_is_the_same_after_its_log_is_compacted(rig, policy):
    session = rig.session(budget=448, policy=policy, system="Be kind.")
    session.add("An early draft.", "notes")
    session.add("Rules.", "rules", pinned=True)
    session.add(tiny.with_fact(1200, SECRET), "notes")
    first = session.ask(QUESTION, request_id="first")
    session.ask("I live in Oslo.")
    session.call(calls.Recall, "notes")
    before, expected, entries = state(session), session.ask(QUESTION, remember=False), len(logged(rig))
    session.release()
    assert len(logged(rig)) < entries and state(session) == before
    assert collection.collect(rig.pool.members, 1e-9)
    again = session.ask(QUESTION, remember=False)
    assert (again.text, again.stats.recomputed_tokens) == (expected.text, 0)
    assert session.ask(QUESTION, request_id="first") == first


@pytest.mark.parametrize("when", ["released", "idle", "stopped"])
def test_removed_text_leaves_the_log(start, when):
    session = (rig := start()).session(budget=256)
    session.add(tiny.text(1500), "kept")
    session.add(SECRET, "secret")
    assert any("4711" in block.text for block in session.ask(QUESTION).recalled)
    session.remove("secret")
    assert "4711" in repr([[each.text for each in change.messages] for change in logged(rig)])
    if when == "released":
        session.release()
    elif when == "idle":
        assert not rig.engine.settle_logs()
        rig.engine.settle_logs(0)[0].result()
    else:
        rig = start()
    texts = [([each.text for each in it.messages], it.trace, it.outcome, it.carried) for it in logged(rig)]
    assert "is 4711" not in repr(texts) and QUESTION in repr(texts)


def test_a_source_that_is_rewritten_again_and_again_keeps_its_log_and_index_small(rig):
    session, sizes = rig.session(budget=256), []
    for version in range(24):
        session.add(f"{tiny.text(1500)} Version {version}.", "notes")
        sizes.append(sum(map(len, rig.pool.peek_log("default", "s"))))
    assert max(sizes) < 7 * sizes[0] and session.inner.durable.index._embedded < 400
    assert "23" in "".join(
        block.text for block in session.ask("Which version?").recalled + session.inner.transcript.latest(64)
    )


def test_a_cached_route_is_refused_unless_the_session_is_still_this_engines(rig):
    def describe(epoch, is_cached):
        return rig.engine.submit(calls.Describe(options), request=RequestInfo("", epoch, is_cached)).result()

    options = rig.session().options
    describe("a", False)
    assert describe("a", True).name == "s"
    with pytest.raises(RerouteError):
        describe("b", True)
    rig.pool.open_log("default", "s")
    with pytest.raises(RerouteError):
        describe("a", True)
