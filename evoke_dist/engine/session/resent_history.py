"""Matches the history that an HTTP client resends against a session, and builds messages for the part that is new."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from evoke_client.api.requests import Question
from evoke_client.errors import DamagedError, UnavailableError
from evoke_dist.api.history import ChatMessage, History, ToolCall
from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.documents.outline import Outline
from evoke_dist.engine.scheduler.needs import process_text
from evoke_dist.engine.session.message import MessageFactory, title_tokens
from evoke_dist.engine.session.parsing import Parser, is_cheap
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model import tools
from evoke_dist.model.replies import parse_reply
from evoke_dist.model.template import ChatTemplate, TokenizedMessage
from evoke_dist.store.interface import Storage

_READ_CALLS = 200


class ResentHistory:
    def __init__(self, template: ChatTemplate, history: History, question: Question) -> None:
        """Raises InputError if the template does not take the history's options."""
        self.template, self.history, self.question = template.with_options(history.template_options), history, question
        self.messages = history.messages
        self.generated_tokens: dict[bytes, int] = {}  # by key, of the replies that an earlier session wrote
        self._framed: dict[int, TokenizedMessage] = {}
        self._parsed: dict[int, tuple[TokenizedMessage, Outline]] = {}
        self._as_written = functools.cache(self.template.as_written)

    @property
    def fixed_characters(self) -> int:
        """The length of the text that is tokenized for every request: system prompt, tools and pinned messages."""
        texts = (self.history.system, self.history.tools, *(each.text for each in self.messages if each.pinned))
        return sum(len(text) for text in texts if text)

    def used_tools(self, transcript: Transcript) -> list[str]:
        """The tool that must be called, and then those that have been, the latest first."""
        history = self.history
        names = [history.tool_choice.name] if history.tool_choice.name else []
        names += (call.name for sent in reversed(self.messages) for call in sent.calls)
        if history.start != 0:  # the session has turns that were not resent
            offered = history.tool_names
            calling = (turn for turn in reversed(turns_of(transcript)) if turn.role == "assistant" and turn.mark)
            for turn in itertools.islice(calling, _READ_CALLS):
                names += (name for name, _ in parse_reply(turn.text, offered)[1])
        return names

    def check_calls(self) -> None:
        """Raises InputError if the chat template cannot write the last tool calls."""
        if calling := next((at for at in reversed(range(len(self.messages))) if self.messages[at].calls), None):
            self._frame(calling)

    def count_tokens(self) -> int:
        """The size of the whole prompt."""
        history, template = self.history, self.template
        is_plain = not self.question.reply_start and not any(sent.file for sent in self.messages)
        if is_plain and (text := tools.conversation_text(template, history.system, history.tools, self.messages)):
            return len(template.rendered_tokens(text))
        tokens = len(tools.preamble(template, history.system, history.tools))
        for at, sent in enumerate(self.messages):
            framed = self._frame(at) or template.frame(sent.role, sent.text)
            tokens += len(framed.opener) + len(framed.body) + len(framed.closer)
            tokens += len(title_tokens(template, sent.file)) if sent.file else 0
        return tokens + len(template.reply_header(self.question.reply_start))

    def in_common(self, turns: Sequence[Message]) -> tuple[int, int]:
        """Finds the longest prefix of the history among the turns. Returns its start and its length."""

        def length_at(start: int) -> int:
            most = min(len(self.messages) - 1, len(turns) - start)
            return next((at for at in range(most) if not self._matches(at, turns[start + at])), max(most, 0))

        if self.history.start is not None:
            return (start := min(self.history.start, len(turns))), length_at(start)
        length = start = 0
        for later in range(len(turns)):
            if len(turns) - later < length:
                break
            length, start = max((length, start), (length_at(later), later))
        return start if length else len(turns), length

    def pinned(self, already: Sequence[Message]) -> list[Message]:
        """Builds the messages that the history pins, except those that are pinned `already`."""
        wanted = (at for at, sent in enumerate(self.messages) if sent.pinned)
        new = (
            at for at in wanted if at == len(self.messages) - 1 or not any(self._matches(at, each) for each in already)
        )
        return [self.build(MessageFactory(self.template, 0), at) for at in new]

    async def parse(self, parser: Parser, places: Iterable[int]) -> None:
        """Does the costly part of building these messages."""
        for at in places:
            sent = self.messages[at]
            if at in self._parsed or is_cheap(sent.text, sent.file):
                continue
            if framed := await process_text(len(sent.text), functools.partial(self._frame, at)):
                self._parsed[at] = framed, await parser.outline(framed.text, sent.file)
            else:
                self._parsed[at] = await parser.parse(self.template, sent.role, sent.text, sent.file)

    def build(self, factory: MessageFactory, at: int) -> Message:
        sent = self.messages[at]
        content = sent.role, sent.text, None, sent.pinned, sent.priority
        framed, outline = self._parsed.get(at) or (self._frame(at), None)
        message = factory.message(*content, framed=framed, file_name=sent.file, outline=outline)
        message.mark = sent.mark
        message.is_instruction = sent.is_instruction
        message.generated_tokens = self.generated_tokens.get(self.history.keys[at], 0)
        return message

    def build_reply(self, factory: MessageFactory, text: str, blocks: Sequence[Tokens]) -> Message:
        """The reply as the client will resend it: without its reasoning, and with its tool calls parsed."""
        content, calls = parse_reply(text, self.history.tool_names)
        parsed = (ToolCall(str(id), name, given).normalized() for id, (name, given) in enumerate(calls))
        sent = ChatMessage("assistant", self.question.reply_start + content, calls=tuple(parsed))
        if len(calls) > 1 and not tools.call_format(self.template).between:  # the template cannot write them
            sent = ChatMessage("assistant", text)
        framed = tools.exchange(self.template, sent, tools.blank_results(sent))[0] if sent.calls else None
        message = factory.message("assistant", sent.text, first_blocks=blocks, framed=framed)
        message.mark = sent.mark
        given_tokens = len(self.template.encode(self.question.reply_start))
        message.generated_tokens = max(count_tokens(message.blocks) - given_tokens, 0)
        message.call_id = self.history.reply_call_id if sent.calls else None
        return message

    def _matches(self, at: int, message: Message) -> bool:
        """Two texts also match if the template renders them alike."""
        if self.history.keys[at] == message.key:
            return True
        sent = self.messages[at]
        is_text = (sent.role, sent.file) == (message.role, message.file) and not message.mark and not sent.calls
        return is_text and self._as_written(sent.role, sent.text).strip() == message.text.strip()

    def _frame(self, at: int) -> TokenizedMessage | None:
        if (self.messages[at].calls or _is_result(self.messages[at])) and at not in self._framed:
            start = next(index for index in range(at, -1, -1) if self.messages[index].calls)
            later = (self.messages[index] for index in range(start + 1, len(self.messages)))
            results = list(itertools.takewhile(_is_result, later))
            call = self.messages[start]
            framed = tools.exchange(self.template, call, results or tools.blank_results(call))
            self._framed |= enumerate(framed[: 1 + len(results)], start)
        return self._framed.get(at)


def turns_of(transcript: Transcript) -> list[Message]:
    """The messages that a client's history covers. Named sources are not among them, so no history removes one."""
    return [message for message in transcript.messages.values() if message.is_turn]


def read_transcript(storage: Storage, tenant: str, name: str) -> Transcript:
    """Replays a session's log without becoming its writer. The transcript is empty if the session is gone."""
    try:
        return Transcript.replayed(storage.peek_log(tenant, name))
    except UnavailableError:
        return Transcript()


def last_use(storage: Storage, tenant: str, name: str) -> int:
    """When the session's newest message arrived, in seconds since 1970. 0 if its log does not say."""
    try:
        return max((each.time or 0 for each in read_transcript(storage, tenant, name).messages.values()), default=0)
    except DamagedError:
        return 0


def _is_result(sent: ChatMessage) -> bool:
    return sent.role == "tool"
