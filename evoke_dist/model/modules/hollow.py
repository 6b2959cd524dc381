"""Makes a model runnable without its weights, in no time and memory, so that it can be probed before the download.

Its numbers mean nothing. But its shapes, its masks and its use of positions are those of the real model.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from evoke_dist.model.modules.probe import frequencies_of

_MOST_EXPERTS = 1024  # a narrower subclass of Linear may be a router, which returns more than a product


def make_runnable(model: Any) -> None:
    """The model must have been built on the meta device."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    for owner in [each for each in model.modules() if hasattr(each, "_init_weights")]:
        for module in filter(frequencies_of, owner.modules()):
            owner._init_weights(module)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(module, name, nn.Parameter(_stand_in(parameter), requires_grad=False))
        if type(module) is nn.Linear or (isinstance(module, nn.Linear) and module.out_features > _MOST_EXPERTS):
            module.forward = functools.partial(_project, module.out_features)  # type: ignore[method-assign]
        elif isinstance(module, nn.Embedding):
            module.register_forward_hook(_tell_rows_apart)
        elif _has_experts(module):
            module.forward = _add_nothing
    model.eval()


def _stand_in(parameter: Tensor) -> Tensor:
    """A matrix is one number, seen many times. A norm's weights differ, since a norm after RoPE would spoil it."""
    if parameter.dim() == 1:
        return torch.linspace(0.2, 1, len(parameter), dtype=parameter.dtype)
    return torch.tensor(1 / parameter.shape[1:].numel(), dtype=parameter.dtype).expand(parameter.shape)


def _project(width: int, x: Tensor) -> Tensor:
    columns = torch.arange(width)
    return (x[..., columns % x.shape[-1]] + columns).sin()


def _tell_rows_apart(_: nn.Module, arguments: tuple[Tensor, ...], rows: Tensor) -> Tensor:
    return rows + (arguments[0][..., None] * torch.arange(rows.shape[-1])).sin()


def _add_nothing(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.zeros_like(hidden_states)


def _has_experts(module: nn.Module) -> bool:
    return any(name == "down_proj" and each.dim() == 3 for name, each in module.named_parameters(recurse=False))
