"""Loads a model. It first checks, from the config alone, that the model is supported and fits in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoTokenizer

from evoke_client.api.requests import QUANTIZATIONS
from evoke_client.api.results import Progress
from evoke_client.errors import InputError, ModelError
from evoke_client.units import format_bytes
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.model import hub
from evoke_dist.model.architecture import Architecture, Shape
from evoke_dist.model.cache_layout import STATES_PER_REQUEST
from evoke_dist.model.decoder import BaseDecoder, Decoder
from evoke_dist.model.devices import choose_device
from evoke_dist.model.parallel import ONLY_RANK, Rank
from evoke_dist.model.paths import read_architecture
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.weights import Weights
from evoke_dist.telemetry import machine
from evoke_kernels import ReferenceKernels, best_kernels

if TYPE_CHECKING:
    from evoke_dist.model.grammars import GrammarCompiler

DEFAULT_MODELS = {"cpu": "HuggingFaceTB/SmolLM2-360M-Instruct", "cuda": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_HOT_TOKENS = 256
_CPU_WINDOWS = 4  # full context windows; a CPU decodes too slowly to keep more busy
_CPU_HOT_BYTES = 4 << 30
_GPU_WORKING_BYTES = 10 << 30  # for activations, logits, CUDA graphs and the embedder
_PAGE_BYTES_PER_STATE_BYTE = 3  # a hybrid's recurrent states get a quarter of the hot tier's memory
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")


@dataclass(frozen=True)
class Model:
    name: str
    decoder: BaseDecoder
    template: ChatTemplate
    dtype: torch.dtype
    end_tokens: frozenset[int]
    fingerprint: str
    hot_tokens: int  # the hot tier's capacity
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # from its generation_config.json

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        """Takes a moment on first use, so it must first be used on a worker."""
        from evoke_dist.model.grammars import GrammarCompiler

        tokenizer = self.template.tokenizer
        vocabulary = max(self.decoder.shape.vocabulary, tokenizer.get_vocab_size())
        return GrammarCompiler(tokenizer, vocabulary, self.end_tokens)

    @property
    def most_requests(self) -> int | None:
        """How many may run at once, if the states of recurrent layers limit that."""
        cache = self.decoder.cache
        if not cache.state_numbers:
            return None
        room_bytes = cache.payload_bytes(self.hot_tokens, self.dtype) // _PAGE_BYTES_PER_STATE_BYTE
        return max(room_bytes // (STATES_PER_REQUEST * cache.state_bytes), 1)

    def key_space(self, tenant: str, codec: str) -> KeySpace:
        shape, (layers, rope) = self.decoder.shape, self.decoder.identity
        return KeySpace(
            weights=f"{self.fingerprint} {layers}",
            rope=rope,
            dtype=str(self.dtype),
            layout=shape.cache.name,
            codec=codec,
            tenant=tenant,
        )


def load_model(
    name: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    hot_bytes: int | None = None,
    report: Callable[[Progress], None] = lambda _: None,
    *,
    revision: str | None = None,
    quantization: str | None = None,
    rank: Rank = ONLY_RANK,
    hot_tokens: int | None = None,
    uses_reference: bool = False,
) -> Model:
    """`hot_bytes` is for one rank. The other ranks are given rank 0's `hot_tokens`."""
    torch_device = choose_device(device)
    name = name or DEFAULT_MODELS[torch_device.type]
    shape = read_architecture(name, hub.read_config(name, revision))
    precision, bits = choose_dtype(dtype, shape, torch_device), check_plan(name, shape, quantization, rank.size)
    if shape.stored_bits:
        from evoke_dist.model.modules.quantized import check_library  # imports most of transformers

        check_library(name, shape.config)
    kernels = ReferenceKernels(torch_device, precision) if uses_reference else best_kernels(torch_device, precision)
    weight_bytes = shape.weight_bytes(kernels.weight_dtype(shape.stored_dtype), bits, rank.size)
    token_bytes = shape.cache.on(rank).payload_bytes(1, precision)
    if shape.cache.state_numbers:
        token_bytes += token_bytes // _PAGE_BYTES_PER_STATE_BYTE
    sharing = rank.size if torch_device.type == "cpu" else 1
    hot_tokens = hot_tokens or _hot_tokens(name, shape, torch_device, weight_bytes, token_bytes, hot_bytes, sharing)

    folder = hub.fetch(name, lambda: report(Progress(f"Downloading {name}")), revision)
    report(Progress(f"Loading {name}"))
    tokenizer = load_tokenizer(name, folder)
    template, weights, positions = ChatTemplate(name, tokenizer), Weights(folder), min(shape.window_tokens, hot_tokens)
    rank.join(hot_tokens)
    if isinstance(shape, Architecture):
        decoder: BaseDecoder = Decoder(shape, weights, kernels, positions, bits, rank)
    else:
        from evoke_dist.model.modules.decoder import ModuleDecoder  # imports most of transformers

        weights.hash_all()
        decoder = ModuleDecoder(name, folder, shape, kernels, precision, positions, bits, rank)
    generation = _generation_config(folder)
    candidates = (tokenizer.eos_token_id, *template.end_tokens, *_as_list(generation.get("eos_token_id")))
    ends, fingerprint = frozenset(id for id in candidates if id is not None), weights.fingerprint()
    fingerprint += f" {quantization}" if bits else ""
    return Model(name, decoder, template, precision, ends, fingerprint, hot_tokens, _sampling_defaults(generation))


