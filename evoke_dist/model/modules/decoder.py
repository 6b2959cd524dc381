"""A decoder that is transformers' own model, with its RoPE turned off, so that keys reach our attention unrotated."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from evoke_dist.blocks.keys import digest
from evoke_dist.model.architecture import Shape, cannot_run
from evoke_dist.model.cache_layout import CacheLayout
from evoke_dist.model.decoder import BaseDecoder, Run, State, Step, View
from evoke_dist.model.modules.attention import PagedAttention, Place
from evoke_dist.model.modules.latent import LatentAttention
from evoke_dist.model.modules.linears import replace_linears, replace_norms
from evoke_dist.model.modules.probe import UnsupportedError, counts_positions, kept_pages, probe_layers
from evoke_dist.model.modules.quantized import loading_options
from evoke_dist.model.modules.recording import as_one
from evoke_dist.model.modules.recurrent import Mixers
from evoke_dist.model.modules.replays import MOST_ROWS, Replays
from evoke_dist.model.modules.text_model import text_model_class
from evoke_dist.model.parallel import Rank
from evoke_kernels import Kernels, NativeKernels, PageTable

_NAME = "evoke"
_CHECKED_TOKENS = 24
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.15}  # relative, for the median token
_UNRELATED = ("transformers_version", "_name_or_path", "architectures", "auto_map", "use_cache", "dtype")


@dataclass
class _Call:
    """The step that the model is running. It is also the cache of the layers that count their positions from one."""

    pools: Sequence[Tensor]
    step: Step
    positions: Tensor  # the step's, as the model was given them
    layer: int = 0

    def get_seq_length(self, *_: Any) -> Tensor:
        """A layer adds each row's index to this."""
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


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
        # A recording cannot see into a quantization library's kernels, or the exchanges between ranks.
        can_replay = isinstance(kernels, NativeKernels) and rank.size == 1 and not shape.stored_bits
        self._replays = Replays() if can_replay else None
        count, seeded = min(_CHECKED_TOKENS, max_positions), torch.Generator().manual_seed(0)
        tokens = torch.randint(shape.vocabulary // 2, (count,), generator=seeded).to(kernels.device)
        try:
            self._model = self._load(folder, dtype, bits)
            expected = self._model(input_ids=tokens[None], use_cache=False).logits[0].float()
            self._take_over()
            self._check(tokens, expected)
        except UnsupportedError as error:
            raise cannot_run(name, f"its architecture is {shape.config.model_type!r}, which {error}") from None
        except Exception as error:  # from transformers, or from a quantization library that needs a GPU
            raise cannot_run(name, f"transformers failed with {type(error).__name__}: {error}") from error

    @property
    def identity(self) -> tuple[str, str]:
        settings = {name: value for name, value in self.shape.config.to_dict().items() if name not in _UNRELATED}
        texts = json.dumps(settings, sort_keys=True, default=str), repr(self._layers)
        return digest(texts[0].encode()).hex(), digest(texts[1].encode()).hex()

    @torch.inference_mode()
    def forward(self, pools: Sequence[Tensor], step: Step) -> Tensor | None:
        self._call = _Call(pools, step, step.positions)
        self._mixers.runs = step.runs
        rows = step.positions.new_empty(0) if step.logit_rows is None else step.logit_rows
        is_decoding = len(step.views) == len(step.tokens) == len(rows)
        try:
            if self._replays and is_decoding and len(rows) <= MOST_ROWS:
                (logits,) = self._replays.run("decode", self._run_model, step.tokens, step.positions, rows)
            else:
                (logits,) = self._run_model(step.tokens, step.positions, rows)
        finally:
            self._call = None
            self._mixers.runs = ()
        return None if step.logit_rows is None else logits

    def pack_state(self, state: State) -> Tensor:
        return self._mixers.pack(state)

    def unpack_state(self, numbers: Tensor) -> State:
        return self._mixers.unpack(numbers)

    def _run_model(self, tokens: Tensor, positions: Tensor, logit_rows: Tensor) -> list[Tensor]:
        assert self._call
        self._call.positions = positions
        given = {"input_ids": tokens.long()[None], "position_ids": positions.long()[None]}
        return [self._model(**given, use_cache=False, logits_to_keep=logit_rows.long()).logits[0]]

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """From each [1, heads, new, channels], to [1, new, heads, channels]. The layers call it in their order."""
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        return as_one(self._attend, queries, keys, values, sinks)[None].contiguous()

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        assert self._call
        call, attention = self._call, self._attentions[self._call.layer]
        call.layer += 1
        return attention(call.pools[attention.place.pool], call.step, queries, keys, values, sinks)

    def _load(self, folder: Path, dtype: torch.dtype, bits: int) -> Any:
        """The weights are mapped from their files, and each is copied once, into the kernels' layout."""
        kernels, shape = self.kernels, self.shape
        transformers.logging.disable_progress_bar()
        # A quantization library's own layers compute in the dtype that they are loaded with, and on its device.
        options = (
            {"dtype": kernels.activation_dtype, "device_map": kernels.device} if shape.stored_bits else {"dtype": dtype}
        )
        options |= loading_options(shape.config)
        model, loading = text_model_class(shape.config).from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, attn_implementation="eager", **options
        )
        if loading["missing_keys"]:
            raise UnsupportedError(f"needs the tensor {min(loading['missing_keys'])}, and its checkpoint lacks that")
        is_exact = dtype == torch.float32 and not shape.stored_bits
        replace_linears(model, kernels, shape.stored_dtype if is_exact else None, bits, self.rank)
        for parameter in () if shape.stored_bits else model.parameters():
            parameter.data = parameter.data.to(kernels.device, kernels.activation_dtype, copy=True)
        return model.eval() if shape.stored_bits else model.eval().to(kernels.device)

    def _take_over(self) -> None:
        """Puts the model's attention, recurrent layers and norms under this decoder's control."""
        shape, model = self.shape, self._model
        self._mixers = Mixers(model, Replays() if self._replays else None)
        self._layers = probe_layers(model, self._mixers, shape.vocabulary, shape.window_tokens, self.kernels.device)
        if CacheLayout.of(kept_pages(self._layers), self._mixers.state_numbers) != shape.cache:
            raise UnsupportedError("keeps another cache than its config says")
        turns, self._attentions = functools.cache(self._new_turns), list[PagedAttention]()
        for layer, place in zip(self._layers, self._places(), strict=True):
            kind = LatentAttention if layer.pages.is_latent else PagedAttention
            self._attentions.append(kind(layer, place, turns(layer.frequencies), self.kernels, self.rank))
            layer.module.evoke_attention = self._attention
            if counts_positions(layer.module):
                layer.module.register_forward_pre_hook(self._give_cache, with_kwargs=True)
        model.set_attn_implementation(_NAME)
        replace_norms(model, self.kernels)

    def _give_cache(self, _: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, named | {"cache": self._call}

    def _places(self) -> list[Place]:
        free, table = dict[Any, list[Place]](), 0
        for number, pool in enumerate(self.shape.cache.pools):
            free[pool.pages] = [Place(number, table + layer) for layer in range(pool.layers)]
            table += pool.layers
        places = list[Place]()
        for layer in self._layers:
            places.append(free[layer.pages].pop(0) if layer.shares is None else places[layer.shares])
        return places

    def _check(self, tokens: Tensor, expected: Tensor) -> None:
        """Compares a short prompt's logits with the model's own. It runs in two steps, so that the cache counts."""
        kernels, count = self.kernels, len(tokens)
        positions = torch.arange(count, dtype=torch.int32, device=kernels.device)
        pools, tables = list[Tensor](), list[PageTable]()
        for pool in self.cache.pools:
            pages = torch.arange(pool.rows * count, dtype=torch.int32, device=kernels.device)
            pools.append(pages.new_zeros(len(pages), 2, pool.pages.head_dim, dtype=kernels.activation_dtype))
            tables += [PageTable(own, positions.expand_as(own)) for own in pages.view(pool.layers, -1, count)]
        found, state = list[Any](), None
        for new in (slice(0, count // 4), slice(count // 4, count)):
            rows = slice(0, new.stop - new.start)
            view, run = View(rows, tables, [None] * len(tables)), Run(rows, state, {})
            new_pages = [table.pages[:, new].contiguous() for table in tables]
            found.append(
                self.forward(pools, Step(tokens[new], positions[new], new_pages, [view], positions[rows], [run]))
            )
            state = run.after
        spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
        error = ((torch.cat(found) - expected).norm(dim=-1) / spread).median()
        # Rounded activations can change a token's experts, or its codes in a layer that quantizes them.
        is_rounded = self.shape.stored_bits or kernels.weight_dtype(torch.float32) == torch.bfloat16
        if not error <= _TOLERANCES[torch.bfloat16 if is_rounded else kernels.activation_dtype]:
            raise UnsupportedError(f"gives logits that differ by {error:.1%} with paged attention")

    def _new_turns(self, frequencies: tuple[float, ...]) -> Tensor:
        angles = torch.arange(self.max_positions, dtype=torch.float32)[:, None] * torch.tensor(frequencies)
        return torch.cat((angles.cos(), angles.sin()), dim=-1).to(self.kernels.device)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **named: Any) -> tuple[Tensor, None]:
    return module.evoke_attention(query, key, value, named.get("s_aux")), None


# With no mask function under the same name, transformers builds no masks.
transformers.AttentionInterface.register(_NAME, _attention)
