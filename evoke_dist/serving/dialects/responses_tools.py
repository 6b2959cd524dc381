"""The Responses API's kinds of tool. The model sees each as a function, and its calls become items of that kind."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, Required

from typing_extensions import TypedDict

from evoke_client.api import limits
from evoke_client.errors import InputError, TooLargeError
from evoke_dist.api.history import ToolCall
from evoke_dist.serving.dialects.custom_grammars import input_pattern
from evoke_dist.serving.dialects.fields import Items, Json
from evoke_dist.serving.history import Tool, arguments_so_far, tool_call

FUNCTION_CALL = "function_call"
CUSTOM_CALL = "custom_tool_call"
_INPUT = "input"  # the one argument of a custom tool
_PLAIN_NAMESPACE = "functions"
_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}


class Grammar(TypedDict, total=False):
    type: Required[str]
    syntax: str
    definition: str


class ToolBody(TypedDict, total=False):
    type: Required[str]
    name: str
    description: str | None
    parameters: Json | None
    strict: bool | None
    format: Grammar | None
    tools: "Items[ToolBody]"
    execution: str | None


class _BuiltIn(NamedTuple):
    """A tool that the API defines, and the client runs."""

    field: str  # of its call's item, which has the arguments
    description: str
    parameters: Json


def _object(required: int, **properties: Json) -> Json:
    """The first few properties are required."""
    return {"type": "object", "properties": properties, "required": list(properties)[:required]}


_BUILT_IN = {
    "shell": _BuiltIn("action", "Runs shell commands, one after another.", _object(1, commands=_TEXTS)),
    "local_shell": _BuiltIn(
        "action",
        "Runs a program with its arguments.",
        _object(3, type={"const": "exec"}, command=_TEXTS, env={"type": "object"}, working_directory=_TEXT),
    ),
    "apply_patch": _BuiltIn(
        "operation",
        "Creates, updates or deletes a file.\nIn the diff, @@ begins a hunk, and a line begins with +, - or a space.",
        _object(2, type={"enum": ["create_file", "update_file", "delete_file"]}, path=_TEXT, diff=_TEXT),
    ),
    "tool_search": _BuiltIn("arguments", "Finds more tools.", _object(1, query=_TEXT)),
}
CALL_TYPES = {FUNCTION_CALL, CUSTOM_CALL, *(f"{kind}_call" for kind in _BUILT_IN)}
OUTPUT_TYPES = {*(f"{kind}_output" for kind in CALL_TYPES), "tool_search_output"}


class ToolSet:
    """A later tool replaces an earlier one of the same name."""

    def __init__(self, bodies: Iterable[ToolBody]) -> None:
        self.tools: dict[str, Tool] = {}  # by the name that the model sees
        self.ignored: list[str] = []  # the types of those that a server would have to run
        self.unenforced: list[str] = []  # the names of those whose grammar the model is only shown
        self._items: dict[str, Json] = {}  # the fields that identify a call of each
        self._grammar_characters = 0
        for body in bodies:
            if body["type"] == "namespace":
                for inner in body.get("tools", ()):
                    self._add(inner, _name_of(body), body.get("description"))
            else:
                self._add(body, None, None)

    def call_item(self, call: ToolCall) -> Json:
        """The item for a call that the model has written so far."""
        item = self._items[call.name] | {"call_id": call.id}
        if item["type"] == FUNCTION_CALL:
            return item | {"arguments": call.arguments}
        arguments = arguments_so_far(call.arguments)
        if item["type"] == CUSTOM_CALL:
            return item | {"input": str(arguments.get(_INPUT, ""))}
        return item | {_BUILT_IN[call.name].field: arguments}

    def _add(self, body: ToolBody, namespace: str | None, about_namespace: str | None) -> None:
        kind = body["type"]
        if len(self.tools) > limits.TOOLS:
            raise TooLargeError(f"there are more tools than the limit of {limits.TOOLS:,}")
        if kind in ("function", "custom"):
            name = flat_name(namespace, _name_of(body))
            description = _paragraphs(body.get("description"), about_namespace)
            is_function = kind == "function"
            self._items[name] = {"type": FUNCTION_CALL if is_function else CUSTOM_CALL, "name": body["name"]}
            self._items[name] |= {"namespace": namespace} if namespace else {}
            if is_function:
                self.tools[name] = Tool(name, description, body.get("parameters"), body.get("strict"))
            else:
                self.tools[name] = self._custom(name, description, body.get("format"))
        elif kind in _BUILT_IN and (kind != "tool_search" or body.get("execution") == "client"):
            description = body.get("description") or _BUILT_IN[kind].description
            parameters = body.get("parameters")
            self.tools[kind] = Tool(kind, description, parameters or _BUILT_IN[kind].parameters, not parameters)
            self._items[kind] = {"type": f"{kind}_call"} | ({"execution": "client"} if kind == "tool_search" else {})
        else:
            self.ignored.append(kind)

    def _custom(self, name: str, description: str | None, grammar: Grammar | None) -> Tool:
        parameters = _object(1, **{_INPUT: _TEXT})
        usage = f'Its whole text is the argument "{_INPUT}".'
        if not grammar or grammar["type"] != "grammar":
            return Tool(name, _paragraphs(description, usage), parameters, True)
        syntax = grammar.get("syntax", "lark")
        definition = grammar.get("definition", "")
        pattern = input_pattern(syntax, definition)
        self._grammar_characters += len(definition) + len(pattern or "")
        limits.check_bytes("the tools' grammar", self._grammar_characters, limits.GRAMMAR_BYTES)
        if pattern is None:
            self.unenforced.append(name)
        shown = f"{usage} It follows this {syntax} grammar:\n{definition.strip()}"
        enforced = _object(1, **{_INPUT: _TEXT | {"pattern": pattern}}) if pattern else None
        return Tool(name, _paragraphs(description, shown), parameters, True, enforced)


def flat_name(namespace: str | None, name: str) -> str:
    return name if namespace in (None, "", _PLAIN_NAMESPACE) else f"{namespace}__{name}"


def call_of(item: dict[str, Any]) -> ToolCall:
    """The call that an item stands for, as the model wrote it."""
    kind = item["type"].removesuffix("_call")
    if kind in _BUILT_IN:
        given = item[_BUILT_IN[kind].field]
        arguments = (
            {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given
        )
        return tool_call(item.get("call_id") or "", kind, arguments)
    arguments = item["arguments"] if item["type"] == FUNCTION_CALL else json.dumps({_INPUT: item["input"]})
    return tool_call(item["call_id"], flat_name(item.get("namespace"), item["name"]), arguments)


def _name_of(body: ToolBody) -> str:
    if not body.get("name"):
        raise InputError(f"each {body['type']} in tools needs a name")
    return body["name"]


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) if any(texts) else texts[0]
