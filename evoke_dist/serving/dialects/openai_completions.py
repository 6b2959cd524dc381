"""OpenAI's Completions API, for raw prompts."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Sequence

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import StrictInt

from evoke_client.api.calls import Complete
from evoke_client.api.requests import RawPrompt, check_prompts, schema_text, split_prompts
from evoke_client.api.results import CountedReply, Logprob, PromptSize, Token
from evoke_dist.api.internal import Submit
from evoke_dist.serving.dialects.fields import Items, Json
from evoke_dist.serving.dialects.openai_fields import Common, final_usage, head, running_usage
from evoke_dist.serving.running import Defaults, Outputs, generate
from evoke_dist.serving.streams import event_stream


class CompletionBody(Common):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    max_tokens: int = 16
    logprobs: StrictInt | bool | None = None
    echo: bool = False

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def calls(self, request: Request, defaults: Defaults) -> list[Complete]:
        """`n` for each prompt."""
        prompts, schema = split_prompts(self.prompt)[0], self.response_format.wanted
        check_prompts(len(prompts) * self.n)
        found = []
        for text, ids in prompts:
            question = self.question(
                text,
                self.max_tokens + self.only_echoes,
                defaults,
                remember=False,
                logprobs=None if self.logprobs is None or self.logprobs is False else int(self.logprobs),
                tells_tokens=self.counts_continuously,
                schema=None if schema is None else schema_text(schema),
            )
            options = self.options(request, (raw := RawPrompt(ids, self.echo)).route(text), defaults)
            found += [Complete(options, question.variant(index), raw) for index in range(self.n)]
        return found


def routes(submit: Submit, defaults: Defaults, model: str) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions")
    async def complete(body: CompletionBody, request: Request) -> Response:
        calls, start = body.calls(request, defaults), head("cmpl", "text_completion", model)
        outputs = generate(submit, request, calls, body.stream and not body.echo)  # the echo comes with the result
        if body.stream:
            return await event_stream(request, _chunks(body, start, outputs), last="[DONE]")
        ended = {index: output async for index, output in outputs if isinstance(output, CountedReply)}
        replies = [ended[index] for index in range(len(calls))]
        choices = [_whole_choice(body, *each) for each in enumerate(replies)]
        return JSONResponse(start | {"choices": choices} | _usage(body, replies))

    return router


async def _chunks(body: CompletionBody, start: Json, outputs: Outputs) -> AsyncGenerator[Json, None]:
    replies, unsent = dict[int, CountedReply](), defaultdict[int, list[Logprob]](list)
    prompt_tokens, generated_tokens, offsets = Counter[int](), Counter[int](), Counter[int]()
    async with contextlib.aclosing(outputs):
        async for index, output in outputs:
            if isinstance(output, PromptSize):
                prompt_tokens[index] = output.prompt_tokens
            elif isinstance(output, Token):
                generated_tokens[index] += body.ignore_eos or not output.special
                unsent[index] += [output.details] if output.details and not output.special else []
            else:
                tokens, text = unsent.pop(index, None), output if isinstance(output, str) else ""
                choice = {
                    "index": index,
                    "text": text,
                    "logprobs": _logprobs(tokens, offsets[index]),
                    "finish_reason": None,
                }
                offsets[index] += sum(len(token.text) for token in tokens or ())
                if isinstance(output, CountedReply):
                    replies[index], prompt_tokens[index] = output, output.prompt_tokens
                    choice |= (
                        _whole_choice(body, index, output)
                        if body.echo
                        else {"finish_reason": output.reply.finish_reason}
                    )
                usage = running_usage(prompt_tokens[index], generated_tokens[index])
                yield start | {"choices": [choice]} | ({"usage": usage} if body.counts_continuously else {})
    if body.stream_options.include_usage:
        yield start | {"choices": []} | _usage(body, [replies[index] for index in range(len(replies))])


def _whole_choice(body: CompletionBody, index: int, counted: CountedReply) -> Json:
    reply = counted.reply
    text, tokens = ("", []) if body.only_echoes else (reply.text, reply.logprobs or [])
    return {
        "index": index,
        "text": (counted.echo or "") + text,
        "logprobs": None if reply.logprobs is None else _logprobs([*(reply.prompt_logprobs or ()), *tokens], 0),
        "finish_reason": "length" if body.only_echoes else reply.finish_reason,
    }


def _usage(body: CompletionBody, replies: Sequence[CountedReply]) -> Json:
    found = final_usage(replies, body.n)
    if body.only_echoes:
        found["usage"] |= running_usage(found["usage"]["prompt_tokens"], 0)
    return found


def _logprobs(tokens: Sequence[Logprob] | None, offset: int) -> Json | None:
    """Each token is among its own alternatives. Of those with the same text, the likeliest stays."""

    def alternatives(token: Logprob) -> dict[str, float | None]:
        found = dict[str, float | None]()
        for each in (*token.top, token):
            found.setdefault(each.text, each.logprob)
        return found

    if tokens is None:
        return None
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [None if token.logprob is None else alternatives(token) for token in tokens],
        "text_offset": list(itertools.accumulate((len(token.text) for token in tokens), initial=offset))[:-1],
    }
