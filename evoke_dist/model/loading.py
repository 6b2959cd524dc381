"""Loads a model. It first checks, from the config alone, that the model is supported and fits in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoTokenizer

from evoke_dist.api.results import Progress
from evoke_dist.blocks.keys import KeySpace, digest
from evoke_dist.errors import InputError, ModelError
from evoke_dist.model import hub
from evoke_dist.model.architecture import Architecture, read_architecture
from evoke_dist.model.decoder import Decoder
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.weights import Weights
from evoke_dist.telemetry import machine
from evoke_dist.telemetry.machine import format_bytes
from evoke_kernels import best_kernels

if TYPE_CHECKING:
    from evoke_dist.model.grammars import GrammarCompiler

DEFAULT_MODELS = {"cpu": "HuggingFaceTB/SmolLM2-360M-Instruct", "cuda": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_HOT_TOKENS = 256
_CPU_WINDOWS = 4  # full context windows; a CPU decodes too slowly to keep more busy
_CPU_HOT_BYTES = 4 << 30


@dataclass(frozen=True)
class Model:
    name: str
    decoder: Decoder
    template: ChatTemplate
    dtype: torch.dtype
    end_tokens: frozenset[int]
    fingerprint: str
    hot_tokens: int  # the hot tier's capacity

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        """Takes a moment on first use, so it must first be used on a worker."""
        from evoke_dist.model.grammars import GrammarCompiler

        return GrammarCompiler(self.template.tokenizer, self.decoder.shape.vocabulary, self.end_tokens)

    def key_space(self, tenant: str, codec: str) -> KeySpace:
        shape = self.decoder.shape
        return KeySpace(
            weights=f"{self.fingerprint} {shape.heads} {shape.epsilon!r} {shape.sliding_windows}",
            rope=f"{digest(shape.rope_frequencies.numpy().tobytes()).hex()} {shape.rope_scale!r}",
            dtype=str(self.dtype),
            layout=f"unrotated [{shape.layers}][{shape.kv_heads}][tokens][2][{shape.head_dim}]",
            codec=codec,
            tenant=tenant,
        )


def load_model(
    name: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    hot_bytes: int | None = None,
    report: Callable[[Progress], None] = lambda _: None,
) -> Model:
    torch_device = _device(device)
    name = name or DEFAULT_MODELS[torch_device.type]
    shape = read_architecture(name, hub.read_config(name))
    precision = choose_dtype(dtype, shape, torch_device)
    kernels = best_kernels(torch_device, precision)
    weight_bytes = shape.parameters * kernels.weight_dtype(shape.stored_dtype).itemsize
    hot_tokens = _hot_tokens(name, shape, torch_device, weight_bytes, shape.kv_bytes_per_token(precision), hot_bytes)

    folder = hub.fetch(name, lambda: report(Progress(f"Downloading {name}")))
    report(Progress(f"Loading {name}"))
    tokenizer = load_tokenizer(name, folder)
    if len(tokenizer) > shape.vocabulary:
        raise ModelError(f"model {name!r} has {shape.vocabulary} embeddings for a tokenizer of {len(tokenizer)} tokens")
    template = ChatTemplate(name, tokenizer)
    weights = Weights(folder)
    decoder = Decoder(shape, weights, kernels, min(shape.window_tokens, hot_tokens))
    candidates = (tokenizer.eos_token_id, *template.end_tokens, *_configured_eos_ids(folder))
    ends = frozenset(id for id in candidates if id is not None)
    return Model(name, decoder, template, precision, ends, weights.fingerprint(), hot_tokens)


def load_tokenizer(name: str, folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # transformers and tokenizers raise many exception types
        raise ModelError(f"cannot load the tokenizer of {name!r}: {' '.join(str(error).split())}") from None


def _device(name: str | None) -> torch.device:
    if name not in (None, "cpu", "cuda"):
        raise InputError(f"unknown device {name!r}: choose from cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("the device 'cuda' was requested, but torch sees no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def choose_dtype(name: str | None, shape: Architecture, device: torch.device) -> torch.dtype:
    if name is None:
        if device.type == "cuda" and shape.stored_dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
            return torch.float16
        return shape.stored_dtype if shape.stored_dtype in _DTYPES else torch.float32
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
        raise InputError(f"unknown dtype {name!r}: choose from float32, bfloat16, float16")
    return dtype


def _hot_tokens(
    name: str, shape: Architecture, device: torch.device, weight_bytes: int, token_bytes: int, hot_bytes: int | None
) -> int:
    free_bytes = torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.available_bytes()
    min_bytes = _MIN_HOT_TOKENS * token_bytes
    if hot_bytes is not None and hot_bytes < min_bytes:
        given, needed = format_bytes(hot_bytes), format_bytes(min_bytes)
        raise InputError(f"hot_bytes is {given}, but {name!r} needs at least {needed}")
    if weight_bytes + (hot_bytes or min_bytes) > free_bytes:
        raise ModelError(
            f"model {name!r} does not fit in {device.type} memory: it needs {format_bytes(weight_bytes)} for weights "
            f"and {format_bytes(hot_bytes or min_bytes)} for the hot tier, and {format_bytes(free_bytes)} is free"
        )
    if hot_bytes is None:  # use half; activations and, on a CPU, the warm tier need the rest
        hot_bytes = (free_bytes - weight_bytes) // 2
        if device.type == "cpu":
            hot_bytes = min(hot_bytes, _CPU_HOT_BYTES, _CPU_WINDOWS * shape.window_tokens * token_bytes)
    return max(hot_bytes, min_bytes) // token_bytes


def _configured_eos_ids(folder: Path) -> list[int | None]:
    paths = [path for path in (folder / "generation_config.json", folder / "config.json") if path.exists()]
    ends = hub.read_json(paths[0]).get("eos_token_id")
    return ends if isinstance(ends, list) else [ends]
