"""Calls, results and errors as JSON. The dataclasses' annotations are the only schema. docs/http.md has the routes."""

import base64
import binascii
import dataclasses
import functools
import json
import types
from collections.abc import Mapping
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from evoke_client import errors
from evoke_client.api.calls import Call
from evoke_client.errors import EvokeError, InputError

PATH = "/v1/calls"
REQUEST_ID = "idempotency-key"  # the header

_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, EvokeError)}


def encode(value: Any) -> Any:
    """Fields that have their default are left out, so an older server takes a call that uses nothing new."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(given) for field, given in fields if given != field.default}
    if isinstance(value, Mapping):
        return {name: encode(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [encode(each) for each in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value


def as_body(value: Any) -> bytes:
    """A lone surrogate becomes JSON's own escape for it."""
    try:
        return json.dumps(encode(value), ensure_ascii=False).encode(errors="backslashreplace")
    except TypeError as error:
        raise InputError(f"an argument has the wrong type: {error}") from None


def decode(kind: Any, value: Any, place: str, is_strict: bool = False) -> Any:
    """Builds a `kind` from JSON. Unless `is_strict`, it ignores unknown fields, which a newer server may send."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, Union):  # only ever `X | None`
        return None if value is None else decode(arguments[0], value, place, is_strict)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, place, is_strict)
    if origin is dict and isinstance(value, dict):
        return {name: decode(arguments[1], each, place, is_strict) for name, each in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        is_uniform = origin is list or arguments[-1] is Ellipsis
        kinds = arguments[:1] * len(value) if is_uniform else arguments
        if len(kinds) == len(value):
            return origin(decode(*pair, place, is_strict) for pair in zip(kinds, value, strict=True))
    if kind is bytes and isinstance(value, str):
        try:
            return base64.b64decode(value, validate=True)
        except (binascii.Error, ValueError):
            raise InputError(f"{place} is not valid base64") from None
    if origin is Literal and isinstance(value, str):
        return value
    if kind in (str, int, float, bool, types.NoneType) and type(value) in (kind, int if kind is float else kind):
        return value
    raise InputError(f"{place} must be of type {getattr(kind, '__name__', kind)}, not {value!r:.60}")


def result_type(call: Call[Any]) -> Any:
    (base,) = type(call).__orig_bases__  # type: ignore[attr-defined]
    return get_args(base)[0]


def encode_error(error: EvokeError) -> dict[str, Any]:
    name = next(kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values())
    return {"error": {"type": name, "message": str(error)}}


def decode_error(fields: dict[str, Any]) -> EvokeError:
    return _ERRORS.get(fields["type"], EvokeError)(fields["message"])


def _decode_fields(kind: Any, given: dict[str, Any], place: str, is_strict: bool) -> Any:
    known = _field_types(kind)
    if is_strict and given.keys() - known:
        raise InputError(f"{place} has the field {min(given.keys() - known)!r:.60}, which this server does not know")
    for field in dataclasses.fields(kind):
        if field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{place} lacks the field {field.name!r}")
    values = {name: decode(known[name], given[name], f"{place}.{name}", is_strict) for name in given.keys() & known}
    return kind(**values)


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
