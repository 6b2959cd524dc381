"""Builds the native kernels, once for each instruction set. Everything else is in pyproject.toml."""

import copy
import platform
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": [*VNNI, "-mavx512bf16"]}
COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]
NATIVE = Path("kernels/native")


class BuildSideBySide(build_ext):
    """Compiles the builds on all cores, and through ccache if it is installed."""

    def build_extensions(self) -> None:
        self.parallel = self.parallel or True
        self.compiler.set_include_dirs([])  # Python's headers are not used, and their path would make ccache miss
        command = getattr(self.compiler, "compiler_so_cxx", None)  # only Unix compilers have one
        if command and shutil.which("ccache") and Path(command[0]).name != "ccache":
            self.compiler.set_executable("compiler_so_cxx", ["ccache", *command])
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        """The builds share their sources, so each needs its own folder for object files."""
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": BuildSideBySide},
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
