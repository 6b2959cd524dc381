"""The routes of Hugging Face's Text Generation Inference."""

import importlib.metadata
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from evoke_dist.api import limits
from evoke_dist.api.requests import check_text
from evoke_dist.api.results import CountedReply, EngineInfo, Token
from evoke_dist.engine.calls import Complete, Tokenize
from evoke_dist.serving.backend import Backend, Defaults, generate, started
from evoke_dist.serving.fields import Sampling, Strict
from evoke_dist.serving.responses import event_stream

Json = dict[str, Any]


class Parameters(Sampling):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("best_of", "repetition_penalty", "typical_p"), (1,)),
        **dict.fromkeys(("frequency_penalty", "top_n_tokens", "watermark", "decoder_input_details"), (0,)),
        **dict.fromkeys(("top_k", "truncate", "grammar", "adapter_id"), ()),
    }
    max_new_tokens: int = 100
    do_sample: bool = False
    details: bool = False
    return_full_text: bool = False

    @property
    def samples(self) -> bool:
        """As in TGI, giving a temperature or top_p turns sampling on."""
        return self.do_sample or self.temperature not in (0, 1) or self.top_p < 1


class Generate(Strict):
    harmless = ("model",)
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False


def routes(backend: Backend, defaults: Defaults, engine: EngineInfo) -> APIRouter:
    router = APIRouter()

    async def events(body: Generate, request: Request, streamed: bool) -> AsyncIterator[Json]:
        """One event for each token. The last also has the whole text, so each is held back until the next."""
        given = body.parameters
        temperature = (given.temperature or 1.0) if given.samples else 0.0
        question = given.question(
            body.inputs,
            given.max_new_tokens,
            remember=False,
            temperature=temperature,
            tells_tokens=streamed or given.details,
        )
        options = given.raw_options(request, body.inputs, defaults)
        outputs = await started(generate(backend, request, Complete(options, question), question.tells_tokens))

        async def converted() -> AsyncIterator[Json]:
            tokens: list[Json] = []
            async for output in outputs:
                if isinstance(output, Token):
                    if tokens:
                        yield {"index": len(tokens), "token": tokens[-1], "generated_text": None, "details": None}
                    tokens.append({name: getattr(output, name) for name in ("id", "text", "logprob", "special")})
                elif isinstance(output, CountedReply):
                    last: Json = {"generated_text": body.inputs * given.return_full_text + output.text}
                    details = (
                        _details(output, tokens, question.seed if given.samples else None) if given.details else None
                    )
                    if streamed:
                        tokens[-1]["text"] += output.text[sum(len(token["text"]) for token in tokens) :]
                        last |= {"index": len(tokens), "token": tokens[-1], "details": details}
                    elif details:
                        last["details"] = details | {"prefill": [], "tokens": tokens}
                    yield last

        return converted()

    async def whole(body: Generate, request: Request) -> Json:
        return [each async for each in await events(body, request, False)][-1]

    @router.post("/generate_stream")
    async def generate_stream(body: Generate, request: Request) -> Response:
        return event_stream(await events(body, request, True), None)

    @router.post("/generate")
    async def generate_whole(body: Generate, request: Request) -> Response:
        return JSONResponse(await whole(body, request))

    @router.post("/")
    async def either(body: Generate, request: Request) -> Response:
        return await generate_stream(body, request) if body.stream else JSONResponse([await whole(body, request)])

    @router.post("/tokenize")
    def tokenize(body: Generate, request: Request) -> list[Json]:
        check_text(body.inputs, "inputs", limits.TOKENIZED_BYTES)
        found = backend.submit(Tokenize(body.parameters.raw_options(request, "", defaults), body.inputs)).result()
        return [
            {"id": id, "text": body.inputs[start:stop], "start": start, "stop": stop, "special": special}
            for id, start, stop, special in found
        ]

    @router.get("/info")
    def info() -> Json:
        described = {"model_id": engine.model, "model_dtype": engine.dtype, "model_device_type": engine.device}
        version = importlib.metadata.version("evoke-dist")
        return described | {
            "model_pipeline_tag": "text-generation",
            "max_best_of": 1,
            "router": "evoke",
            "version": version,
        }

    return router


def _details(answered: CountedReply, tokens: list[Json], seed: int | None) -> Json:
    stop = "eos_token" if tokens[-1]["special"] else "stop_sequence"
    reason = "length" if answered.reply.finish_reason == "length" else stop
    return {
        "finish_reason": reason,
        "generated_tokens": len(tokens),
        "input_length": answered.prompt_tokens,
        "seed": seed,
    }
