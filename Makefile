PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Naming torch in every install keeps pip from changing its version.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check "$(TORCH)"
PACKAGES := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml conformance/pyproject.toml))
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest
RACE := $(BIN)/python benchmarks/yardstick/race.py

.PHONY: demo setup test test-slow test-gpu lint bench bench-gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

setup: $(VENV)/.setup

test: setup
	$(PYTEST) -m "not slow and not gpu" $(ARGS)

test-slow: setup
	$(PYTEST) -m "slow and not gpu" $(ARGS)

test-gpu: setup
	$(PYTEST) -m gpu $(ARGS)

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(RACE) kernels eager inductor polyfuse $(ARGS)
	$(RACE) models eager inductor polyfuse $(ARGS)

bench-gpu: setup
	$(RACE) kernels --device cuda eager inductor polyfuse $(ARGS)
	$(RACE) models --device cuda eager inductor polyfuse $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml plugins/cpu/pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[demo]" -e plugins/cpu
	touch $@

$(VENV)/.setup: pyproject.toml $(PACKAGES:=/pyproject.toml) | $(BIN)/python
	$(INSTALL) -e ".[dev]" $(addprefix -e ./,$(PACKAGES))
	touch $@ $(VENV)/.demo
