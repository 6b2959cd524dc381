"""Splits a model's chat template into the header and footer (the "framing") that it puts around each message.

It finds them by rendering short probe conversations, so a new message can be tokenized without rendering the history.
"""

import copy
import functools
import inspect
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from evoke_client.errors import InputError, ModelError
from evoke_dist.blocks.keys import Tokens, digest
from evoke_dist.model.detokenizer import Detokenizer
from evoke_dist.model.markups import find_markup
from evoke_dist.model.replies import MARKS, THINK, THINK_END
from evoke_dist.model.tokenizing import tokenize

_FALLBACK_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_FIRST, _REPLY, _SECOND = "FirstProbe", "ReplyProbe", "SecondProbe"
_MAX_VARIANTS = 32
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MASK = "\ue000"  # a private-use character; it replaces the first character of a special token in user text


@dataclass(frozen=True)
class TokenizedMessage:
    """One tokenized message: the template's header, the content, and the template's footer."""

    opener: Tokens
    body: Tokens
    closer: Tokens
    text: str  # the body, as the template writes it
    offsets: NDArray[np.int64]  # [len(body), 2]: each token's start and end in the text


class ChatTemplate:
    """Tokenizes messages. "Markup" means the special tokens; inside a message's content they stay plain text."""

    def __init__(self, model: str, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.get_chat_template()) if tokenizer.chat_template else _FALLBACK_TEMPLATE
        self._options: dict[str, Any] = {}
        self._trailer = ""
        self._takes_parts = False  # whether a message's content must be a list, as in some multimodal templates
        self.undated = self  # what `on` was called on
        self._markup: Tokenizer = tokenizer.backend_tokenizer
        self._markup.no_truncation()
        self._markup.no_padding()
        self._literal = Tokenizer.from_str(self._markup.to_str())
        self._literal.encode_special_tokens = True
        added = self._markup.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self.markup = find_markup(self._source, getattr(tokenizer, "response_template", None))
        try:
            self._find_framing()
        except Exception as error:  # a template can raise any exception
            reason = f"its chat template is not understood ({error})"
            raise ModelError(f"cannot run model {model!r} exactly: {reason}") from None
        self._find_markup()
        self.generation_prompt = self._encode_after(self.closers["user"], self._generation_prompt)
        self.end_tokens = self._find_end_tokens()
        vocabulary = sorted(self._markup.get_vocab().items())
        self.fingerprint = digest(repr((vocabulary, self.openers, self.closers)).encode()).hex()

        self.reply_tokenizer = self._with_visible_marks()
        self._variant = functools.lru_cache(_MAX_VARIANTS)(self._new_variant)

    def with_options(self, options: str | None) -> "ChatTemplate":
        """The template with these variables set, such as `enable_thinking`. `options` is a JSON object."""
        return self._variant(options) if options else self

    def on(self, day: datetime) -> "ChatTemplate":
        """The template as it renders on that day."""
        dated = copy.copy(self)
        dated._source = _DATE_CALL.sub(lambda call: json.dumps(day.strftime(call[2])), self._source)
        return dated

    def _new_variant(self, options: str) -> "ChatTemplate":
        variant = copy.copy(self)
        variant._options, variant.undated = self.masked_json(options), variant
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        if taken := reserved & variant._options.keys():
            raise InputError(f"chat_template_kwargs cannot set {min(taken)!r}")
        try:
            variant._find_framing()
        except Exception as error:  # a template can raise any exception
            raise InputError(f"the chat template does not take these chat_template_kwargs: {error}") from None
        variant.generation_prompt = self._encode_after(variant.closers["user"], variant._generation_prompt)
        return variant

    @property
    def opens_reasoning(self) -> bool:
        """Whether the prompt already has the tag that begins the model's reasoning."""
        return self._generation_prompt.rstrip().endswith(THINK)

    @property
    def may_reason(self) -> bool:
        """Whether the model may begin its reply with reasoning of its own accord."""
        opening, closing = self.markup.thought if self.markup else (THINK, THINK_END)
        return closing in str(self._tokenizer.chat_template) and opening not in self._generation_prompt

    @property
    def reply_prefix(self) -> str:
        """The text of the generation prompt."""
        return self._generation_prompt

    def reply_header(self, reply_start: str) -> Tokens:
        """The tokens that a reply continues: the assistant's header, and any text that it must begin with."""
        if not reply_start:
            return self.generation_prompt
        return self._encode_after(self.closers["user"], self._last_opener + self.masked(reply_start))

    def _find_framing(self) -> None:
        if _FIRST not in self._render(user=[_FIRST]):
            self._takes_parts = True
        self._trailer, end = "", str(self._tokenizer.eos_token)
        if self._render(user=[_FIRST]).endswith(end) and end not in self._render(user=[_FIRST], prompt=True):
            self._trailer = end  # Phi-3 ends a conversation with it, not a message
        single = self._render(user=[_FIRST])
        start, close_user = single.split(_FIRST)
        answered = self._render(user=[_FIRST], assistant=[_REPLY])
        close_assistant = self._last_closer = answered.split(_REPLY)[1]
        self._last_opener = answered.split(_REPLY)[0].rpartition(_FIRST + close_user)[2]
        whole = self._render(user=[_FIRST, _SECOND], assistant=[_REPLY])
        self._before_reply, self._after_reply = whole.split(_REPLY)
        if not self._after_reply.startswith(close_assistant):  # gpt-oss closes its last reply with another token
            second = _between(self._render(user=[_FIRST, _SECOND]), single, "")
            close_assistant = _between(self._after_reply, "", second)
        open_user = _between(self._after_reply, close_assistant, _SECOND + close_user)
        self.openers = {"user": open_user, "assistant": _between(self._before_reply, single, "")}
        self.closers = {"user": close_user, "assistant": close_assistant}
        _between(start, "", open_user)  # the first message must begin as the others do
        self._generation_prompt = _between(self._render(user=[_FIRST], prompt=True), single, "")

    def _find_end_tokens(self) -> set[int]:
        closers = (self.closers["assistant"], self._last_closer)
        framed = (self.enclose("assistant", self.openers["assistant"], _REPLY, closer) for closer in closers)
        found = {int(token) for each in framed for token in each.closer if token in self._special}
        if self.markup:
            found |= {id for id in map(self._markup.token_to_id, self.markup.end_tokens) if id is not None}
            found -= {self._markup.token_to_id(self.markup.thought[1])}
        return found

    def _find_markup(self) -> None:
        """Collects the special tokens, plus added tokens in the framing that the tokenizer does not mark special."""
        framing = " ".join((*self.openers.values(), *self.closers.values()))
        added = [token.content for token in self._markup.get_added_tokens_decoder().values()]
        markup = {*self._special.values(), *(token for token in added if token.strip() and token in framing)}
        self._literal.add_special_tokens(sorted(markup - {*self._special.values()}))
        self._masked = {_MASK + token[1:]: token for token in markup if token}
        self._markup_pattern, self._mask_pattern = _any_of(self._masked.values()), _any_of(self._masked)

    def masked(self, text: str) -> str:
        """Escapes the special tokens in user text before `render`, so they stay text. The length does not change."""
        return self._markup_pattern.sub(lambda found: _MASK + found[0][1:], text)

    def masked_json(self, text: str) -> Any:
        """Parses JSON, and masks its strings. It is written out again first, as an escape could hide a token."""
        return json.loads(self.masked(json.dumps(json.loads(text), ensure_ascii=False)))

    def rendered_message(self, text: str, opener_tokens: int) -> TokenizedMessage:
        """Tokenizes the output of `render` as one message, whose first tokens count as its header."""
        tokens, offsets = self._encode(text)
        start = int(offsets[:opener_tokens, 1].max())
        body, inside = tokens[opener_tokens:], (offsets[opener_tokens:] - start).clip(0)
        return TokenizedMessage(tokens[:opener_tokens], body, tokens[:0], self._unmasked(text)[start:], inside)

    def rendered_tokens(self, text: str) -> Tokens:
        """Tokenizes the output of `render`. Special tokens are parsed, except those that were masked."""
        return self._encode(text)[0]

    def encode_raw(self, text: str, with_start: bool = False) -> TokenizedMessage:
        """Tokenizes a raw prompt without framing. Special tokens in it are parsed as special tokens."""
        tokens, offsets = tokenize(self._markup, text, with_start)
        return TokenizedMessage(tokens[:0], tokens, tokens[:0], text, np.maximum.accumulate(offsets))

    def decode_raw(self, ids: Sequence[int]) -> TokenizedMessage:
        """Like `encode_raw`, for a prompt that is given as token ids."""
        stream, tokens = Detokenizer(self._markup, (), skips_special=False), np.array(ids, np.int32)
        pieces = [stream.push(id) for id in ids]
        pieces[-1] += stream.finish()
        ends = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
        return TokenizedMessage(tokens[:0], tokens, tokens[:0], "".join(pieces), np.stack((ends[:-1], ends[1:]), 1))

    @property
    def tokenizer(self) -> Tokenizer:
        return self._markup

    def is_special(self, token: int) -> bool:
        return token in self._special

    def is_rendering_of(self, text: str, tokens: Tokens) -> bool:
        """Whether the tokens spell the output of `render`. This is much quicker than tokenizing it."""
        return bool(self._markup.decode(tokens.tolist(), skip_special_tokens=False) == self._unmasked(text))

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, prompt: bool = False) -> str:
        if self._takes_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        is_named = tools and isinstance(self._tokenizer.chat_template, dict)  # it may have a template for tools
        options = {
            "chat_template": None if is_named else self._source,
            "tokenize": False,
            "add_generation_prompt": prompt,
        }
        return str(self._tokenizer.apply_chat_template(messages, tools, **options, **self._options)).removesuffix(
            self._trailer
        )

    def preamble(self, system: str | None) -> Tokens:
        """The tokens before the first message: the BOS token and the system prompt (by default, the template's)."""
        return self.rendered_tokens(self.preamble_text(system))

    def preamble_text(self, system: str | None) -> str:
        """If the template has no place for a system prompt, the prompt becomes a user message."""
        default = self._render(user=[_FIRST]).partition(_FIRST)[0].removesuffix(self.openers["user"])  # it may be dated
        if system is None:
            return default
        try:
            probe = self._render(system=self.masked(system), user=[_FIRST, _SECOND], assistant=[_REPLY])
            start = probe.rsplit(_FIRST, 1)[0]
        except Exception:  # the template does not support the system role
            start = ""
        if self.masked(system).strip() in start and start.endswith(self.openers["user"]):
            return start.removesuffix(self.openers["user"])
        return default + self.openers["user"] + self.as_written("user", self.masked(system)) + self.closers["user"]

    def frame(self, role: str, text: str) -> TokenizedMessage:
        """Tokenizes one message. It gets the same tokens as it would inside a whole conversation."""
        return self.enclose(role, self.openers[role], self.as_written(role, text), self.closers[role])

    def enclose(self, role: str, opener: str, text: str, closer: str, is_markup: bool = False) -> TokenizedMessage:
        """Like `frame`, with an explicit header and footer. With `is_markup`, special tokens in `text` are parsed."""
        before = self.closers["user" if role == "assistant" else "assistant"]
        if not is_markup and self._markup_pattern.search(text):  # content must not be able to end a turn
            tokens, offsets = tokenize(self._literal, text)
            return TokenizedMessage(
                self._encode_after(before, opener), tokens, self._encode_after(_FIRST, closer), text, offsets
            )
        tokens, offsets = self._encode(before + opener + text + closer)
        start = len(before) + len(opener)
        first, opened, ended = np.searchsorted(offsets[:, 1], (len(before), start, start + len(text)), side="right")
        inside = (offsets[opened:ended] - start).clip(0)
        return TokenizedMessage(
            tokens[first:opened], tokens[opened:ended], tokens[ended:], self._unmasked(text), inside
        )

    def encode(self, text: str) -> Tokens:
        return tokenize(self._literal, text)[0]

    def decode(self, tokens: list[int]) -> str:
        """The text that a reply of these tokens has."""
        return str(self.reply_tokenizer.decode(tokens, skip_special_tokens=True))

    def decode_prompt(self, tokens: list[int]) -> str:
        """With the special tokens."""
        return str(self._markup.decode(tokens, skip_special_tokens=False))

    def _with_visible_marks(self) -> Tokenizer:
        """A tokenizer whose decoding skips special tokens, except those that mark tool calls and reasoning."""
        visible = {
            token for token in self._special.values() if token in MARKS or (self.markup and self.markup.needs(token))
        }
        if not visible:
            return self._markup
        described = json.loads(self._markup.to_str())
        for token in described["added_tokens"]:
            token["special"] &= token["content"] not in visible
        return Tokenizer.from_str(json.dumps(described))

    def as_written(self, role: str, text: str) -> str:
        """The text as the template renders it. Templates may trim a message, or drop an old reply's reasoning."""
        try:
            if role == "user":
                before, after = self._render(user=[_FIRST]).split(_FIRST)
                return _between(self._render(user=[text]), before, after)
            if self.markup and self.markup.thought[0] != THINK and text.startswith(THINK):  # it was translated
                text = text.partition(THINK_END)[2]
            rendered = self._render(user=[_FIRST, _SECOND], assistant=[text])
            return _between(rendered, self._before_reply, self._after_reply)
        except ValueError:
            return text

    def _render(
        self, user: list[str], assistant: list[str] | None = None, system: str | None = None, prompt: bool = False
    ) -> str:
        messages = [{"role": "user", "content": text} for text in user]
        messages[1:1] = [{"role": "assistant", "content": text} for text in assistant or ()]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        return self.render(messages, prompt=prompt)

    def _encode(self, text: str) -> tuple[Tokens, NDArray[np.int64]]:
        """Returns tokens and their offsets. Special tokens are parsed, unless they are masked."""
        if not self._mask_pattern.search(text):
            return tokenize(self._markup, text)
        cuts = [0, *(place for found in self._markup_pattern.finditer(text) for place in found.span()), len(text)]
        plain, tokens, offsets = self._unmasked(text), [], []
        for number, (start, end) in enumerate(pairwise(cuts)):  # even pieces are text, odd ones are markup
            ids, places = tokenize(self._markup if number % 2 else self._literal, plain[start:end])
            tokens.append(ids)
            offsets.append(places + start)
        return np.concatenate(tokens), np.concatenate(offsets)

    def _unmasked(self, text: str) -> str:
        return self._mask_pattern.sub(lambda found: self._masked[found[0]], text)

    def _encode_after(self, before: str, text: str) -> Tokens:
        """Encodes `text` as a continuation of `before`, because tokenizers treat the start of a text specially."""
        tokens, offsets = self._encode(before + text)
        return tokens[offsets[:, 1] > len(before)] if before else tokens


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _between(text: str, prefix: str, suffix: str) -> str:
    if not (text.startswith(prefix) and text[len(prefix) :].endswith(suffix)):
        raise ValueError("it frames a message differently depending on the messages around it")
    return text[len(prefix) : len(text) - len(suffix)]
