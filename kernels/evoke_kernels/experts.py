"""Multiplies each token by the weights of its own experts, in one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evoke_kernels.native import NativeLinear, address


class NativeExperts:
    def __init__(self, linears: Sequence[NativeLinear]) -> None:
        """All have one shape. The tensor built here matches the struct in native/experts.cpp."""
        self._linears = linears
        fields = [(each.panels.data_ptr(), each.dtype_code, each.may_round, address(each.bias)) for each in linears]
        self._structs = torch.tensor(fields)

    def __call__(self, x: Tensor, choices: Tensor) -> Tensor:
        """`choices` is [tokens, chosen] int64. `x` has a row for each token, or for each choice, as the result has."""
        first = self._linears[0]
        rows = choices.numel()
        if x.shape not in ((len(choices), first.inputs), (rows, first.inputs)):
            raise ValueError(f"the input {tuple(x.shape)} does not fit the choices {tuple(choices.shape)}")
        out = torch.empty(rows, first.outputs)
        done = first.library.evoke_experts(
            address(x), address(choices, torch.int64), rows, rows // len(x), self._structs.data_ptr(),
            len(self._linears), first.inputs, first.outputs, out.data_ptr(),
        )  # fmt: skip
        if not done:
            raise IndexError(f"a choice is outside the {len(self._linears)} experts")
        return out
