import shutil
import subprocess
import sys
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
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)
    for compiler in ("CC", "CXX"):
        monkeypatch.setenv(compiler, "false")
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", tmp_path, source], check=True, capture_output=True)
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for parent, package in ((source, "evoke_dist"), (source / "kernels", "evoke_kernels")):
        assert {str(path.relative_to(parent)) for path in (parent / package).rglob("*.py")} <= shipped


def test_the_client_imports_no_torch_and_the_engine_no_ray():
    for module, absent in (("client", {"torch"}), ("engine.engine", {"ray", "grpc", "lmdb"})):
        program = f"import sys, evoke_dist.{module}; print(*sys.modules)"
        assert not absent & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
