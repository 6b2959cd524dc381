"""The interface of a decoder, over a paged KV cache whose keys are stored before RoPE, and the compact decoder.

The compact decoder is the fast path, for the Llama family and those like it. modules/ runs the other families.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from evoke_dist.blocks.keys import digest
from evoke_dist.model.architecture import Architecture, Shape
from evoke_dist.model.parallel import ONLY_RANK, Rank
from evoke_dist.model.weights import Weights
from evoke_kernels import Kernels, Layer, Linear, NativeKernels, NativeStack, PageTable, SlotView

LayerState = dict[tuple[str, int], Tensor]  # one recurrent layer's tensors, by kind and number; each [1, ...]
State = dict[int, LayerState]  # of all recurrent layers, after some token. It never changes once a step has filled it


@dataclass(frozen=True, eq=False)
class Run:
    """Some of a sequence's rows, on their way through the recurrent layers."""

    rows: slice
    before: State | None  # None at the sequence's start. It may be the `after` of an earlier run in the same step
    after: State  # the step fills it


@dataclass(frozen=True)
class View:
    """One sequence in a batch: its rows, and the pages that they attend to, including their own unwritten pages."""

    rows: slice
    tables: Sequence[PageTable]  # for each layer that keeps pages, pool by pool
    mass: Sequence[Tensor | None]  # for each layer, shaped like its table; accumulates attention weights
    peak: bool = False  # whether `mass` keeps each slot's highest weight instead of the sum


@dataclass(frozen=True)
class Step:
    """The input of one forward pass: the new tokens of one or more sequences."""

    tokens: Tensor  # [new]
    positions: Tensor  # [new] int32, ascending within each view
    new_pages: Sequence[Tensor]  # for each layer, [kv_heads, new] int32
    views: Sequence[View]
    logit_rows: Tensor | None  # the rows to compute logits for
    runs: Sequence[Run] = ()  # of all rows, if the model has recurrent layers


class BaseDecoder(ABC):
    """With tensor parallelism, every rank runs every step, and the pools have only that rank's KV heads."""

    stack: NativeStack | None = None

    def __init__(self, shape: Shape, kernels: Kernels, max_positions: int, rank: Rank) -> None:
        self.shape, self.kernels, self.max_positions, self.rank = shape, kernels, max_positions, rank
        self.cache = shape.cache.on(rank)
        self.capturable = False  # whether a CUDA graph can capture its steps

    @property
    @abstractmethod
    def identity(self) -> tuple[str, str]:
        """What its KV depends on beside the weights: the settings of its layers, and those of RoPE."""

    @abstractmethod
    def forward(self, pools: Sequence[Tensor], step: Step) -> Tensor | None:
        """Writes the new tokens' KV into the pools. Returns logits [logit_rows, vocabulary], or None without any."""

    def forward_stacked(
        self, pool: Tensor, tokens: Tensor, positions: Tensor, views: Sequence[SlotView]
    ) -> Tensor | None:
        """Computes the same result as `forward` in one native call. Only a decoder with a `stack` has it."""
        raise NotImplementedError

    def pack_state(self, state: State) -> Tensor:
        """[state_numbers] of STATE_DTYPE. Only a decoder with recurrent layers has it."""
        raise NotImplementedError

    def unpack_state(self, numbers: Tensor) -> State:
        raise NotImplementedError


