"""Structured output: whether answers obey random JSON schemas, and what the grammar costs in decoding rate."""

import json
import random
from typing import Any

import jsonschema

from evoke_client.api.results import Progress, Reply
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting

Json = dict[str, Any]

_MAX_TOKENS = 160
_SUBJECTS = ("a ship", "a cake", "a town", "a novel", "an employee", "a bug report", "a football match", "an order")
_FIELDS = ("name", "title", "year", "price", "tags", "owner", "status", "notes", "size", "parts", "active", "rating")
_LEAVES: tuple[Json, ...] = (
    {"type": "string"},
    {"type": "string", "minLength": 3, "maxLength": 24},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "email"},
    {"type": "integer"},
    {"type": "integer", "minimum": 1900, "maximum": 2030},
    {"type": "integer", "multipleOf": 5},
    {"type": "number"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 5},
    {"type": "boolean"},
    {"type": ["string", "null"]},
    {"enum": ["low", "medium", "high", 0, None]},
    {"const": "v1"},
    {"type": "object"},
    {"$ref": "#/$defs/node"},
)
_NODE = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#/$defs/node"}}},
    "required": ["label"],
}


def run(model: str, count: int, seed: int, show: ShowProgress) -> Report:
    """Each answer is followed by free text of the same length, from the same prompt."""
    rng = random.Random(seed)
    shaped: list[Reply] = []
    free: list[Reply] = []
    valid = 0
    with fresh_service(model) as client:
        report, session = Report(f"Answers to {count} random schemas ({setting(client)})"), client.session("schemas")
        for number in range(count):
            show(Progress("Answering", number, count))
            schema = random_schema(rng)
            question = f"Describe {rng.choice(_SUBJECTS)} in JSON, with the fields {', '.join(schema['properties'])}."
            shaped.append(session.ask(question, _MAX_TOKENS, False, schema=schema))
            free.append(session.ask(question, shaped[-1].stats.generated_tokens, False, ignore_eos=True))
            valid += shaped[-1].finish_reason == "stop" and is_valid(shaped[-1].text, schema)
    rates = [
        sum(each.stats.generated_tokens - 1 for each in replies) / sum(each.stats.decode_seconds for each in replies)
        for replies in (shaped, free)
    ]
    cut = sum(reply.finish_reason == "length" for reply in shaped)
    row = {"valid": valid, f"cut at the limit of {_MAX_TOKENS} tokens": cut}
    report.rows = [row | {"tokens a second": round(rates[0], 1), "in free text": round(rates[1], 1)}]
    report.bars = [
        Bar("of the answers that ended, the share that is valid", valid / max(count - cut, 1), 1),
        Bar("rate / that of free text", rates[0] / rates[1], 0.85),
    ]
    return report


def is_valid(text: str, schema: Json) -> bool:
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        return bool(validator.is_valid(json.loads(text)))
    except ValueError:
        return False


def random_schema(rng: random.Random) -> Json:
    return _object(rng, depth=2) | {"$defs": {"node": _NODE}}


def _object(rng: random.Random, depth: int) -> Json:
    properties = {name: _value(rng, depth - 1) for name in rng.sample(_FIELDS, rng.randint(1, 2 + depth))}
    required = [name for name in properties if rng.random() < 0.8]
    closed = {"additionalProperties": False} if rng.random() < 0.5 else {}
    return {"type": "object", "properties": properties, "required": required} | closed


def _value(rng: random.Random, depth: int) -> Json:
    kind = rng.choice(("leaf", "leaf", "leaf", "array", "object", "union")) if depth >= 0 else "leaf"
    if kind == "array":
        bounds = rng.choice(({}, {"minItems": 1}, {"minItems": 2, "maxItems": 3}))
        return {"type": "array", "items": _value(rng, depth - 1)} | bounds
    if kind == "union":
        return {"anyOf": [_value(rng, -1), _value(rng, depth - 1)]}
    return _object(rng, depth) if kind == "object" else rng.choice(_LEAVES)
