"""Runs one planned step on the device."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evoke_client.errors import InputError, ModelError
from evoke_dist.engine.executor.fast_paths import check_fast_paths
from evoke_dist.engine.executor.forward import BatchOutput, forward
from evoke_dist.engine.executor.graphs import DecodeGraphs, is_decode
from evoke_dist.engine.executor.run_ahead import RunAhead
from evoke_dist.engine.executor.sampler import likeliest, sample, score
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.kv.sharded_pages import Follower
from evoke_dist.engine.scheduler.needs import (
    DEFERRED,
    Embed,
    ForwardPass,
    ModelWork,
    PassOutput,
    Ranked,
    Rerank,
)
from evoke_dist.model.decoder import BaseDecoder
from evoke_dist.recall.embedder import Embedder
from evoke_dist.recall.reranker import Reranker

_log = logging.getLogger(__name__)


class RanksOutOfStepError(Exception):
    """A forward pass failed half way, so the ranks' later sums would not match up."""


def follow(decoder: BaseDecoder, pages: HotPages, passes: Sequence[ForwardPass]) -> list[list[NDArray[np.float32]]]:
    """Runs the passes on a rank other than 0. Returns their attention mass."""
    pages.wait_for_copies()
    masses = forward(decoder, pages, passes)[1]
    pages.wait_for_step()
    return masses


class Executor:
    def __init__(
        self,
        decoder: BaseDecoder,
        pages: HotPages,
        embedder: Embedder,
        reranker: Reranker | None = None,
        followers: Sequence[Follower] = (),
    ) -> None:
        self._decoder, self._pages, self._embedder, self._reranker = decoder, pages, embedder, reranker
        self._followers = followers
        self.graphs, self.disabled_paths = check_fast_paths(decoder, pages)
        self._ahead = None
        if self.graphs and "run_ahead" not in self.disabled_paths:
            self._ahead = RunAhead(self.graphs, pages, decoder.max_positions)
        self.prefilled_tokens = 0

    def execute(self, step: Sequence[ModelWork]) -> Sequence[object]:
        """Returns each item's result, its exception or DEFERRED. Raises if the device can no longer be used."""
        try:
            return self._execute(step)
        except RanksOutOfStepError:
            raise
        except Exception as error:
            if self._pages.device.type == "cuda":
                torch.cuda.synchronize()  # raises again after an error that has poisoned the CUDA context
            if len(step) == 1:
                return [error]
            _log.warning("a step failed, so its %d requests are run one at a time: %r", len(step), error)
        return [result for work in step for result in self.execute([work])]  # a pass can safely be repeated

    @torch.inference_mode()
    def _execute(self, step: Sequence[ModelWork]) -> list[object]:
        results: dict[int, object] = {}
        for index, work in enumerate(step):
            if isinstance(work, Embed):
                results[index] = self._embedder(work.texts, work.is_query)
            elif isinstance(work, Rerank):
                results[index] = self._reranker(work.question, work.texts) if self._reranker else None
        passes = {index: work for index, work in enumerate(step) if isinstance(work, ForwardPass)}
        for each in passes.values():
            self._check_tokens(each)
        self._pages.wait_for_copies()
        # A scoring pass has logits for every token, so each runs alone to bound their memory.
        scoring = [{index: passes[index]} for index in passes if passes[index].scoring]
        others = {index: each for index, each in passes.items() if not each.scoring}
        replayed = {index: each for index, each in others.items() if self.graphs and is_decode(each)}
        eager = {index: each for index, each in others.items() if index not in replayed}
        for batch in filter(None, (replayed, eager, *scoring)):
            own = list(batch.values())
            results |= zip(batch, self._decode(own) if batch is replayed else self._run_with_drafts(own), strict=True)
        self._pages.wait_for_step()  # other threads copy the new pages as soon as the step ends
        if self._ahead and replayed:
            self._ahead.launch(list(replayed.values()), [results[index] for index in replayed])
        self.prefilled_tokens += sum(len(each.tokens) for each in passes.values() if len(each.tokens) > 1)
        return [results[index] for index in range(len(step))]

    def _check_tokens(self, work: ForwardPass) -> None:
        """A tokenizer may have more tokens than its model has embeddings."""
        if (highest := int(work.tokens.max())) >= self._decoder.shape.vocabulary:
            raise InputError(f"the text has the token {highest}, for which the model has no embedding")

    def _decode(self, decodes: list[ForwardPass]) -> list[object]:
        """If some of the passes ran ahead, the others are deferred, because a second replay would double the step."""
        if not self._ahead or not (taken := self._ahead.take(decodes)):
            return self._run_with_drafts(decodes, self.graphs)
        indices, output = taken
        found = dict(zip(indices, _sampled([decodes[index] for index in indices], output), strict=True))
        return [found.get(index, DEFERRED) for index in range(len(decodes))]

    def _forward(self, passes: list[ForwardPass]) -> BatchOutput:
        theirs = [follower.forward(passes) for follower in self._followers]
        try:
            logits, masses = forward(self._decoder, self._pages, passes)
            for other in theirs:
                masses = [list(map(np.add, *pair)) for pair in zip(masses, other.result(), strict=True)]
        except Exception as error:
            if theirs:
                raise RanksOutOfStepError(repr(error)) from error
            raise
        return logits, masses

    def _run_with_drafts(self, passes: list[ForwardPass], graphs: DecodeGraphs | None = None) -> list[object]:
        """A layer writes the KV of all rows before any attends, so a drafted token runs as an ordinary decode."""
        outputs, found = (
            iter(self._run([row for each in passes for row in (each, *each.draft)], graphs)),
            list[object](),
        )
        for each in passes:
            first, *later = islice(outputs, 1 + len(each.draft))
            draft: list[Any] = list(takewhile(lambda output: isinstance(output, PassOutput), later))
            found.append(replace(first, draft=draft) if draft and isinstance(first, PassOutput) else first)
        return found

    def _run(self, passes: list[ForwardPass], graphs: DecodeGraphs | None) -> list[PassOutput | ModelError]:
        return _sampled(passes, graphs.launch(passes)() if graphs else self._forward(passes))


def _sampled(passes: list[ForwardPass], output: BatchOutput) -> list[PassOutput | ModelError]:
    logits, masses = output
    params, scores = [each.sampling for each in passes if each.sampling], list[tuple[float, Ranked]]()
    if logits is not None and (scoring := passes[0].scoring):
        scores, logits = score(logits, scoring), logits[-1:]
    sampled = iter(sample(logits, params) if logits is not None and params else ())
    tops = iter(() if logits is None else likeliest(logits, params))
    outputs = list[PassOutput | ModelError]()
    for each, mass in zip(passes, masses, strict=True):
        (token, logprob), top = (next(sampled), next(tops)) if each.sampling else ((None, None), ())
        if each.sampling and token is None:
            outputs.append(ModelError("the model's logits are not finite: try the dtype bfloat16 or float32"))
        else:
            outputs.append(PassOutput(token, logprob, mass, top, scores))
    return outputs
