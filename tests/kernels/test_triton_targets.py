"""Every Triton kernel compiles for sm_80 and sm_90, at an 8B model's shapes. No GPU is needed."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type
from evoke_kernels import PageTable
from evoke_kernels.gpu import TritonKernels

def compile_only(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.params, arguments, strict=True))
    fixed = {each.name: value for each, value in given.items() if each.is_constexpr}
    types = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in given.items()}
    for capability in (80, 90):
        source = triton.compiler.ASTSource(kernel, types, fixed)
        built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert built.asm["cubin"] and built.metadata.shared <= 99 << 10  # what the smallest of these GPUs have
        print(kernel.__name__, capability)

JITFunction.run = compile_only
kernels, pool = TritonKernels(torch.device("cpu"), torch.bfloat16), torch.zeros(8, 2, 128, dtype=torch.bfloat16)
pages, turns, x = torch.zeros(8, 512, dtype=torch.int32), torch.zeros(1, 128), pool.new_zeros(64, 32, 128)
kernels.swiglu(x.view(64, -1))
kernels.rope(x, pages[0], turns)
kernels.write(pool, pages, x, x)
for tokens in (1, 64):
    table, soft_cap = PageTable(pages, pages), tokens // 2
    kernels.attend(x[:tokens], pages[0], pool, table, turns, None, pages.float(), tokens > 1, soft_cap)
for bits in (0, 8, 4):
    kernels.unpack(pool, pages[:, :50], kernels.pack(pool, pages[:, :50], bits), bits)
"""


def test_every_kernel_compiles_for_ampere_and_hopper():
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    names = ("swiglu", "rope", "write", "attend", "merge", "gather_mass", "copy", "convert")
    assert set(done.stdout.splitlines()) == {f"{name} {capability}" for name in names for capability in (80, 90)}
