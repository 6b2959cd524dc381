"""Makes a session's turns match the history that a client has resent, and answers its last message."""

import dataclasses
import functools

from evoke_dist.api.results import CountedReply
from evoke_dist.engine.scheduler.needs import Lane, Offload, process_text
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.resent_history import ResentHistory, read_transcript, turns_of
from evoke_dist.engine.session_handler import SessionHandler
from evoke_dist.store.interface import Storage


async def sync_and_answer(session: SessionHandler, resent: ResentHistory, request: RequestInfo) -> CountedReply:
    """Removes the turns that the client has edited away, and prefills only the messages that are new."""
    last, prefilled = len(resent.messages) - 1, 0
    if request.id not in session.durable.outcomes:
        if (user := resent.history.user) and user != session.transcript.labels.get("user"):
            await session.durable.commit(f"{request.id}/user", Change(labels={"user": user}))
        turns = turns_of(session.transcript)
        start, common = await Offload(Lane.CPU, lambda: resent.in_common(turns), abandonable=True)
        if stale := turns[start + common :]:
            await session.durable.commit(f"{request.id}/edit", Change(removed=[message.id for message in stale]))
        for at in range(common, last):
            build = functools.partial(resent.build, session.factory(), at)
            message = await process_text(len(resent.messages[at].text), build)
            prefilled += (await session.append(message, None, True, f"{request.id}/{at}")).prefilled_tokens
    reply = await session.ask(resent.question, request, lambda factory: resent.build(factory, last))
    stats = dataclasses.replace(reply.stats, prefilled_tokens=reply.stats.prefilled_tokens + prefilled)
    prompt_tokens = stats.context_tokens - turns_of(session.transcript)[-1].tokens + resent.header_tokens
    return CountedReply(dataclasses.replace(reply, stats=stats), prompt_tokens)


async def fork_from_parent(
    session: SessionHandler, resent: ResentHistory, storage: Storage, request: RequestInfo
) -> None:
    """A session without turns copies those that the history shares with its parent session, with their KV."""
    if not (name := resent.history.parent) or turns_of(session.transcript):
        return
    parent = await Offload(Lane.STORE, lambda: read_transcript(storage, session.durable.tenant, name), abandonable=True)
    if parent.setup and parent.setup.dialect == session.setup.dialect:
        turns, factory = turns_of(parent), session.factory()
        drifting = parent.setup.drifting or parent.setup.preamble != session.setup.preamble
        messages = await Offload(Lane.CPU, lambda: list(map(factory.copy, turns[: resent.in_common(turns)[1]])))
        setup = dataclasses.replace(session.setup, drifting=drifting)
        await session.durable.commit(f"{request.id}/fork", Change(setup, messages=messages, labels={"parent": name}))
