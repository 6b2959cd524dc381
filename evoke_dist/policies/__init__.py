"""Policies decide what a turn attends to and what leaves the hot tier. One file a policy."""

from collections.abc import Callable

from evoke_dist.errors import InputError
from evoke_dist.policies.evoke import EvokePolicy
from evoke_dist.policies.interface import Policy
from evoke_dist.policies.streaming import StreamingPolicy

DEFAULT_POLICY = "evoke"
POLICIES: dict[str, Callable[[], Policy]] = {"evoke": EvokePolicy, "streaming": StreamingPolicy}


def make_policy(name: str) -> Policy:
    if name not in POLICIES:
        raise InputError(f"unknown policy {name!r}: choose from {', '.join(POLICIES)}")
    return POLICIES[name]()
