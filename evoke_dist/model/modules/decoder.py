"""A decoder that is transformers' own model.

Every token is given position 0, where RoPE turns nothing, so its keys reach our attention function unrotated. The
kernel then applies the layer's own RoPE, window, scale and soft cap.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from evoke_dist.blocks.keys import digest
from evoke_dist.model.architecture import Shape, cannot_run
from evoke_dist.model.decoder import BaseDecoder, Step, View
from evoke_dist.model.modules.linears import replace_linears, replace_norms
from evoke_dist.model.modules.probe import UnsupportedError, probe_layers
from evoke_dist.model.parallel import Rank
from evoke_kernels import Kernels, PageTable

_NAME = "evoke"
_CHECKED_TOKENS = 24
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.15}  # relative, for the median token
_UNRELATED = ("transformers_version", "_name_or_path", "architectures", "auto_map", "use_cache", "dtype")


@dataclass
class _Call:
    """The step that the model is running."""

    pool: Tensor
    step: Step
    layer: int = 0


class ModuleDecoder(BaseDecoder):
    @torch.inference_mode()
    def __init__(
        self,
        name: str,
        folder: Path,
        shape: Shape,
        kernels: Kernels,
        dtype: torch.dtype,
        max_positions: int,
        bits: int,
        rank: Rank,
    ) -> None:
        super().__init__(shape, kernels, max_positions, rank)
        self._call: _Call | None = None
        turns = functools.cache(self._new_turns)
        try:
            self._model = self._load(folder, dtype, bits)
            self._layers = probe_layers(self._model, shape, kernels.device)
            self._placed = [(each, self._new_order(each.order), turns(each.frequencies)) for each in self._layers]
            self._check()
        except UnsupportedError as error:
            raise cannot_run(name, f"its architecture is {shape.config.model_type!r}, which {error}") from None
        except Exception as error:  # from transformers, or from a quantization library that is missing or needs a GPU
            raise cannot_run(name, f"transformers failed with {type(error).__name__}: {error}") from error

    @property
    def identity(self) -> tuple[str, str]:
        settings = {name: value for name, value in self.shape.config.to_dict().items() if name not in _UNRELATED}
        texts = json.dumps(settings, sort_keys=True, default=str), repr(self._layers)
        return digest(texts[0].encode()).hex(), digest(texts[1].encode()).hex()

    @torch.inference_mode()
    def forward(self, pool: Tensor, step: Step) -> Tensor | None:
        tokens, self._call = step.tokens.long()[None], _Call(pool, step)
        rows = tokens.new_empty(0) if step.logit_rows is None else step.logit_rows.long()
        try:
            output = self._model(tokens, position_ids=torch.zeros_like(tokens), use_cache=False, logits_to_keep=rows)
        finally:
            self._call = None
        return None if step.logit_rows is None else cast(Tensor, output.logits[0])

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From each [1, heads, new, head_dim], to [1, new, heads, head_dim]. The layers call it in their order."""
        assert self._call
        call, kernels, (layer, order, turns) = self._call, self.kernels, self._placed[self._call.layer]
        if self.rank.size > 1:
            query, key, value = (x[:, self._own(x.shape[1])] for x in (query, key, value))
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        if order is not None:
            queries, keys = queries[..., order], keys[..., order]
        kernels.write(call.pool, call.step.new_pages[call.layer], keys.contiguous(), values.contiguous())
        queries = (queries * (layer.scale * (dim := self.shape.head_dim) ** 0.5)).contiguous()  # kernels divide by that
        mixed = self.attend(call.pool, call.step, call.layer, queries, turns, layer.window, layer.soft_cap)
        call.layer += 1
        if self.rank.size > 1:
            mixed = self.rank.all_gather(mixed, self._own(self.shape.heads * dim), self.shape.heads * dim)
        return mixed.view(1, -1, self.shape.heads, dim)

    def _own(self, width: int) -> slice:
        """This rank's part of a dimension that goes by KV heads."""
        return self.rank.columns(width, width // self.shape.kv_heads)

    def _load(self, folder: Path, dtype: torch.dtype, bits: int) -> Any:
        """The weights are mapped from their files, and each is copied once, into the kernels' layout."""
        kernels, shape = self.kernels, self.shape
        transformers.logging.disable_progress_bar()
        # A quantization library's own layers compute in the dtype that they are loaded with, and on its device.
        options = (
            {"dtype": kernels.activation_dtype, "device_map": kernels.device} if shape.stored_bits else {"dtype": dtype}
        )
        model, loading = cast(Any, transformers.AutoModelForCausalLM).from_pretrained(
            folder,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            attn_implementation="eager",
            **options,
        )
        if loading["missing_keys"]:
            raise UnsupportedError(f"needs the tensor {min(loading['missing_keys'])}, and its checkpoint lacks that")
        is_exact = dtype == torch.float32 and not shape.stored_bits
        replace_linears(model, kernels, shape.stored_dtype if is_exact else None, bits, self.rank)
        for parameter in () if shape.stored_bits else model.parameters():
            parameter.data = parameter.data.to(kernels.device, kernels.activation_dtype, copy=True)
        for module in model.modules():
            module.evoke_attention = self.attention
        return model.eval() if shape.stored_bits else model.eval().to(kernels.device)

    def _check(self) -> None:
        """Compares a short prompt's logits with those that the model's own attention gives."""
        shape, device, count = self.shape, self.kernels.device, min(_CHECKED_TOKENS, self.max_positions)
        tokens = torch.randint(shape.vocabulary // 2, (count,), generator=torch.Generator().manual_seed(0)).to(device)
        self._model.set_attn_implementation("eager")
        expected = self._model(tokens[None], use_cache=False).logits[0].float()
        self._model.set_attn_implementation(_NAME)
        replace_norms(self._model, self.kernels)
        pages = torch.arange(shape.layers * self.kv_heads * count, dtype=torch.int32, device=device)
        pool = torch.zeros(len(pages), 2, shape.head_dim, dtype=self.kernels.activation_dtype, device=device)
        by_layer, positions = pages.view(shape.layers, self.kv_heads, count).unbind(), pages[:count]
        view = View(slice(0, count), [PageTable(it, positions.expand_as(it)) for it in by_layer], [None] * shape.layers)
        found = self.forward(pool, Step(tokens, positions, by_layer, [view], positions))
        assert found is not None
        errors = (found - expected).norm(dim=-1) / (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
        # Rounded activations can change a token's experts, or its codes in a layer that quantizes them.
        is_rounded = shape.stored_bits or self.kernels.weight_dtype(torch.float32) == torch.bfloat16
        if not errors.median() <= _TOLERANCES[torch.bfloat16 if is_rounded else pool.dtype]:
            raise UnsupportedError(f"gives logits that differ by {errors.median():.1%} with paged attention")

    def _new_turns(self, frequencies: tuple[float, ...]) -> Tensor:
        angles = torch.arange(self.max_positions, dtype=torch.float32)[:, None] * torch.tensor(frequencies)
        return torch.cat((angles.cos(), angles.sin()), dim=-1).to(self.kernels.device)

    def _new_order(self, order: tuple[int, ...]) -> Tensor | None:
        return None if order == tuple(sorted(order)) else torch.tensor(order, device=self.kernels.device)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    return module.evoke_attention(query, key, value), None


# With no mask function under the same name, transformers builds no masks.
transformers.AttentionInterface.register(_NAME, _attention)
