PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MODELS := HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
	cross-encoder/ms-marco-MiniLM-L6-v2
TEST_MODELS := ibm-granite/granite-4.0-350m
FETCH := $(BIN)/python -c 'import sys; from evoke_dist.model import hub; [hub.fetch(name) for name in sys.argv[1:]]'
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos $(wildcard protos/evoke_dist/transport/*.proto)

# Each worker takes whole files, because the tests in a file share a cluster or a server. WORKERS=0 runs them in turn.
WORKERS ?= 2
BY_FILE := --dist loadfile --no-loadscope-reorder
# Two Ray Client servers on one network race for the same ports, so each worker gets its own network. That needs root.
CAN_ISOLATE = $(shell [ $(WORKERS) != 0 ] && tests/isolated true 2>/dev/null && echo yes)
ISOLATED_WORKERS = $(BY_FILE) --tx '$(WORKERS)*popen//python=tests/isolated $(BIN)/python'

SERVICE_TESTS := tests/actors/test_cluster.py tests/cli/test_commands.py tests/bench/quality/test_locomo.py
FAMILY_TESTS := tests/model/test_families.py
GPU_PATH_TESTS := tests/kernels/test_triton_targets.py tests/bench/test_gpu.py

# The tests start hundreds of Python processes, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-agents test-autoscaling test-benchmarks test-chaos test-clients test-cluster test-families test-gpu test-install test-log-chaos test-object-store test-operations test-sdks test-sglang test-soak test-targets test-vllm peers lint protos clean

setup: $(VENV)/.installed $(VENV)/.models

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard kernels/native/*)
	PYTHON=$(PYTHON) cluster/install.sh $(VENV) dev
	touch $@

$(VENV)/.models: | $(VENV)/.installed
	$(FETCH) $(MODELS)
	touch $@

$(VENV)/.test-models: | $(VENV)/.installed
	$(FETCH) $(TEST_MODELS)
	touch $@

demo: setup
	$(BIN)/evoke demo

test: setup
	$(BIN)/pytest -q -n $(WORKERS) $(BY_FILE) $(addprefix --ignore=,$(FAMILY_TESTS) $(GPU_PATH_TESTS) $(SERVICE_TESTS))

test-families: setup
	$(BIN)/pytest -q $(FAMILY_TESTS)

# Checks the GPU path without a GPU: compiles the Triton kernels for real ones, and runs the GPU command on the CPU.
test-targets: setup
	$(BIN)/pytest -q $(GPU_PATH_TESTS)

# Three Ray nodes, inspection, tenants, limits and the docs' examples. Two of its tests need grpcurl and promtool.
test-operations: setup $(VENV)/.test-models
	$(BIN)/pytest -q $(if $(CAN_ISOLATE),$(ISOLATED_WORKERS)) tests/operations $(SERVICE_TESTS)

# Builds a wheel, and installs it and the git repository outside the checkout.
test-install: setup
	$(BIN)/pytest -q tests/install

# Runs each `evoke bench` command at a tiny size.
test-benchmarks: setup
	$(BIN)/pytest -q tests/benchmarks

# These three need root, sshd and rsync. This one also needs seaweedfs's `weed` on the path.
# With FAULTS=0, each kind of fault comes once. ONLY=PATTERN chooses kinds by their names.
FAULTS ?= 200
SEED ?= 0
test-chaos: setup
	FAULTS=$(FAULTS) SEED=$(SEED) tests/isolated $(BIN)/pytest -q -s tests/chaos/test_faults.py

LOG_FAULTS ?= 10000
test-log-chaos: setup
	LOG_FAULTS=$(LOG_FAULTS) SEED=$(SEED) $(BIN)/pytest -q -s tests/store/logs/test_chaos.py

# It needs root, sshd, and seaweedfs's `weed` on the path.
test-object-store: setup
	tests/isolated $(BIN)/pytest -q -s tests/object_store

MINUTES ?= 20
test-soak: setup
	MINUTES=$(MINUTES) tests/isolated $(BIN)/pytest -q -s tests/chaos/test_soak.py

test-autoscaling: setup
	tests/isolated $(BIN)/pytest -q tests/chaos/test_autoscaling.py

test-cluster: setup
	tests/isolated $(BIN)/pytest -q -x tests/ray_up --junitxml=build/cluster-tests.xml

# Without `make setup`, it runs on the machine's own Python, with no Ray and no download. The tests run even if a check fails.
GPU_PYTHON = PYTHONPATH=kernels:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	$(GPU_PYTHON) -m evoke_dist.bench.gpu; status=$$?; \
	$(GPU_PYTHON) -m pytest -q tests/gpu tests/kernels/test_triton.py && exit $$status

# The stock clients, agent frameworks and load tools. It needs root, to run them with no route out.
test-clients: test-sdks test-agents

test-sdks: setup .venv-clients/.installed
	tests/isolated .venv-clients/bin/pytest -q --confcutdir=tests/clients tests/clients

test-agents: setup tests/agents/node_modules/.installed
	tests/isolated $(BIN)/pytest -q tests/agents

tests/agents/node_modules/.installed: tests/agents/package.json
	npm install --prefix tests/agents --no-package-lock --no-audit --no-fund
	touch $@

.venv-clients/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --no-compile --requirement $< "$$(grep ^torch= constraints.txt)"
	touch $@

# These two need root, to run the engines with no route out.
test-vllm: setup .venv-vllm/.installed
	tests/isolated $(BIN)/pytest -q tests/vllm

test-sglang: setup .venv-sglang/.installed
	tests/isolated $(BIN)/pytest -q tests/sglang

.venv-sglang/.installed: tests/sglang/install.sh
	PYTHON=$(PYTHON) tests/sglang/install.sh .venv-sglang
	touch $@

.venv-vllm/.installed: tests/vllm/install.sh
	PYTHON=$(PYTHON) tests/vllm/install.sh .venv-vllm
	touch $@

# llama.cpp, built for this processor, for `evoke bench llama` and `evoke bench turns`. It needs cmake.
peers: .venv-peers/.installed

.venv-peers/.installed: tests/peers/install.sh
	PYTHON=$(PYTHON) tests/peers/install.sh .venv-peers
	touch $@

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(VENV)/.installed
	$(PROTOC) --python_out=. --pyi_out=.

clean:
	rm -rf $(VENV) .venv-clients .venv-peers .venv-sglang .venv-vllm build kernels/evoke_kernels/*.so
