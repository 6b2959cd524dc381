"""The traces of a session's remembered turns, which `evoke inspect explain` shows.

A trace has the fields of `Explanation` in inspection.proto, but names the session's spans by id, so it holds none of
their text. Its `prompt` is a list of pieces, in order. A piece is a run of spans, as the first id and their number, or
the tokens of a label as bytes, or such bytes in a list of one if they may quote the session.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgpack
import numpy as np

from evoke_dist.blocks.summary import Summary

Trace = dict[str, Any]

MENTIONS = ("recalled", "passed_over", "evicted")  # the lists of blocks in a trace
_REMOVED = "[removed]"  # stands in a prompt for text that the session no longer has


class Traces:
    """They are kept packed, since a session may have thousands."""

    def __init__(self) -> None:
        self.packed: dict[int, bytes] = {}  # by the id of the turn's reply, in order
        self._last_removal_turn = 0  # how many turns the session had when text was last removed

    def add(self, reply_id: int, trace: Trace) -> None:
        self.packed[reply_id] = _pack(trace)

    def note_removal(self, message_id: int, turns: int) -> None:
        self.packed.pop(message_id, None)
        self._last_removal_turn = turns

    def newest_first(self, spans: Mapping[int, Summary]) -> Iterator[Trace]:
        return (self.scrubbed(_unpack(packed), spans) for packed in reversed(self.packed.values()))

    def repacked(self, spans: Mapping[int, Summary]) -> Iterator[tuple[int, bytes]]:
        """For a snapshot."""
        for id, packed in self.packed.items():
            yield id, _pack(self.scrubbed(_unpack(packed), spans))

    def scrubbed(self, trace: Trace, spans: Mapping[int, Summary]) -> Trace:
        """Without anything that may quote text which has been removed since the turn."""
        kept = {name: [each for each in trace.get(name, ()) if each.get("span") in spans] for name in MENTIONS}
        if trace.get("turn", 0) <= self._last_removal_turn:
            kept["prompt"] = [[None] if _may_quote(piece) else piece for piece in trace.get("prompt", ())]
        return trace | kept


def prompt_text(trace: Trace, spans: Mapping[int, Summary], decode: Callable[[list[int]], str]) -> str:
    runs = [list[int]()]
    for piece in trace.get("prompt", ()):
        for tokens in _tokens_of(piece, spans):
            if tokens is not None:
                runs[-1] += tokens
            elif runs[-1] or len(runs) == 1:
                runs.append([])
    return _REMOVED.join(decode(run) if run else "" for run in runs)


def _tokens_of(piece: Any, spans: Mapping[int, Summary]) -> Iterator[list[int] | None]:
    if isinstance(piece, bytes) or _may_quote(piece):
        stored = piece if isinstance(piece, bytes) else piece[0]
        yield None if stored is None else np.frombuffer(stored, "<i4").tolist()
        return
    first, count = piece
    for id in range(first, first + count):
        yield spans[id].tokens.tolist() if id in spans else None


def _may_quote(piece: Any) -> bool:
    return not isinstance(piece, bytes) and len(piece) == 1


def _pack(trace: Trace) -> bytes:
    return zlib.compress(msgpack.packb(trace), 1)


def _unpack(packed: bytes) -> Trace:
    return dict(msgpack.unpackb(zlib.decompress(packed), strict_map_key=False))
