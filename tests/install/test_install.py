"""The product as users install it. Each environment borrows this one's dependencies, so that no index is needed."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(1200)


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.mark.parametrize("source", ["wheel", "git", "git, with no compiler"])
def test_evoke_ask_works_outside_the_checkout(source, tmp_path, tiny_model, tiny_embedder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    wanted = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "checkout")
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "checkout")
        (wanted,) = tmp_path.glob("dist/*.whl")
    compilers = dict.fromkeys(("CC", "CXX"), "/no/compiler") if "no compiler" in source else {}
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(venv / "bin/python", "-m", "pip", "install", *flags, wanted, env=os.environ | compilers)
    where = run(
        venv / "bin/python",
        "-c",
        "import evoke_client as c, evoke_dist as d, evoke_kernels as k; print(c.__file__, d.__file__, k.__file__)",
    )
    assert all(Path(path).is_relative_to(venv) for path in where.stdout.split())

    (tmp_path / "notes.md").write_text(tiny.with_fact(1500, "The zebra keeper's code is 4711."))
    monkeypatch.setenv("EVOKE_EMBEDDER", tiny_embedder)
    flags = ["--model", tiny_model, "--data-dir", "data", "--budget", 400, "--max-tokens", 4, "--json"]
    done = run(venv / "bin/evoke", "ask", "notes.md", "-q", "What is the zebra keeper's code?", *flags)
    assert any("4711" in block["text"] for block in json.loads(done.stdout)["recalled"])
    assert (
        "kernels: torch reference (the native ones were not built" if compilers else "kernels: native"
    ) in done.stderr
