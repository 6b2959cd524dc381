#!/usr/bin/env bash
# Makes a virtual environment with vLLM and the connector's needs, but without Ray or vLLM's GPU libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --no-deps vllm==0.36.0
"$venv/bin/python" - >"$venv/needs.txt" <<'PYTHON'
import importlib.metadata

gpu = ("torch", "pynv", "flashinfer", "apache", "tilelang", "nv", "fastsafe", "instant", "quack", "tokenspeed", "humming")
print(*(need for need in importlib.metadata.requires("vllm") if not need.lower().startswith(gpu)), sep="\n")
PYTHON
"$venv/bin/pip" install --no-compile --requirement "$venv/needs.txt" "$(grep ^torch= constraints.txt)" triton grpcio obstore 'protobuf>=7.35.1' xxhash
