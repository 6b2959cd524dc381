"""Runs one planned step on the device."""

import logging
from collections.abc import Sequence

import torch

from evoke_dist.engine.executor.forward import forward
from evoke_dist.engine.executor.graphs import DecodeGraphs, is_decode
from evoke_dist.engine.executor.sampler import likeliest, sample, score
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import Embed, ForwardPass, ModelWork, PassOutput, Ranked, Rerank
from evoke_dist.errors import ModelError
from evoke_dist.model.decoder import Decoder
from evoke_dist.recall.embedder import Embedder
from evoke_dist.recall.reranker import Reranker

_log = logging.getLogger(__name__)


class Executor:
    def __init__(self, decoder: Decoder, pages: HotPages, embedder: Embedder, reranker: Reranker | None = None) -> None:
        self._decoder, self._pages, self._embedder, self._reranker = decoder, pages, embedder, reranker
        self.graphs = DecodeGraphs(decoder, pages) if decoder.kernels.capturable else None
        self.prefilled_tokens = 0

    def execute(self, step: Sequence[ModelWork]) -> Sequence[object]:
        """Returns each item's result, or the exception that it caused. Raises if the device can no longer be used."""
        try:
            return self._execute(step)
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
        self._pages.wait_for_copies()
        # A scoring pass has logits for every token, so each runs alone to bound their memory.
        scoring = [({index: passes[index]}, None) for index in passes if passes[index].scoring]
        others = {index: each for index, each in passes.items() if not each.scoring}
        replayed = {index: each for index, each in others.items() if self.graphs and is_decode(each)}
        eager = {index: each for index, each in others.items() if index not in replayed}
        for batch, graphs in ((replayed, self.graphs), (eager, None), *scoring):
            if batch:
                results |= zip(batch, self._run(list(batch.values()), graphs), strict=True)
        if self._pages.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # other threads copy the new pages as soon as the step ends
        self.prefilled_tokens += sum(len(each.tokens) for each in passes.values() if len(each.tokens) > 1)
        return [results[index] for index in range(len(step))]

    def _run(self, passes: list[ForwardPass], graphs: DecodeGraphs | None) -> list[PassOutput | ModelError]:
        logits, masses = graphs.forward(passes) if graphs else forward(self._decoder, self._pages, passes)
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
