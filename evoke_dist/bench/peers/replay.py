"""Makes recorded agent runs into the steps that two servers are sent. One gets whole histories, and one cut ones."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage, History, Owner
from evoke_dist.bench.context.data import Run
from evoke_dist.model import tools
from evoke_dist.model.template import ChatTemplate
from evoke_dist.serving.history import Offer, build_history
from evoke_dist.serving.parts import Sent

_CUT_CHARACTERS = 32


@dataclass(frozen=True)
class Step:
    messages: list[ChatMessage]  # the whole recorded history
    truncated: str  # a prompt that fits the budget together with the reply
    reply_tokens: int
    needs: list[str]  # the ids that the recorded reply copied


@dataclass(frozen=True)
class Agent:
    warm_up: Step  # the step before the timed ones, with a reply of one token
    steps: list[Step]


@dataclass(frozen=True)
class Replay:
    template: ChatTemplate
    budget_tokens: int

    def agents(self, runs: Sequence[Run], count: int, steps: int) -> list[Agent]:
        """The first runs that have this many steps over the budget, each from the first of those."""
        found = list(itertools.islice(filter(None, (self._agent(run, steps) for run in runs)), count))
        if len(found) < count:
            raise InputError(
                f"only {len(found)} of the runs have {steps} steps over a budget of {self.budget_tokens:,} tokens: "
                "lower --agents, --steps or --budget"
            )
        return found

    def _agent(self, run: Run, count: int) -> Agent | None:
        replies = [at for at, message in enumerate(run.messages) if at > 0 and message.role == "assistant"]
        over = [at for at in replies[1:] if self._is_over(run.messages[:at])][:count]
        if len(over) < count:
            return None
        before = replies[replies.index(over[0]) - 1]
        reply_tokens = {before: 1} | {at: self._reply_tokens(run.messages[at]) for at in over}
        warm_up, *steps = self._steps(run, reply_tokens)
        return Agent(warm_up, steps)

    def _steps(self, run: Run, reply_tokens: dict[int, int]) -> Iterator[Step]:
        """A message that was dropped stays out, since bringing it back would spoil the peer's cache."""
        first = 0
        for at, tokens in reply_tokens.items():
            history = _history(run.messages[:at])
            room_tokens = self.budget_tokens - tokens - 1
            starts = [start for start, turn in enumerate(history.messages) if start >= first and turn.role != "tool"]
            prompts = ((start, self._prompt(history.system, history.messages[start:])) for start in starts)
            first = next((start for start, prompt in prompts if self._tokens(prompt) <= room_tokens), starts[-1])
            truncated = self._cut(history.system, history.messages[first:], room_tokens)
            yield Step(run.messages[:at], truncated, tokens, run.needs.get(at, []))

    def _cut(self, system: str | None, turns: Sequence[ChatMessage], room_tokens: int) -> str:
        """The prompt. If the last message is too long by itself, it loses its end."""
        *earlier, last = turns
        for end in range(len(last.text), -1, -_CUT_CHARACTERS):
            prompt = self._prompt(system, [*earlier, last._replace(text=last.text[:end])])
            if self._tokens(prompt) <= room_tokens:
                return prompt
        raise InputError(f"a run's system prompt and reply do not fit in {self.budget_tokens:,} tokens: raise --budget")

    def _is_over(self, messages: Sequence[ChatMessage]) -> bool:
        history = _history(messages)
        return self._tokens(self._prompt(history.system, history.messages)) > self.budget_tokens

    def _reply_tokens(self, reply: ChatMessage) -> int:
        """With the token that ends it."""
        if reply.calls:
            return len(tools.exchange(self.template, reply, tools.blank_results(reply))[0].body) + 1
        return len(self.template.encode(reply.text)) + 1

    def _prompt(self, system: str | None, turns: Sequence[ChatMessage]) -> str:
        """Calls and results are written as the engine writes them, so that both servers read the same tokens."""
        prompt = tools.conversation_text(self.template, system, None, turns)
        if prompt is None:
            raise InputError("the model's chat template refuses a run's messages: use another model")
        return prompt

    def _tokens(self, prompt: str) -> int:
        return len(self.template.rendered_tokens(prompt))


def _history(messages: Sequence[ChatMessage]) -> History:
    return build_history(itertools.starmap(Sent, enumerate(messages)), "messages", Offer(), {}, Owner())[0]