def check_plan(name: str, shape: Shape, quantization: str | None, ranks: int) -> int:
    """Raises if the model cannot run in this way. Returns the bits that its weights are quantized to, or 0."""
    if quantization is not None and quantization not in QUANTIZATIONS:
        raise InputError(f"unknown quantization {quantization!r}: choose from {', '.join(QUANTIZATIONS)}")
    if shape.stored_bits and (quantization or ranks > 1):
        raise ModelError(f"model {name!r} is quantized already, so it takes no quantization or tensor_parallel_size")
    if ranks > 1 and shape.cache.state_numbers:
        raise ModelError(f"model {name!r} has recurrent layers, so it needs a tensor_parallel_size of 1")
    kv_heads = max((pool.pages.kv_heads for pool in shape.cache.pools if not pool.pages.is_latent), default=ranks)
    if ranks > kv_heads:
        raise ModelError(f"tensor_parallel_size is {ranks}, but model {name!r} has only {kv_heads} KV heads")
    return QUANTIZATIONS[quantization] if quantization else 0


def load_tokenizer(name: str, folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # transformers and tokenizers raise many exception types
        raise ModelError(f"cannot load the tokenizer of {name!r}: {' '.join(str(error).split())}") from None
    of_processor = folder / "chat_template.json"  # where multimodal checkpoints used to keep it
    if not tokenizer.chat_template and of_processor.exists():
        tokenizer.chat_template = hub.read_json(of_processor).get("chat_template")
    return tokenizer


def choose_dtype(name: str | None, shape: Shape, device: torch.device) -> torch.dtype:
    if name is None:
        if device.type == "cuda" and shape.stored_dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
            return torch.float16
        return shape.stored_dtype if shape.stored_dtype in _DTYPES else torch.float32
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
        raise InputError(f"unknown dtype {name!r}: choose from float32, bfloat16, float16")
    return dtype


def _hot_tokens(
    name: str,
    shape: Shape,
    device: torch.device,
    weight_bytes: int,
    token_bytes: int,
    hot_bytes: int | None,
    sharing: int,
) -> int:
    """`sharing` is the number of ranks that use the same memory."""
    free_bytes = (torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.available_bytes()) // sharing
    min_bytes = _MIN_HOT_TOKENS * token_bytes
    if hot_bytes is not None and hot_bytes < min_bytes:
        given, needed = format_bytes(hot_bytes), format_bytes(min_bytes)
        raise InputError(f"hot_bytes is {given}, but {name!r} needs at least {needed}")
    if weight_bytes + (hot_bytes or min_bytes) > free_bytes:
        raise ModelError(
            f"model {name!r} does not fit in {device.type} memory: it needs {format_bytes(weight_bytes)} for weights "
            f"and {format_bytes(hot_bytes or min_bytes)} for the hot tier, and {format_bytes(free_bytes)} is free. "
            "Try quantization, or a larger tensor_parallel_size on GPUs"
        )
    spare_bytes = free_bytes - weight_bytes
    if hot_bytes is None and device.type == "cpu":  # activations and the warm tier need the rest
        hot_bytes = min(spare_bytes // 2, _CPU_HOT_BYTES, _CPU_WINDOWS * shape.window_tokens * token_bytes)
    elif hot_bytes is None:
        hot_bytes = max(spare_bytes // 2, spare_bytes - _GPU_WORKING_BYTES)
    return max(hot_bytes, min_bytes) // token_bytes


def _generation_config(folder: Path) -> dict[str, Any]:
    if (own := folder / "generation_config.json").exists():
        return hub.read_json(own)
    config = hub.read_json(folder / "config.json")
    return (config.get("text_config") or {}) | {name: value for name, value in config.items() if value is not None}


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    """As in transformers, only the penalty applies without `do_sample`."""
    names = ("repetition_penalty", *(_SAMPLING if generation.get("do_sample") else ()))
    found = {name: generation[name] for name in names if generation.get(name) is not None}
    return {"temperature": 1.0} | found if generation.get("do_sample") else found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
