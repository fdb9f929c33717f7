PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= 2.14.1
NULL_GPU := $(CUDA_VENV)/nullgpu
# The null GPU stands in unless a card answers.
HAS_CARD := nvidia-smi -L >/dev/null 2>&1
ON_NULL_GPU := NULLGPU_COUNT=2 tests/nullgpu/run $(NULL_GPU) $(CUDA_VENV)/bin/python

PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
# The tests that train under the runner, under other libraries, on several ranks or at the size that
# `fit` finds, and those that run the manual.
END_TO_END := tests/test_docs.py tests/test_examples.py tests/trials \
	$(addprefix tests/pytorch/,test_fit.py test_ranks.py) \
	$(addprefix tests/integrations/,test_libraries.py test_ranks.py test_stacks.py)

.PHONY: run test test-end-to-end test-cuda gpu-check gpu-rehearsal jobs kinds longest lint

run: $(VENV)/.installed
	$(BIN)/python -m acsolve.run solver=milp budget=0.5

test: $(VENV)/.installed
	$(PYTEST) $(addprefix --ignore=,$(END_TO_END))

test-end-to-end: $(VENV)/.installed
	$(PYTEST) $(END_TO_END)

test-cuda: $(NULL_GPU)/libcuda.so.1
	if $(HAS_CARD); then $(CUDA_VENV)/bin/python -m pytest tests/cuda; \
	else $(ON_NULL_GPU) -m pytest tests/cuda && \
	NULLGPU_MAJOR=8 $(ON_NULL_GPU) -m pytest tests/cuda/test_attention.py tests/cuda/test_kernels.py; fi

# On a real card, with the Python at hand. It installs and downloads nothing.
gpu-check:
	$(PYTHON) -m experiments.gpu

gpu-rehearsal: $(NULL_GPU)/libcuda.so.1
	$(ON_NULL_GPU) -m experiments.gpu

jobs: $(NULL_GPU)/libcuda.so.1
	$(ON_NULL_GPU) -m experiments.jobs

kinds: $(NULL_GPU)/libcuda.so.1
	$(ON_NULL_GPU) -m experiments.kinds

longest: $(NULL_GPU)/libcuda.so.1
	$(ON_NULL_GPU) -m experiments.longest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

$(CUDA_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/pip install --quiet -c $(CUDA_VENV)/constraints.txt -e . \
		torch==$(CUDA_TORCH) pytest accelerate bitsandbytes datasets liger-kernel peft trl
	touch $@

$(NULL_GPU)/libcuda.so.1: $(CUDA_VENV)/.installed tests/nullgpu/nullgpu.c tests/nullgpu/build.sh
	tests/nullgpu/build.sh $(CUDA_VENV)/bin/python $(NULL_GPU)
