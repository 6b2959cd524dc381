"""Runs every check and timing, and rewrites the JSON file after each."""

import argparse
import importlib.util
import json
import sys
import time
import traceback
from pathlib import Path

_PACKAGES = ("torch", "transformers", "jinja2", "msgpack", "numpy", "psutil", "xxhash")


def main() -> int:
    parser = argparse.ArgumentParser("python -m evoke_dist.bench.gpu", description="Checks and times the engine.")
    parser.add_argument("--output", type=Path, default="build/gpu.json", help="default: %(default)s")
    parser.add_argument("--shape", choices=("8b", "tiny"), help="default: 8b on CUDA, tiny on a CPU")
    arguments = parser.parse_args()
    if missing := " ".join(name for name in _PACKAGES if not importlib.util.find_spec(name)):
        parser.error(f"packages are missing: run `{sys.executable} -m pip install {missing}`")
    if not importlib.util.find_spec("evoke_kernels"):
        parser.error("evoke_kernels is missing: run this in a checkout, with PYTHONPATH=kernels")
    from evoke_dist.bench.gpu import checks, rig, timings

    if arguments.shape == "8b" and not rig.ON_CUDA:
        parser.error("the shape 8b needs a GPU, and torch sees none: use --shape tiny")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    bench, parts = rig.Rig(arguments.shape or ("8b" if rig.ON_CUDA else "tiny")), dict[str, rig.Result]()
    print(*(f"{name} {value}" for name, value in bench.setting.items()), sep=", ")
    for name, part in (todo := checks.PARTS | timings.PARTS).items():
        started = time.perf_counter()
        try:
            result = part(bench)
        except Exception as error:  # the other parts still run
            traceback.print_exc()
            result = {"passed": False, "error": repr(error)}
        parts[name] = {"passed": True, **result, "seconds": time.perf_counter() - started}
        report = bench.setting | {"finished": len(parts) == len(todo), "parts": parts}
        arguments.output.write_text(json.dumps(report, indent=2))
        status = "ok" if result.pop("passed", True) else "FAILED"
        figures = (f"{key} {value:.4g}" if type(value) is float else f"{key} {value}" for key, value in result.items())
        print(f"{name:<22}{status:<8}{', '.join(figures)}", flush=True)
    bench.engine.close()
    return 0 if all(result["passed"] for result in parts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
