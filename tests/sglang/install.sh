#!/usr/bin/env bash
# Makes a virtual environment with SGLang and the backend's needs, but without Ray or SGLang's GPU libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --no-compile --no-deps sglang==1.0.1
"$venv/bin/python" - >"$venv/needs.txt" <<'PYTHON'
import importlib.metadata

gpu = ("torch", "cuda", "flashinfer", "humming", "nv", "quack", "sgl", "tilelang", "timm", "tml")
unused = ("datasets", "ipython", "modelscope", "outlines", "py-spy")
print(*(need for need in importlib.metadata.requires("sglang") if not need.lower().startswith(gpu + unused)), sep="\n")
PYTHON
"$venv/bin/pip" install --no-compile --requirement "$venv/needs.txt" "$(grep ^torch= constraints.txt)" triton obstore 'protobuf>=7.35.1'
