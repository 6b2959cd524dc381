"""The Triton kernels compile for real GPUs, and fit them. It needs no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # what the smallest of each kind has
ATTENTION = {"attend": 2, "merge": 1, "gather_mass": 2}  # builds: one for decoding, and one for a question
OTHERS = {"swiglu": 1, "rope": 1, "write": 1, "gather_rotated": 1, "copy": 2, "convert": 4}


@pytest.fixture(scope="module")
def builds():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.targets"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_each_kernel_is_built_once_whatever_the_alignment_of_its_positions(builds, target):
    found = Counter(name for capability, name, *_ in builds if capability == target)
    assert found == (ATTENTION | OTHERS if target in (80, 90) else ATTENTION)


def test_each_fits_in_shared_memory_even_on_a_t4_and_in_float32_at_head_size_256(builds):
    assert [(capability, name) for capability, name, size, _ in builds if size > SHARED_BYTES[capability]] == []


def test_none_spills_registers_in_16_bits_at_head_size_128(builds):
    assert [(capability, name) for capability, name, _, spills in builds if spills and capability != 89] == []
