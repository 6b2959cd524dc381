"""Fields that all request bodies share. Unsupported fields are rejected, unless they have their default value."""

import secrets
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from evoke_dist.api.requests import Question, SessionOptions
from evoke_dist.serving.backend import Defaults

_MAX_FIELDS = 100

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # unsupported fields, with the values that are accepted
    harmless: ClassVar[tuple[str, ...]] = ()  # fields that never affect a reply, and are ignored

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:  # each would get an error of its own
            raise ValueError("it has far more fields than any request does")
        for name in given.keys() & cls.neutral:
            if given[name] is not None and given[name] not in cls.neutral[name]:
                raise ValueError(f"{name} = {str(given[name])[:60]} is not supported: leave it out")
        ignored = {*cls.neutral, *cls.harmless}
        return {name: value for name, value in given.items() if value is not None and name not in ignored}


class Sampling(Strict):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Items[str] = []
    ignore_eos: bool = False
    budget: int | None = None
    policy: str | None = None
    codec: str | None = None

    def question(self, text: str, max_tokens: int, **others: Any) -> Question:
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        seed = secrets.randbits(63) if self.seed is None else self.seed  # so that a retry samples the same reply
        sampling: dict[str, Any] = {"temperature": self.temperature, "top_p": self.top_p, "seed": seed, "stop": stops}
        return Question(text, max_tokens, ignore_eos=self.ignore_eos, **sampling | others)

    def options(self, request: Request, name: str, defaults: Defaults) -> SessionOptions:
        return defaults.options(request.state.caller.tenant, name, self.budget, self.policy, self.codec)

    def raw_options(self, request: Request, prompt: str, defaults: Defaults) -> SessionOptions:
        """Prompts that begin alike go to the same engine."""
        return self.options(request, f"prompt {hash(prompt[:256])}", defaults)
