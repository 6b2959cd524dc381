"""Turns a tool's schema into rules of a grammar, for a family that does not write arguments as one JSON object."""

import json
from collections.abc import Callable
from typing import Any

from evoke_client.errors import InputError
from evoke_dist.model.call_readers import alternatives, is_quoted
from evoke_dist.model.grammar_rules import Format
from evoke_dist.model.markups import Members

_ACROSS_MEMBERS = {"allOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
_ACROSS_MEMBERS |= {"dependentRequired", "dependentSchemas"}


class MemberRules:
    def __init__(self, members: Members, literal: Callable[[str], str], refer_to: Callable[[Format], str]) -> None:
        """`literal` writes a text for the grammar. `refer_to` gives the name of a JSON schema's rule."""
        self._members = members
        self._literal = literal
        self._refer_to = refer_to
        self.rules: list[str] = []

    def arguments(self, whole: Format) -> str:
        """An expression for the arguments that a schema allows."""
        root = json.loads(whole.text)
        options = list(alternatives(root, root))
        if whole.kind == "strict schema" and (found := {name for each in options for name in each} & _ACROSS_MEMBERS):
            raise InputError(f"{whole.what} cannot be enforced: this model's tool format has no way for {min(found)}")
        return f"({' | '.join(self._object(each, whole, root) for each in options)})"

    def _object(self, schema: dict[str, Any], whole: Format, root: dict[str, Any]) -> str:
        members, separator = self._members, self._literal(self._members.separator)
        listed, required = schema.get("properties"), schema.get("required")
        required = [str(name) for name in required] if isinstance(required, list) else []
        if not isinstance(listed, dict) and not required and schema.get("additionalProperties") is not False:
            value = self._value(schema.get("additionalProperties"), whole, root)
            member = self._rule(rf"{self._literal(members.before)} /[\w.-]+/ {self._literal(members.middle)} {value}")
            return f"({member} ({separator} {member})*)?"
        schemas = dict(listed) if isinstance(listed, dict) else {}
        schemas |= {name: {} for name in required if name not in schemas}
        # From the last member back: all that may come first, and all that may come after an earlier member.
        first = later = '""'
        for name in reversed(sorted(schemas, key=str.lower) if members.is_sorted else list(schemas)):
            head = self._literal(members.before + name + members.middle)
            member = self._rule(f"{head} {self._value(schemas[name], whole, root)} {later}")
            first = member if name in required else self._rule(f"{member} | {first}")
            later = self._rule(f"{separator} {member}" if name in required else f"{separator} {member} | {later}")
        return first

    def _value(self, schema: Any, whole: Format, root: dict[str, Any]) -> str:
        """With the text that ends its member."""
        quote, after = self._members.quote, self._members.after
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        options = list[str]()
        for each in alternatives(schema, root):
            if quote is not None and (isinstance(each.get("enum"), list) or "const" in each):
                for value in each.get("enum", [each.get("const")]):
                    written = quote + value + quote if isinstance(value, str) else json.dumps(value)
                    options.append(self._literal(written + after))
                continue
            is_text = quote is not None and each.get("type") in ("string", None) and not is_quoted(each)
            is_text = is_text and "allOf" not in each
            if is_text:
                options.append(self._text(each, whole))
            if not is_text or (quote and "type" not in each):
                text = json.dumps(definitions | each if "$ref" in json.dumps(each) else each)
                options.append(f"{self._refer_to(whole._replace(text=text))} {self._literal(after)}")
            if quote == "" and each.get("type") == "boolean":  # as some templates write them
                options += [self._literal(f"{value}{after}") for value in (True, False)]
        return f"({' | '.join(options)})"

    def _text(self, schema: dict[str, Any], whole: Format) -> str:
        """A string that is not escaped."""
        quote = self._members.quote or ""
        ending = quote + self._members.after
        bare = whole._replace(text=json.dumps(schema), ending=ending)
        if self._literal(ending).startswith("<["):  # no text matches a special token
            return f"{self._literal(quote)} {self._refer_to(bare._replace(ending=''))} {self._literal(ending)}"
        return f"{self._literal(quote)} {self._refer_to(bare)}"

    def _rule(self, expression: str) -> str:
        name = f"member_{len(self.rules)}"
        self.rules.append(f"{name}: {expression}")
        return name
