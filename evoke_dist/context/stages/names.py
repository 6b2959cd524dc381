"""What the request names, and for code, its callers and what it calls."""

from collections import Counter
from collections.abc import Iterable

from evoke_dist.blocks.summary import count_tokens, text_of
from evoke_dist.context.catalog import IDENTIFIER, Unit
from evoke_dist.context.request import Request
from evoke_dist.context.selection import FAR, NEAR, NEAREST, Selection

_NAMED = "the request names it"
_MAX_USES = 64  # a name that more passages have is too common to follow
_MAX_NAMESAKES = 3
_LEADING_PASSAGES = 8


def named(request: Request, selection: Selection) -> None:
    """The short ones first, so that as many as possible are whole."""
    units = [each.unit for each in request.named if each.is_certain]
    for unit in sorted(units, key=lambda unit: count_tokens(unit.blocks)):
        if not selection.take(unit.blocks, _NAMED, NEAREST):
            selection.take(unit.header, _NAMED)


def perhaps_named(request: Request, selection: Selection) -> None:
    uncertain = [each for each in request.named if not each.is_certain and each.kind != "definition"]
    for each in sorted(
        uncertain, key=lambda each: (each.kind == "file", not each.unit.header, request.rank(each.unit.blocks))
    ):
        selection.take(each.unit.blocks, "the request may name it", FAR if each.kind == "file" else NEAR)


def related_code(request: Request, selection: Selection) -> None:
    """Signatures come first: they say much for their size."""
    definitions = [each for each in request.named if each.kind == "definition"]
    certain = [each.unit for each in definitions if each.is_certain]
    words = _by_rank(request, (each.unit for each in definitions if not each.is_certain))
    callers = _by_rank(request, (use for unit in certain for use in _uses(request, unit)))
    callees = _called(request, certain)
    leading = [each for each in request.passages[:_LEADING_PASSAGES] if each[0].block not in selection.passed_over]
    found = [Unit(request.message_of(each[0].block), [match.block for match in each]) for each in leading]
    mentioned = _called(request, [unit for unit in found if unit.source.id in request.catalog.members])
    for unit in words:
        selection.take(unit.header, "the request may name it")
    for unit in callers[:_MAX_NAMESAKES]:
        selection.take(unit.blocks, "it uses a definition that the request names")
    for unit in (*callees, *mentioned):
        selection.take(unit.header, "the code in view uses it")
    for unit in words[:_MAX_NAMESAKES]:
        selection.take(unit.blocks, "the request may name it")
    for unit in callers:
        selection.take(unit.blocks, "it uses a definition that the request names")
    for unit in callees:
        selection.take(unit.blocks, "the code in view uses it")


def parts_of_named(request: Request, selection: Selection) -> None:
    """Of what is too long to be whole: the signatures in it, its best matches, and then its beginning."""
    units = [each.unit for each in request.named if each.is_certain]
    cut = [unit for unit in units if not selection.blocks.issuperset(unit.blocks)]
    reason = "it is a part of what the request names"
    inside = {block for unit in cut for block in unit.blocks}
    for unit in cut:
        for member in request.catalog.members.get(unit.source.id, ()):
            if member.blocks[0] in inside:
                selection.take(member.header, reason)
    selection.take_each((match.block for match in request.matches if match.block in inside), reason)
    for unit in cut:
        selection.take_each(unit.blocks, reason)


def _uses(request: Request, definition: Unit) -> list[Unit]:
    uses = request.catalog.uses[definition.name]
    own = set(definition.blocks)
    others = [use for use in uses if use.blocks[0] not in own and request.may_show(use.source)]
    return others if len(uses) <= _MAX_USES else []


def _called(request: Request, units: list[Unit]) -> list[Unit]:
    """The definitions that these units mention, the most often mentioned first."""
    catalog = request.catalog
    counts = Counter[str]()
    for unit in units:
        counts.update(
            name for name in IDENTIFIER.findall(text_of(unit.blocks)) if name not in unit.blocks[-1].place.titles
        )
    names = [name for name, _ in counts.most_common() if name in catalog.definitions]
    namesakes = (catalog.definitions[name] for name in names)
    return [unit for each in namesakes if len(each) <= _MAX_NAMESAKES for unit in each if request.may_show(unit.source)]


def _by_rank(request: Request, units: Iterable[Unit]) -> list[Unit]:
    return sorted(units, key=lambda unit: request.rank(unit.blocks))
