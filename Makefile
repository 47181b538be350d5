# Each target makes the virtual environment that it needs. PYTHON=/path/to/python chooses the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The install compiles the CPU kernels.
INSTALLED_FROM := pyproject.toml constraints.txt $(wildcard pallas_kernels/native/*.h pallas_kernels/native/*.cc)

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.demo
	$(BIN)/minimax-jax demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not (exhaustive or h100 or hub or interpreted or live or slow)" $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# llama.cpp is built for this CPU, which takes some minutes. A peer that fails to install is reported as missing.
bench: $(VENV)/.demo
	-$(INSTALL) torch
	-CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(INSTALL) --no-binary llama-cpp-python gguf llama-cpp-python
	$(BIN)/python -m benchmarks.cpu $(ARGS)

# A GPU machine may have no network, so a Python that already has the packages is used as it is.
gpu-check:
	@python="$(PYTHON)"; [ -n "$$python" ] || python=python3; \
	if ! "$$python" -c "import flax, jax, jaxtyping, sys; sys.exit(jax.__version_info__ < (0, 11, 2))" 2>/dev/null; then \
		$(MAKE) $(VENV)/.$(if $(shell command -v nvidia-smi),cuda,demo) || exit; python=$(BIN)/python; \
	fi; \
	"$$python" -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	python="$(PYTHON)"; [ -n "$$python" ] || python=$$(sh scripts/find-python 3.13 3.12 3.11) && "$$python" -m venv $(VENV)

$(VENV)/.demo: $(INSTALLED_FROM) | $(BIN)/pip
	@echo "Installing into $(VENV), which takes a minute or two"
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.cuda: $(VENV)/.%: $(INSTALLED_FROM) | $(BIN)/pip
	@echo "Installing into $(VENV), which takes a minute or two"
	$(INSTALL) --editable ".[$*]"
	@touch $@
