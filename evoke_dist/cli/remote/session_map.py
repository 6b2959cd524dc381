"""Draws a session's map: one bar for each source, shaded by the tier that holds its KV."""

import bisect
import itertools
import math
import os
import sys

from evoke_dist.cli import tables
from evoke_dist.transport import inspection_pb2 as pb

# A cell that covers several tiers shows the one listed first here, so that no hot or lost block is hidden.
_STYLES = {
    "lost": ("x", "1;35"),
    "hot": ("\u2588", "31"),
    "unknown": ("?", "35"),
    "warm": ("\u2592", "33"),
    "cold": ("\u2591", "34"),
    "folded": ("\u00b7", "32"),
}
_MAX_CELLS, _MIN_CELLS, _NAME_CHARACTERS = 64, 16, 32


def draw(session: pb.Session) -> str:
    if not session.parts:
        return "It holds no text."
    rows = [(_name(part), part.tokens, "") for part in session.parts]
    head, *labels = tables.table(["part", "tokens", "map"], rows).split("\n")
    room = max(min(tables.columns() - len(head), _MAX_CELLS), _MIN_CELLS)
    cell_tokens = math.ceil(max(part.tokens for part in session.parts) / room)
    lines = [f"{label}  {_bar(part, cell_tokens)}" for label, part in zip(labels, session.parts, strict=True)]
    tiers = dict.fromkeys(("hot", "warm", "cold", "lost", *sorted(session.tier_tokens)))
    legend = "   ".join(f"{_cells(tier, 1)} {tier} {session.tier_tokens.get(tier, 0):,}" for tier in tiers)
    return "\n".join([head, *lines, "", f"{legend}   (a cell is {cell_tokens:,} tokens)"])


def _name(part: pb.Part) -> str:
    name = part.source or "(conversation)"
    if len(name) > _NAME_CHARACTERS:
        name = f"\u2026{name[1 - _NAME_CHARACTERS :]}"
    return name + " (pinned)" * part.pinned


def _bar(part: pb.Part, cell_tokens: int) -> str:
    ends, cells = list(itertools.accumulate(run.tokens for run in part.runs)), []
    for start in range(0, part.tokens, cell_tokens):
        covered = part.runs[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, start + cell_tokens) + 1]
        cells.append(min((run.tier for run in covered), key=list(_STYLES).index))
    return "".join(_cells(tier, len(list(same))) for tier, same in itertools.groupby(cells))


def _cells(tier: str, count: int) -> str:
    glyph, colour = _STYLES[tier]
    coloured = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or os.environ.get("FORCE_COLOR"))
    return f"\x1b[{colour}m{glyph * count}\x1b[0m" if coloured else glyph * count
