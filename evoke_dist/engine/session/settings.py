"""Works out how a request's options change a session's settings and its system message."""

import dataclasses
from collections.abc import Callable

from evoke_client.api.requests import SessionOptions
from evoke_dist.blocks.summary import count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.session.change import Change, Setup
from evoke_dist.engine.session.durable import Encoding
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.resent_history import ResentHistory
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies import DEFAULT_POLICY

_MOST_CHARACTERS_PER_TOKEN = 6  # on average, in any real text


def plan_setup(
    transcript: Transcript,
    options: SessionOptions,
    resent: ResentHistory | None,
    encoding: Encoding,
    template: ChatTemplate,
    largest_budget: Callable[[Setup], int | None],
) -> tuple[Change, list[Message]]:
    """Returns the change to log, and the messages that will be protected afterwards.

    If the log was written with another tokenizer or chat template, the change cuts all its text again. With another
    embedder, the blocks keep their KV and are only embedded again. `largest_budget` gives None if the policy cannot
    tier a system prompt.
    """
    old, history = transcript.setup, resent and resent.history
    given = {name: value for name in ("budget", "policy", "codec", "system") if (value := getattr(options, name))}
    if options.ttl_seconds is not None:
        given["ttl_seconds"] = options.ttl_seconds
    setup = dataclasses.replace(
        old or Setup(None, DEFAULT_POLICY, "raw", None, ""),
        dialect=encoding.dialect,
        token_bytes=encoding.token_bytes["raw"],
        **given,
    )
    if history and (history.start is not None or history.system or history.tools):
        changed = (history.system, history.tools) != setup.preamble and bool(transcript.text_tokens)
        drifting = setup.drifting or changed
        setup = dataclasses.replace(setup, system=history.system, tools=history.tools, drifting=drifting)
    if history:
        setup = dataclasses.replace(setup, template_options=history.template_options)
    factory = MessageFactory(template.with_options(setup.template_options), transcript.next_id)
    change, protected, tiered = Change(setup), transcript.protected(), transcript.preamble
    newly_pinned = resent.pinned(protected) if resent else []
    is_same = old and _rendering(old) == _rendering(setup) and not (tiered and old.dialect != setup.dialect)
    messages = [] if is_same else [factory.system(*setup.preamble)]
    tokens = messages[0].tokens if messages else protected[0].tokens + count_tokens(tiered.blocks if tiered else ())
    pinned_tokens = sum(each.tokens for each in protected[1:] + newly_pinned)
    budget = largest_budget(setup)
    if _must_tier(setup, tokens, pinned_tokens, budget, transcript, resent):
        messages = [] if is_same and tiered else factory.tiered_system(*setup.preamble)
        if is_same and messages:
            _keep_keys(transcript.system, *messages)
    elif tiered or messages:
        may_tier = setup.tools and budget and tokens > budget // 2
        messages = (
            [factory.divided_system(*setup.preamble)] if may_tier else messages or [factory.system(*setup.preamble)]
        )
    if messages:
        change.removed = [each.id for each in (transcript.system, tiered) if old and each]
        change.messages, protected[0] = messages, messages[0]
    if old is not None and old.dialect != setup.dialect:
        for each in transcript.in_order()[1:]:
            if old.tokenizer == setup.tokenizer:
                again = factory.copy(each)
                for block in again.blocks:
                    block.embedding = None
            else:
                content = each.role, each.text, each.name, each.pinned, each.priority
                again = factory.message(*content, file_name=each.file or transcript.file_name(each.name))
                again.time = each.time
                again.is_instruction = each.is_instruction
                again.is_unnamed_document = each.is_unnamed_document
            change.removed.append(each.id)
            change.messages.append(again)
        protected = protected[:1] + [each for each in change.messages if each.pinned and each is not protected[0]]
    return change, protected + newly_pinned


def _rendering(setup: Setup) -> object:
    return setup.preamble, setup.tokenizer, setup.template_options


def _must_tier(
    setup: Setup,
    tokens: int,
    pinned_tokens: int,
    budget: int | None,
    transcript: Transcript,
    resent: ResentHistory | None,
) -> bool:
    """Whether a preamble of this size does not fit, or has tools and takes over half of a budget that is outgrown."""
    if budget is None or not any(setup.preamble) or tokens <= budget // 2:
        return False
    if tokens + pinned_tokens + 2 * BLOCK_TOKENS > budget:
        return True
    if not setup.tools:
        return False
    if transcript.tokens > budget or not resent:
        return transcript.tokens > budget
    characters = sum(len(each.text) + sum(len(call.arguments) for call in each.calls) for each in resent.messages)
    return tokens + characters // _MOST_CHARACTERS_PER_TOKEN > budget or resent.count_tokens() > budget


def _keep_keys(protected: Message, system: Message, rest: Message) -> None:
    """Gives a preamble that is now tiered the KV that it had, if it is cut in the same places."""
    spans = [*system.opener, *rest.blocks]
    if [span.tokens.tolist() for span in spans] == [span.tokens.tolist() for span in protected.opener]:
        for span, old in zip(spans, protected.opener, strict=True):
            span.key = old.key
