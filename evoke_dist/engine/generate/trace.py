"""What a turn recalled and evicted, and why. Its fields are those of `Explanation` in inspection.proto."""

import threading
from collections import OrderedDict
from typing import Any

from evoke_dist.api.requests import Identity
from evoke_dist.blocks.summary import Match, Summary

Trace = dict[str, Any]

_EXCERPT_CHARACTERS = 100
_KEPT_TRACES = 1024


def excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else text[: _EXCERPT_CHARACTERS - 1] + "\u2026"


def mention(block: Summary, reason: str, match: Match | None = None, **others: Any) -> dict[str, Any]:
    found = (
        {"score": match.score, "meaning": match.meaning, "words": match.words, "terms": match.terms[:4]}
        if match
        else {}
    )
    known = {"key": (block.key or b"").hex(), "source": block.source or "", "text": excerpt(block.text)}
    return {**known, "reason": reason, **found, **others}


class Traces:
    """Each session's last, since a turn that is not remembered leaves none in the log."""

    def __init__(self) -> None:
        self._traces: OrderedDict[Identity, Trace] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, session: Identity, trace: Trace | None) -> None:
        with self._lock:
            self._traces.pop(session, None)
            if trace:
                self._traces[session] = trace
            if len(self._traces) > _KEPT_TRACES:
                self._traces.popitem(last=False)

    def last(self, session: Identity) -> Trace | None:
        return self._traces.get(session)
