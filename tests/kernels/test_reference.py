"""The reference kernels also serve on a GPU, so their float32 copies must stay small."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evoke_kernels import PageTable, ReferenceKernels, reference
from tests.kernels.test_native import turns

KERNELS = ReferenceKernels(torch.device("cpu"), torch.float32)


class LargestFloat32(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **named or {})
        if torch.is_tensor(result) and result.dtype == torch.float32:
            self.numbers = max(self.numbers, result.numel())
        return result


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_weight_is_never_widened_whole(monkeypatch, bits):
    weight, bias, x = torch.randn(1000, 64, dtype=torch.bfloat16), torch.randn(1000), torch.randn(3, 64)
    expected = KERNELS.linear(weight, bias, bits)(x)
    monkeypatch.setattr(reference, "_WIDENED_WEIGHTS", 8192)
    with LargestFloat32() as largest:
        found = KERNELS.linear(weight, bias, bits)(x)
    torch.testing.assert_close(found, expected)
    assert largest.numbers == 8192


@pytest.mark.parametrize("peak", [False, True])
def test_a_long_prefill_is_scored_a_few_tokens_at_a_time(monkeypatch, peak):
    slots, masses = torch.arange(200, dtype=torch.int32), torch.zeros(2, 1, 200)
    given = torch.randn(50, 4, 8), slots[-50:], torch.randn(200, 2, 8), PageTable(slots[None], slots[None])
    expected = KERNELS.attend(*given, turns(200, 8), None, masses[0], peak)
    monkeypatch.setattr(reference, "_SCORES", 6400)
    with LargestFloat32() as largest:
        found = KERNELS.attend(*given, turns(200, 8), None, masses[1], peak)
    torch.testing.assert_close((found, masses[1]), (expected, masses[0]))
    assert largest.numbers == 6400
