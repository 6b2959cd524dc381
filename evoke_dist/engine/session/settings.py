"""Works out how a request's options change a session's settings and its system message."""

import dataclasses

from evoke_dist.api.requests import SessionOptions
from evoke_dist.engine.session.change import Change, Setup
from evoke_dist.engine.session.durable import Encoding
from evoke_dist.engine.session.message import Message, MessageFactory
from evoke_dist.engine.session.resent_history import ResentHistory
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.policies import DEFAULT_POLICY


def plan_setup(
    transcript: Transcript,
    options: SessionOptions,
    resent: ResentHistory | None,
    encoding: Encoding,
    factory: MessageFactory,
) -> tuple[Change, list[Message]]:
    """Returns the change to log, and the messages that will be protected afterwards.

    If the log was written with another tokenizer or chat template, the change cuts all its text again. With another
    embedder, the blocks keep their KV and are only embedded again.
    """
    old, history = transcript.setup, resent and resent.history
    given = {name: value for name in ("budget", "policy", "codec", "system") if (value := getattr(options, name))}
    setup = dataclasses.replace(
        old or Setup(None, DEFAULT_POLICY, "raw", None, ""),
        dialect=encoding.dialect,
        token_bytes=encoding.token_bytes["raw"],
        **given,
    )
    if history and (history.anchored or history.system or history.tools):
        changed = (history.system, history.tools) != setup.preamble and bool(transcript.text_tokens)
        drifting = setup.drifting or changed
        setup = dataclasses.replace(setup, system=history.system, tools=history.tools, drifting=drifting)
    change, protected = Change(setup), transcript.protected()
    if old is None or (old.preamble, old.tokenizer) != (setup.preamble, setup.tokenizer):
        change.removed, change.messages = [transcript.system.id] if old else [], [factory.system(*setup.preamble)]
        protected[0] = change.messages[0]
    if old is not None and old.dialect != setup.dialect:
        for each in transcript.in_order()[1:]:
            if old.tokenizer == setup.tokenizer:
                again = factory.copy(each)
                for block in again.blocks:
                    block.embedding = None
            else:
                content = each.role, each.text, each.name, each.pinned, each.priority
                again = factory.message(*content, file_name=transcript.file_name(each.name))
                again.time = each.time
            change.removed.append(each.id)
            change.messages.append(again)
        protected = protected[:1] + [each for each in change.messages if each.pinned and each is not protected[0]]
    return change, protected + (resent.pinned(protected) if resent else [])
