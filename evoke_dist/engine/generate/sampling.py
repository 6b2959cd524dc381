"""The state that sampling keeps during one reply: its random numbers, its penalties and its place in a grammar."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from evoke_client.api.requests import SAMPLING, Question
from evoke_client.api.results import Logprob
from evoke_client.errors import InputError
from evoke_dist.api.history import History, ToolChoice
from evoke_dist.blocks.keys import Tokens
from evoke_dist.engine.generate.grammar import ReplyGrammar
from evoke_dist.engine.scheduler.needs import Lane, Offload, Ranked, SamplingParams
from evoke_dist.model import tools as tool_text
from evoke_dist.model.loading import Model
from evoke_dist.model.replies import THINK, ReasoningSplitter
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.translator import Translator

if TYPE_CHECKING:
    from evoke_dist.model.grammars import Draft

# A model that was not trained on tools tends to copy its last call for ever, so after a result it must be surer.
_ANOTHER_CALL_LOGITS = 3.5
_OPENING_TOKENS = 32  # enough of a prompt's end to show whether it has begun the reasoning

_FOR_THE_SAMPLER = SAMPLING.keys() & SamplingParams.__dataclass_fields__.keys()


class ReplySampler:
    def __init__(self, model: Model, question: Question) -> None:
        self._model, self._question = model, question
        self._random = np.random.default_rng(None if question.seed is None else question.seed % 2**64)
        self._uniforms: list[float] = []  # one for each token of the reply, so drafts change no draw
        self._bias, self._counts = dict(question.logit_bias), Counter[int]()
        self._first_bias: dict[int, float] = {}
        self._repeated: Tokens | None = None
        self._grammar: ReplyGrammar | None = None
        self.reasoning: ReasoningSplitter | None = None  # a raw prompt has none
        self.translator: Translator | None = None

    async def prepare(self, template: ChatTemplate | None, history: History | None = None) -> None:
        """Checks the question against the model, and compiles its grammar. `template` is None for a raw prompt."""
        model, question = self._model, self._question
        tools, choice = (history.tools, history.tool_choice) if history else (None, ToolChoice())
        if (highest := max(self._bias, default=0)) >= (vocabulary := model.decoder.shape.vocabulary):
            raise InputError(f"logit_bias has the token id {highest}, but the model has only {vocabulary} tokens")
        if template:
            self.reasoning = ReasoningSplitter(THINK if template.opens_reasoning and not question.reply_start else "")
        if template and template.markup:
            self.translator = Translator(template.markup, tools)
        has_format = question.schema is not None or question.regex is not None

        def draft() -> "Draft | None":
            form = tool_text.call_format(template) if template and tools and not question.reply_start else None
            is_guided = form and (not form.is_native or choice.required or choice.strict or not choice.parallel)
            if form and not form.is_native and history and history.messages[-1].role == "tool":
                self._first_bias = {int(model.template.encode(form.opening)[0]): -_ANOTHER_CALL_LOGITS}
            if question.logprobs is not None:
                self.describe(0, None)  # loads the tokens' bytes
            return model.grammars.draft(question, template, tools, choice) if has_format or is_guided else None

        if has_format or tools or question.logprobs is not None:
            drafted = await Offload(Lane.BULK, draft, abandonable=True)
            if drafted:
                self._grammar = await ReplyGrammar.compile(model.grammars, drafted)

    def begin(self, prompt: Tokens) -> None:
        if self.translator:
            self.translator.begin(self._model.template.decode(prompt[-_OPENING_TOKENS:].tolist()), bool(self._grammar))
        if self._question.repetition_penalty != 1:
            self._repeated = np.unique(prompt)

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return bool(self._grammar and self._grammar.is_complete)

    @property
    def can_look_ahead(self) -> bool:
        """Whether the parameters of later tokens are known already. A penalty or a grammar depends on each token."""
        question = self._question
        return not (self._grammar or question.presence_penalty or question.frequency_penalty) and self._repeated is None

    def params(self, ahead: int = 0) -> SamplingParams:
        """For the next token, or for the one that comes `ahead` tokens after it."""
        question, bias, index = self._question, self._bias, self._counts.total() + ahead
        while len(self._uniforms) <= index:
            self._uniforms.append(self._random.random())
        if question.presence_penalty or question.frequency_penalty:
            bias = bias | {
                token: bias.get(token, 0) - question.presence_penalty - question.frequency_penalty * count
                for token, count in self._counts.items()
            }
        if self._first_bias and not self._counts:
            bias = self._first_bias | bias
        if index < question.min_tokens:
            bias = bias | dict.fromkeys(self._model.end_tokens, -np.inf)
        return SamplingParams(
            **{name: getattr(question, name) for name in _FOR_THE_SAMPLER},
            uniform=self._uniforms[index],
            wants_logprob=question.tells_tokens or question.logprobs is not None,
            top_logprobs=question.logprobs or 0,
            repeated=self._repeated,
            bias=bias,
            allowed=self._grammar.allowed() if self._grammar else None,
        )

    async def accept(self, token: int) -> None:
        if self._grammar:
            await self._grammar.accept(token)
        if self._repeated is not None and token not in self._counts:
            self._repeated = np.union1d(self._repeated, [token]).astype(np.int32)
        self._counts[token] += 1

    def describe(self, token: int, logprob: float | None, top: Ranked = ()) -> Logprob:
        utf8 = self._model.grammars.tokenizer.decode_bytes([token])
        return Logprob(token, utf8.decode(errors="replace"), list(utf8), logprob, [self.describe(*it) for it in top])


async def prepared_sampler(
    model: Model, question: Question, template: ChatTemplate | None, history: History | None = None
) -> ReplySampler:
    """Raises InputError if the model cannot sample as the question asks."""
    sampler = ReplySampler(model, question)
    await sampler.prepare(template, history)
    return sampler
