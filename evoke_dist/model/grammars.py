"""Turns a JSON schema, a regex or a choice of tools into a grammar. llguidance computes the tokens that it allows."""

import functools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from evoke_dist.api import limits
from evoke_dist.api.history import ToolChoice
from evoke_dist.api.requests import Question
from evoke_dist.errors import InputError
from evoke_dist.model.replies import CALL_TAG, THINK, THINK_END
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.tools import CallFormat, call_format

_CACHED_GRAMMARS, _CACHED_SCHEMAS = 16, 1024
# With a free choice of white space, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = '{"type": "object"}'
_ANY_TEXT = r"/(.|\n)*/"
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "additionalProperties")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")


class GrammarCompiler:
    """Thread-safe. Compiling takes milliseconds or more, so it must run on a worker."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self.tokenizer = LLTokenizer(tokenizer.to_str(), vocabulary, sorted(end_tokens) or None)
        added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        self._special = {text: id for text, id in added.items() if self.tokenizer.is_special_token(id)}
        self._any_special = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len)[::-1])) or '(?!)'})")
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def matcher(
        self, question: Question, template: ChatTemplate | None, tools: str | None, choice: ToolChoice
    ) -> LLMatcher:
        """`template` is None for a raw prompt. The reply may be a call of the tools, or else the question's format."""
        rules, options = [f"TEXT: {_ANY_TEXT}"], list[str]()
        if question.schema is not None:
            options.append(_json_rule(question.schema, True, "the schema"))
        elif question.regex is not None:
            rules.append(f"answer: /{_lark_regex(question.regex)}/")
            options.append("answer")
        if template and tools:
            form = call_format(template)
            rules += self._call_rules(form, json.loads(tools), choice)
            if choice.required or options:
                options = [f"{self._literal(form.opening)} calls", *([] if choice.required else options)]
            else:
                options = self._text_or_calls(form, rules)
        rules.append(f"start: {self._reasoning(template, rules)} ({' | '.join(options)})")
        return self._compiled("\n".join(rules)).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        if (matcher := LLMatcher(self.tokenizer, grammar, log_level=0)).is_error():
            raise InputError(f"the reply's format cannot be enforced: {_reason(matcher.get_error())}")
        return matcher

    def _call_rules(self, form: CallFormat, tools: list[Any], choice: ToolChoice) -> list[str]:
        """A model that calls by its own choice, in its own format, is held only to the schemas that are strict."""
        calls = []
        for function in (tool["function"] for tool in tools):
            if choice.name in (None, name := function["name"]):
                schema = json.dumps({"type": "object"} | function.get("parameters", {"properties": {}}))
                is_free = form.is_native and not choice.required and name not in choice.strict
                arguments = _json_rule(_ANY_OBJECT if is_free else schema, name in choice.strict, f"the tool {name!r}")
                calls.append(f"{self._literal(name + form.middle)} {arguments}")
        limits.check_bytes("the tools' grammar", sum(map(len, calls)), limits.GRAMMAR_BYTES)
        # A model that was not trained on the format would go on repeating its first call.
        is_parallel = choice.parallel and form.between and form.is_native and not choice.name
        more = f"({self._literal(form.between or '')} call)*" if is_parallel else ""
        return [f"call: {' | '.join(calls)}", f"calls: call {more} {self._literal(form.ending)}"]

    def _text_or_calls(self, form: CallFormat, rules: list[str]) -> list[str]:
        """The reply is free until it begins a call."""
        if self._any_special.match(form.opening):  # no text matches a special token
            return ["TEXT?", f"TEXT? {self._literal(form.opening)} calls"]
        if form.opening.startswith(CALL_TAG):
            rules.append(f"tagged[lazy]: TEXT {json.dumps(CALL_TAG)}")
            return ["TEXT?", f"tagged {self._literal(form.opening.removeprefix(CALL_TAG))} calls"]
        rules.append(f"NO_CALL: TEXT & ~({json.dumps(form.opening)} TEXT)")
        return ["NO_CALL?", f"{self._literal(form.opening)} calls"]

    def _reasoning(self, template: ChatTemplate | None, rules: list[str]) -> str:
        """The format applies only after the model's reasoning."""
        if not template or not (template.opens_reasoning or template.may_reason):
            return ""
        is_token = THINK_END in self._special
        rules.append(f"thought: TEXT? {self._literal(THINK_END)}" if is_token else f'thought[lazy]: TEXT "{THINK_END}"')
        thought = r"thought /\n{1,2}/?"
        return thought if template.opens_reasoning else f"({self._literal(THINK)} {thought})?"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._any_special.split(text))
        return " ".join(f"<[{self._special[it]}]>" if it in self._special else _quoted(it) for it in pieces)


@functools.lru_cache(_CACHED_SCHEMAS)
def _json_rule(schema: str, is_strict: bool, what: str) -> str:
    """Of a schema that is not strict, whatever cannot be enforced is left to the model."""
    options = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    rule = f"%json {json.dumps(_closed(json.loads(schema)) | {'x-guidance': options})}"
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if failed and is_strict:
        raise InputError(f"{what} cannot be enforced: {_reason(messages[0])}")
    return _json_rule(_ANY_OBJECT, True, what) if failed else rule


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


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _lark_regex(pattern: str) -> str:
    """Lark writes a regex between slashes, on one line."""
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
    return re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern, flags=re.DOTALL)


def _reason(error: str) -> str:
    """llguidance's message, without its position in the grammar and its listing of it."""
    return re.sub(r"at \d+\(\d+\): |\s+\d* \|.*", "", " ".join(error.split()))[:300]
