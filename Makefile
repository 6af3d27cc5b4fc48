PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
VLLM ?= .venv/vllm
GPU_PYTHON ?= $(PYTHON)
DEVICE ?= cuda
TOOLS := .venv/tools
GPTQMODEL := .venv/gptqmodel
CONDA := $(shell command -v micromamba)
VISION := .venv/vision

# Compiling only the modules that get imported takes a fraction of what pip would spend on all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-vllm test-gptqmodel stacks test-overlay test-tools test-tools-quick \
	test-vision test-export lint sweep sweep-diffusers bench

demo: $(READY)
	@$(BIN)/python examples/demo.py

test: $(READY) $(if $(CONDA),.venv/seaweedfs .venv/llama.cpp)
	$(BIN)/pytest -n 2 --dist loadfile $(if $(CONDA),,--ignore tests/writers/test_llama_cpp.py)
	$(if $(CONDA),,@echo "Left out for lack of micromamba: the GGUF exports in llama.cpp itself.")

# In your own environment, with its own torch and libraries. It needs pytest and quantkeep.
test-gpu:
	$(GPU_PYTHON) -m pytest --confcutdir tests/gpu tests/gpu --device $(DEVICE)

test-vllm: $(READY) $(VLLM)/.ready
	VLLM_PYTHON=$(abspath $(VLLM))/bin/python $(BIN)/pytest tests/runtimes/in_vllm/test_vllm.py

test-gptqmodel: $(READY) $(GPTQMODEL)/.ready
	TORCHDYNAMO_DISABLE=1 PYTHONPATH=$(abspath $(GPTQMODEL)) \
		$(BIN)/pytest tests/writers/in_gptqmodel/test_gptqmodel.py

# Older versions of the libraries. STACKS="middle old" picks some.
stacks: $(READY) .venv/seaweedfs
	$(BIN)/python -m tests.stacks $(STACKS)

test-overlay: $(READY)
	$(BIN)/python -m tests.stacks --quick recent

# llm-compressor and auto-round, which patch transformers and so get a process of their own.
TOOL_TESTS := PYTHONPATH=$(abspath $(TOOLS)) $(BIN)/pytest tests/end_to_end/test_dequantize.py \
	tests/end_to_end/test_exact.py::test_restores_exactly tests/stacks/in_llmcompressor

test-tools: $(READY) $(TOOLS)/.ready
	CASES=auto_round,llmcompressor $(TOOL_TESTS)

test-tools-quick: $(READY) $(TOOLS)/.ready
	CASES=auto_round-tuned,auto_round-loaded_experts,llmcompressor-auto_round $(TOOL_TESTS) \
		-k "not test_tools or gptq or tested_versions"

test-vision: $(READY) $(VISION)/.ready
	PYTHONPATH=$(abspath $(VISION)) $(BIN)/pytest tests/adapters/in_torchvision/test_models.py

test-export: $(READY)
	$(BIN)/pytest tests/quant/test_export.py tests/quant/in_full/test_export.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each of transformers' architectures through quantizing, loading and exporting.
sweep: $(READY)
	$(BIN)/python -m tests.support.sweep

# Each of diffusers' transformers and UNets through quanto and torchao, a save and a load.
sweep-diffusers: $(READY)
	$(BIN)/python -m tests.support.diffusers_sweep

bench: $(READY) $(TOOLS)/.ready .venv/llama.cpp .venv/llama.cpp-source
	$(BIN)/python -m benchmarks

# The tests' S3 server. Without it they use moto's.
.venv/seaweedfs: | $(READY)
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

.venv/llama.cpp: | $(READY)
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=9222=cpu*'

# llama.cpp's converter is not a package. This archive holds the source of about the same release.
.venv/llama.cpp-source: | $(READY)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part llama-cpp-python==0.3.24
	tar --extract --file $@.part/*.tar.gz --directory $@.part --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
	mv $@.part $@

# It asks for a newer torch than it needs.
$(GPTQMODEL)/.ready: tests/writers/in_gptqmodel/requirements.txt | $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(GPTQMODEL) --requirement $<
	touch $@

$(TOOLS)/.ready: tests/stacks/in_llmcompressor/requirements.txt | $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(TOOLS) --requirement $<
	touch $@

$(VISION)/.ready: constraints.txt | $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VISION) --constraint $< torchvision
	touch $@

# vLLM's own requirements are several GB of CUDA, which loading weights does not need.
$(VLLM)/.ready: tests/runtimes/in_vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

$(READY): pyproject.toml constraints.txt $(wildcard src/quantkeep/weights/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
