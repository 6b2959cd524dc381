"""Runs a model's recurrent layers (gated DeltaNet, Mamba, convolutions) on a batch, each sequence from its own state.

The layers are transformers' own. Each call gives one a cache that holds a copy of the state, so no state ever changes.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from evoke_dist.model.cache_layout import STATE_DTYPE
from evoke_dist.model.decoder import LayerState, Run, State
from evoke_dist.model.modules.recording import as_one
from evoke_dist.model.modules.replays import MOST_ROWS, Replays


class Mixers:
    """Takes over the modules that have a convolution and use the cache. Without `runs`, they pass their input on."""

    def __init__(self, model: Any, replays: Replays | None = None) -> None:
        text = model.config.get_text_config()
        self.runs: Sequence[Run] = ()
        self._replays = replays
        self._states_in_layer = getattr(text, "number_of_conv_states", 1)
        self._modules = [module for module in model.modules() if _is_mixer(module)]
        self._forwards: list[Callable[..., Tensor]] = [module.forward for module in self._modules]
        self._examples: list[LayerState] = []  # on the meta device
        self._must_step = False  # whether its layers go on from a state only one token at a time
        for index, module in enumerate(self._modules):
            module.forward = functools.partial(self._forward, index)

    @property
    def state_numbers(self) -> int:
        return sum(each.numel() for example in self._examples for each in example.values())

    def pack(self, state: State) -> Tensor:
        """[state_numbers]"""
        layers = (state[index] for index in range(len(self._modules)))
        return torch.cat([each.flatten().to(STATE_DTYPE) for layer in layers for each in layer.values()])

    def unpack(self, numbers: Tensor) -> State:
        pieces = iter(numbers.split_with_sizes([each.numel() for layer in self._examples for each in layer.values()]))
        return {
            index: {name: next(pieces).view(like.shape).to(like.dtype) for name, like in example.items()}
            for index, example in enumerate(self._examples)
        }

    def _forward(self, index: int, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """From [1, new, hidden] to the same."""
        if index == len(self._examples):
            self._examples.append(self._example(index, hidden_states))
        return as_one(self._mix, index, hidden_states) if self.runs else hidden_states

    def _mix(self, index: int, hidden_states: Tensor) -> Tensor:
        if len(self.runs) == 1:
            (run,) = self.runs
            outputs, run.after[index] = self._call(
                index, hidden_states, None if run.before is None else run.before[index]
            )
            return outputs
        mixed = torch.empty_like(hidden_states)
        for batch in _batches(self.runs, index):
            before = _joined([run.before[index] for run in batch if run.before is not None])
            inputs = torch.cat([hidden_states[:, run.rows] for run in batch])
            outputs, after = self._call(index, inputs, before)
            for row, run in enumerate(batch):
                mixed[0, run.rows] = outputs[row]
                own = {name: each[row : row + 1] for name, each in after.items()}
                # A view would keep the whole batch's states in memory.
                run.after[index] = {name: each.clone() for name, each in own.items()} if len(batch) > 1 else own
        return mixed

    def _call(self, index: int, inputs: Tensor, before: LayerState | None) -> tuple[Tensor, LayerState]:
        """`inputs` is [sequences, new, hidden], and a state has a row for each sequence."""
        sequences, tokens, _ = inputs.shape
        if before and tokens > 1 and self._must_step:
            pieces = []
            for token in inputs.split(1, dim=1):
                output, before = self._call(index, token, before)
                pieces.append(output)
            return torch.cat(pieces, dim=1), before
        if not (before and tokens == 1 and self._replays and sequences <= MOST_ROWS):
            return self._run_layer(index, inputs, before)

        def decode(inputs: Tensor, *state: Tensor) -> list[Tensor]:
            outputs, after = self._run_layer(index, inputs, dict(zip(before, state, strict=True)))
            return [outputs, *(after[name] for name in before)]

        outputs, *after = self._replays.run(index, decode, inputs, *before.values())
        return outputs, dict(zip(before, after, strict=True))

    def _run_layer(self, index: int, inputs: Tensor, before: LayerState | None) -> tuple[Tensor, LayerState]:
        layer: Any = LinearAttentionLayer(number_of_states=self._states_in_layer)
        for (kind, number), each in (before or {}).items():
            update = layer.update_conv_state if kind == "convolution" else layer.update_recurrent_state
            update(each, number)
        outputs = self._forwards[index](inputs, cache=Cache([layer] * (self._modules[index].layer_idx + 1)))
        kinds = {"convolution": layer.conv_states, "recurrence": layer.recurrent_states}
        after = {(kind, number): it for kind, held in kinds.items() for number, it in held.items() if it is not None}
        return outputs, after

    def _example(self, index: int, hidden_states: Tensor) -> LayerState:
        """The shapes of a layer's state. A layer with the same shapes of weights as an earlier one is not tried."""
        for earlier, example in zip(self._modules, self._examples, strict=False):
            if _weight_shapes(earlier) == _weight_shapes(self._modules[index]) and self._states_in_layer == 1:
                return example
        two = hidden_states[:1, :1].repeat(1, 2, 1)
        _, state = self._run_layer(index, two, None)
        if any(kind == "recurrence" for kind, _ in state):  # Mamba 1's prefill starts from zero, whatever it is given
            other = {(kind, number): each + (kind == "recurrence") for (kind, number), each in state.items()}
            self._must_step |= torch.equal(*(self._run_layer(index, two, each)[0] for each in (state, other)))
        return {name: each.to("meta") for name, each in state.items()}


def _is_mixer(module: Any) -> bool:
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and hasattr(module, "layer_idx") and "cache" in inspect.signature(module.forward).parameters


def _weight_shapes(module: nn.Module) -> list[torch.Size]:
    return [each.shape for each in module.parameters()]


def _joined(states: Sequence[LayerState]) -> LayerState | None:
    return {name: torch.cat([each[name] for each in states]) for name in states[0]} if states else None


def _batches(runs: Sequence[Run], index: int) -> Iterator[list[Run]]:
    """Decodes run together, and prefills alone. A run that continues another comes after it."""
    waiting = list(runs)
    while waiting:
        ready = [run for run in waiting if run.before is None or index in run.before]
        waiting = [run for run in waiting if run not in ready]
        decodes = [run for run in ready if run.before is not None and run.rows.stop - run.rows.start == 1]
        yield from ([run] for run in ready if run not in decodes)
        if decodes:
            yield decodes
