PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --constraint constraints.txt --editable
QUICK_TESTS := tests/data tests/tasks tests/engine tests/training tests/test_architecture.py \
	-k 'not (replay or new_task or peak_memory or flan or bart or roberta)'

.PHONY: demo test test-quick lint kernels gpu-check

demo: .venv/ready
	$(BIN)/python -u examples/demo.py

# In collection order, the slowest files start early, so both processes finish together.
test: kernels
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-quick: kernels
	$(BIN)/python -m pytest -q --numprocesses 2 $(QUICK_TESTS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fills Numba's cache, so that the test processes do not each compile. The two slowest modules compile in parallel.
kernels-%: .venv/dev
	$(BIN)/python -c 'import finetune.ops.cpu.kernels.$*'

kernels: kernels-gemm kernels-attention
	$(BIN)/python -m compileall -q app finetune
	$(BIN)/python -c 'from finetune.ops.device import load_cpu_kernels; load_cpu_kernels()'

# Installs nothing, so that it runs on a host with no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),python3) -m benchmarks.gpu $(ARGS)

.venv/ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.[dev]'
	touch $@ .venv/ready

# uv unpacks PyTorch's gigabytes several times as fast as pip.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
