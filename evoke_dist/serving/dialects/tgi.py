"""The routes of Hugging Face's Text Generation Inference."""

import contextlib
import importlib.metadata
import statistics
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Field

from evoke_client.api import limits
from evoke_client.api.calls import Complete
from evoke_client.api.requests import Question, RawPrompt, check_text, schema_text
from evoke_client.api.results import CountedReply, EngineInfo, Logprob, Token
from evoke_client.errors import InputError
from evoke_dist.api.internal import Submit, Tokenize
from evoke_dist.serving.dialects.fields import Body, Json, Sampling
from evoke_dist.serving.running import Defaults, Outputs, generate
from evoke_dist.serving.streams import event_stream


class Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: Json | str

    def as_fields(self) -> Json:
        if self.type == "regex":
            return {"regex": self.value}
        is_named = self.type == "json_schema" and isinstance(self.value, dict) and "schema" in self.value
        return {
            "schema": schema_text(self.value["schema"] if is_named and isinstance(self.value, dict) else self.value)
        }


class Parameters(Sampling):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"watermark": (False,), "truncate": (), "adapter_id": ()}
    model_config = ConfigDict(extra="forbid")
    max_new_tokens: int = 100
    do_sample: bool = False
    best_of: int = Field(default=1, ge=1, le=limits.CHOICES)
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    return_full_text: bool = False
    grammar: Grammar | None = None

    @property
    def samples(self) -> bool:
        """As in TGI, any setting that shapes the distribution turns sampling on."""
        is_cut = self.top_p < 1 or self.typical_p < 1 or self.top_k > 0 or self.min_p > 0
        return self.do_sample or self.temperature not in (0, 1) or is_cut

    @property
    def has_details(self) -> bool:
        return self.details or self.decoder_input_details


class Generate(Body):
    harmless = ("model",)
    model_config = ConfigDict(extra="forbid")
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False

    def question(self, streamed: bool) -> Question:
        given = self.parameters
        if streamed and (given.best_of > 1 or given.decoder_input_details):
            raise InputError("best_of and decoder_input_details cannot be streamed")
        if given.best_of > 1 and not given.samples:
            raise InputError("best_of needs sampling: set do_sample")
        return given.question(
            self.inputs,
            given.max_new_tokens,
            Defaults(),  # TGI has its own rule for when to sample
            remember=False,
            temperature=(given.temperature or 1.0) if given.samples else 0.0,
            tells_tokens=streamed or given.has_details or given.best_of > 1,
            logprobs=given.top_n_tokens if given.top_n_tokens or given.decoder_input_details else None,
            **given.grammar.as_fields() if given.grammar else {},
        )


