"""Chooses what a request sees, and in which order. The same log, settings and request always give the same view."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from evoke_dist.blocks.summary import count_tokens
from evoke_dist.context.layout import Layout, lay_out
from evoke_dist.context.plan import Plan
from evoke_dist.context.request import Request
from evoke_dist.context.selection import Choice, Purpose, Selection
from evoke_dist.context.stages import ids, matches, names, work

ESSENTIAL, RECALLED, RECENT, FILLER = Purpose


class Stage(NamedTuple):
    run: Callable[[Request, Selection], None]
    purpose: Purpose
    share: float  # of the room, which it may add to the selection; what it leaves goes to the later stages


def stages(plan: Plan, room_tokens: int) -> list[Stage]:
    """The table that divides the room. A rule that the plan turns off has no share."""
    recent = work.recent_text if plan.recent_documents else partial(work.recent_turns, with_results=not plan.work)
    recent_share = plan.recent_tokens / room_tokens
    return [
        Stage(work.task, ESSENTIAL, 0.25),
        Stage(work.current_call, ESSENTIAL, 0.5),
        Stage(work.long_result, ESSENTIAL, 0.4),
        Stage(work.focus, RECALLED, 0.75),
        Stage(names.named, RECALLED, plan.names * 0.85),
        Stage(partial(matches.very_best, passages=plan.recalled), RECALLED, 1),
        Stage(work.last_exchange, RECENT, plan.work * 1),
        Stage(work.files_read, RECALLED, plan.work * 0.75),
        Stage(work.instructions, RECALLED, plan.work * 0.25),
        Stage(names.perhaps_named, RECALLED, plan.names * 0.6),
        Stage(ids.unseen_ids, RECALLED, plan.ids * 0.75),
        Stage(partial(matches.given, passages=plan.recalled), RECALLED, 1),
        Stage(matches.corrections, RECALLED, plan.corrections * 0.25),
        Stage(work.standing, RECALLED, plan.standing_tokens / room_tokens),
        Stage(names.related_code, RECALLED, plan.names * 0.5),
        Stage(names.parts_of_named, RECALLED, plan.names * 0.75),
        Stage(recent, RECENT, recent_share / 3),
        Stage(partial(matches.other_matches, only_fair=True), FILLER, plan.fills * 1),
        Stage(recent, RECENT, recent_share * 2 / 3),
        Stage(partial(matches.other_matches, only_fair=False), FILLER, plan.fills * 1),
        Stage(partial(work.recent_turns, with_results=True), RECENT, plan.fills * 1),
        Stage(matches.other_text, FILLER, plan.fills * 1),
    ]


@dataclass(frozen=True)
class View:
    layout: Layout
    choices: list[Choice]  # the blocks with their reasons, the most needed first
    named_share: float  # of the text that the request names, the share that is in view


def plan_view(request: Request, plan: Plan) -> View:
    room_tokens = request.room_tokens
    selection = Selection(request, plan)
    for stage in stages(plan, max(room_tokens, 1)):
        if stage.share > 0:
            selection.limit_tokens = min(selection.tokens + round(stage.share * room_tokens), room_tokens)
            selection.purpose = stage.purpose
            stage.run(request, selection)
    layout = lay_out(request, selection, plan.placement, plan.headers)
    while layout.tokens > room_tokens and selection.choices:
        selection.undo(layout.tokens - room_tokens)
        layout = lay_out(request, selection, plan.placement, plan.headers)
    return View(layout, selection.choices, _named_share(request, selection))


def _named_share(request: Request, selection: Selection) -> float:
    named = {block for each in request.named if each.is_certain for block in each.unit.blocks}
    for source in (request.session.messages[id] for id in request.sources or ()):
        if not named and request.may_show(source):
            named.update(source.blocks)
    return count_tokens(named & selection.blocks) / count_tokens(named) if named else 1.0
