"""The list of models, with the fields that OpenAI's clients read and those that Anthropic's do."""

from datetime import UTC, datetime

from fastapi import APIRouter

from evoke_dist.serving.dialects.fields import Json

_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")  # clients differ


def routes(model: str, context_tokens: int, reply_tokens: int) -> APIRouter:
    router, now = APIRouter(), datetime.now(UTC).replace(microsecond=0)
    described = {"id": model, "object": "model", "created": int(now.timestamp()), "owned_by": "evoke"}
    described |= {"type": "model", "display_name": model, "created_at": now.isoformat()}
    described |= dict.fromkeys(_CONTEXT_FIELDS, context_tokens) | {"max_tokens": reply_tokens}

    @router.get("/v1/models")
    def list_models() -> Json:
        return {"object": "list", "data": [described], "has_more": False, "first_id": model, "last_id": model}

    @router.get("/v1/models/{name:path}")
    def describe() -> Json:
        """Any name means the one model, as it does in a request."""
        return described

    return router
