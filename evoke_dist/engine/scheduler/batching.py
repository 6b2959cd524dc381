"""Chooses the work of each step: continuous batching with chunked prefill."""

import itertools
from dataclasses import dataclass, replace

from evoke_dist.engine.scheduler.needs import ForwardPass, ModelWork
from evoke_dist.engine.scheduler.request import Request

_EMBED_TOKENS = 8  # embedding or reranking a text takes about as long as prefilling this many tokens
_MIN_PART_TOKENS = 16


@dataclass(frozen=True)
class StepLimits:
    prefill_tokens: int  # in a step that no other request's reply waits for
    shared_prefill_tokens: int  # in any other step
    decodes: int = 256
    cheap_rows: int = 16  # up to this many decodes, memory bounds a step, so drafts may fill it


@dataclass(frozen=True)
class Scheduled:
    request: Request
    work: ModelWork
    is_last: bool = True  # False if the request's pass has more parts to come


@dataclass
class _Prefill:
    work: ModelWork
    done_tokens: int = 0

    @property
    def tokens(self) -> int:
        """How many are left."""
        work = self.work
        return len(work.tokens) - self.done_tokens if isinstance(work, ForwardPass) else _EMBED_TOKENS * len(work.texts)

    def part_tokens(self, room_tokens: int) -> int:
        """The size of its next part. A split must not change any result.

        Attention mass would be summed in another order, and a single token would go through the decode kernel.
        """
        tokens = max(room_tokens, _MIN_PART_TOKENS)
        work = self.work
        splits = isinstance(work, ForwardPass) and not (work.mass or work.scoring) and self.tokens - tokens >= 2
        return tokens if splits else self.tokens


class Batcher:
    """Holds the requests that wait for the model. Both queues are in order of waiting time."""

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self._decodes: dict[Request, ForwardPass] = {}
        self._prefills: dict[Request, _Prefill] = {}
        self._replying: set[Request] = set()  # they have begun to sample, so a caller waits for each token

    def add(self, request: Request, work: ModelWork) -> None:
        if isinstance(work, ForwardPass) and work.sampling:
            self._replying.add(request)
        if isinstance(work, ForwardPass) and len(work.tokens) == 1:
            self._decodes[request] = work
        else:
            self._prefills[request] = _Prefill(work)

    def remove(self, request: Request) -> None:
        self._decodes.pop(request, None)
        self._prefills.pop(request, None)
        self._replying.discard(request)

    def schedule(self) -> list[Scheduled]:
        """Takes the next token of every reply, then prefill up to the step's allowance.

        The prefill that has waited longest always gets a part, so that none starves. The others go shortest first,
        so that a short question never waits for the rest of a long document.
        """
        is_shared = self._replying and len(self._replying | self._prefills.keys()) > 1
        room = self._limits.shared_prefill_tokens if is_shared else self._limits.prefill_tokens
        decoding = list(itertools.islice(self._decodes, self._limits.decodes))
        step, spare_rows = [], max(self._limits.cheap_rows - len(decoding), 0)
        for request in decoding:
            work = self._decodes.pop(request)
            work = replace(work, draft=work.draft[:spare_rows]) if len(work.draft) > spare_rows else work
            spare_rows -= len(work.draft)
            step.append(Scheduled(request, work))
        if not self._prefills:
            return step
        oldest, *others = self._prefills
        room -= (guaranteed := self._prefills[oldest].part_tokens(0))
        for request in sorted(others, key=lambda other: self._prefills[other].tokens):
            if (tokens := self._prefills[request].tokens) > room:
                break
            step.append(self._take(request, tokens))
            room -= tokens
        return [*step, self._take(oldest, self._prefills[oldest].part_tokens(guaranteed + room))]

    def _take(self, request: Request, tokens: int) -> Scheduled:
        prefill = self._prefills.pop(request)
        if not isinstance(prefill.work, ForwardPass):
            return Scheduled(request, prefill.work)
        start, prefill.done_tokens = prefill.done_tokens, prefill.done_tokens + tokens
        if prefill.tokens:
            self._prefills[request] = prefill  # the rest goes to the back of the queue
        return Scheduled(request, prefill.work.part(start, prefill.done_tokens), is_last=not prefill.tokens)
