"""The items of a Responses request's `input`, as messages."""

import base64
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Required, cast

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.serving.dialects.fields import Items, Json
from evoke_dist.serving.dialects.responses_tools import CALL_TYPES, OUTPUT_TYPES, ToolBody, call_of
from evoke_dist.serving.files import FileReader
from evoke_dist.serving.parts import Piece, Sent, left_out, only_type_unless, with_pieces

_TEXTS = ("input_text", "output_text", "text", "refusal")
_TOOL_LISTS = ("additional_tools", "tool_search_output")
_UNSPOKEN = ("reasoning", "reasoning_deadline", "configuration_update", "additional_tools")
_KNOWN = {"message", "agent_message", "item_reference", "compaction", *_TOOL_LISTS, *CALL_TYPES, *OUTPUT_TYPES}
_SUMMARY_MARK = "evoke:"
_ASK_FOR_SUMMARY = (
    "Write a summary from which you can go on with this work, once the conversation above is gone: the task, "
    "what has been done and found, the files and names that matter, and what is left to do."
)


class _Part(TypedDict, total=False):
    type: Required[str]
    text: str
    refusal: str
    filename: str | None
    file_data: str | None


Part = Annotated[_Part, BeforeValidator(only_type_unless({*_TEXTS, "input_file"}))]


class _Item(TypedDict, total=False):
    type: str | None
    id: str | None
    role: Literal["system", "developer", "user", "assistant"]
    content: Items[Part] | str | None
    call_id: str | None
    namespace: str | None
    name: str | None
    arguments: Json | str
    input: str
    action: Json
    operation: Json
    output: Items[Part] | str | Items[Json] | None
    status: str | None
    tools: Items[ToolBody]
    encrypted_content: str | None


Item = Annotated[_Item, BeforeValidator(only_type_unless(_KNOWN))]


def type_of(item: Item) -> str:
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


def added_tools(items: Sequence[Item]) -> list[ToolBody]:
    return [tool for item in items if type_of(item) in _TOOL_LISTS for tool in item.get("tools", ())]


def compaction_item(summary: str) -> Json:
    """Clients treat its content as opaque, and send it back in place of the history."""
    return {"type": "compaction", "encrypted_content": _SUMMARY_MARK + base64.b64encode(summary.encode()).decode()}


def messages_of(items: Sequence[Item], files: FileReader) -> Iterator[Sent]:
    """An assistant's text and the calls beside it are separate items, but one message."""
    spoken = ((at, item) for at, item in enumerate(items) if type_of(item) not in _UNSPOKEN)
    for is_reply, run in itertools.groupby(spoken, lambda each: _is_reply(each[1])):
        try:
            if is_reply:
                yield from _reply(list(run), files)
            else:
                for at, item in run:
                    yield from _sent(at, item, files)
        except KeyError as error:
            raise InputError(f"an item of input lacks its {error}") from None


def _is_reply(item: Item) -> bool:
    return item.get("role") == "assistant" or type_of(item) in CALL_TYPES


def _reply(run: list[tuple[int, Item]], files: FileReader) -> Iterator[Sent]:
    given = [{name: value for name, value in item.items() if value is not None} for _, item in run]
    calls = tuple(call_of(item) for item in given if item.get("type") in CALL_TYPES)
    pieces = [piece for _, item in run for piece in _pieces(item.get("content"), files)]
    return with_pieces(run[0][0], ChatMessage("assistant", "", calls=calls), pieces)


def _sent(at: int, item: Item, files: FileReader) -> Iterator[Sent]:
    kind = type_of(item)
    if kind in OUTPUT_TYPES:
        call_id = item["id" if kind == "local_shell_call_output" and "call_id" not in item else "call_id"]
        return with_pieces(at, ChatMessage("tool", "", call_id=call_id or ""), _result(item, files))
    if kind == "message":
        return with_pieces(at, ChatMessage(item["role"], ""), _pieces(item["content"], files))
    if kind == "agent_message":  # what another agent of the same client says
        return with_pieces(at, ChatMessage("user", ""), _pieces(item["content"], files))
    if kind == "compaction_trigger":
        return with_pieces(at, ChatMessage("user", ""), [Piece(_ASK_FOR_SUMMARY)])
    if kind == "compaction":
        return with_pieces(at, ChatMessage("user", ""), [_summary(item.get("encrypted_content") or "")])
    return with_pieces(at, ChatMessage("system", ""), [left_out(kind)])


def _result(item: Item, files: FileReader) -> list[Piece]:
    kind = type_of(item)
    if kind == "tool_search_output":
        names = ", ".join(tool.get("name") or tool["type"] for tool in item["tools"])
        return [Piece(f"These tools can now be called: {names}" if names else "No tool was found.")]
    if kind == "shell_call_output":
        return [Piece(json.dumps(item["output"], ensure_ascii=False))]
    if kind == "apply_patch_call_output":
        return [Piece(item.get("status") or ""), *_pieces(item.get("output"), files)]
    return _pieces(item["output"], files)


def _summary(content: str) -> Piece:
    try:
        if content.startswith(_SUMMARY_MARK):
            summary = base64.b64decode(content.removeprefix(_SUMMARY_MARK)).decode()
            return Piece(f"A summary of the conversation so far:\n{summary}")
    except ValueError:
        pass
    return left_out("another server's summary")


def _pieces(content: Sequence[Any] | str | None, files: FileReader) -> list[Piece]:
    if isinstance(content, str):
        return [Piece(content)]
    return [_piece(cast(Part, part), files) for part in content or ()]


def _piece(part: Part, files: FileReader) -> Piece:
    if part["type"] == "input_file":
        return files.piece(part.get("filename"), part.get("file_data"))
    if part["type"] in _TEXTS:
        return Piece(part.get("text") or part.get("refusal", ""))
    return left_out(part["type"])
