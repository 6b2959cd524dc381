"""Owns the hot tier's tensor and runs the models, one step at a time in order of arrival."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoke_dist.blocks.keys import Tokens
from evoke_dist.engine.pool import Slots
from evoke_dist.model.decoder import Step
from evoke_dist.model.loading import Model
from evoke_dist.model.sampling import Logits
from evoke_dist.recall.embedder import Embedder
from evoke_kernels import PageTable


@dataclass(frozen=True)
class Output:
    logits: Logits | None
    mass: NDArray[np.float32] | None  # [slots], summed over layers, heads and new tokens


class Runner:
    def __init__(self, model: Model, embedder: Embedder) -> None:
        self.model, self.embedder = model, embedder
        shape, self._device = model.decoder.shape, model.decoder.kernels.device
        self.token_bytes = shape.kv_bytes_per_token(model.dtype)
        self.prefilled_tokens = 0
        self.chunk_tokens = 256 if self._device.type == "cpu" else 512
        heads, capacity = shape.layers * shape.kv_heads, model.hot_tokens
        self._pages = torch.empty(heads * capacity, 2, shape.head_dim, dtype=model.dtype, device=self._device)
        self._by_slot = self._pages.view(heads, capacity, -1).view(torch.uint8)
        first_pages = torch.arange(heads, dtype=torch.int32, device=self._device) * capacity
        self._first_pages = first_pages.view(shape.layers, shape.kv_heads, 1)
        self._thread = ThreadPoolExecutor(1, "evoke-model")

    def forward(self, tokens: Tokens, places: Slots, slots: Slots, wants_logits: bool, wants_mass: bool) -> Output:
        """Computes `tokens`, which stand at `places` in a working set whose slots are `slots`, in order."""
        return self._thread.submit(self._forward, tokens, places, slots, wants_logits, wants_mass).result()

    def embed(self, texts: list[str]) -> NDArray[np.float16]:
        return self._thread.submit(self.embedder, texts).result()

    def copy_out(self, slots: Slots) -> memoryview:
        """A block's payload: [layers][kv_heads][tokens][key, value][head_dim]."""
        return self._by_slot.index_select(1, self._tensor(slots)).cpu().numpy().reshape(-1).data

    def copy_in(self, slots: Slots, payload: memoryview) -> None:
        rows = np.frombuffer(payload, np.uint8).reshape(len(self._by_slot), len(slots), -1)
        if self._device.type != "cpu":
            self._by_slot[:, self._tensor(slots)] = torch.tensor(rows, device=self._device)
            return
        # numpy copies a run at memcpy's speed, and wakes no thread pool to do it.
        target = self._by_slot.numpy()
        starts = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist()]
        for start, end in zip(starts, [*starts[1:], len(slots)], strict=True):
            target[:, slots[start] : slots[start] + end - start] = rows[:, start:end]

    def close(self) -> None:
        self._thread.shutdown()

    def _forward(self, tokens: Tokens, places: Slots, slots: Slots, wants_logits: bool, wants_mass: bool) -> Output:
        self.prefilled_tokens += len(tokens) if len(tokens) > 1 else 0
        layers, kv_heads, _ = self._first_pages.shape
        pages = self._first_pages + self._tensor(slots)  # [layers, kv_heads, slots]
        positions = torch.arange(len(slots), dtype=torch.int32, device=self._device).expand(kv_heads, -1)
        mass = torch.zeros(kv_heads, len(slots), device=self._device) if wants_mass else None
        step = Step(
            tokens=self._tensor(tokens),
            positions=self._tensor(places),
            new_pages=(self._first_pages + self._tensor(slots[places])).unbind(),
            tables=[PageTable(layer, positions) for layer in pages.unbind()],
            mass=[mass] * layers,
            wants_logits=wants_logits,
        )
        logits = self.model.decoder.forward(self._pages, step)
        return Output(
            None if logits is None else logits.float().cpu().numpy(),
            None if mass is None else mass.cpu().numpy().sum(axis=0),
        )

    def _tensor(self, values: NDArray[np.int32]) -> Tensor:
        return torch.from_numpy(values).to(self._device)
