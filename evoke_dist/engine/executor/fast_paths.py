"""Checks a GPU's fast paths on a short prompt as the engine starts, and turns off those that are wrong.

Each is compared with the plainer path below it: the Triton kernels with the reference kernels, graphs and running ahead
with an eager pass, and a restored block with the original. The checks write to the hot tier, so it must be unused.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evoke_client.api.requests import CODECS
from evoke_client.errors import ModelError
from evoke_dist.engine.executor.forward import BatchOutput, forward
from evoke_dist.engine.executor.graphs import DecodeGraphs
from evoke_dist.engine.executor.run_ahead import RunAhead
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import Carry, ForwardPass, Mass, PassOutput, SamplingParams
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.model.decoder import BaseDecoder
from evoke_kernels.checked import CheckedKernels, describe, relative_error

_PROMPT_TOKENS = 160  # enough for a decode to split its context
_BLOCK_TOKENS = 45
_SLOTS = 255  # after slot 0, which capturing a graph writes. The smallest hot tier has 256
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.15}  # for a pass through all layers
_log = logging.getLogger(__name__)


class FastPaths(NamedTuple):
    graphs: DecodeGraphs | None
    disabled: dict[str, str]  # the reasons, by path


def warning(path: str, reason: str) -> str:
    return f"the fast path '{path}' is off, because {reason}"


@torch.inference_mode()
def check_fast_paths(decoder: BaseDecoder, pages: HotPages) -> FastPaths:
    """With tensor parallelism, every rank calls this, and decides for itself. It costs a CPU engine nothing."""
    kernels = decoder.kernels
    if not isinstance(kernels, CheckedKernels):
        pages.copy_in_order()
        return FastPaths(None, {})
    prompt = _Prompt(decoder, pages)
    prompt.prefill()
    _convert_pages(kernels, pages)
    kernels.is_checking = False
    _check_restore(kernels, prompt, pages)
    graphs, disabled = _check_decoding(decoder, pages, prompt)
    disabled = kernels.disabled | disabled
    for path, reason in disabled.items():
        _log.warning(warning(path, reason))
    return FastPaths(graphs, disabled)


class _Prompt:
    """Random tokens, whose KV lies in shuffled slots."""

    def __init__(self, decoder: BaseDecoder, pages: HotPages) -> None:
        self._decoder = decoder
        self._pages = pages
        random = np.random.default_rng(0)
        count = min(_PROMPT_TOKENS, decoder.max_positions)
        self._tokens = random.integers(decoder.shape.vocabulary // 2, size=count, dtype=np.int32)
        shuffled = random.permutation(_SLOTS).astype(np.int32) + 1
        self.slots = shuffled[:count]
        self._unused = shuffled[count:]

    def prefill(self) -> None:
        """Uses, and so compiles, the kernels of a document's two parts, a question, and a long and a short decode."""
        count = len(self._tokens)
        for start, end, mass in (
            (0, count // 2, None),
            (count // 2, 3 * count // 4, None),
            (3 * count // 4, count - 1, Mass.TOTAL),
            (count - 1, count, Mass.TOTAL),
            (count // 16, count // 16 + 1, None),
        ):
            positions = np.arange(start, end, dtype=np.int32)
            carry = Carry({0: None}) if self._decoder.cache.state_numbers else None
            work = ForwardPass(
                self._tokens[start:end], positions, self.slots[:end], SamplingParams(), mass, carry=carry
            )
            forward(self._decoder, self._pages, [work])
        self._pages.wait_for_step()

    def new_slots(self, count: int) -> Slots:
        slots = self._unused[:count]
        self._unused = self._unused[count:]
        return slots

    def decodes(self) -> list[ForwardPass]:
        """The same batch at each call, of three lengths, but with new slots for its tokens."""
        count = len(self._tokens)
        decodes = []
        for position in (count // 2, count - 1, count // 16):
            slots = np.append(self.slots[:position], self.new_slots(1))
            token = self._tokens[position : position + 1]
            decodes.append(ForwardPass(token, np.array([position], np.int32), slots, SamplingParams(), Mass.TOTAL))
        return decodes

    def kv(self, slots: Slots) -> Tensor:
        """Reads the slots with torch alone: [slots, all their numbers]."""
        table = torch.from_numpy(self._pages.of(slots)).to(self._pages.device)
        tables = table.split_with_sizes([pool.rows for pool in self._decoder.cache.pools])
        return torch.cat([pool[own.T].flatten(1) for pool, own in zip(self._pages.pools, tables, strict=True)], dim=1)

    def outcome(self, run: Callable[[list[ForwardPass]], BatchOutput]) -> list[Tensor]:
        """All that decoding a batch gives: its logits, its tokens' KV, and each one's attention mass."""
        decodes = self.decodes()
        logits, masses = run(decodes)
        assert logits is not None
        centred = logits.float() - logits.float().mean(dim=1, keepdim=True)
        kv = self.kv(np.array([each.slots[-1] for each in decodes]))
        return [centred, kv, *(torch.tensor(mass) for (mass,) in masses)]


def _convert_pages(kernels: CheckedKernels, pages: HotPages) -> None:
    """Uses, and so compiles, the kernels of every codec."""
    seeded = torch.Generator().manual_seed(0)
    table = torch.randperm(2 * _BLOCK_TOKENS, dtype=torch.int32, generator=seeded).view(2, -1).to(pages.device)
    for pool in pages.pools:
        scratch = torch.randn(table.numel(), *pool.shape[1:], generator=seeded).to(pool)
        for bits in CODECS.values():
            kernels.unpack(scratch, table, kernels.pack(scratch, table, bits), bits)


def _check_restore(kernels: CheckedKernels, prompt: _Prompt, pages: HotPages) -> None:
    sources = prompt.slots[:_BLOCK_TOKENS]
    targets = prompt.new_slots(len(sources))

    def comes_back() -> bool:
        pages.copy_in(pages.of(targets), pages.copy_out(pages.of(sources)))
        pages.wait_for_copies()
        return torch.equal(prompt.kv(targets).view(torch.uint8), prompt.kv(sources).view(torch.uint8))

    if "restore" not in kernels.disabled:
        if comes_back():
            return
        kernels.disable("restore", "a block that was saved and restored differs from the original")
    pages.copy_in_order()
    if not comes_back():
        raise ModelError("KV changes when it is copied to the host and back, even by torch: the device may be faulty")


def _check_decoding(decoder: BaseDecoder, pages: HotPages, prompt: _Prompt) -> FastPaths:
    if not decoder.capturable:
        return FastPaths(None, {})
    if not decoder.kernels.capturable:
        return FastPaths(None, dict.fromkeys(("graphs", "run_ahead"), "it needs 'attention'"))
    graphs = DecodeGraphs(decoder, pages)
    expected = prompt.outcome(functools.partial(forward, decoder, pages))

    def replay(decodes: list[ForwardPass]) -> BatchOutput:
        graphs.warm_up()
        if not graphs.can_replay(decodes):
            raise RuntimeError("a CUDA graph could not be captured")
        return graphs.launch(decodes)()

    def run_ahead(decodes: list[ForwardPass]) -> BatchOutput:
        ahead = RunAhead(graphs, pages, decoder.max_positions)
        before = [replace(each, positions=each.positions - 1, slots=each.slots[:-1]) for each in decodes]
        ahead.launch(before, [PassOutput(int(each.tokens[0])) for each in decodes])
        taken = ahead.take(decodes)
        assert taken
        return taken[1]

    def fault_of(run: Callable[[list[ForwardPass]], BatchOutput]) -> str | None:
        try:
            worst = max(map(relative_error, prompt.outcome(run), expected))
        except Exception as error:
            pages.wait_for_step()  # raises again after an error that has poisoned the CUDA context
            return f"it does not run: {describe(error)}"
        return f"it differs from an eager pass by {worst:.1%}" if worst > _TOLERANCES[pages.tensor.dtype] else None

    if fault := fault_of(replay):
        return FastPaths(None, {"graphs": fault, "run_ahead": "it needs 'graphs'"})
    if fault := fault_of(run_ahead):
        return FastPaths(graphs, {"run_ahead": fault})
    return FastPaths(graphs, {})
