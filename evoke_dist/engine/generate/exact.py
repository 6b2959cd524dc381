"""Makes a prompt that fits the budget exactly what the chat template renders.

Messages are tokenized one at a time, but some templates join them: Gemma and Mistral put the system prompt into a
user's message, and Llama 3 its tools. So the whole conversation is rendered too. Where its tokens differ from the
messages', temporary spans take their place, and all other spans keep their keys.
"""

from collections.abc import Sequence
from datetime import datetime

import numpy as np

from evoke_dist.api.history import ChatMessage
from evoke_dist.blocks.keys import Tokens
from evoke_dist.context.messages import Message
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.kv.parts import Origin, Part, in_order, parts, tokens_in
from evoke_dist.engine.scheduler.needs import process_text
from evoke_dist.engine.session.message import MessageFactory, joined, scratch
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.tools import conversation_text

_LEAST_ANCHOR_TOKENS = 4  # a shorter span could be found in the wrong place


async def make_exact(
    prompt: Prompt,
    template: ChatTemplate,
    transcript: Transcript,
    asked: Message,
    sent: Sequence[ChatMessage],
    budget_tokens: int,
) -> int:
    """Changes a prompt of the whole session. Returns by how many tokens it grew. `sent` is any resent history."""
    before = tokens_in(prompt.parts)
    wanted = await _rendered(template, transcript, [*transcript.in_order()[1:], asked], sent, prompt.parts)
    if wanted is None or len(wanted) >= budget_tokens:
        return 0
    prompt.parts = _aligned(prompt.parts, wanted)
    kept = set(prompt.parts)
    prompt.header, prompt.recent = ([part for part in each if part in kept] for each in (prompt.header, prompt.recent))
    return len(wanted) - before


async def exact_prefix(
    template: ChatTemplate,
    transcript: Transcript,
    new: list[Message],
    old: Message | None,
    sent: Sequence[ChatMessage],
    budget_tokens: int,
) -> list[Part] | None:
    """The parts to prefill for new messages that fit, if they are not just the session's spans and then their own."""
    messages, after = [*transcript.in_order(old)[1:], *new], scratch(template.generation_prompt)
    if new[-1].role == "assistant":  # a template may write the last reply differently from earlier ones
        messages.append(question := MessageFactory(template, 0).message("user", "?"))
        after, sent = question.spans + after, sent and [*sent, ChatMessage("user", "?")]
    own = [span for message in new for span in message.spans]
    placed = in_order(transcript, old) + parts(own, Origin.IN_PLACE) + parts(after, Origin.FRESH)
    wanted = await _rendered(template, transcript, messages, sent, placed)
    prefix = [] if wanted is None else [part for part in _aligned(placed, wanted) if part.origin is Origin.IN_PLACE]
    return prefix if prefix and tokens_in(prefix) <= budget_tokens else None


async def _rendered(
    template: ChatTemplate,
    transcript: Transcript,
    messages: list[Message],
    sent: Sequence[ChatMessage],
    placed: list[Part],
) -> Tokens | None:
    """The conversation's tokens. None if `placed` has them already, or if the template cannot say.

    The date is that on which the system message was made, so that a session's keys stay the same on later days.
    """
    setup, began = transcript.setup, transcript.system.time
    if not setup or not transcript.keeps_exact():
        return None

    def render() -> Tokens | None:
        as_sent = {each.key: each for each in sent if each.calls or each.role == "tool"}
        if any(each.mark and each.key not in as_sent for each in messages):
            return None
        # Equal calls have different ids, so a history that matches turn by turn is taken as it is.
        is_history = len(sent) == len(messages) and not any(each.title for each in messages)
        turns = sent if is_history else [as_sent[it.key] if it.mark else _as_text(template, it) for it in messages]
        dated = template if began is None else template.on(datetime.fromtimestamp(began))
        text = conversation_text(dated, setup.system, setup.tools, turns)
        if text is None or template.is_rendering_of(text, own := joined([part.span for part in placed])):
            return None
        return None if np.array_equal(tokens := template.rendered_tokens(text), own) else tokens

    return await process_text(4 * tokens_in(placed), render)


def _as_text(template: ChatTemplate, message: Message) -> ChatMessage:
    return ChatMessage(message.role, template.decode(joined(message.title).tolist()) + message.text)


def _aligned(placed: list[Part], wanted: Tokens) -> list[Part]:
    """The parts whose tokens are in `wanted`, in order, with new ones for the tokens between them."""
    text, found, at = _searchable(wanted), list[Part](), 0
    for part in placed:
        own = _searchable(part.span.tokens)
        is_anchor = not part.span.framing and len(own) >= _LEAST_ANCHOR_TOKENS
        if (start := at if text.startswith(own, at) else text.find(own, at) if is_anchor else -1) >= 0:
            found += [*parts(scratch(wanted[at:start]), part.origin), part]
            at = start + len(own)
    found += parts(scratch(wanted[at:]), Origin.FRESH)
    found[-1].origin = Origin.FRESH  # the reply's first token is sampled from it
    return found


def _searchable(tokens: Tokens) -> str:
    """One character for each token."""
    return tokens.astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")
