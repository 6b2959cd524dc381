"""A policy as users write it: `h2o`, `evoke(placement=time, recent_share=0.1)` or `my_package.module:MyPolicy`."""

import ast
import difflib
import functools
import importlib
import inspect
import re
from typing import Any

from evoke_dist.errors import InputError
from evoke_dist.policies.epicache import EpiCachePolicy
from evoke_dist.policies.evoke import EvokePolicy
from evoke_dist.policies.full import FullPolicy
from evoke_dist.policies.h2o import H2OPolicy
from evoke_dist.policies.interface import Policy
from evoke_dist.policies.streaming import StreamingPolicy
from evoke_dist.policies.window import WindowPolicy

DEFAULT_POLICY = "evoke"
POLICIES: dict[str, type[Policy]] = {
    "evoke": EvokePolicy,
    "window": WindowPolicy,
    "streaming": StreamingPolicy,
    "h2o": H2OPolicy,
    "epicache": EpiCachePolicy,
    "full": FullPolicy,
}
_WRITTEN = re.compile(r"\s*(?:([\w.]+):)?(\w+)\s*(\(.*\))?\s*", re.DOTALL)


def check_policy(written: str) -> None:
    """As far as a client can: a user's own policy need only be installed where the engines run."""
    if not _parse(written)[0]:
        make_policy(written)


@functools.lru_cache(256)
def make_policy(written: str) -> Policy:
    module, name, settings = _parse(written)
    kind = _imported(module, name) if module else POLICIES[name]
    known = inspect.signature(kind).parameters
    for setting, value in settings.items():
        if setting not in known:
            nearest = difflib.get_close_matches(setting, known, n=1, cutoff=0)
            hint = f"the nearest is {nearest[0]!r}" if nearest else "it has none"
            raise InputError(f"unknown setting {setting!r} for the policy {name}: {hint}")
        wanted = type(known[setting].default)
        if wanted in (bool, int, float, str) and type(value) not in (wanted, int if wanted is float else wanted):
            raise InputError(f"the policy {name} needs a value of type {wanted.__name__} for {setting}, not {value!r}")
    try:
        return kind(**settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"bad settings for the policy {name}: {error}") from None


def _parse(written: str) -> tuple[str | None, str, dict[str, Any]]:
    match = _WRITTEN.fullmatch(written) if isinstance(written, str) else None
    if not match or not (match[1] or match[2] in POLICIES):
        raise InputError(f"unknown policy {written!r}: choose from {', '.join(POLICIES)}, or give MODULE:CLASS")
    try:
        call = ast.parse(f"policy{match[3] or '()'}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            return match[1], match[2], {str(each.arg): _value(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise InputError(f"cannot read the policy {written!r}: write its settings as {match[2]}(name=value, ...)")


def _value(node: ast.expr) -> Any:
    return (
        {"true": True, "false": False}.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
    )


def _imported(module: str, name: str) -> type[Policy]:
    try:
        kind = getattr(importlib.import_module(module), name)
    except Exception as error:  # a user's module can raise anything
        raise InputError(
            f"cannot load the policy {module}:{name} ({error}): its module must be importable on every node"
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise InputError(f"{module}:{name} is not a subclass of evoke_dist.policies.Policy")
    return kind
