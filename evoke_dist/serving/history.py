"""Builds a `History` from the messages and tools that a dialect has read. The rules are the same for all dialects."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pydantic_core

from evoke_dist.api import limits
from evoke_dist.api.history import ChatMessage, History, Owner, ToolCall, ToolChoice, valid_unicode
from evoke_dist.api.requests import check_name, check_text
from evoke_dist.errors import InputError, TooLargeError
from evoke_dist.model.replies import THINK_END

SYSTEM_ROLES = ("system", "developer")
_USER_CHARACTERS = 128


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None

    def for_template(self) -> dict[str, Any]:
        given = {name: value for name, value in self._asdict().items() if value is not None and name != "strict"}
        return {"type": "function", "function": given}


class Offer(NamedTuple):
    """The tools of a request, and what the model must do with them."""

    tools: Sequence[Tool] = ()
    mode: str = "auto"  # or none, or required
    name: str | None = None
    parallel: bool = True


def tool_call(id: str, name: str, arguments: str | dict[str, Any]) -> ToolCall:
    if isinstance(arguments, str):
        limits.check_json("a tool call", arguments.encode(errors="replace"))
    return ToolCall(
        id, valid_unicode(name), arguments if isinstance(arguments, str) else json.dumps(arguments)
    ).normalized()


def arguments_so_far(arguments: str) -> dict[str, Any]:
    """For an API that gives them as an object. Of a cut call, it has the values that are whole, as SDKs show them."""
    try:
        found: dict[str, Any] = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return found


def owner_of(user: object, cache_key: object) -> Owner:
    """Clients send values of any type. One that is neither text nor a number counts as none."""
    name, key = (str(each) if isinstance(each, str | int) else "" for each in (user, cache_key))
    label = name[:_USER_CHARACTERS].encode(errors="replace").decode()
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
    return Owner(label or None, digest if key else None)


def build_history(
    messages: Iterable[tuple[int, ChatMessage]], field: str, offer: Offer, options: dict[str, Any], owner: Owner
) -> tuple[History, str]:
    """Each message comes with its index in the request's `field`. Also returns the text that the reply continues.

    Chat templates allow a system prompt only at the start, so a later one becomes a user message.
    """
    system, sent, open_calls = list[str](), list[ChatMessage](), set[str | None]()
    for at, message in messages:
        if message.text and not message.text.isspace():
            check_text(message.text, f"{field}[{at}]")
        if message.role == "tool" and message.call_id not in open_calls:
            raise InputError(f"{field}[{at}] answers no tool call of the message before it")
        if message.calls and message.role != "assistant":
            raise InputError(f"{field}[{at}] has tool calls, but is not the assistant's")
        open_calls = open_calls if message.role == "tool" else {call.id for call in message.calls}
        if message.role not in SYSTEM_ROLES:
            sent.append(message)
        elif sent:
            sent.append(message._replace(role="user"))
        elif message.text.strip():
            system.append(message.text)
    reply_start = sent.pop().text if sent and sent[-1].role == "assistant" and not sent[-1].calls else ""
    if not sent or sent[-1].calls:
        raise InputError(f"{field} must end with a user's message, a tool's result, or a reply to continue after one")
    if sent[-1].role == "user":
        check_text(sent[-1].text, "the last message")
    turns = tuple(_without_reasoning(each) if THINK_END in each.text else each for each in sent)
    prompt, (tools, choice) = "\n\n".join(system) or None, _offered(offer)
    check_text(prompt or "none", "the system prompt")
    check_name(variables := json.dumps(options, sort_keys=True, ensure_ascii=False), "chat_template_kwargs")
    keys = tuple(each.key for each in turns)
    history = History(
        turns, keys, prompt, tools, choice, variables if options else None, user=owner.user, cache_key=owner.cache_key
    )
    return history, reply_start if reply_start.strip() else ""


def _without_reasoning(message: ChatMessage) -> ChatMessage:
    is_reply = message.role == "assistant"
    return message._replace(text=message.text.rpartition(THINK_END)[2].lstrip()) if is_reply else message


def _offered(offer: Offer) -> tuple[str | None, ToolChoice]:
    if len(offer.tools) > limits.TOOLS:
        raise TooLargeError(f"there are more tools than the limit of {limits.TOOLS:,}")
    for name in (names := {tool.name for tool in offer.tools}):
        check_name(name, "a tool's name")
    if offer.name is not None and offer.name not in names:
        raise InputError(f"tool_choice names {offer.name!r:.80}, which is not among the tools")
    if offer.mode == "required" and not names:
        raise InputError("tool_choice requires a call, but there are no tools")
    if not names or offer.mode == "none":
        return None, ToolChoice()
    listed = [tool.for_template() for tool in offer.tools]
    check_text(json.dumps(listed, ensure_ascii=False), "the list of tools")
    strict = frozenset(tool.name for tool in offer.tools if tool.strict)
    return json.dumps(listed), ToolChoice(offer.mode == "required", offer.name, offer.parallel, strict)
