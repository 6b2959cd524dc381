"""Drafted tokens save steps, and change nothing else."""

import numpy as np
import pytest

from evoke_dist.engine.generate import reply
from evoke_dist.engine.generate.drafts import draft
from tests import tiny


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", ""),
        ("abcxa", ""),
        ("abcdexab", "c"),
        ("abcdefghxabc", "def"),
        ("abcdefghijklmnxabcde", "fghijkl"),
        ("abc1zbc2abc", "1zb"),
        ("ab1ab2ab", "2"),
        ("aaaaaaaa", "a"),
    ],
)
def test_a_longer_match_drafts_more_and_the_latest_wins_a_tie(text, expected):
    assert bytes(draft(np.array(list(text.encode())), 7)).decode() == expected


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({}, {}),
        ({"codec": "int4"}, {}),
        ({"policy": "h2o"}, {"min_tokens": 30}),
        ({"policy": "streaming"}, {"temperature": 0.7, "seed": 1, "logprobs": 2}),
    ],
)
def test_right_and_wrong_drafts_give_the_same_reply_and_kv(start, steps, monkeypatch, options, sampling):
    """The reply outgrows its budget, so blocks are closed, dropped and recalled in the middle of drafts."""

    def converse(tenant, **engine):
        (session := start(**engine).session(tenant=tenant, budget=400, **options)).add(tiny.text(900))
        steps.clear()
        first = session.ask("What is this?", 300, ignore_eos=True, **sampling)
        return first, len(steps), session.ask("And then?", 20, logprobs=1)

    written, accept = [], reply.ReplySampler.accept
    monkeypatch.setattr(reply.ReplySampler, "accept", lambda self, token: written.append(token) or accept(self, token))
    plain, plain_steps, plain_next = converse("plain")
    known, written = written, []

    def mostly_right(_, most_tokens):
        return [token + (at % 11 == 0) for at, token in enumerate(known)][len(written) :][:most_tokens]

    monkeypatch.setattr(reply, "draft", mostly_right)
    drafted, drafted_steps, drafted_next = converse("drafted", draft_tokens=7)
    assert written == known and (drafted.text, drafted.logprobs) == (plain.text, plain.logprobs)
    assert drafted_next.logprobs == plain_next.logprobs and drafted.stats.peak_hot_tokens <= 400
    assert drafted_steps < plain_steps / 2


def test_a_reply_that_repeats_itself_takes_fewer_steps_and_a_full_step_takes_no_more_drafts(start, steps):
    rig, forced = start(draft_tokens=7), {"logit_bias": ((100, 100),), "remember": False}
    alone = rig.session("alone", budget=400).ask("Go on.", 60, **forced)
    assert alone.stats.generated_tokens == 60 and len(steps) < 40
    handles = [rig.session(str(n), budget=400).start_asking("Go on.", 60, **forced) for n in range(12)]
    assert {handle.result().text for handle in handles} == {alone.text}
    assert max(sum(len(each.tokens) == 1 for each in step) for step in steps) <= 16


def test_nothing_is_drafted_under_a_penalty(start, steps):
    start(draft_tokens=7).session().ask("Go on.", 30, logit_bias=((100, 100),), presence_penalty=0.1)
    assert all(len(step) == 1 for step in steps)
