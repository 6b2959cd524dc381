"""Makes a session's turns match the history that a client has resent, and answers its last message."""

import dataclasses
import functools
import itertools

from evoke_client.api.results import CountedReply, Matched
from evoke_client.errors import OtherConversationError
from evoke_dist.api.history import after_trimming
from evoke_dist.context.messages import Message
from evoke_dist.engine.generate.sampling import ReplySampler
from evoke_dist.engine.ingest.placement import Arrival, batch_length
from evoke_dist.engine.scheduler.needs import Emit, Lane, Offload, process_text
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.kinship import Kinship
from evoke_dist.engine.session.resent_history import ResentHistory, read_transcript, turns_of
from evoke_dist.engine.session.transcript import REREAD_TOKENS, user_labels
from evoke_dist.engine.session_handler import SessionHandler
from evoke_dist.store.interface import Storage


@dataclasses.dataclass
class _Edit:
    removed: list[Message]
    kept: int  # how many of the history's first messages the session then has
    moved: dict[int, Message] = dataclasses.field(default_factory=dict)  # removed ones to copy, by index in the history
    is_trim: bool = False


async def check_guess(session: SessionHandler, resent: ResentHistory, request: RequestInfo) -> None:
    """Raises if the server has guessed this session for the history, and it may be another conversation's."""
    if not resent.history.is_guessed:
        return
    is_settled = resent.history.parent or request.id in session.durable.outcomes
    if not is_settled and not await Offload(Lane.CPU, lambda: Kinship(session.transcript, resent).may_continue):
        raise OtherConversationError("the history is not known to continue this session, so it gets a new one")
    await Emit(Matched())


async def sync_and_answer(
    session: SessionHandler, resent: ResentHistory, sampler: ReplySampler, storage: Storage, request: RequestInfo
) -> CountedReply:
    """Removes the turns that the client has edited away, and prefills only the messages that are new."""
    transcript, prefilled = session.transcript, session.setup_prefilled_tokens
    if request.id not in session.durable.outcomes:
        given = resent.history.owner._asdict().items()
        if labels := {name: value for name, value in given if value and value != transcript.labels.get(name)}:
            await session.durable.commit(f"{request.id}/user", Change(labels=labels))
        await _fork_from_parent(session, resent, storage, request)
        prefilled += await _sync(session, resent, request)
    reply, prompt_tokens = await session.answer(resent.question, sampler, request, resent)
    stats = dataclasses.replace(reply.stats, prefilled_tokens=reply.stats.prefilled_tokens + prefilled)
    reply_id = next(reversed(transcript.messages)) if resent.question.remember else None
    return CountedReply(dataclasses.replace(reply, stats=stats), prompt_tokens, reply_id, session.durable.name)


async def _fork_from_parent(
    session: SessionHandler, resent: ResentHistory, storage: Storage, request: RequestInfo
) -> None:
    """A session without turns copies those that the history shares with its parent session, with their KV.

    It copies nothing from what may be a stranger's. KV that depends on the history alone is still found by its keys.
    """
    if not (name := resent.history.parent) or turns_of(session.transcript):
        return
    parent = await Offload(Lane.STORE, lambda: read_transcript(storage, session.durable.tenant, name), abandonable=True)
    if resent.history.is_guessed:
        kinship = await Offload(Lane.CPU, lambda: Kinship(parent, resent), abandonable=True)
        if not await Offload(Lane.CPU, lambda: kinship.is_proven, abandonable=True):
            resent.generated_tokens = await Offload(Lane.CPU, kinship.generated_so_far, abandonable=True)
            return
    if parent.setup and parent.setup.dialect == session.setup.dialect:
        turns, factory = turns_of(parent), session.factory()
        drifting = parent.setup.drifting or parent.setup.preamble != session.setup.preamble
        messages = await Offload(Lane.CPU, lambda: list(map(factory.copy, turns[: sum(resent.in_common(turns))])))
        setup = dataclasses.replace(session.setup, drifting=drifting)
        labels = {"parent": name} | user_labels(parent.users)
        await session.durable.commit(f"{request.id}/fork", Change(setup, messages=messages, labels=labels))


async def _sync(session: SessionHandler, resent: ResentHistory, request: RequestInfo) -> int:
    """Returns the number of tokens that it prefilled."""
    turns, commit, prefilled = turns_of(session.transcript), session.durable.commit, 0
    edit = await Offload(Lane.CPU, lambda: _plan_edit(resent, turns), abandonable=True)
    if edit.removed:
        drifts = edit.is_trim and not session.setup.drifting
        setup = dataclasses.replace(session.setup, drifting=True) if drifts else None
        await commit(f"{request.id}/edit", Change(setup, removed=[message.id for message in edit.removed]))
    for is_moved, run in itertools.groupby(range(edit.kept, len(resent.messages) - 1), edit.moved.__contains__):
        places = list(run)
        if is_moved:
            copying = map(session.factory().copy, [edit.moved[at] for at in places])
            copies = await Offload(Lane.CPU, functools.partial(list[Message], copying), abandonable=True)
            await commit(f"{request.id}/{places[0]}", Change(messages=copies))
        else:
            prefilled += await _append(session, resent, places, request)
    return prefilled


async def _append(session: SessionHandler, resent: ResentHistory, places: list[int], request: RequestInfo) -> int:
    """Prefills and logs these messages of the history, many at a time. Returns the number of tokens prefilled."""
    await resent.parse(session.parser, places)
    building = map(functools.partial(resent.build, session.factory()), places)
    characters = sum(len(resent.messages[at].text) for at in places)
    turns, done, prefilled = await process_text(characters, lambda: list(building)), 0, 0
    while (start := done) < len(turns):
        done += batch_length(turns, start, session.transcript, budget := session.budget_tokens)
        sent = resent.messages[: places[done - 1] + 1] if session.transcript.tokens < budget else ()
        added = await session.append(Arrival(turns[start:done], True, sent=sent), f"{request.id}/{places[start]}")
        prefilled += added.prefilled_tokens
    return prefilled


def _plan_edit(resent: ResentHistory, turns: list[Message]) -> _Edit:
    """After an edit, all that follows is computed again. After a trim or a compaction, what is left keeps its KV."""
    (start, common), earlier = resent.in_common(turns), resent.history.keys[:-1]
    plain = _Edit(turns[start + common :], common)
    if common == len(earlier) or (common and not plain.removed):
        return plain
    pairs = after_trimming([turn.key for turn in turns], earlier)
    if sum(turns[turn].tokens for at, turn in pairs.items() if at >= common) <= REREAD_TOKENS:
        return plain
    first = min(pairs.values()) if resent.history.start is None else start  # a named session keeps what came before
    kept = next(at for at in itertools.count() if at not in pairs)
    staying = {pairs[at] for at in range(kept)}
    removed = [turn for index, turn in enumerate(turns) if index >= first and index not in staying]
    return _Edit(removed, kept, {at: turns[turn] for at, turn in pairs.items() if at > kept}, is_trim=True)
