"""Decides what a resent history may take from the session that the HTTP server has guessed for it.

KV carries traces of the text that it was computed beside, and strangers can send the same turns. So a request that
lacks any of that text must show that it is the same conversation. docs/http.md states the rules for users.
"""

import functools
from collections.abc import Iterator

from evoke_dist.api.history import after_trimming, last_exchange_start
from evoke_dist.context.messages import Message
from evoke_dist.engine.session.message import joined
from evoke_dist.engine.session.resent_history import ResentHistory, turns_of
from evoke_dist.engine.session.transcript import Transcript

# How many different tokens a history must have from the session's own replies.
_PROOF_TOKENS = 24
_STRONG_PROOF_TOKENS = 256  # for one that has neither the session's system prompt nor its last turn


class Kinship:
    """How a history relates to a session. It takes time in proportion to both, so use it on a worker."""

    def __init__(self, transcript: Transcript, resent: ResentHistory) -> None:
        self._transcript = transcript
        self._history = resent.history
        self._turns = turns_of(transcript)
        self._common = resent.in_common(self._turns)[1]

    @property
    def may_continue(self) -> bool:
        """Whether the session may be changed to match the history."""
        setup = self._transcript.setup
        if setup is None:
            return True
        lacks_nothing = self._common == len(self._turns) and self._has_preamble and not setup.drifting
        if lacks_nothing and self._is_owner:
            return True
        return self.is_proven and (self._has_last_turn or self._regenerates or bool(self._trimmed))

    @property
    def is_proven(self) -> bool:
        """Whether it is the same conversation, and may therefore have the KV of the turns that it shares."""
        if not self._is_owner:
            return False
        if self._history.cache_key:
            return True
        if self._has_last_turn or self._has_preamble:
            return self._has_call_id() or self._has_replies(_PROOF_TOKENS)
        return self._has_replies(_STRONG_PROOF_TOKENS)  # it may only begin with a conversation that an app recorded

    def generated_so_far(self) -> dict[bytes, int]:
        """The `generated_tokens` of the session's replies, by key, for a new session that takes up where it ends.

        Without them, an agent that changes its system prompt at every turn would never come to a proof.
        """
        if not self._is_owner or not self._has_last_turn:
            return {}
        return {turn.key: turn.generated_tokens for turn in self._last_run()}

    @property
    def _is_owner(self) -> bool:
        """A history says nothing of named sources, so only its name leads to a session that has any."""
        return self._transcript.owner == self._history.owner and not self._transcript.named

    @property
    def _has_preamble(self) -> bool:
        return self._transcript.preamble_key == self._history.preamble_key

    @property
    def _has_last_turn(self) -> bool:
        return len(self._turns) - 1 in self._held[-1:]

    @property
    def _regenerates(self) -> bool:
        """Whether the history replaces only the session's last reply, or its last exchange."""
        kept = last_exchange_start([turn.key for turn in self._turns]) or len(self._turns) - 1
        if self._has_preamble and 0 < kept <= self._common:
            return True
        return tuple(turn.key for turn in self._turns[self._common : -1]) == self._history.keys[self._common :]

    @functools.cached_property
    def _trimmed(self) -> dict[int, int]:
        if self._common == len(self._turns):
            return {}
        return after_trimming([turn.key for turn in self._turns], self._history.keys[:-1])

    @functools.cached_property
    def _held(self) -> list[int]:
        """The indices of the session's turns that the history has."""
        return sorted(self._trimmed.values() or range(self._common))

    def _last_run(self) -> Iterator[Message]:
        """The turns that it has after the last that it leaves out, newest first. Earlier ones did not see that one."""
        for back, index in enumerate(reversed(self._held)):
            if index != self._held[-1] - back:
                return
            yield self._turns[index]

    def _has_call_id(self) -> bool:
        ids = {call.id for sent in self._history.messages for call in sent.calls}
        rewritten = [] if self._trimmed else self._turns[self._common : self._common + 1]  # clients add defaults
        return any(turn.call_id in ids for turn in [*self._last_run(), *rewritten])

    def _has_replies(self, needed_tokens: int) -> bool:
        """The longest does not count, because any one reply may be the usual answer to an app's opening."""
        longest: set[int] = set()
        others: set[int] = set()
        replies = {turn.key: turn for turn in self._last_run() if turn.generated_tokens}
        for reply in replies.values():
            tokens = set(joined(reply.blocks)[-reply.generated_tokens :].tolist())
            shorter, longest = sorted((tokens, longest), key=len)
            others |= shorter
            if len(others) >= needed_tokens:
                return True
        return False
