"""Turns a JSON schema, a regex or a choice of tools into a grammar. llguidance computes the tokens that it allows."""

import copy
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from evoke_client.api import limits
from evoke_client.api.requests import Question
from evoke_client.errors import InputError
from evoke_dist.api.history import ToolChoice
from evoke_dist.model.grammar_rules import ANY_OBJECT, ANY_TEXT, Format, Kind, check_matcher, rule_name
from evoke_dist.model.markups import Markup
from evoke_dist.model.member_rules import MemberRules
from evoke_dist.model.replies import CALL_TAG, THINK, THINK_END
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.tools import CallFormat, call_format

_CACHED_GRAMMARS = 16


class Draft(NamedTuple):
    """A grammar without the rules for the caller's formats, which are not safe to compile yet."""

    text: str
    formats: tuple[Format, ...]


class GrammarCompiler:
    """Thread-safe. Drafting and compiling take milliseconds or more, so they must run on a worker."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self.tokenizer = LLTokenizer(tokenizer.to_str(), vocabulary, sorted(end_tokens) or None)
        added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        self._special = {text: id for text, id in added.items() if self.tokenizer.is_special_token(id)}
        self._any_special = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len)[::-1])) or '(?!)'})")
        self._compiled = OrderedDict[Draft, LLMatcher | InputError]()  # the least recently used first
        self._lock = threading.Lock()

    def draft(self, question: Question, template: ChatTemplate | None, tools: str | None, choice: ToolChoice) -> Draft:
        """`template` is None for a raw prompt. The reply may be a call of the tools, or else the question's format."""
        rules, options = [f"TEXT: /{ANY_TEXT}/"], list[str]()
        formats: list[Format] = []
        if question.schema is not None:
            options.append(_refer_to(Format("strict schema", question.schema, "the schema"), formats))
        elif question.regex is not None:
            options.append(_refer_to(Format("regex", question.regex, "the regex"), formats))
        markup = template.markup if template else None
        answer_opening = self._literal(markup.answer_opening) if markup else ""
        options = [f"{answer_opening} {option}".lstrip() for option in options]
        if template and tools:
            form = call_format(template)
            rules += self._call_rules(form, json.loads(tools), choice, formats)
            if choice.required or options:
                options = [f"{self._literal(form.opening)} calls", *([] if choice.required else options)]
            else:
                options = self._text_or_calls(form, markup, rules)
        rules.append(f"start: {self._reasoning(template, rules)} ({' | '.join(options)})")
        return Draft("\n".join(rules), tuple(formats))

    def known(self, draft: Draft) -> LLMatcher | None:
        """What `compile` has returned for it lately. Raises if it was refused."""
        with self._lock:
            found = self._compiled.get(draft)
            if found is not None:
                self._compiled.move_to_end(draft)
        if isinstance(found, InputError):
            raise copy.copy(found)
        return found

    def compile(self, draft: Draft, tried_rules: str) -> LLMatcher:
        """The matcher is shared, so a reply must use a copy."""
        matcher = LLMatcher(self.tokenizer, f"{draft.text}\n{tried_rules}", log_level=0)
        check_matcher(matcher)
        self.remember(draft, matcher)
        return matcher

    def remember(self, draft: Draft, outcome: LLMatcher | InputError) -> None:
        with self._lock:
            self._compiled[draft] = outcome
            if len(self._compiled) > _CACHED_GRAMMARS:
                self._compiled.popitem(last=False)

    def _call_rules(self, form: CallFormat, tools: list[Any], choice: ToolChoice, formats: list[Format]) -> list[str]:
        """A model that calls by its own choice, in its own format, is held only to the schemas that are strict."""
        calls = []
        size_bytes = 0
        members = form.members and MemberRules(form.members, self._literal, lambda each: _refer_to(each, formats))
        enforced = dict(choice.schemas)
        for function in (tool["function"] for tool in tools):
            if choice.name in (None, name := function["name"]):
                schema = json.dumps({"type": "object"} | function.get("parameters", {"properties": {}}))
                schema = enforced.get(name, schema)
                is_free = form.is_native and not choice.required and name not in choice.strict
                kind: Kind = "strict schema" if name in choice.strict else "schema"
                arguments = Format(kind, ANY_OBJECT if is_free else schema, f"the tool {name!r}")
                rule = members.arguments(arguments) if members else _refer_to(arguments, formats)
                calls.append(f"{self._literal(name + form.middle)} {rule}")
                size_bytes += len(name) + len(arguments.text)
        limits.check_bytes("the tools' grammar", size_bytes, limits.GRAMMAR_BYTES)
        # A model that was not trained on the format would go on repeating its first call.
        is_parallel = choice.parallel and form.between and form.is_native and not choice.name
        more = f"({self._literal(form.between or '')} call)*" if is_parallel else ""
        rules = [f"call: {' | '.join(calls)}", f"calls: call {more} {self._literal(form.ending)}"]
        return rules + (members.rules if members else [])

    def _text_or_calls(self, form: CallFormat, markup: Markup | None, rules: list[str]) -> list[str]:
        """The reply is free until it begins a call."""
        if markup and markup.answer_opening:
            return [f"{self._literal(markup.answer_opening)} TEXT?", f"{self._literal(form.opening)} calls"]
        if self._any_special.match(form.opening):  # no text matches a special token
            return ["TEXT?", f"TEXT? {self._literal(form.opening)} calls"]
        tag = markup.call_tags[0] if markup and markup.call_tags and form.is_native else CALL_TAG
        if form.opening.startswith(tag):
            rules.append(f"tagged[lazy]: TEXT {_quoted(tag)}")
            return ["TEXT?", f"tagged {self._literal(form.opening.removeprefix(tag))} calls"]
        rules.append(f"NO_CALL: TEXT & ~({json.dumps(form.opening)} TEXT)")
        return ["NO_CALL?", f"{self._literal(form.opening)} calls"]

    def _reasoning(self, template: ChatTemplate | None, rules: list[str]) -> str:
        """The format applies only after the model's reasoning."""
        if not template or not (template.opens_reasoning or template.may_reason):
            return ""
        markup = template.markup
        opening, closing = markup.thought if markup else (THINK, THINK_END)
        is_token = closing in self._special
        rules.append(
            f"thought: TEXT? {self._literal(closing)}" if is_token else f"thought[lazy]: TEXT {_quoted(closing)}"
        )
        thought = (
            rf"thought {self._literal(markup.after_thought)}"
            if markup and markup.after_thought
            else r"thought /\n{1,2}/?"
        )
        return thought if template.opens_reasoning else f"({self._literal(opening)} {thought})?"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._any_special.split(text))
        return " ".join(f"<[{self._special[it]}]>" if it in self._special else _quoted(it) for it in pieces)


def _refer_to(format: Format, formats: list[Format]) -> str:
    """Adds the format, and returns the name that its rule will have."""
    formats.append(format)
    return rule_name(len(formats) - 1)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
