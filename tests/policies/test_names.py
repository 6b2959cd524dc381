import importlib.util
import sys

import pytest

from evoke_client.errors import InputError
from evoke_dist.policies import check_policy, make_policy
from evoke_dist.policies.names import PolicyFinder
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


def test_the_users_folder_gives_a_named_policy_its_modules_and_gives_other_code_none(tmp_path, monkeypatch):
    files = {
        "own_policies/few.py": "import own_base, colorsys, importlib\nFew = importlib.import_module('own_late').Few",
        "own_base.py": "from evoke_dist.policies import Policy",
        "own_late.py": "import own_base\nclass Few(own_base.Policy): pass",
        "colorsys.py": "raise SystemExit",
        "optional_library.py": "raise SystemExit",
    }
    (tmp_path / "own_policies").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    monkeypatch.setattr(sys, "meta_path", [PolicyFinder([str(tmp_path)]), *sys.meta_path])
    assert type(make_policy("own_policies.few:Few")).__name__ == "Few"
    assert importlib.util.find_spec("optional_library") is None
