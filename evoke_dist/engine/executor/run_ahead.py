"""Keeps the GPU decoding while the host plans the next step.

A reply nearly always goes on with the token that was just sampled, so that token's pass is launched as the step ends.
It writes its KV to a spare slot and samples nothing. A wrong guess therefore changes no request's pages, and the next
step can still sample with a grammar or a penalty that depends on the token.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evoke_dist.engine.executor.forward import BatchOutput
from evoke_dist.engine.executor.graphs import DecodeGraphs
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import DEFERRED, ForwardPass, PassOutput


@dataclass(frozen=True)
class _Launched:
    rows: dict[Hashable, int]  # by each pass's identity
    collect: Callable[[], BatchOutput]


class RunAhead:
    def __init__(self, graphs: DecodeGraphs, pages: HotPages, max_positions: int) -> None:
        self._graphs, self._pages, self._max_positions = graphs, pages, max_positions
        self._launched: _Launched | None = None

    def launch(self, decodes: Sequence[ForwardPass], results: Sequence[object]) -> None:
        """Launches the passes that follow these, and those of them that were deferred.

        A draft saves whole steps, but needs the host to see each token first. So nothing follows a step that has one.
        """
        if any(each.draft for each in decodes):
            return
        following = [self._following(each, result) for each, result in zip(decodes, results, strict=True)]
        passes = [
            replace(each, slots=np.append(each.slots[: each.positions[0]], spare))
            for each, spare in zip(filter(None, following), self._pages.spare_slots, strict=False)
        ]
        if passes:
            rows = {_identity(each): row for row, each in enumerate(passes)}
            self._launched = _Launched(rows, self._graphs.launch(passes))

    def take(self, decodes: Sequence[ForwardPass]) -> tuple[list[int], BatchOutput] | None:
        """Returns the indices of the passes that were launched, and their output. Their KV moves to their own slots."""
        launched, self._launched = self._launched, None
        if not launched:
            return None
        launched_rows = [launched.rows.get(_identity(each)) for each in decodes]
        found = [index for index, row in enumerate(launched_rows) if row is not None]
        if not found:
            self._pages.wait_for_step()  # the next replay reuses its input buffer
            return None
        pages, rows = self._pages, [row for row in launched_rows if row is not None]
        own_slots = np.array([decodes[index].slots[-1] for index in found])
        pages.move_in_step(pages.of(pages.spare_slots[rows]), pages.of(own_slots))
        logits, masses = launched.collect()
        assert logits is not None
        return found, (logits[rows], [masses[row] for row in rows])

    def _following(self, last: ForwardPass, result: object) -> ForwardPass | None:
        if result is DEFERRED:
            return last
        if not isinstance(result, PassOutput) or len(last.slots) >= self._max_positions:
            return None
        return replace(last, tokens=np.array([result.token], np.int32), positions=last.positions + 1)


def _identity(decode: ForwardPass) -> Hashable:
    return decode.context, int(decode.positions[0]), int(decode.tokens[0])
