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
install() { "$venv/bin/pip" install --constraint "$checkout/constraints.txt" "$@"; }

install 'setuptools>=77'
if [ $# -gt 1 ]; then
  install --no-build-isolation --editable "$checkout[$2]"
else
  install --no-build-isolation "$checkout"
fi

# UCX must match torch's CUDA. Its CUDA 12 build also serves a machine without a GPU.
if [ "$(uname)" = Linux ]; then
  "$venv/bin/python" - <<'PYTHON' >"$venv/ucx.txt"
import importlib.metadata, torch

extra = "ucx-cu13" if (torch.version.cuda or "").startswith("13") else "ucx-cu12"
print(*(need.partition(";")[0] for need in importlib.metadata.requires("evoke-dist") if extra in need), sep="\n")
PYTHON
  install --requirement "$venv/ucx.txt" || echo "UCX could not be installed: gRPC will carry the blocks." >&2
fi
