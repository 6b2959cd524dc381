"""The items of a response, and the events that build them."""

from collections.abc import Iterator

from evoke_client.api.results import Logprob
from evoke_dist.model.replies import Delta
from evoke_dist.serving.chat import Answer
from evoke_dist.serving.dialects.fields import Json
from evoke_dist.serving.dialects.openai_chat import token_logprobs
from evoke_dist.serving.dialects.responses_input import compaction_item
from evoke_dist.serving.dialects.responses_tools import CUSTOM_CALL, FUNCTION_CALL, ToolSet
from evoke_dist.serving.stored_replies import item_id

_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}


class Output:
    """Only the last item is open. Each method yields the events that it causes."""

    def __init__(self, response_id: str, tools: ToolSet) -> None:
        self.items: list[Json] = []
        self.unsent: list[Logprob] = []
        self._response_id = response_id
        self._tools = tools
        self._kind = ""  # of the delta that opened the last item
        self._text = ""  # of that item

    def add(self, answer: Answer, delta: Delta) -> Iterator[Json]:
        if delta.kind == "call" or delta.kind not in (self._kind, "arguments"):
            yield from self._close("completed")
            yield from self._open(answer, delta.kind)
        if delta.kind == "call":
            return
        self._text += delta.text
        unsent = self.unsent
        self.unsent = []
        if delta.kind == "content":
            yield self._event("output_text.delta", delta=delta.text, logprobs=token_logprobs(unsent))
        elif delta.kind == "reasoning":
            yield self._event("reasoning_text.delta", delta=delta.text)
        elif self.items[-1]["type"] == FUNCTION_CALL:
            yield self._event("function_call_arguments.delta", delta=delta.text)

    def finish(self, answer: Answer, status: str, logprobs: list[Logprob] | None) -> Iterator[Json]:
        if self._kind in ("", "reasoning") and status == "completed":  # clients expect a message or a call
            yield from self.add(answer, Delta("content", ""))
        yield from self._close("incomplete" if answer.is_call_cut else status, logprobs)

    def so_far(self) -> list[Json]:
        return [*self.items[:-1], self._filled(None)] if self.items else []

    def _open(self, answer: Answer, kind: str) -> Iterator[Json]:
        self._kind = kind
        self._text = ""
        if kind == "call":
            self._call = answer.calls[-1]._replace(arguments="")
            item = self._tools.call_item(self._call)
        elif kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
        self._append(item | {"status": "in_progress"})
        yield self._event("output_item.added", item=self.items[-1])
        if kind != "call":
            yield self._event("content_part.added", part=self._part(None))

    def _append(self, item: Json) -> None:
        self.items.append(item | {"id": item_id(item["type"], self._response_id, len(self.items))})

    def _close(self, status: str, logprobs: list[Logprob] | None = None) -> Iterator[Json]:
        if not self._kind:
            return
        item: Json = self._filled(logprobs) | {"status": status}
        self.items[-1] = item
        if item["type"] == FUNCTION_CALL:
            yield self._event("function_call_arguments.done", name=item["name"], arguments=self._text)
        elif item["type"] == CUSTOM_CALL:
            yield self._event("custom_tool_call_input.delta", delta=item["input"])
            yield self._event("custom_tool_call_input.done", input=item["input"])
        elif self._kind != "call":
            (part,) = item["content"]
            yield self._event(f"{_TEXT_TYPES[self._kind]}.done", text=self._text, logprobs=part.get("logprobs", []))
            yield self._event("content_part.done", part=part)
        yield self._event("output_item.done", item=item)

    def _filled(self, logprobs: list[Logprob] | None) -> Json:
        if self._kind == "call":
            return self.items[-1] | self._tools.call_item(self._call._replace(arguments=self._text))
        return self.items[-1] | {"content": [self._part(logprobs)]}

    def _part(self, logprobs: list[Logprob] | None) -> Json:
        others = {"annotations": [], "logprobs": token_logprobs(logprobs or ())} if self._kind == "content" else {}
        return {"type": _TEXT_TYPES[self._kind], "text": self._text} | others

    def _event(self, kind: str, **fields: object) -> Json:
        place: Json = {"output_index": len(self.items) - 1}
        if not kind.startswith("output_item"):
            place["item_id"] = self.items[-1]["id"]
            if self._kind != "call":
                place["content_index"] = 0
        return {"type": f"response.{kind}"} | place | fields


class Compaction(Output):
    """The reply to a `compaction_trigger` is one item, which holds a summary."""

    def add(self, answer: Answer, delta: Delta) -> Iterator[Json]:
        return iter(())

    def finish(self, answer: Answer, status: str, logprobs: list[Logprob] | None) -> Iterator[Json]:
        self._append(compaction_item(answer.content))
        yield self._event("output_item.added", item=self.items[-1])
        yield self._event("output_item.done", item=self.items[-1])
