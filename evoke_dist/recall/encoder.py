"""Loads a small transformers encoder, such as an embedder or a reranker, to run on our kernels."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from evoke_client.errors import ModelError
from evoke_kernels import Kernels, best_kernels


class _KernelLinear(torch.nn.Module):
    """A linear layer on our kernels. On some CPUs, torch's float32 matmul makes embedding as slow as prefill."""

    def __init__(self, kernels: Kernels, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._multiply = kernels.linear(linear.weight.detach(), None if linear.bias is None else linear.bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def load_encoder(role: str, auto_class: Any, folder: Path, device: torch.device) -> tuple[Any, Any]:
    """Returns the tokenizer and the model. `role` names the model in an error."""
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        encoder = auto_class.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, use_safetensors=True, dtype=torch.float32
        )
    except Exception as error:  # transformers raises many exception types
        raise ModelError(f"cannot load the {role} in {folder}: {' '.join(str(error).split())}") from None
    kernels = best_kernels(device, torch.bfloat16 if device.type == "cpu" else torch.float32)  # float32 activations
    for name, module in list(encoder.base_model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            encoder.base_model.set_submodule(name, _KernelLinear(kernels, module))
    for parameter in encoder.parameters():  # they are views of the file, which may be overwritten
        parameter.data = parameter.data.clone()
    return tokenizer, encoder.to(device).eval()
