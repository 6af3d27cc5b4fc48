PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
VLLM ?= .venv/vllm

# Compiling only the modules that get imported takes a fraction of what pip would spend on all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm stacks test-overlay lint sweep bench

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY) $(if $(shell command -v micromamba),.venv/seaweedfs)
	$(BIN)/pytest -n 2 --dist loadfile

test-vllm: $(READY) $(VLLM)/.ready
	VLLM_PYTHON=$(abspath $(VLLM))/bin/python $(BIN)/pytest tests/runtimes/in_vllm/test_vllm.py

# Older versions of the libraries. STACKS="middle old" picks some.
stacks: $(READY) .venv/seaweedfs
	$(BIN)/python -m tests.stacks $(STACKS)

test-overlay: $(READY)
	$(BIN)/python -m tests.stacks --quick recent

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each of transformers' architectures through quantizing, loading and exporting.
sweep: $(READY)
	$(BIN)/python -m tests.support.sweep

bench: $(READY)
	$(BIN)/python -m benchmarks

# The tests' S3 server. Without it they use moto's.
.venv/seaweedfs: | $(READY)
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

# vLLM's own requirements are several GB of CUDA, which loading weights does not need.
$(VLLM)/.ready: tests/runtimes/in_vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

$(READY): pyproject.toml constraints.txt $(wildcard src/quantkeep/weights/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
