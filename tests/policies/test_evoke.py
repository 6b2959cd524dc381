import dataclasses

import numpy as np
import pytest

from evoke_dist.blocks.summary import Match, Summary, Usage
from evoke_dist.policies import POLICIES, make_policy
from evoke_dist.policies.interface import Pressure, Turn


def block(id, message=None, priority=1.0, **usage):
    return Summary(id, np.zeros(50, np.int32), message=message or id, priority=priority, usage=Usage(**usage))


def recalled(matches, room=1000, policy="evoke"):
    plan = make_policy(policy).plan(Turn(room, lambda _: [], lambda: matches))
    return [[block.id for block in passage] for passage in plan.recalled]


def test_the_best_match_comes_last_and_weak_ones_are_left_out():
    assert recalled([Match(block(10), 9), Match(block(30), 8), Match(block(20), 7), Match(block(40), 2)]) == [
        [20],
        [30],
        [10],
    ]


def test_neighbours_stay_in_reading_order():
    assert recalled([Match(block(11, 1), 9), Match(block(30), 8), Match(block(10, 1), 7)]) == [[30], [10, 11]]


@pytest.mark.parametrize(
    ("policy", "expected"), [("evoke", [[30], [10]]), ("evoke(near_misses=true)", [[30], [20], [10]])]
)
def test_a_look_alike_about_another_subject_is_left_out_but_other_weaker_matches_are_not(policy, expected):
    texts = {
        10: "The code of the zebra vault is 1.",
        20: "The code of the otter vault is 2.",
        30: "A vault needs a code.",
    }
    matches = [
        Match(
            dataclasses.replace(block(id), text=text), 9 - id / 10, ("zebra", "vault", "code")[id > 10 :], 0.7 / id * 10
        )
        for id, text in texts.items()
    ]
    assert recalled(matches, policy=policy) == expected


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("room", [0, 49, 70, 300, 5000])
def test_a_plan_fits_its_room(name, room):
    plan = make_policy(name).plan(Turn(room, lambda _: [], lambda: [Match(block(2 * n), 5) for n in range(200)]))
    assert 0 <= plan.recent_tokens <= room - 50 * len(plan.recalled)


@pytest.mark.parametrize(
    "favoured",
    [
        block(1, attention=2.0),
        block(1, last_turn=9),
        block(1, uses=3),
        block(99),
        block(1, message=100),
        block(1, links=(100,)),
        block(1, match=4.0, match_turn=10),
        block(1, priority=2.0),
    ],
    ids=["attention", "recency", "frequency", "neighbour", "source", "recalled together", "expected", "priority"],
)
def test_each_signal_keeps_a_block_longer(favoured):
    plain = block(500)
    order = make_policy("evoke").eviction_order([favoured, plain], Pressure(10, [block(100)], {}))
    assert order == [plain, favoured]
