"""What OpenAI's Chat Completions and Completions have in common."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from evoke_client.api import limits
from evoke_client.api.results import CountedReply
from evoke_dist.serving.dialects.fields import ANY_OBJECT, Body, Json, Sampling, evoke_object

# vLLM acts on these, so ignoring them would give another reply than the client asked for.
_VLLM_ONLY = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "chat_template")
_VLLM_ONLY_LISTS = ("stop_token_ids", "bad_words", "allowed_token_ids", "functions", "documents")


class JsonSchema(Body):
    harmless = ("name", "description", "strict")
    content: Json = Field(alias="schema", default=ANY_OBJECT)


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()

    @property
    def wanted(self) -> Json | None:
        return None if self.type == "text" else self.json_schema.content


class StreamOptions(Body):
    harmless = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Common(Sampling):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys((*_VLLM_ONLY, "prompt_logprobs", "truncate_prompt_tokens", "audio"), ()),
        **dict.fromkeys(_VLLM_ONLY_LISTS, ([],)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        "best_of": (1,),
        "suffix": ("",),
        "modalities": (["text"],),
        "skip_special_tokens": (True,),
        "cache_salt": (),
    }
    harmless = ("model", "metadata", "store", "service_tier")
    user: Any = None  # only a label, so no value is refused
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def counts_continuously(self) -> bool:
        return self.stream and self.stream_options.include_usage and self.stream_options.continuous_usage_stats


def head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def running_usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def final_usage(replies: Sequence[CountedReply], choices: int) -> Json:
    """`replies` has `choices` for each prompt. A prompt counts once, and is cached as far as it was for all of them."""
    prompts = [replies[at : at + choices] for at in range(0, len(replies), choices)]
    generated = sum(each.reply.stats.generated_tokens for each in replies)
    usage = running_usage(sum(own[0].prompt_tokens for own in prompts), generated)
    usage["prompt_tokens_details"] = {"cached_tokens": sum(min(it.cached_tokens for it in own) for own in prompts)}
    return {"usage": usage} | evoke_object(replies[0])
