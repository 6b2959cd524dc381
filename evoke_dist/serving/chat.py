"""Runs a chat request of any dialect: finds its session, and turns the reply into reasoning, content and tool calls."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fastapi import Request

from evoke_client.api.requests import Question, SessionOptions
from evoke_client.api.results import CountedReply, Matched, Token
from evoke_client.errors import OtherConversationError
from evoke_dist.api.history import ChatMessage, History, ToolCall
from evoke_dist.api.internal import Chat, Submit
from evoke_dist.model.replies import Delta, ReplyParser
from evoke_dist.serving.conversations import PREFIX, Conversation, Conversations
from evoke_dist.serving.running import generate
from evoke_dist.store.interim import NeedsSuffixError


class Previous(NamedTuple):
    """The stored reply that a history begins with."""

    session: str
    turn: int
    is_last: bool


@dataclass(frozen=True)
class ChatRequest:
    options: SessionOptions
    is_named: bool  # whether the client chose the session
    history: History
    question: Question
    stream: bool
    choices: int = 1
    previous: Previous | None = None
    is_stored: bool = False  # whether a later request may refer to the reply by its id


class Claimed(NamedTuple):
    """The request's session is known. It may be long until the reply starts."""

    session: str


class Started(NamedTuple):
    """It comes before the first delta."""

    session: str
    prompt_tokens: int


@dataclass
class Answer:
    """One choice. It grows with each delta, and is whole once `counted` is set."""

    index: int
    first_call_id: str
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    counted: CountedReply | None = None
    finish_reason: Literal["stop", "length", "tool_calls"] = "stop"
    is_call_cut: bool = False  # the reply ended inside the last call's arguments
    _ends_with_call: bool = False

    def add(self, delta: Delta) -> None:
        self._ends_with_call = delta.kind == "arguments"
        if delta.kind == "call":
            self.calls.append(ToolCall(_new_call_id() if self.calls else self.first_call_id, delta.text, ""))
        elif delta.kind == "arguments":
            self.calls[-1] = self.calls[-1]._replace(arguments=self.calls[-1].arguments + delta.text)
        elif delta.kind == "content":
            self.content += delta.text
        else:
            self.reasoning += delta.text

    def end(self, counted: CountedReply, is_call_cut: bool) -> None:
        self.counted = counted
        self.is_call_cut = is_call_cut
        self.finish_reason = counted.reply.finish_reason
        if self.calls and not is_call_cut and (self._ends_with_call or self.finish_reason == "stop"):
            self.finish_reason = "tool_calls"

    def as_resent(self, reply_start: str) -> ChatMessage:
        return ChatMessage("assistant", reply_start + self.content, calls=tuple(it.normalized() for it in self.calls))


# Deltas come whether or not the request streams. A CountedReply ends its choice.
ChatEvents = AsyncGenerator[tuple[Answer, Claimed | Started | Delta | Token | CountedReply], None]


class Chats:
    def __init__(self, submit: Submit, conversations: Mapping[str, Conversations]) -> None:
        self.submit, self.conversations = submit, conversations

    async def run(self, request: Request, chat: ChatRequest) -> ChatEvents:
        conversations = self.conversations[chat.options.tenant]
        history = chat.history
        found: Conversation | None = None
        if previous := chat.previous:
            chat = dataclasses.replace(chat, options=dataclasses.replace(chat.options, name=previous.session))
            history = dataclasses.replace(history, start=previous.turn)
            if previous.session.startswith(PREFIX):
                found = conversations.claim_named(previous.session, previous.is_last)
        elif chat.is_named:
            history = dataclasses.replace(history, start=None)
        else:
            found = await conversations.claim(history)
            history = dataclasses.replace(history, is_guessed=True)
        may_fork = True
        may_rename = history.is_guessed
        while True:
            try:
                async with contextlib.aclosing(self._run_in(found, request, chat, history)) as events:
                    async for event in events:
                        may_rename = False
                        yield event
                return
            except OtherConversationError:  # it comes before any reply
                if not (found and may_fork):
                    raise
                may_fork = False
                found = conversations.claim_fork(history, found)
            except NeedsSuffixError as error:
                if not may_rename:
                    raise
                may_rename = False
                found = conversations.claim_new(history, error.suffix)

    async def _run_in(
        self, found: Conversation | None, request: Request, chat: ChatRequest, history: History
    ) -> ChatEvents:
        """The choices run in turn on one session. The first runs last, because the session remembers it."""
        options = chat.options
        if found:
            options = dataclasses.replace(options, name=found.name)
            history = dataclasses.replace(history, parent=found.parent)
        with self.conversations[options.tenant].holding(found) if found else contextlib.nullcontext():
            for index in (*range(1, chat.choices), 0):
                question = dataclasses.replace(chat.question.variant(index), remember=not index)
                answer = Answer(index, _new_call_id())
                call = Chat(options, dataclasses.replace(history, reply_call_id=answer.first_call_id), question)
                async with contextlib.aclosing(self._choice(request, chat, call, answer)) as events:
                    async for event in events:
                        if index or not isinstance(event, CountedReply):
                            yield answer, event
                history = dataclasses.replace(history, parent=None, is_guessed=False)  # the session now matches it
            if found and found.keys is not None:
                found.keys.append(answer.as_resent(chat.question.reply_start).key)
                found.may_regenerate = not chat.is_stored
                found.open_call = answer.calls[0].id if answer.calls else None
        yield answer, event  # only now, so that the client's next turn finds the conversation free

    async def _choice(
        self, request: Request, chat: ChatRequest, call: Chat, answer: Answer
    ) -> AsyncGenerator[Claimed | Started | Delta | Token | CountedReply, None]:
        parser, must_start, parsed = ReplyParser(chat.history.tool_names), answer.index == (chat.choices > 1), 0
        if not call.history.is_guessed:
            yield Claimed(call.options.name)
        async with contextlib.aclosing(generate(self.submit, request, [call], chat.stream, answer.index)) as outputs:
            async for _, output in outputs:
                if isinstance(output, Matched):
                    yield Claimed(call.options.name)
                    continue
                if must_start:  # a retry that is answered from the log has no PromptSize
                    must_start = False
                    yield Started(call.options.name, 0 if isinstance(output, str | Token) else output.prompt_tokens)
                deltas = list[Delta]()
                if isinstance(output, str):
                    deltas, parsed = parser.feed(output), parsed + len(output)
                elif isinstance(output, CountedReply):
                    deltas = parser.finish(output.text[parsed:])
                for delta in deltas:
                    answer.add(delta)
                    yield delta
                if isinstance(output, CountedReply):
                    answer.end(output, parser.is_call_cut)
                if isinstance(output, Token | CountedReply):
                    yield output


def _new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