class Decoder(BaseDecoder):
    shape: Architecture

    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        kernels: Kernels,
        max_positions: int,
        bits: int = 0,
        rank: Rank = ONLY_RANK,
    ) -> None:
        super().__init__(shape, kernels, max_positions, rank)
        self.capturable, self._bits = kernels.capturable and rank.size == 1, bits
        self._cos_sin = shape.turns(max_positions).to(kernels.device)
        self._layers = [self._load_layer(weights, index) for index in range(shape.layers)]
        self._final_norm = self._norm(weights, "model.norm", shape.hidden) * shape.logit_scale
        embedding, head = self._load_tables(weights)
        self._head = kernels.linear(head[:1] if rank.index else head, None, bits and 8)  # only rank 0 samples
        self._embedding = embedding.to(kernels.device, kernels.weight_dtype(embedding.dtype))
        if isinstance(kernels, NativeKernels) and rank.size == 1:
            self.stack = NativeStack(kernels, self._layers, (shape.heads, shape.kv_heads), self._cos_sin, shape.epsilon)

    @property
    def identity(self) -> tuple[str, str]:
        shape = self.shape
        rope = f"{digest(shape.rope_frequencies.numpy().tobytes()).hex()} {shape.rope_scale!r}"
        scale = "" if shape.embedding_scale == 1 else f" {shape.embedding_scale!r}"
        return f"{shape.heads} {shape.epsilon!r} {shape.sliding_windows}{scale}", rope

    @torch.inference_mode()
    def forward_stacked(
        self, pool: Tensor, tokens: Tensor, positions: Tensor, views: Sequence[SlotView]
    ) -> Tensor | None:
        assert self.stack
        x = self.stack(self._embedded(tokens), positions, pool, views)
        return self._head(self.kernels.rms_norm(x, self._final_norm, self.shape.epsilon)) if len(x) else None

    @torch.inference_mode()
    def forward(self, pools: Sequence[Tensor], step: Step) -> Tensor | None:
        kernels, shape, (pool,) = self.kernels, self.shape, pools
        kv_heads = self.cache.pools[0].pages.kv_heads
        split = (kv_heads * shape.heads // shape.kv_heads, kv_heads, kv_heads)
        x = self._embedded(step.tokens)  # [new, hidden]
        for index, layer in enumerate(self._layers):
            projected = layer.qkv(kernels.rms_norm(x, layer.attention_norm, shape.epsilon))
            queries, keys, values = projected.view(-1, sum(split), shape.head_dim).split_with_sizes(split, 1)
            if layer.head_norms:
                queries = kernels.rms_norm(queries, layer.head_norms[0], shape.epsilon)
                keys = kernels.rms_norm(keys, layer.head_norms[1], shape.epsilon)
            kernels.write(pool, step.new_pages[index], keys, values)
            last = index == shape.layers - 1
            if last and step.logit_rows is None and all(view.mass[index] is None for view in step.views):
                return None
            attended = self._attend(pool, step, index, queries)
            if last:  # after the last layer, only the rows that need logits matter
                if step.logit_rows is None:
                    return None
                x, attended = x[step.logit_rows], attended[step.logit_rows]
            x = self._summed(layer.output, attended, x)
            gated = kernels.swiglu(layer.gate_up(kernels.rms_norm(x, layer.mlp_norm, shape.epsilon)))
            x = self._summed(layer.down, gated, x)
        return self._head(kernels.rms_norm(x, self._final_norm, shape.epsilon))

    def _attend(self, pool: Tensor, step: Step, layer: int, queries: Tensor) -> Tensor:
        """Rotates the queries [new, heads, head_dim], and gives each view's rows its own attention."""
        turns, window = self._cos_sin, self._layers[layer].window

        def attend(view: View, queries: Tensor, positions: Tensor) -> Tensor:
            table, mass = view.tables[layer], view.mass[layer]
            return self.kernels.attend(queries, positions, pool, table, turns, window, mass, view.peak)

        queries = self.kernels.rope(queries, step.positions, turns)
        if len(step.views) == 1:
            return attend(step.views[0], queries, step.positions)
        return torch.cat([attend(view, queries[view.rows], step.positions[view.rows]) for view in step.views])

    def _embedded(self, tokens: Tensor) -> Tensor:
        x = self._embedding[tokens].to(self.kernels.activation_dtype)
        return x if self.shape.embedding_scale == 1 else x * self.shape.embedding_scale

    def _summed(self, linear: Linear, inputs: Tensor, residual: Tensor) -> Tensor:
        """Each rank has some of the inputs."""
        return self.rank.all_reduce(linear(inputs, None if self.rank.index else residual))

    def _load_tables(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """The embedding and the output layer. As in transformers, they are tied only if the checkpoint lacks one."""
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        if self.shape.tied:
            names = [name for name in names if name in weights] or names
        tables = [weights.read(name, self.shape.vocabulary, self.shape.hidden) for name in names]
        return tables[0], tables[-1]

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        shape, prefix = self.shape, f"model.layers.{index}"
        query_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        queries, kv = (self.rank.columns(width, width // shape.kv_heads) for width in (query_width, kv_width))
        inner = self.rank.columns(shape.intermediate)
        own = {"q": queries, "k": kv, "v": kv, "o": queries, "gate": inner, "up": inner, "down": inner}

        def read(module: str, name: str, outputs: int, inputs: int) -> Tensor:
            if module != "mlp" or not shape.fused_mlp:
                return weights.read(f"{prefix}.{module}.{name}_proj.weight", outputs, inputs)
            if name == "down":
                return weights.read(f"{prefix}.shared_mlp.output_linear.weight", outputs, inputs)
            return weights.read(f"{prefix}.shared_mlp.input_linear.weight", 2 * outputs, inputs).chunk(2)[name == "up"]

        def fused(module: str, inputs: int, **outputs: int) -> Linear:
            """A rank has some inputs of `o` and `down`, and some outputs of the others."""
            is_summed, matrices, biases = bool(outputs.keys() & {"o", "down"}), [], []
            for name, width in outputs.items():
                weight = read(module, name, width, inputs)
                matrices.append(weight[:, own[name]] if is_summed else weight[own[name]])
                if name in shape.biased:
                    bias = weights.read(f"{prefix}.{module}.{name}_proj.bias", width)
                    biases.append(bias * (not self.rank.index) if is_summed else bias[own[name]])
            return self.kernels.linear(torch.cat(matrices), torch.cat(biases) if biases else None, self._bits)

        def head_norm(name: str) -> Tensor:
            return self._norm(weights, f"{prefix}.self_attn.{name}_norm", shape.head_dim)

        return Layer(
            attention_norm=self._norm(weights, f"{prefix}.input_layernorm", shape.hidden),
            qkv=fused("self_attn", shape.hidden, q=query_width, k=kv_width, v=kv_width),
            head_norms=(head_norm("q"), head_norm("k")) if shape.normalises_heads else None,
            output=fused("self_attn", query_width, o=shape.hidden),
            mlp_norm=self._norm(weights, f"{prefix}.post_attention_layernorm", shape.hidden),
            gate_up=fused("mlp", shape.hidden, gate=shape.intermediate, up=shape.intermediate),
            down=fused("mlp", shape.intermediate, down=shape.hidden),
            window=shape.sliding_windows[index],
        )

    def _norm(self, weights: Weights, name: str, width: int) -> Tensor:
        return weights.read(f"{name}.weight", width).to(self.kernels.device, self.kernels.activation_dtype)
