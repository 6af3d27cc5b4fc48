PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Compiling only the modules that get imported takes a fraction of what pip would spend on all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint sweep bench

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY) $(if $(shell command -v micromamba),.venv/seaweedfs)
	$(BIN)/pytest -n 2 --dist loadfile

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

$(READY): pyproject.toml constraints.txt $(wildcard src/quantkeep/weights/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
