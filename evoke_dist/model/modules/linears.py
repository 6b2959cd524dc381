"""Replaces a model's linear layers, experts and norms with our kernels, which keep weights 16-bit or quantized.

With tensor parallelism, each rank computes some columns of every product, and then the ranks join them. That takes more
exchanges than the compact decoder's split, but needs no knowledge of the family.
"""

import inspect
from typing import Any, cast

import torch
from torch import Tensor, nn

from evoke_dist.model.modules.recording import as_one
from evoke_dist.model.parallel import Rank
from evoke_kernels import Kernels, NativeKernels
from evoke_kernels.experts import NativeExperts
from evoke_kernels.native import NativeLinear


class KernelLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, kernels: Kernels, bits: int, rank: Rank) -> None:
        super().__init__()
        self._width, self._rank, self._own = len(weight), rank, rank.columns(len(weight), unit=1)
        self.multiply = kernels.linear(weight[self._own], None if bias is None else bias[self._own], bits)
        self._bind = self.multiply.bind if isinstance(self.multiply, NativeLinear) else None
        self.weight = torch.empty(0, dtype=kernels.activation_dtype, device=kernels.device)  # models read its dtype

    def __call__(self, x: Tensor) -> Tensor:
        """It skips torch's hooks, as the other classes here do: while decoding, each microsecond counts."""
        product = as_one(self.multiply, x.contiguous(), bind=self._bind)
        return product if self._rank.size == 1 else self._rank.all_gather(product, self._own, self._width)


class KernelNorm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self._epsilon, self._norm = weight, epsilon, kernels.rms_norm
        self._bind = kernels.bind_rms_norm if isinstance(kernels, NativeKernels) else None

    def __call__(self, x: Tensor) -> Tensor:
        return as_one(self._norm, x.contiguous(), self.weight, self._epsilon, bind=self._bind)


class KernelExperts(nn.Module):
    def __init__(self, gate_ups: list[KernelLinear], downs: list[KernelLinear], gate: Any) -> None:
        super().__init__()
        self._gate_ups, self._downs, self._gate = gate_ups, downs, gate

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, choices = torch.where(top_k_index == expert)
            output = self._downs[expert](self._gate(self._gate_ups[expert](hidden_states[tokens])))
            mixed.index_add_(0, tokens, (output * top_k_weights[tokens, choices, None]).to(mixed.dtype))
        return mixed


class GroupedExperts(nn.Module):
    """On one rank of the native kernels, a single call multiplies by all the experts that were chosen."""

    def __init__(self, gate_ups: list[KernelLinear], downs: list[KernelLinear], gate: Any) -> None:
        super().__init__()
        self._gate_up = NativeExperts([cast(NativeLinear, each.multiply) for each in gate_ups])
        self._down = NativeExperts([cast(NativeLinear, each.multiply) for each in downs])
        self._gate = gate

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices = top_k_index.long().contiguous()
        gated = self._gate(as_one(self._gate_up, hidden_states.contiguous(), choices))
        outputs: Tensor = as_one(self._down, gated.contiguous(), choices).unflatten(0, choices.shape)
        return (outputs * top_k_weights[..., None]).sum(dim=1)


def replace_linears(model: Any, kernels: Kernels, stored: torch.dtype | None, bits: int, rank: Rank) -> None:
    """`stored` is a dtype that holds the weights exactly. What a quantization library has changed is left to it."""

    def linear(weight: Tensor, bias: Tensor | None = None, bits: int = bits) -> KernelLinear:
        return KernelLinear(
            weight.data.to(stored or weight.dtype), None if bias is None else bias.data, kernels, bits, rank
        )

    def experts(module: Any, name: str) -> list[KernelLinear]:
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
        delattr(module, name)  # the module lives on, for its gate
        return list(map(linear, weights.mT if module.is_transposed else weights, biases))

    kind = GroupedExperts if isinstance(kernels, NativeKernels) and rank.size == 1 else KernelExperts
    head = model.get_output_embeddings()
    for name in [name for name, _ in model.named_modules()]:
        if (module := _submodule(model, name)) is None or hasattr(module, "quantization_scheme"):
            continue
        if name.endswith(".dt_proj"):  # Mamba's code multiplies by this small weight itself
            continue
        if type(module) is nn.Linear and module.weight.is_floating_point():
            model.set_submodule(name, linear(module.weight, module.bias, bits and 8 if module is head else bits))
        elif _has_plain_experts(module):
            first = "gate_up_proj" if module.has_gate else "up_proj"
            gate = module._apply_gate if module.has_gate else module.act_fn
            model.set_submodule(name, kind(experts(module, first), experts(module, "down_proj"), gate))


def replace_norms(model: Any, kernels: Kernels) -> None:
    """Replaces each module that a trial shows to be RMSNorm, with its weight as it is or plus one."""
    for name, module in list(model.named_modules()):
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        is_simple = [own for own, _ in module.named_parameters()] == ["weight"] and module.weight.dim() == 1
        if is_simple and epsilon and len(inspect.signature(module.forward).parameters) == 1:
            weight = module.weight.data
            x = torch.linspace(-0.02, 0.05, len(weight)).to(weight)[None]
            for norm in (KernelNorm(each, epsilon, kernels) for each in (weight, weight + 1)):
                if weight.dtype == torch.float32 and torch.allclose(norm(x), module(x), rtol=1e-5, atol=1e-7):
                    model.set_submodule(name, norm)


def _submodule(model: Any, name: str) -> Any:
    """Looks each one up only when it is needed, so that its old weights are freed as soon as it is replaced."""
    try:
        return model.get_submodule(name)
    except AttributeError:  # it was inside one that has been replaced
        return None


def _has_plain_experts(module: Any) -> bool:
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", True):
        return False
    weights = {name.removesuffix("_bias") for name, _ in module.named_parameters(recurse=False)}
    return weights == {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
