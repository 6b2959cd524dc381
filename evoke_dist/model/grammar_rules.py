"""Turns a caller's schemas and regexes into rules of a grammar, and tries them out. It runs in the sandbox.

llguidance can take minutes over a small schema, or overflow its stack, and nothing can interrupt it.
"""

import json
import re
import resource
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from evoke_client.errors import InputError

Kind = Literal["regex", "strict schema", "schema"]  # what cannot be enforced of the last is left to the model
ANY_TEXT = r"(.|\n)*"
ANY_OBJECT = '{"type": "object"}'

# With a free choice of white space, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "additionalProperties")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")
_UNLIMITED_STACK_BYTES = 2 << 20  # what glibc gives a thread if there is no limit


class Format(NamedTuple):
    kind: Kind
    text: str
    what: str  # its name in errors
    ending: str | None = None  # if set, the schema is that of a string which is written bare, and then this text


def rule_name(index: int) -> str:
    return f"format_{index}"


def tried_rules(formats: Sequence[tuple[Any, ...]]) -> tuple[str, float]:
    """Returns a rule for each `Format`, named by `rule_name`, and the CPU seconds that compiling them took.

    It has half the stack of an engine's thread, so what passes here cannot overflow that.
    """
    stack_bytes = resource.getrlimit(resource.RLIMIT_STACK)[0]
    threading.stack_size((_UNLIMITED_STACK_BYTES if stack_bytes == resource.RLIM_INFINITY else stack_bytes) // 2)
    started = time.process_time()
    with ThreadPoolExecutor(1) as thread:
        rules = thread.submit(_try_out, [Format(*each) for each in formats]).result()
    return rules, time.process_time() - started


def check_matcher(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("<state>")[0]
        raise InputError(f"the reply's format cannot be enforced: {_reason(reason)}")


def _try_out(formats: list[Format]) -> str:
    rules = "\n".join(f"{rule_name(index)}: {_rule(each, index)}" for index, each in enumerate(formats))
    start = " | ".join(f'"{index}:" {rule_name(index)}' for index in range(len(formats)))
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {start}\n{rules}", log_level=0)
    check_matcher(matcher)
    for index in range(len(formats)):  # some work is put off until a rule is entered
        matcher.consume_tokens(list(f"{index}:".encode()))
        matcher.compute_bitmask()
        check_matcher(matcher)
        matcher.reset()
    return rules


def _rule(format: Format, index: int) -> str:
    if format.kind == "regex":
        return f"/{_lark_regex(format.text)}/"
    if format.ending is not None:
        name = rule_name(index).upper()
        return f"{name}\n{name}: {_bare_string(format)}"
    is_strict = format.kind == "strict schema"
    options = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    rule = f"%json {json.dumps(_closed(json.loads(format.text)) | {'x-guidance': options})}"
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if failed and is_strict:
        raise InputError(f"{format.what} cannot be enforced: {_reason(messages[0])}")
    return _rule(Format("strict schema", ANY_OBJECT, format.what), index) if failed else rule


def _bare_string(format: Format) -> str:
    """A terminal. The string cannot hold the text that ends it."""
    schema, ending = json.loads(format.text), format.ending or ""
    least, most = (str(schema[name]) if type(schema.get(name)) is int else "" for name in ("minLength", "maxLength"))
    conditions = [rf"/(.|\n){{{least or 0},{most}}}/"]
    if isinstance(pattern := schema.get("pattern"), str):
        inner = re.sub(r"(?:^|(?<=\|))\^|(?<!\\)\$(?=\||\Z)", "", pattern)
        before, after = ("" if is_anchored else ANY_TEXT for is_anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        matching = f"/{before}({_lark_regex(inner)}){after}/"
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {matching}")
        if failed and format.kind == "strict schema":
            raise InputError(f"{format.what} cannot be enforced: {_reason(messages[0])}")
        if not failed:
            conditions.append(matching)
    if not ending:
        return " & ".join(conditions)
    conditions.append(f"~(/{ANY_TEXT}/ {json.dumps(ending.strip())} /{ANY_TEXT}/)")
    return f"({' & '.join(conditions)}) {json.dumps(ending)}"


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbids the properties that a schema allows only by saying nothing. A small model would keep inventing them."""
    nodes = list(_subschemas(schema))
    if not any("allOf" in it or ("properties" in it and it.keys() & {"anyOf", "oneOf", "$ref"}) for it in nodes):
        for node in nodes:
            listed, required = node.get("properties"), node.get("required", [])
            is_whole = (
                isinstance(listed, dict) and isinstance(required, list) and all(str(it) in listed for it in required)
            )
            if is_whole and not node.keys() & {"patternProperties", "minProperties"}:
                node.setdefault("additionalProperties", False)
    return schema


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        yield from (node for each in schema for node in _subschemas(each))
    elif isinstance(schema, dict):
        yield schema
        named = (list(schema[key].values()) for key in _NAMED_SUBSCHEMAS if isinstance(schema.get(key), dict))
        yield from _subschemas([*map(schema.get, _SUBSCHEMAS), *named])


def _lark_regex(pattern: str) -> str:
    """Lark writes a regex between slashes, on one line."""
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
    return re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern, flags=re.DOTALL)


def _reason(error: str) -> str:
    """llguidance's message, without its position in the grammar and its listing of it."""
    return re.sub(r"at \d+\(\d+\): |\s+\d* \|.*", "", " ".join(error.split()))[:300]
