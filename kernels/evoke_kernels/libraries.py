"""Finds and loads the builds of kernels/native that this processor can run."""

import ctypes
import functools
import importlib.util
import os

_BEST_FIRST = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable")
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double, "s": ctypes.c_char_p}
_ARGUMENTS = {
    "evoke_cpu_runs": "s",
    "evoke_use_threads": "i",
    "evoke_panel_columns": "",
    "evoke_linear": "piipiiippp",
    "evoke_rms_norm": "piipdp",
    "evoke_swiglu": "piip",
    "evoke_rope": "piiiippip",
    "evoke_write": "pipiiiippii",
    "evoke_attend": "ppiiiipiipipiipiidpiipp",
    "evoke_layers": "ppdppipipii",
    "evoke_convert": "piipiiiipi",
    "evoke_experts": "ppiipiiip",
    "evoke_layer_norm": "piippd",
    "evoke_gelu": "pii",
    "evoke_attend_texts": "ppiiip",
}


def runnable_builds() -> list[str]:
    """The installed builds that this processor can run, fastest first. EVOKE_CPU_KERNELS names the best to use."""
    if _path("portable") is None:
        return []
    runs = load("portable").evoke_cpu_runs
    if (best := os.environ.get("EVOKE_CPU_KERNELS") or _BEST_FIRST[0]) not in _BEST_FIRST:
        raise ValueError(f"EVOKE_CPU_KERNELS is {best!r}: choose from {', '.join(_BEST_FIRST)}")
    return [build for build in _BEST_FIRST[_BEST_FIRST.index(best) :] if _path(build) and runs(build.encode())]


@functools.cache
def load(build: str) -> ctypes.CDLL:
    path = _path(build)
    if path is None:
        raise OSError(f"the {build} kernels were not built")
    library = ctypes.CDLL(path)
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = [_TYPES[letter] for letter in arguments]
        function.restype = ctypes.c_int64
    return library


def _path(build: str) -> str | None:
    found = importlib.util.find_spec(f"evoke_kernels._{build}")
    return found.origin if found else None
