"""Brings a session's turns into line with a resent history, reading only what is new, and answers its end."""

import dataclasses

from evoke_dist.api.results import Answered
from evoke_dist.engine.live_session import Session
from evoke_dist.engine.scheduler.call import Call
from evoke_dist.engine.session.log_entry import Change
from evoke_dist.engine.session.resent_history import Resent, read_transcript, turns_of
from evoke_dist.store.interface import Storage


def converse(session: Session, resent: Resent, call: Call) -> Answered:
    last, prefilled = len(resent.messages) - 1, 0
    if call.request_id not in session.record.outcomes:
        turns = turns_of(session.transcript)
        start, common = resent.in_common(turns)
        if stale := turns[start + common :]:
            session.record.commit(f"{call.request_id}/edit", Change(removed=[message.id for message in stale]))
        for at in range(common, last):
            message = resent.draft(session.drafter(), at)
            prefilled += session.take_in(message, None, True, call, f"{call.request_id}/{at}").prefilled_tokens
    reply = session.ask(resent.question, call, lambda drafter: resent.draft(drafter, last))
    stats = dataclasses.replace(reply.stats, prefilled_tokens=reply.stats.prefilled_tokens + prefilled)
    prompt_tokens = stats.context_tokens - turns_of(session.transcript)[-1].tokens + resent.header_tokens
    return Answered(dataclasses.replace(reply, stats=stats), prompt_tokens)


def inherit(session: Session, resent: Resent, storage: Storage, call: Call) -> None:
    """A session with no turns takes those that the history has in common with its parent, and their KV."""
    if not resent.history.parent or turns_of(session.transcript):
        return
    parent = read_transcript(storage, session.record.tenant, resent.history.parent)
    if parent.setup and parent.setup.dialect == session.record.dialect:
        turns, drafter = turns_of(parent), session.drafter()
        drifting = parent.setup.drifting or parent.setup.preamble != session.setup.preamble
        messages = [drafter.copy(message) for message in turns[: resent.in_common(turns)[1]]]
        setup = dataclasses.replace(session.setup, drifting=drifting)
        session.record.commit(f"{call.request_id}/fork", Change(setup, messages=messages))
