"""A snapshot of one session, and its conversions to inspection messages."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from evoke_client.api.results import SessionSnapshot
from evoke_client.errors import InputError, NotFoundError
from evoke_dist.blocks.format import HEADER_BYTES
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.generate.trace import with_blocks
from evoke_dist.engine.session.change import validating
from evoke_dist.engine.session.snapshot import last_trace
from evoke_dist.engine.session.traces import Trace, prompt_text
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.policies import make_policy
from evoke_dist.policies.interface import Pressure
from evoke_dist.store import survey
from evoke_dist.store.link import Link
from evoke_dist.store.members import Members
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2, wire

_BLOCKS_PER_PAGE = 4000  # the default and the maximum
_FIRST_CHARACTERS = 40


@dataclass(frozen=True)
class Stores:
    """The stores that are reachable during one call."""

    members: Members
    links: list[Link]

    @property
    def silent(self) -> int:
        """The number of stores that did not answer."""
        return len(self.members.links) + len(self.members.roster.absent) - len(self.links)


@dataclass(frozen=True)
class View:
    stores: Stores
    header: store_pb2.LogHeader
    transcript: Transcript
    snapshot: SessionSnapshot

    @property
    def blocks(self) -> list[Summary]:
        return [span for span in self.transcript.spans.values() if not span.framing]

    def located(self, blocks: list[Summary]) -> list[tuple[str, dict[str, store_pb2.Location]]]:
        """Returns, for each block, the fastest tier that holds it and its replicas by store id."""
        stores, found = self.stores, []
        copies = survey.stat(stores.members, stores.links, [block.key for block in blocks if block.key])
        for block in blocks:
            places = copies.get(block.key or b"", {})
            if block.key in self.snapshot.hot_keys:
                tier = "hot"
            elif places:
                tier = wire.TIERS[min(place.tier for place in places.values())]
            elif self.transcript.folded and not self.transcript.protects(block):
                tier = "folded"
            else:
                tier = "unknown" if stores.silent and block.key else "lost"
            found.append((tier, places))
        return found


def listed(view: View) -> pb.Session:
    """The session's summary, as `evoke inspect sessions` lists it."""
    transcript, header, snapshot = view.transcript, view.header, view.snapshot
    if not transcript.setup:
        raise NotFoundError(f"there is no session {header.log.name!r}")
    first = next((each for each in transcript.in_order()[1:] if each.name is None and each.blocks), None)
    words = " ".join(first.text[: 8 * _FIRST_CHARACTERS].split()) if first else ""
    with validating():
        last_use = max((float(trace["time"]) for trace in (transcript.trace, snapshot.trace) if trace), default=0)
    return pb.Session(
        name=header.log.name,
        tenant=header.log.tenant,
        context_tokens=transcript.tokens,
        hot_tokens=snapshot.hot_tokens,
        budget=snapshot.budget or transcript.setup.budget,
        policy=transcript.setup.policy,
        codec=transcript.setup.codec,
        turns=transcript.turns,
        blocks=len(view.blocks),
        stored_bytes=header.log_bytes + header.kv_bytes,
        engine=snapshot.engine,
        first_words=words[:_FIRST_CHARACTERS] + "\u2026" * (len(words) > _FIRST_CHARACTERS),
        user=transcript.labels.get("user"),
        last_use=last_use,
        parent=transcript.labels.get("parent"),
    )


def session_map(view: View) -> pb.Session:
    """The session's summary, plus the runs of blocks in each tier for each source."""
    session, blocks, messages = listed(view), view.blocks, view.transcript.messages
    placed = zip(blocks, (tier for tier, _ in view.located(blocks)), strict=True)
    by_source = itertools.groupby(placed, lambda it: (it[0].source, messages[it[0].message].pinned))
    for (source, pinned), inside in by_source:
        part = session.parts.add(source=source or "", pinned=pinned)
        for tier, pairs in itertools.groupby(inside, lambda it: it[1]):
            run = [block for block, _ in pairs]
            part.runs.add(tier=tier, blocks=len(run), tokens=(tokens := count_tokens(run)))
            part.tokens += tokens
            session.tier_tokens[tier] += tokens
    return session


def page_of_blocks(view: View, page_size: int, page_token: str) -> pb.Blocks:
    if not re.fullmatch(r"[0-9]{0,19}", page_token):
        raise InputError("the page token is not valid: use the one from the previous page")
    later = [block for block in view.blocks if block.id > int(page_token or -1)]
    chosen = later[: min(page_size or _BLOCKS_PER_PAGE, _BLOCKS_PER_PAGE)]
    page = pb.Blocks(next_page_token=str(chosen[-1].id) if len(chosen) < len(later) else "")
    _add_blocks(page, view, chosen)
    return page


def scored(view: View, block: Summary) -> pb.Block:
    """One block's details, with the components of its eviction score."""
    _add_blocks(page := pb.Blocks(), view, [block])
    transcript, (shown,) = view.transcript, page.blocks
    assert transcript.setup
    attended = [each for each in view.blocks if each.usage.last_turn == transcript.turns > 0 < each.usage.attention]
    pressure = Pressure(transcript.turns, attended, {})
    shown.score_parts.update(make_policy(transcript.setup.policy).worth(block, pressure))
    shown.uses, shown.last_turn = block.usage.uses, block.usage.last_turn
    return shown


def explanation(view: View, turn: int, request_id: str, decode: Callable[[list[int]], str]) -> pb.Explanation:
    """Of the last turn, unless a number or a request id is given."""
    trace = _chosen_trace(view, turn, request_id)
    spans = view.transcript.spans
    with validating():
        fields: Trace = {**with_blocks(trace, spans), "prompt": prompt_text(trace, spans, decode)}
        return pb.Explanation(**fields)


def _chosen_trace(view: View, turn: int, request_id: str) -> Trace:
    transcript = view.transcript
    name = view.header.log.name
    latest = [trace for trace in (last_trace(transcript), view.snapshot.trace) if trace]
    if not latest:
        raise NotFoundError(f"session {name!r} has had no turn")
    if not turn and not request_id:
        return max(latest, key=lambda trace: trace["time"])
    for trace in itertools.chain(transcript.traces.newest_first(transcript.spans), latest):
        if turn in (0, trace.get("turn")) and request_id in ("", trace["request_id"]):
            return trace
    wanted = f"with the request id {request_id!r:.80}" if request_id else str(turn)
    raise NotFoundError(f"session {name!r} has no record of a turn {wanted}: its turns go from 1 to {transcript.turns}")


def _add_blocks(page: pb.Blocks, view: View, blocks: list[Summary]) -> None:
    transcript, addresses = view.transcript, {link.store_id: link.channel.address for link in view.stores.links}
    assert transcript.setup
    codec, raw_bytes = transcript.setup.codec, transcript.setup.token_bytes
    for block, (tier, places) in zip(blocks, view.located(blocks), strict=True):
        is_raw = any(place.size_bytes == HEADER_BYTES + len(block) * raw_bytes for place in places.values())
        shown = page.blocks.add(
            key=(block.key or b"").hex(),
            id=block.id,
            session=view.header.log.name,
            source=block.source,
            role=block.role,
            tokens=len(block),
            text=block.text,
            tier=tier,
            codec="raw" if is_raw else codec,
            pinned=transcript.messages[block.message].pinned,
            priority=block.priority,
        )
        for id, place in sorted(places.items()):
            stored_tier = wire.TIERS[place.tier]
            shown.replicas.add(store=id, address=addresses[id], tier=stored_tier, size_bytes=place.size_bytes)
