"""Builds a `History` from the messages and tools that a dialect has read. The rules are the same for all dialects."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pydantic_core

from evoke_client.api import limits
from evoke_client.api.requests import check_name, check_text
from evoke_client.errors import InputError, TooLargeError
from evoke_dist.api.history import ChatMessage, History, Owner, ToolCall, ToolChoice, valid_unicode
from evoke_dist.model.replies import THINK_END
from evoke_dist.serving.parts import Sent

SYSTEM_ROLES = ("system", "developer")
_USER_CHARACTERS = 128


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None
    enforced: dict[str, Any] | None = None  # a stricter schema than `parameters`, which the model is not shown

    def for_template(self) -> dict[str, Any]:
        shown = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {name: value for name, value in shown.items() if value is not None}}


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
    messages: Iterable[Sent], field: str, offer: Offer, options: dict[str, Any], owner: Owner
) -> tuple[History, str]:
    """`field` is the request's, which holds the messages. Also returns the text that the reply continues."""
    given = [_checked(each, field) for each in messages]
    _refuse_new_media(given, field)
    opening = list(itertools.takewhile(lambda each: each.message.role in SYSTEM_ROLES, given))
    prompt = "\n\n".join(each.message.text for each in opening if each.message.text.strip()) or None
    check_text(prompt or "none", "the system prompt")
    turns = _turns(given[len(opening) :], field)
    is_continued = turns and turns[-1].role == "assistant" and not turns[-1].calls
    reply_start = turns.pop().text if is_continued else ""
    if not turns or turns[-1].calls:
        raise InputError(f"{field} must end with a user's message, a tool's result, or a reply to continue after one")
    if turns[-1].role == "user":
        check_text(turns[-1].text, "the last message")
    sent = tuple(_without_reasoning(each) if THINK_END in each.text else each for each in turns)
    tools, choice = _offered(offer)
    variables = json.dumps(options, sort_keys=True, ensure_ascii=False)
    check_name(variables, "chat_template_kwargs")
    keys = tuple(each.key for each in sent)
    history = History(
        sent, keys, prompt, tools, choice, variables if options else None, user=owner.user, cache_key=owner.cache_key
    )
    return history, reply_start if reply_start.strip() else ""


def _checked(sent: Sent, field: str) -> Sent:
    message = sent.message
    if message.calls and message.role != "assistant":
        raise InputError(f"{field}[{sent.at}] has tool calls, but is not the assistant's")
    text = valid_unicode(message.text)
    if text and not text.isspace():
        check_text(text, f"{field}[{sent.at}]")
    return sent if text is message.text else sent._replace(message=message._replace(text=text))


def _refuse_new_media(given: Sequence[Sent], field: str) -> None:
    """Only the user's last message is new. One that follows a result is how some agents pass on a tool's image."""
    spoken = (each for each in reversed(given) if each.message.role not in SYSTEM_ROLES)
    run = list(itertools.takewhile(lambda each: each.message.role != "assistant", spoken))
    new = list(itertools.takewhile(lambda each: each.at == run[0].at and each.message.role == "user", run))
    if any(each.message.role == "tool" for each in run[len(new) :][:1]):
        return
    for each in new:
        if each.refusal:
            raise type(each.refusal)(f"{field}[{each.at}]: {each.refusal}")


def _turns(given: Sequence[Sent], field: str) -> list[ChatMessage]:
    """Chat templates take a system message only at the start, and results only directly after their calls."""
    turns: list[ChatMessage] = []
    after_results: list[ChatMessage] = []
    open_calls: set[str | None] = set()
    all_calls: set[str | None] = set()
    for at, message, _ in given:
        if message.role == "assistant":
            turns += [*after_results, message]
            after_results = []
            open_calls = {call.id for call in message.calls}
            all_calls |= open_calls
        elif message.role == "user":
            after_results.append(message)
        elif message.role in SYSTEM_ROLES:
            if message.text.strip():
                after_results.append(message._replace(role="user", is_instruction=True))
        elif message.call_id in open_calls:
            turns.append(message)
        elif message.call_id in all_calls:  # of a tool that ran in the background
            text = f"The result of an earlier tool call:\n{message.text}"
            after_results.append(ChatMessage("user", text, is_instruction=True))
        else:
            raise InputError(f"{field}[{at}] answers no tool call of an earlier message")
    return turns + after_results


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
    listed = valid_unicode(json.dumps([tool.for_template() for tool in offer.tools], ensure_ascii=False))
    check_text(listed, "the list of tools")
    strict = frozenset(tool.name for tool in offer.tools if tool.strict)
    schemas = tuple((tool.name, json.dumps(tool.enforced)) for tool in offer.tools if tool.enforced)
    choice = ToolChoice(offer.mode == "required", offer.name, offer.parallel, strict, schemas)
    return json.dumps(json.loads(listed)), choice
