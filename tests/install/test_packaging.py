import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_generated_protobuf_code_is_current(tmp_path):
    protos = [str(path) for path in (ROOT / "protos").rglob("*.proto")]
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos], check=True)
    generated = list(tmp_path.rglob("*_pb2.py*"))
    assert generated
    for path in generated:
        assert path.read_text() == (ROOT / path.relative_to(tmp_path)).read_text(), "run `make protos`"


def test_a_wheel_has_every_module_and_builds_even_without_a_compiler(tmp_path, monkeypatch):
    skipped = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=skipped)
    for compiler in ("CC", "CXX"):
        monkeypatch.setenv(compiler, "false")
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", tmp_path, source], check=True, capture_output=True)
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for parent, package in (
        (source, "evoke_dist"),
        (source / "client", "evoke_client"),
        (source / "kernels", "evoke_kernels"),
    ):
        assert {str(path.relative_to(parent)) for path in (parent / package).rglob("*.py")} <= shipped


def test_the_client_imports_no_torch_and_the_engine_no_ray():
    for module, absent in (
        ("client", {"torch", "ray"}),
        ("client.over_ray", {"torch"}),
        ("engine.engine", {"ray", "grpc", "lmdb"}),
    ):
        program = f"import sys, evoke_dist.{module}; print(*sys.modules)"
        assert not absent & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_clients_wheel_imports_nothing_but_the_standard_library_and_what_it_requires(tmp_path):
    source = shutil.copytree(ROOT / "client", tmp_path / "source", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", tmp_path, source], check=True, capture_output=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    modules = {name for name in wheel.namelist() if name.endswith(".py")}
    assert modules == {str(path.relative_to(source)) for path in source.glob("evoke_client/**/*.py")}
    assert "evoke_client/py.typed" in wheel.namelist()
    code = "\n".join(wheel.read(name).decode() for name in modules)
    imported = set(re.findall(r"^ *(?:from|import) (\w+)\S*(?: import .*|  #.*)?$", code, re.MULTILINE))
    required = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    assert imported - sys.stdlib_module_names == {"evoke_client", *(each.partition(">")[0] for each in required)}
    assert set(required) <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
