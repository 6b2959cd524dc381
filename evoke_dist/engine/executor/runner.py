"""Runs the models for every session. Whatever is waiting when a step ends goes into the next one."""

import dataclasses
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from evoke_dist.engine.executor.forward import Output, Pass, run_passes
from evoke_dist.engine.executor.graphs import DecodeGraphs
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.errors import UnavailableError
from evoke_dist.model.loading import Model
from evoke_dist.recall.embedder import Embedder

_MOST_REPLIES = 64  # in one step
_EMBEDDED_TOGETHER = 8
_LINGER_SECONDS = 0.003
_STEP_SECONDS = 3600.0


@dataclass(eq=False)
class _Job:
    work: Pass | list[str]  # texts are to be embedded
    done: threading.Event = field(default_factory=threading.Event)
    output: Output = field(default_factory=lambda: Output(None))
    embeddings: NDArray[np.float16] | None = None
    error: Exception | None = None


class Runner:
    def __init__(self, model: Model, embedder: Embedder) -> None:
        self.model, self.embedder = model, embedder
        self.pages = HotPages(model)
        self.token_bytes = model.decoder.shape.kv_bytes_per_token(model.dtype)
        self.prefilled_tokens = 0
        on_cpu = self.pages.device.type == "cpu"
        self.chunk_tokens = 256 if on_cpu else 512
        self._slice_tokens = 96 if on_cpu else 512  # of prefill, in a step that a reply is waiting for
        self.graphs = DecodeGraphs(model.decoder, self.pages) if model.decoder.kernels.capturable else None
        self._changed = threading.Condition()
        self._decodes: list[_Job] = []
        self._others: list[_Job] = []
        self._replies = 0  # being written
        self._closed = False
        self._thread = threading.Thread(target=self._loop, name="evoke-model", daemon=True)
        self._thread.start()

    @contextmanager
    def replying(self) -> Iterator[None]:
        """While a reply is being written, steps wait a moment for its next token, and long prefills are cut up."""
        with self._changed:
            self._replies += 1
        try:
            yield
        finally:
            with self._changed:
                self._replies -= 1
                self._changed.notify_all()

    def forward(self, whole: Pass) -> Output:
        count = len(whole.tokens)
        if not self._replies or count <= self._slice_tokens or whole.mass:
            return self._wait(_Job(whole)).output
        for rows in np.array_split(np.arange(count), -(-count // self._slice_tokens)):
            wants_logits = whole.wants_logits and rows[-1] == count - 1
            piece = dataclasses.replace(
                whole, tokens=whole.tokens[rows], places=whole.places[rows], wants_logits=bool(wants_logits)
            )
            output = self._wait(_Job(piece)).output
        return output

    def embed(self, texts: list[str]) -> NDArray[np.float16]:
        embeddings = np.empty((len(texts), self.embedder.width), np.float16)
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # so that little is padding
        for start in range(0, len(texts), _EMBEDDED_TOGETHER):
            rows = by_length[start : start + _EMBEDDED_TOGETHER]
            embeddings[rows] = self._wait(_Job([texts[row] for row in rows])).embeddings
        return embeddings

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(_STEP_SECONDS)

    def _wait(self, job: _Job) -> _Job:
        with self._changed:
            if self._closed:
                raise UnavailableError("the engine is closed")
            is_decode = isinstance(job.work, Pass) and len(job.work.tokens) == 1
            (self._decodes if is_decode else self._others).append(job)
            self._changed.notify_all()
        if not job.done.wait(_STEP_SECONDS):
            raise UnavailableError(f"the model took no step in {_STEP_SECONDS:g} s")
        if job.error:
            raise job.error
        return job

    def _loop(self) -> None:
        while jobs := self._next_jobs():
            try:
                self._step(jobs)
            except Exception as error:  # it belongs to the callers; this thread must go on
                for job in jobs:
                    job.error = error
            for job in jobs:
                job.done.set()
            del jobs, job

    def _next_jobs(self) -> list[_Job]:
        """Every reply's next token, and as much other work, in order of arrival, as keeps the step short."""
        with self._changed:
            self._changed.wait_for(lambda: self._decodes or self._others or self._closed)
            self._changed.wait_for(lambda: len(self._decodes) >= self._replies, _LINGER_SECONDS)
            jobs, self._decodes = self._decodes[:_MOST_REPLIES], self._decodes[_MOST_REPLIES:]
            room, taken = self._slice_tokens if jobs else self.chunk_tokens, 0
            for job in self._others:
                room -= len(job.work.tokens) if isinstance(job.work, Pass) else 8 * len(job.work)
                if room < 0 and taken:
                    break
                taken += 1
            jobs, self._others = jobs + self._others[:taken], self._others[taken:]
            return jobs

    def _step(self, jobs: list[_Job]) -> None:
        passes = {job: job.work for job in jobs if isinstance(job.work, Pass)}
        for job in jobs:
            if isinstance(job.work, list):
                job.embeddings = self.embedder(job.work)
        if passes:
            self.prefilled_tokens += sum(len(each.tokens) for each in passes.values() if len(each.tokens) > 1)
            self.pages.await_copies()
            run = self.graphs.run if self.graphs else functools.partial(run_passes, self.model.decoder, self.pages)
            for job, output in zip(passes, run(list(passes.values())), strict=True):
                job.output = output
            if self.pages.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
