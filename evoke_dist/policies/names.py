"""Parses policy names such as `h2o`, `evoke(placement=time, recent_share=0.1)` or `my_package.module:MyPolicy`."""

import ast
import difflib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from evoke_client.errors import InputError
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
_SPEC = re.compile(r"\s*(?:([\w.]+):)?(\w+)\s*(\(.*\))?\s*", re.DOTALL)


class PolicyFinder:
    """An import hook that finds a named policy's module in the user's folders, and the modules that it imports there.

    Imports by any other code never see those folders.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders, self._importers = list(folders), set[str]()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        frame = sys._getframe(1)
        while (importer := str(frame.f_globals.get("__name__"))).startswith("importlib") and frame.f_back:
            frame = frame.f_back
        is_named = importer == __name__
        if path is not None or not (is_named or importer.partition(".")[0] in self._importers):
            return None
        if not (spec := PathFinder.find_spec(name, self._folders)):
            return None
        is_installed = any(other.find_spec(name, None) for other in sys.meta_path if other is not self)
        if is_installed and not (is_named and spec.origin):  # a folder without __init__.py has no origin
            return None
        self._importers.add(name)
        return spec


def check_policy(written: str) -> None:
    """Validates a policy on the client. A custom policy is not imported, because only the engines need to have it."""
    if not _parse(written)[0]:
        make_policy(written)


@functools.lru_cache(256)
def make_policy(written: str) -> Policy:
    module, name, settings = _parse(written)
    policy_class = _import_policy(module, name) if module else POLICIES[name]
    known = inspect.signature(policy_class).parameters
    for setting, value in settings.items():
        if setting not in known:
            nearest = difflib.get_close_matches(setting, known, n=1, cutoff=0)
            hint = f"the nearest is {nearest[0]!r}" if nearest else "it has none"
            raise InputError(f"unknown setting {setting!r} for the policy {name}: {hint}")
        wanted = type(known[setting].default)
        if wanted in (bool, int, float, str) and type(value) not in (wanted, int if wanted is float else wanted):
            raise InputError(f"the policy {name} needs a value of type {wanted.__name__} for {setting}, not {value!r}")
    try:
        return policy_class(**settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"bad settings for the policy {name}: {error}") from None


def _parse(written: str) -> tuple[str | None, str, dict[str, Any]]:
    match = _SPEC.fullmatch(written) if isinstance(written, str) else None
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
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)


def _import_policy(module: str, name: str) -> type[Policy]:
    try:
        policy_class = getattr(importlib.import_module(module), name)
    except Exception as error:  # a user's module can raise anything
        hint = "its module must be importable on every node"
        raise InputError(f"cannot load the policy {module}:{name} ({error}): {hint}") from None
    if not (isinstance(policy_class, type) and issubclass(policy_class, Policy)):
        raise InputError(f"{module}:{name} is not a subclass of evoke_dist.policies.Policy")
    return policy_class
