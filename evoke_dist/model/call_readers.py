"""Reads tool calls in each family's markup. A reader is given their tags too, and raises ValueError if it cannot."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

GEMMA_QUOTE = '<|"|>'
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_GEMMA_TOKENS = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*(?P<key>[^\s"<>{}\[\],:][^"<>{}\[\],:]*):|(?P<none>None)',
    re.DOTALL,
)
_MOST_NESTING = 16


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_xml(text: str) -> list[Call]:
    """Qwen3-Coder's, Qwen3.5's and Nemotron's. A value has a line break on each side, and keeps its other spaces."""
    found = _whole(r"<tool_call>\s*<function=([^>\n]+)>(.*)</function>\s*(?:</tool_call>)?", text)
    member = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    return [Call(found[1], _parsed(found[2], "xml-inline", tag_pattern=member))]


def read_glm(text: str) -> list[Call]:
    found = _whole(r"<tool_call>\s*([^<\s]+)\s*(<arg_key>.*)?</tool_call>", text)
    member = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    return [Call(found[1], _parsed(found[2] or "", "xml-inline", tag_pattern=member))]


def read_gemma(text: str) -> list[Call]:
    """JSON with bare keys, and a token for a quote. transformers' reader of it fails on keys such as `-n`."""

    def as_json(token: re.Match[str]) -> str:
        if token["text"] is not None:
            return json.dumps(token["text"])
        if token["key"]:
            return f"{json.dumps(token['key'].strip())}:"
        return "null" if token["none"] else token[0]

    found = _whole(r"<\|tool_call>call:([^{\s]+)(\{.*\})\s*(?:<tool_call\|>)?", text)
    return [Call(found[1], _object(_GEMMA_TOKENS.sub(as_json, found[2])))]


def read_harmony(text: str) -> list[Call]:
    found = _whole(r".*?to=functions\.([^<\s]+).*?<\|message\|>(.*)", text)
    return [Call(found[1], _object(found[2]))]


def read_deepseek(text: str) -> list[Call]:
    """V3 writes `function` and then the name, with the arguments in a code block. V3.1 writes the name first."""
    call = r"<.tool▁call▁begin.>(?:function<.tool▁sep.>(\S+)\s*```json|([^<\s]+)<.tool▁sep.>)(.*?)<.tool▁call▁end.>"
    _whole(r".*<.tool▁call▁end.>\s*(?:<.tool▁calls▁end.>)?", text)
    return [Call(old or new, _object(arguments)) for old, new, arguments in re.findall(call, text, re.DOTALL)]


def read_python(text: str) -> list[Call]:
    """LFM2's list of calls. Some of its templates leave the line breaks in a string as they are."""
    listed = _whole(r"<\|tool_call_start\|>\s*(\[.*\])\s*(?:<\|tool_call_end\|>)?", text)[1]
    strings = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
    escaped = strings.sub(lambda string: string[0].replace("\n", r"\n").replace("\r", r"\r"), listed)
    return [Call(**each) for each in _parsed(escaped, "python-call-list")]


def read_python_lines(text: str) -> list[Call]:
    """OLMo 3's, with a call on each line."""
    lines = _whole(r"<function_calls>(.*?)(?:</function_calls>)?", text)[1].strip().split("\n")
    return [Call(**each) for each in _parsed(f"[{', '.join(lines)}]", "python-call-list")]


def alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """The schemas that a value may follow, each with at most one type, and no reference or union at its top."""
    if not isinstance(schema, dict) or depth > _MOST_NESTING:
        yield {}
    elif "$ref" in schema:
        yield from alternatives(_referred(str(schema["$ref"]), root), root, depth + 1)
    elif union := next((name for name in ("anyOf", "oneOf") if isinstance(schema.get(name), list)), None):
        shared = {name: value for name, value in schema.items() if name != union}
        for each in schema[union]:
            yield from alternatives(shared | each if isinstance(each, dict) else each, root, depth + 1)
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": each} for each in schema["type"])
    else:
        yield schema


def is_quoted(schema: dict[str, Any]) -> bool:
    """A grammar can hold a string to a `format` only as JSON, so it has the model write that in quotes."""
    return "format" in schema


def typed(text: str, name: str, parameters: dict[str, Any]) -> Any:
    """The value of an argument whose markup does not say whether it is a string."""
    root = next(alternatives(parameters, parameters), {})
    listed = root.get("properties")
    options = list(alternatives(listed.get(name) if isinstance(listed, dict) else None, parameters))
    try:
        value = json.loads(_PYTHON_CONSTANTS.get(text.strip(), text), strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return value if any(map(is_quoted, options)) else text
    return (
        value if any(_admits(each, value) for each in options) or not any(_admits(it, text) for it in options) else text
    )


def _admits(schema: dict[str, Any], value: Any) -> bool:
    if "const" in schema or isinstance(schema.get("enum"), list):
        return value in schema.get("enum", [schema.get("const")])
    kind = _JSON_TYPES.get(type(value), "string")
    return schema.get("type") in (None, kind) or (schema["type"], kind) == ("number", "integer")


def _referred(reference: str, root: dict[str, Any]) -> Any:
    found: Any = root
    for name in reference.split("/")[1:]:
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _parsed(text: str, parser: str, **settings: str) -> Any:
    from transformers.utils.chat_parsing.content_parsers import parse_content  # only an engine imports transformers

    return parse_content(text, parser, settings)


def _whole(pattern: str, text: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text, re.DOTALL)):
        raise ValueError("it is not a call")
    return found


def _object(text: str) -> dict[str, Any]:
    """The JSON object that the text begins with."""
    found, _ = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    if not isinstance(found, dict):
        raise ValueError("its arguments are not an object")
    return found
