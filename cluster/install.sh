#!/usr/bin/env bash
# Installs this checkout and UCX into a virtual environment.
#   usage: install.sh VENV [EXTRAS]     With EXTRAS, such as dev, the install is editable.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
venv=$1
python=${PYTHON:-python3}

if [ ! -x "$venv/bin/pip" ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "EVOKE needs Python 3.11 or later: set PYTHON" or 0)'
  "$python" -m venv "$venv"
fi
install() { "$venv/bin/pip" install --no-compile --constraint "$checkout/constraints.txt" "$@"; }

install 'setuptools>=77'
if [ $# -gt 1 ]; then
  install --no-build-isolation --editable "$checkout[$2]"
  install --no-deps trl # the tests read its copies of real chat templates, and run none of its code
else
  install --no-build-isolation "$checkout"
fi

# UCX must match torch's CUDA. Its CUDA 12 build also serves a machine without a GPU.
# torch/version.py is read by itself, because importing torch takes seconds.
if [ "$(uname)" = Linux ]; then
  "$venv/bin/python" - <<'PYTHON' >"$venv/ucx.txt"
import importlib.metadata, importlib.util, pathlib, runpy

version = runpy.run_path(str(pathlib.Path(importlib.util.find_spec("torch").origin).with_name("version.py")))
extra = "ucx-cu13" if (version["cuda"] or "").startswith("13") else "ucx-cu12"
print(*(need.partition(";")[0] for need in importlib.metadata.requires("evoke-dist") if extra in need), sep="\n")
PYTHON
  install --requirement "$venv/ucx.txt" || echo "UCX could not be installed: gRPC will carry the blocks." >&2
fi

# pip would compile the packages' bytecode on one core. Like pip, this ignores files that are not valid Python.
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$venv/bin/python" -W ignore -m compileall -qq -j 0 "$packages" || true
