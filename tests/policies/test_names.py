import pytest

from evoke_dist.errors import InputError
from evoke_dist.policies import check_policy, make_policy
from tests import tiny


def test_settings_are_written_after_the_name():
    policy = make_policy(" evoke(placement=time, link_weight=2, recall_again=false) ")
    assert (policy.placement, policy.link_weight, policy.recall_again) == ("time", 2, False)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("lru", "unknown policy 'lru'"),
        ("evoke(placment=time)", "nearest is 'placement'"),
        ("evoke(placement=last)", "placement must be one of"),
        ("evoke(recent_share=2)", "from 0 to 1"),
        ("evoke(refresh_blocks=1.5)", "needs a value of type int"),
        ("evoke(0.5)", "name=value"),
        ("evoke(x=open('f'))", "name=value"),
        ("streaming(sinks=4)", "it has none"),
        ("nowhere:Policy", "importable on every node"),
        ("json:JSONDecoder", "not a subclass"),
    ],
)
def test_a_mistake_is_named(written, message):
    with pytest.raises(InputError, match=message):
        make_policy(written)


def test_a_users_policy_runs_and_a_plan_that_breaks_the_budget_is_refused(rig):
    check_policy("only.on.the.nodes:Policy")
    rig.session(budget=300).add(tiny.text(2000))
    assert len(rig.session(policy="tests.policies.custom:BestFew(count=2)").ask("What is assert?").recalled) == 2
    with pytest.raises(InputError, match=r"BestFew\.plan chose \d+ tokens for a room"):
        rig.session(policy="tests.policies.custom:BestFew(count=30)").ask("What is assert?")
