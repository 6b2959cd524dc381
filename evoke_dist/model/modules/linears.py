"""Replaces a model's linear layers and experts with our kernels, which keep weights 16-bit or quantized.

With tensor parallelism, each rank computes some columns of every product, and then the ranks join them. That takes more
exchanges than the compact decoder's split, but needs no knowledge of the family.
"""

from typing import Any

import torch
from torch import Tensor, nn

from evoke_dist.model.parallel import Rank
from evoke_kernels import Kernels


class KernelLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, kernels: Kernels, bits: int, rank: Rank) -> None:
        super().__init__()
        self._width, self._rank, self._own = len(weight), rank, rank.columns(len(weight), unit=1)
        self._multiply = kernels.linear(weight[self._own], None if bias is None else bias[self._own], bits)
        self.weight = torch.empty(0, dtype=kernels.activation_dtype, device=kernels.device)  # models read its dtype

    def forward(self, x: Tensor) -> Tensor:
        product = self._multiply(x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous())
        return self._rank.all_gather(product, self._own, self._width).view(*x.shape[:-1], self._width)


class KernelExperts(nn.Module):
    def __init__(self, gate_ups: list[KernelLinear], downs: list[KernelLinear], gate: Any) -> None:
        super().__init__()
        self._gate_ups, self._downs, self._gate = gate_ups, downs, gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, choices = torch.where(top_k_index == expert)
            output = self._downs[expert](self._gate(self._gate_ups[expert](hidden_states[tokens])))
            mixed.index_add_(0, tokens, (output * top_k_weights[tokens, choices, None]).to(mixed.dtype))
        return mixed


def replace_linears(model: Any, kernels: Kernels, stored: torch.dtype | None, bits: int, rank: Rank) -> None:
    """`stored` is a dtype that holds the weights exactly. What a quantization library has changed is left to it."""

    def linear(weight: Tensor, bias: Tensor | None = None, bits: int = bits) -> KernelLinear:
        return KernelLinear(
            weight.data.to(stored or weight.dtype), None if bias is None else bias.data, kernels, bits, rank
        )

    head = model.get_output_embeddings()
    for name in [name for name, _ in model.named_modules()]:
        if (module := _submodule(model, name)) is None or hasattr(module, "quantization_scheme"):
            continue
        if type(module) is nn.Linear and module.weight.is_floating_point():
            model.set_submodule(name, linear(module.weight, module.bias, bits and 8 if module is head else bits))
        elif _has_plain_experts(module):
            weights = [list(map(linear, each)) for each in (module.gate_up_proj, module.down_proj)]
            del module.gate_up_proj, module.down_proj
            model.set_submodule(name, KernelExperts(weights[0], weights[1], module._apply_gate))


def _submodule(model: Any, name: str) -> Any:
    """Looks each one up only when it is needed, so that its old weights are freed as soon as it is replaced."""
    try:
        return model.get_submodule(name)
    except AttributeError:  # it was inside one that has been replaced
        return None


def _has_plain_experts(module: Any) -> bool:
    is_unusual = any(getattr(module, name, False) for name in ("has_bias", "is_transposed", "has_post_expert_norm"))
    weights = dict(module.named_parameters(recurse=False)).keys() == {"gate_up_proj", "down_proj"}
    return weights and hasattr(module, "_apply_gate") and not is_unusual
