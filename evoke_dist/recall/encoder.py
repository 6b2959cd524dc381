"""Loads a small transformers encoder, such as an embedder or a reranker, to run on our kernels."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import logging

from evoke_client.errors import ModelError
from evoke_dist.recall.bert import Bert, is_plain_bert
from evoke_kernels import Kernels, NativeKernels, best_kernels

States = Callable[[Mapping[str, torch.Tensor]], torch.Tensor]  # from a tokenizer's batch to [texts, tokens, width]

_LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class _KernelLinear(torch.nn.Module):
    """A linear layer on our kernels. On some CPUs, torch's float32 matmul makes embedding as slow as prefill."""

    def __init__(self, kernels: Kernels, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._multiply = kernels.linear(linear.weight.detach(), None if linear.bias is None else linear.bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def load_encoder(role: str, auto_class: Any, folder: Path, device: torch.device) -> tuple[Any, Any]:
    """Returns the tokenizer and the model. `role` names the model in an error."""
    with _load_errors(role, folder):
        return AutoTokenizer.from_pretrained(folder, **_LOCAL), _load_modules(auto_class, folder, device)


def load_states(folder: Path, device: torch.device) -> tuple[Any, States, int]:
    """Returns an embedder's tokenizer, the function that gives its last layer's states, and their width."""
    kernels = _kernels(device)
    with _load_errors("embedder", folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, **_LOCAL)
        config = AutoConfig.from_pretrained(folder, **_LOCAL)
        if isinstance(kernels, NativeKernels) and is_plain_bert(config, folder):
            return tokenizer, Bert(config, folder, kernels), config.hidden_size
        model = _load_modules(AutoModel, folder, device)
    return tokenizer, lambda batch: model(**batch).last_hidden_state, config.hidden_size


def _load_modules(auto_class: Any, folder: Path, device: torch.device) -> Any:
    logging.disable_progress_bar()
    encoder = auto_class.from_pretrained(folder, use_safetensors=True, dtype=torch.float32, **_LOCAL)
    kernels = _kernels(device)
    for name, module in list(encoder.base_model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            encoder.base_model.set_submodule(name, _KernelLinear(kernels, module))
    for parameter in encoder.parameters():  # they are views of the file, which may be overwritten
        parameter.data = parameter.data.clone()
    return encoder.to(device).eval()


def _kernels(device: torch.device) -> Kernels:
    return best_kernels(device, torch.bfloat16 if device.type == "cpu" else torch.float32)  # float32 activations


@contextlib.contextmanager
def _load_errors(role: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many exception types
        raise ModelError(f"cannot load the {role} in {folder}: {' '.join(str(error).split())}") from None
