"""One reply's grammar. Neither compiling it nor following it may hold up the engine's other requests."""

import copy
import time
from typing import TYPE_CHECKING

from evoke_client.api import limits
from evoke_client.errors import BusyError, InputError
from evoke_dist import sandbox
from evoke_dist.engine.scheduler.needs import Lane, Offload, Wait
from evoke_dist.model import grammar_rules
from evoke_dist.telemetry import journal

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from evoke_dist.model.grammars import Draft, GrammarCompiler

_TRIAL_SECONDS = 120.0  # longer than the sandbox's own deadline
_CHEAP_COMPILE_SECONDS = 0.1
# A mask usually takes microseconds, and one that came from a worker would miss a step. So the scheduler's loop computes
# a reply's masks itself, as long as they have taken no longer than this.
_LOOP_SECONDS = 0.05
_LOOP_SECONDS_PER_TOKEN = 0.002


class ReplyGrammar:
    def __init__(self, compiled: "LLMatcher") -> None:
        """It blocks."""
        self._matcher = compiled.deep_copy()
        self._allowed = b""
        self._loop_seconds = _LOOP_SECONDS  # what is left of them
        self.is_complete = False  # it allows nothing more
        self._advance([])

    @staticmethod
    async def compile(compiler: "GrammarCompiler", draft: "Draft") -> "ReplyGrammar":
        if known := compiler.known(draft):
            return await Offload(Lane.BULK, lambda: ReplyGrammar(known), abandonable=True)
        try:
            rules, seconds = await _try_out(draft)
        except InputError as error:
            compiler.remember(draft, copy.copy(error))  # without its traceback, which holds the request
            raise
        lane = Lane.BULK if seconds < _CHEAP_COMPILE_SECONDS else Lane.GRAMMAR
        return await Offload(lane, lambda: ReplyGrammar(compiler.compile(draft, rules)), abandonable=True)

    def allowed(self) -> bytes:
        """A bit for each token that may come next."""
        grammar_rules.check_matcher(self._matcher)
        return self._allowed

    async def accept(self, token: int) -> None:
        self._loop_seconds = min(self._loop_seconds + _LOOP_SECONDS_PER_TOKEN, _LOOP_SECONDS)
        if self._loop_seconds > 0:
            self._advance([token])
        else:
            await Offload(Lane.GRAMMAR, lambda: self._advance([token]), abandonable=True)

    def _advance(self, tokens: list[int]) -> None:
        started = time.thread_time()
        self._matcher.consume_tokens(tokens)
        grammar_rules.check_matcher(self._matcher)
        self.is_complete = self._matcher.is_stopped()
        if not self.is_complete:
            self._allowed = self._matcher.compute_bitmask()
        self._loop_seconds -= time.thread_time() - started


async def _try_out(draft: "Draft") -> tuple[str, float]:
    share_of_limit = sum(len(each.text) for each in draft.formats) / limits.GRAMMAR_BYTES
    bounds = sandbox.Bounds(limits.GRAMMAR_MEMORY_BYTES, round(limits.GRAMMAR_SECONDS * (1 + 2 * share_of_limit), 1))
    what = f"compiling {draft.formats[0].what if len(draft.formats) == 1 else 'the schemas'}"
    trial = sandbox.submit(grammar_rules.tried_rules, draft.formats, what=what, bounds=bounds, caller=journal.tenant())
    try:
        if not await Wait(trial, _TRIAL_SECONDS):
            raise BusyError(f"the machine is too busy for {what}: try again later")
        return trial.result()
    finally:
        trial.cancel()
