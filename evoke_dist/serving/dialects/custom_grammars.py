"""Turns a custom tool's grammar into a pattern for its input, which the model writes as a string in JSON."""

import json
import re

_MAX_DEPTH = 40
_MAX_GRAMMAR_CHARACTERS = 64_000
_MAX_WRITTEN_CHARACTERS = 500_000  # rules that each use the next one twice would double it at every step
_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*"i?|//[^\n]*|#[^\n]*|/(?:\\.|[^/\\])+/[imsux]*|->|\.\.|\{\d*,?\d*\}|%?\w[\w.-]*\w|\w|\S|\n'
)
_COMMON = {  # what `%import common.NAME` gives
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": r"[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?",
    "NUMBER": r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?",
    "SIGNED_NUMBER": r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_OPERATORS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|", "?": "?", "*": "*", "+": "+"}


class _NotRegular(Exception):
    pass


def input_pattern(syntax: str, definition: str) -> str | None:
    """Returns None for a grammar that no regex can stand for, such as one whose rules refer to themselves."""
    if syntax == "regex":
        return f"^(?:{_unanchored(definition)})$"
    if syntax != "lark" or len(definition) > _MAX_GRAMMAR_CHARACTERS:
        return None
    try:
        return f"^{_Lark(definition).pattern('start', 0)}$"
    except (_NotRegular, ValueError):
        return None


class _Lark:
    """Writes each rule out in the rules that use it."""

    def __init__(self, definition: str) -> None:
        self._rules: dict[str, list[str]] = {}
        self._patterns: dict[str, str] = {}
        self._characters = 0
        for tokens in _statements(definition):
            self._define(tokens)

    def _define(self, tokens: list[str]) -> None:
        if tokens[0] == "%import":
            names = [token.removeprefix("common.") for token in tokens[1:]]
            self._patterns |= {name: f"(?:{_COMMON[name]})" for name in names if name in _COMMON}
        elif tokens[1:2] == [":"]:
            self._rules[tokens[0]] = tokens[2:]
        else:
            raise _NotRegular

    def pattern(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            if name not in self._rules or depth > _MAX_DEPTH:
                raise _NotRegular
            self._patterns[name] = f"(?:{self._expansion(self._rules.pop(name), depth)})"
        self._characters += len(self._patterns[name])
        if self._characters > _MAX_WRITTEN_CHARACTERS:
            raise _NotRegular
        return self._patterns[name]

    def _expansion(self, tokens: list[str], depth: int) -> str:
        pieces: list[str] = []
        left = iter(tokens)
        for token in left:
            if token == "->":  # it only names an alternative
                next(left, None)
            elif token == ".." and pieces:
                first = pieces.pop().removeprefix("(?:").removesuffix(")")
                pieces.append(f"[{first}-{_escaped(json.loads(next(left, '')))}]")
            else:
                pieces.append(self._atom(token, depth))
        return "".join(pieces)

    def _atom(self, token: str, depth: int) -> str:
        if token in _OPERATORS:
            return _OPERATORS[token]
        if token.startswith("{") and len(token) > 2:
            return token.replace("{,", "{0,")
        if token.startswith('"'):
            flags = "i" if token.endswith("i") else ""
            return f"(?{flags}:{_escaped(json.loads(token.removesuffix('i'), strict=False))})"
        if token.startswith("/") and len(token) > 1:
            source, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{_unanchored(source)})"
        return self.pattern(token, depth + 1)


def _statements(definition: str) -> list[list[str]]:
    """A line that begins with `|` continues the one before it."""
    lines: list[list[str]] = [[]]
    for token in _TOKEN.findall(definition):
        if token == "\n":
            lines.append([])
        elif not token.startswith(("//", "#")) and (lines[-1] or token not in ("?", "!")):
            lines[-1].append(token)
    statements: list[list[str]] = []
    for line in filter(None, lines):
        if line[0] == "|" and statements:
            statements[-1] += line
        else:
            statements.append(line)
    return statements


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() or not each.isascii() else f"\\x{ord(each):02x}" for each in text)


def _unanchored(pattern: str) -> str:
    return re.sub(r"^\^|(?<!\\)\$$", "", pattern)
