"""Every Triton kernel compiles for sm_80 and sm_90 without register spills, at an 8B shape. It needs no GPU."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import re, subprocess, sys, tempfile, torch, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type
from evoke_kernels import PageTable
from evoke_kernels.gpu import TritonKernels

def compile_only(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.params, arguments, strict=True))
    fixed = {each.name: value for each, value in given.items() if each.is_constexpr}
    types = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in given.items()}
    tensors = [each for each, value in given.items() if torch.is_tensor(value) and not each.do_not_specialize]
    aligned = {(each.num,): [["tt.divisibility", 16]] for each in tensors if given[each].data_ptr() % 16 == 0}
    for capability in (80, 90):
        source = triton.compiler.ASTSource(kernel, types, fixed, aligned)
        built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert built.metadata.shared <= {80: 99, 90: 227}[capability] << 10  # what the smallest of each kind has
        with tempfile.NamedTemporaryFile() as file:
            file.write(built.asm["cubin"]), file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        print(kernel.__name__, capability, *["spills"] * (re.search(r"STACK:(\\d+)", usage)[1] != "0"))

JITFunction.run = compile_only
kernels, pool = TritonKernels(torch.device("cpu"), torch.bfloat16), torch.zeros(8, 2, 128, dtype=torch.bfloat16)
pages, turns, x = torch.zeros(8, 128 << 10, dtype=torch.int32), torch.zeros(1, 128), pool.new_zeros(64, 32, 128)
kernels.swiglu(x.view(64, -1))
kernels.rope(x, pages[0], turns)
kernels.write(pool, pages, x, x)
for tokens in (1, 64):
    table, soft_cap = PageTable(pages, pages), tokens // 2
    kernels.attend(x[:tokens], pages[0], pool, table, turns, None, pages.float(), tokens > 1, soft_cap)
kernels.attend(x, pages[0], pool, PageTable(pages[:, :64], pages[:, :64], True), turns)
for bits in (0, 8, 4):
    kernels.unpack(pool, pages[:, :50], kernels.pack(pool, pages[:, :50], bits), bits)
"""


def test_every_kernel_compiles_for_ampere_and_hopper():
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    names = ("swiglu", "rope", "write", "attend", "merge", "gather_mass", "gather_rotated", "copy", "convert")
    assert set(done.stdout.splitlines()) == {f"{name} {capability}" for name in names for capability in (80, 90)}
