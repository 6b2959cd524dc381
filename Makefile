PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MODELS := HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos protos/evoke_dist/transport/store.proto

.PHONY: setup demo test test-cluster test-gpu test-targets test-vllm lint protos clean

setup: $(VENV)/.installed $(VENV)/.models

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard kernels/native/*)
	PYTHON=$(PYTHON) cluster/install.sh $(VENV) dev
	touch $@

$(VENV)/.models: | $(VENV)/.installed
	$(BIN)/python -c 'import sys; from evoke_dist.model import hub; [hub.fetch(name) for name in sys.argv[1:]]' $(MODELS)
	touch $@

demo: setup
	$(BIN)/evoke demo

test: setup
	$(BIN)/pytest -q --ignore=tests/kernels/test_triton_targets.py

# Compiles the Triton kernels for real GPUs, without one.
test-targets: setup
	$(BIN)/pytest -q tests/kernels/test_triton_targets.py

# Needs root, sshd and rsync.
test-cluster: setup
	tests/isolated $(BIN)/pytest -q -x tests/ray_up --junitxml=build/cluster-tests.xml

# Without `make setup`, it runs on the machine's own Python, with no Ray and no download.
test-gpu:
	PYTHONPATH=kernels:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest -q tests/gpu tests/kernels/test_triton.py

test-vllm: setup .venv-vllm/.installed
	$(BIN)/pytest -q tests/vllm

.venv-vllm/.installed: tests/vllm/install.sh
	PYTHON=$(PYTHON) tests/vllm/install.sh .venv-vllm
	touch $@

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(VENV)/.installed
	$(PROTOC) --python_out=. --pyi_out=.

clean:
	rm -rf $(VENV) .venv-vllm build kernels/evoke_kernels/*.so
