"""Fields that the dialects' request bodies share."""

import functools
import logging
import secrets
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from evoke_client.api.requests import SAMPLING, Question, SessionOptions, schema_text
from evoke_client.api.results import CountedReply
from evoke_dist.serving.chat import ChatRequest
from evoke_dist.serving.history import Offer, build_history, owner_of
from evoke_dist.serving.parts import Sent
from evoke_dist.serving.running import Defaults

Json = dict[str, Any]
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]

ANY_OBJECT = {"type": "object"}
_MAX_FIELDS = 100
_log = logging.getLogger(__name__)


class Body(BaseModel):
    """A field that would change the reply, but is not supported, is rejected. An unknown one is only logged."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # unsupported fields, with the values that are accepted
    harmless: ClassVar[tuple[str, ...]] = ()  # fields that never affect a reply, and are ignored in silence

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
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name in given.keys() - ignored - known if cls.model_config["extra"] == "ignore" else ():
            warn_once(f"the field {name!r:.80}")
        return {name: value for name, value in given.items() if value is not None and name not in ignored}


@functools.lru_cache(256)
def warn_once(what: str) -> None:
    _log.warning("%s of a request is not known, and is ignored", what)


if TYPE_CHECKING:

    class _SamplingOptions(Body):
        def __getattr__(self, name: str) -> Any: ...

else:
    _SamplingOptions = create_model(
        "_SamplingOptions", __base__=Body, **{name: (option.kind, option.default) for name, option in SAMPLING.items()}
    )


class Sampling(_SamplingOptions):
    logit_bias: dict[int, float] = Field(default_factory=dict)
    stop: str | Items[str] = Field(default_factory=list)
    budget: int | None = None
    policy: str | None = None
    codec: str | None = None
    return_prompt: bool = False

    def question(self, text: str, max_tokens: int, defaults: Defaults, **others: Any) -> Question:
        given = {name: getattr(self, name) for name in SAMPLING}
        given |= {name: value for name, value in defaults.sampling.items() if name not in self.model_fields_set}
        given["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        if given["seed"] is None:  # chosen here, so that a retry samples the same
            given["seed"] = secrets.randbits(63)
        given["logit_bias"] = tuple(self.logit_bias.items())
        given["echo"] = self.return_prompt
        return Question(text, max_tokens, **given | others)

    def options(self, request: Request, name: str, defaults: Defaults) -> SessionOptions:
        return defaults.options(request.state.caller.tenant, name, self.budget, self.policy, self.codec)


class Chatting(Sampling):
    """What all three chat dialects take."""

    stream: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)
    scope: str = "recall"
    sources: Items[str] | None = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None  # OpenAI's newer name for `user`

    def chat_request(
        self,
        request: Request,
        defaults: Defaults,
        messages: tuple[str, Iterable[Sent]],
        offer: Offer,
        max_tokens: int | None,
        schema: Json | None,
        thinks: bool | None,
        user: object,
        **others: Any,
    ) -> ChatRequest:
        """`messages` begins with the name of their field. It blocks if they have files."""
        variables = ({} if thinks is None else {"enable_thinking": thinks}) | self.chat_template_kwargs
        owner = owner_of(self.safety_identifier if user is None else user, self.prompt_cache_key)
        history, reply_start = build_history(messages[1], messages[0], offer, variables, owner)
        text, sources = history.messages[-1].text, None if self.sources is None else tuple(self.sources)
        others |= {"scope": self.scope, "sources": sources, "reply_start": reply_start}
        others["schema"] = None if schema is None else schema_text(schema)
        max_tokens = defaults.max_tokens if max_tokens is None else max_tokens
        question = self.question(text if text.strip() else "(nothing)", max_tokens, defaults, **others)
        name = request.headers.get("x-evoke-session")
        return ChatRequest(
            self.options(request, name or "unnamed", defaults), bool(name), history, question, self.stream
        )


def evoke_object(counted: CountedReply) -> Json:
    """What EVOKE adds to a response: its session, the reply's stats, and the recalled blocks with their citations."""
    recalled = [vars(block) for block in counted.reply.recalled]
    added = vars(counted.reply.stats) | {"session": counted.session, "recalled": recalled}
    if counted.reply.prompt is not None:
        added["prompt"] = counted.reply.prompt
    return {"evoke": added}


def with_unserved(added: Json, ignored_tools: Sequence[str], unenforced_grammars: Sequence[str] = ()) -> Json:
    """Adds to `evoke_object` the tools that the model was not offered, and those whose grammar it was not held to."""
    for tool in ignored_tools:
        warn_once(f"the built-in tool {tool!r:.80}")
    listed = {"ignored_tools": list(ignored_tools), "unenforced_grammars": list(unenforced_grammars)}
    return added | {"evoke": added["evoke"] | {field: names for field, names in listed.items() if names}}


def session_object(session: str | None) -> Json:
    """The part of `evoke_object` that is known when a stream begins."""
    return {"evoke": {"session": session}}
