"""A program that compiles the Triton kernels for GPUs in place of launching them. It prints JSON for each build."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

from evoke_kernels import PageTable, gpu

CPU = torch.device("cpu")
PAGES = torch.zeros(8, 8192, dtype=torch.int32)


def compile_for(capability):
    """As a real launch does, this builds a kernel once for each specialization of its arguments."""
    target, known = GPUTarget("cuda", capability, 32), set()
    backend = triton.compiler.make_backend(target)

    def run(kernel, *arguments, grid, warmup, **given):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, rest = bind(*arguments, **given)
        if (kernel, str(specialization)) in known:
            return
        known.add((kernel, str(specialization)))
        options, *source = kernel._pack_args(backend, given, bound, specialization, rest)
        built = triton.compile(triton.compiler.ASTSource(kernel, *source), target, options.__dict__)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(built.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        spills = re.search(r"STACK:(\d+)", usage)[1] != "0"
        print(json.dumps([capability, kernel.__name__, built.metadata.shared, spills]))

    JITFunction.run = run
    gpu._capability = lambda _: capability


def attend(dtype, dim):
    """A graph's decode, and a question. Each runs again with positions at another alignment."""
    kernels, pool, turns = gpu.TritonKernels(CPU, dtype), torch.zeros(8, 2, dim, dtype=dtype), torch.zeros(1, dim)
    queries, batch = pool.new_zeros(64, 32, dim), PAGES.expand(2, -1, -1)
    for positions in (PAGES[0], PAGES[0, 1:]):
        table = PageTable(batch, batch, first_pages=positions[:8])
        kernels.attend(queries[:2], positions, pool, table, turns, None, batch.float())
        kernels.attend(queries, positions, pool, PageTable(PAGES, PAGES), turns, None, PAGES.float(), True, 32)


def run_the_others(dtype, dim):
    kernels, pool, turns = gpu.TritonKernels(CPU, dtype), torch.zeros(8, 2, dim, dtype=dtype), torch.zeros(1, dim)
    x = pool.new_zeros(64, 32, dim)
    kernels.swiglu(x.view(64, -1))
    kernels.rope(x, PAGES[0], turns)
    kernels.write(pool, PAGES, x, x)
    kernels.attend(x, PAGES[0], pool, PageTable(PAGES[:, :64], PAGES[:, :64], True), turns)
    for bits in (0, 8, 4):
        kernels.unpack(pool, PAGES[:, :50], kernels.pack(pool, PAGES[:, :50], bits), bits)


if __name__ == "__main__":
    for capability in (80, 90):
        compile_for(capability)
        attend(torch.bfloat16, 128)
        run_the_others(torch.bfloat16, 128)
    compile_for(75)
    attend(torch.float16, 128)
    compile_for(89)
    attend(torch.float32, 256)