def routes(submit: Submit, defaults: Defaults, engine: EngineInfo) -> APIRouter:
    router = APIRouter()

    def start(body: Generate, request: Request, streamed: bool) -> tuple[list[Complete], Outputs]:
        given, question = body.parameters, body.question(streamed)
        options = given.options(
            request, (raw := RawPrompt(echo=given.decoder_input_details)).route(body.inputs), defaults
        )
        calls = [Complete(options, question.variant(index), raw) for index in range(given.best_of)]
        return calls, generate(submit, request, calls, question.tells_tokens)

    async def whole(body: Generate, request: Request) -> Json:
        (calls, outputs), tokens, replies = start(body, request, False), defaultdict[int, list[Token]](list), {}
        async for index, output in outputs:
            if isinstance(output, Token):
                tokens[index].append(output)
            elif isinstance(output, CountedReply):
                replies[index] = output
        order = sorted(replies, key=lambda at: -statistics.mean([token.logprob for token in tokens[at]] or [0]))
        if not body.parameters.has_details:
            return _generated(body, replies[order[0]])
        best, *others = (_sequence(body, calls[at].question, replies[at], tokens[at]) for at in order)
        text = {"generated_text": best.pop("generated_text")}
        return text | {"details": best | ({"best_of_sequences": others} if others else {})}

    @router.post("/generate_stream")
    async def generate_stream(body: Generate, request: Request) -> Response:
        calls, outputs = start(body, request, True)
        return await event_stream(request, _events(body, calls[0].question, outputs))

    @router.post("/generate")
    async def generate_whole(body: Generate, request: Request) -> Response:
        return JSONResponse(await whole(body, request))

    @router.post("/")
    async def either(body: Generate, request: Request) -> Response:
        return await generate_stream(body, request) if body.stream else JSONResponse([await whole(body, request)])

    @router.post("/tokenize")
    def tokenize(body: Generate, request: Request) -> list[Json]:
        check_text(body.inputs, "inputs", limits.TOKENIZED_BYTES)
        found = submit(Tokenize(body.parameters.options(request, "tokenize", defaults), body.inputs)).result()
        return [
            {"id": id, "text": body.inputs[start:stop], "start": start, "stop": stop, "special": special}
            for id, start, stop, special in found
        ]

    @router.get("/info")
    def info() -> Json:
        return {
            "model_id": engine.model,
            "model_dtype": engine.dtype,
            "model_device_type": engine.device,
            **dict.fromkeys(("model_sha", "sha", "docker_label", "max_batch_size")),
            **dict.fromkeys(("max_input_tokens", "max_input_length", "max_total_tokens"), limits.SESSION_TOKENS),
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": limits.QUEUED_REQUESTS,
            "max_best_of": limits.CHOICES,
            "max_stop_sequences": limits.STOP_STRINGS,
            "max_client_batch_size": limits.PROMPTS,
            "max_batch_total_tokens": engine.hot_capacity_tokens,
            # These tune TGI's own router. Its client requires them.
            "waiting_served_ratio": 0.0,
            "max_waiting_tokens": 0,
            "validation_workers": 1,
            "router": "evoke",
            "version": importlib.metadata.version("evoke-dist"),
        }

    return router


async def _events(body: Generate, question: Question, outputs: Outputs) -> AsyncGenerator[Json, None]:
    """One event for each token. The last also has the whole text, so each is held back until the next."""
    tokens = list[Token]()

    def event() -> Json:
        top = {"top_tokens": _alternatives(tokens[-1])} if question.logprobs else {}
        return {"index": len(tokens), "token": _token(tokens[-1]), "generated_text": None, "details": None} | top

    async with contextlib.aclosing(outputs):
        async for _, output in outputs:
            if isinstance(output, Token):
                if tokens:
                    yield event()
                tokens.append(output)
            elif isinstance(output, CountedReply):
                last = event() | _generated(body, output)
                last["token"]["text"] += output.text[sum(len(token.text) for token in tokens) :]
                yield last | {"details": _details(body, question, output, tokens) if body.parameters.details else None}


def _generated(body: Generate, counted: CountedReply) -> Json:
    return {"generated_text": body.inputs * body.parameters.return_full_text + counted.text}


def _sequence(body: Generate, question: Question, counted: CountedReply, tokens: list[Token]) -> Json:
    listed: Json = {
        "prefill": list(map(_token, counted.reply.prompt_logprobs or ())),
        "tokens": list(map(_token, tokens)),
    }
    listed |= {"top_tokens": list(map(_alternatives, tokens))} if question.logprobs else {}
    return _generated(body, counted) | _details(body, question, counted, tokens) | listed


def _details(body: Generate, question: Question, counted: CountedReply, tokens: list[Token]) -> Json:
    stop = "stop_sequence" if counted.reply.stop_string else "eos_token"
    return {
        "finish_reason": "length" if counted.reply.finish_reason == "length" else stop,
        "generated_tokens": len(tokens),
        "input_length": counted.prompt_tokens,
        "seed": question.seed if body.parameters.samples else None,
    }


def _alternatives(token: Token) -> list[Json]:
    return list(map(_token, token.details.top if token.details else ()))


def _token(token: Token | Logprob) -> Json:
    special = isinstance(token, Token) and token.special
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": special}
