"""Builds the native kernels, once for each instruction set. Everything else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]
NATIVE = Path("kernels/native")


class BuildInTurn(build_ext):
    """The builds share their sources, and so their object files: they cannot run side by side."""

    def build_extensions(self) -> None:
        self.parallel = None
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildInTurn},
    ext_modules=[
        Extension(
            f"evoke_kernels._{name}",
            sources=sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=COMMON + flags,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # without a compiler, the torch reference serves
        )
        for name, flags in BUILDS.items()
    ],
)
