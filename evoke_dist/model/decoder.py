"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, over a paged KV cache whose keys are stored before RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from evoke_dist.model.architecture import Architecture
from evoke_dist.model.weights import Weights
from evoke_kernels import Kernels, Layer, Linear, NativeKernels, NativeStack, PageTable, SlotView


@dataclass(frozen=True)
class View:
    """One sequence in a batch: its rows, and the pages that they attend to, including their own unwritten pages."""

    rows: slice
    tables: Sequence[PageTable]  # for each layer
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


class Decoder:
    def __init__(self, shape: Architecture, weights: Weights, kernels: Kernels, max_positions: int) -> None:
        self.shape = shape
        self.kernels = kernels
        self.max_positions = max_positions
        self._cos_sin = shape.turns(max_positions).to(kernels.device)
        self._layers = [self._load_layer(weights, index) for index in range(shape.layers)]
        self._final_norm = self._norm(weights, "model.norm", shape.hidden)
        embedding = weights.read("model.embed_tokens.weight", shape.vocabulary, shape.hidden)
        tied = shape.tied and "lm_head.weight" not in weights
        self._head = kernels.linear(embedding if tied else weights.read("lm_head.weight", *embedding.shape), None)
        self._embedding = embedding.to(kernels.device, kernels.weight_dtype(embedding.dtype))
        self.stack = None
        if isinstance(kernels, NativeKernels):
            self.stack = NativeStack(kernels, self._layers, (shape.heads, shape.kv_heads), self._cos_sin, shape.epsilon)

    @torch.inference_mode()
    def forward_stacked(
        self, pool: Tensor, tokens: Tensor, positions: Tensor, views: Sequence[SlotView]
    ) -> Tensor | None:
        """Computes the same result as `forward`, but runs all layers in one native call."""
        assert self.stack
        x = self.stack(self._embedding[tokens].float(), positions, pool, views)
        return self._head(self.kernels.rms_norm(x, self._final_norm, self.shape.epsilon)) if len(x) else None

    @torch.inference_mode()
    def forward(self, pool: Tensor, step: Step) -> Tensor | None:
        """Writes the new tokens' KV into the pool. Returns logits [logit_rows, vocabulary], or None without any."""
        kernels, shape, turns = self.kernels, self.shape, self._cos_sin
        split = (shape.heads, shape.kv_heads, shape.kv_heads)
        x = self._embedding[step.tokens].to(kernels.activation_dtype)  # [new, hidden]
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
            attended = self._attend(pool, step, index, kernels.rope(queries, step.positions, turns))
            if last:  # after the last layer, only the rows that need logits matter
                if step.logit_rows is None:
                    return None
                x, attended = x[step.logit_rows], attended[step.logit_rows]
            x = layer.output(attended, x)
            x = layer.down(kernels.swiglu(layer.gate_up(kernels.rms_norm(x, layer.mlp_norm, shape.epsilon))), x)
        return self._head(kernels.rms_norm(x, self._final_norm, shape.epsilon))

    def _attend(self, pool: Tensor, step: Step, layer: int, queries: Tensor) -> Tensor:
        def attend(view: View, queries: Tensor, positions: Tensor) -> Tensor:
            table, mass, window = view.tables[layer], view.mass[layer], self._layers[layer].window
            return self.kernels.attend(queries, positions, pool, table, self._cos_sin, window, mass, view.peak)

        if len(step.views) == 1:
            return attend(step.views[0], queries, step.positions)
        return torch.cat([attend(view, queries[view.rows], step.positions[view.rows]) for view in step.views])

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        shape, prefix = self.shape, f"model.layers.{index}"
        query_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

        def fused(module: str, inputs: int, **outputs: int) -> Linear:
            names = {f"{prefix}.{module}.{name}_proj": width for name, width in outputs.items()}
            weight = torch.cat([weights.read(f"{name}.weight", width, inputs) for name, width in names.items()])
            if next(iter(outputs)) not in shape.biased:
                return self.kernels.linear(weight, None)
            bias = torch.cat([weights.read(f"{name}.bias", width) for name, width in names.items()])
            return self.kernels.linear(weight, bias)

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
