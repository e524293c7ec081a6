PYTHON ?= python3
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
VENV ?= .venv
BIN := $(VENV)/bin
# Naming torch in every install keeps pip from changing its version.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check "$(TORCH)"
PACKAGES := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml conformance/pyproject.toml))
# Intel's CPU runtime, on which the xpu target is emulated. It is 1.5 GB.
ifeq ($(shell uname -sm),Linux x86_64)
EMULATION := intel-opencl-rt==2026.2.0 intel-sycl-rt==2026.2.0 dpctl==0.22.1
else
PACKAGES := $(filter-out plugins/xpu,$(PACKAGES))
endif
# An editable install leaves this out, and a start without it takes a fifth of a second longer.
BYTECODE := $(BIN)/python -m compileall -q polyfuse
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest
CASES := tests/cases/replay.py tests/cases/open_cases.py tests/cases/found_cases.py
RACE := $(BIN)/python benchmarks/yardstick/race.py
HEAVY := benchmarks/yardstick/heavy.py

.PHONY: demo setup test test-slow test-torch-versions test-oldest conform test-five-failures test-no-false-alarm test-gpu test-xpu test-intel-gpu test-sanitizers lint models c-examples bench bench-gpu bench-xpu

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

setup: $(VENV)/.setup

test: setup
	$(PYTEST) -m "not slow and not gpu" $(ARGS)

test-slow: setup
	$(PYTEST) -m "slow and not gpu" $(ARGS)

# The oldest and the newest torch that we declare, each with its own Triton and environment.
test-torch-versions:
	$(MAKE) test VENV=$(VENV)-2.11 TORCH=torch==2.11.0 TRITON=triton==3.6.0
	$(MAKE) test VENV=$(VENV)-2.14 TORCH=torch==2.14.1 TRITON=triton==3.8.0

# The small dependencies at the lowest versions that we declare, in a folder that hides the installed ones.
OLDEST ?= $(abspath $(VENV))/oldest
OLDEST_TESTS := tests/core/export tests/core/plugins/test_registry.py tests/core/diagnose/replay \
	tests/api/test_export.py tests/conformance/test_command.py tests/conformance/test_verdicts.py tests/targets/cuda/test_scalars.py

test-oldest: setup
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --only-binary :all: --target $(OLDEST) \
		$$($(BIN)/python tools/oldest_versions.py pyproject.toml conformance/pyproject.toml)
	PYTHONPATH=$(OLDEST)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTEST) -m "not slow and not gpu" $(OLDEST_TESTS) $(ARGS)

# `make -j2 -O conform` runs two targets at a time.
conform: conform-cuda conform-xpu conform-cpu conform-example

conform-%: setup
	OMP_WAIT_POLICY=passive $(BIN)/python -m polyfuse conform --target $* --quick $(ARGS)

test-five-failures: setup
	$(PYTEST) tests/core/diagnose/verify/check_five_failures.py $(ARGS)

test-no-false-alarm: setup
	$(PYTEST) tests/core/diagnose/verify/check_no_false_alarm.py --durations=0 $(ARGS)

test-sanitizers: setup
	$(PYTEST) tests/targets/cpu/c_library/test_driver.py $(ARGS)

test-gpu: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device'"
	$(PYTEST) -m gpu $(ARGS)
	$(BIN)/python $(CASES) --device cuda

test-xpu: setup
	POLYFUSE_TARGET=xpu OMP_WAIT_POLICY=passive $(BIN)/python $(CASES)
	$(PYTEST) tests/targets/xpu/test_vendor_tools.py -m slow
	OMP_WAIT_POLICY=passive $(BIN)/python benchmarks/real_programs.py --device xpu smollm2-growing data

# For a real Intel GPU. Torch's XPU build brings its own runtime, so it gets its own environment.
test-intel-gpu:
	$(PYTHON) -m venv .venv-xpu
	.venv-xpu/bin/pip install torch --index-url https://download.pytorch.org/whl/xpu
	.venv-xpu/bin/pip install -e . -e plugins/xpu pytest "$$(.venv-xpu/bin/pip list --format=freeze | grep '^torch==')"
	.venv-xpu/bin/python -c "import torch; assert torch.xpu.is_available(), 'torch finds no Intel GPU'"
	.venv-xpu/bin/python -m pytest tests/targets/xpu -m "not slow"
	.venv-xpu/bin/python $(CASES) --device xpu

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

models: setup
	$(BIN)/python benchmarks/real_programs.py $(ARGS)

c-examples: setup
	$(MAKE) -C examples/c check PYTHON=$(abspath $(BIN))/python $(ARGS)

bench: setup
	$(BIN)/python benchmarks/cpu.py kernels models
	$(RACE) --workloads $(HEAVY) kernels eager inductor polyfuse
	$(RACE) --workloads $(HEAVY) models eager inductor polyfuse
	$(BIN)/python benchmarks/shapes.py sweep families
	$(BIN)/python benchmarks/bandwidth.py
	$(BIN)/python benchmarks/decoding.py --size full 1

bench-gpu: setup
	$(BIN)/python benchmarks/gpu.py kernels models $(ARGS)
	$(BIN)/python benchmarks/gpu.py kernels models models:reduce-overhead --workloads $(HEAVY)
	$(BIN)/python benchmarks/shapes.py sweep families --device cuda
	$(BIN)/python benchmarks/decoding.py --size full --device cuda 1

bench-xpu: setup
	POLYFUSE_TARGET=xpu OMP_WAIT_POLICY=passive $(RACE) kernels eager polyfuse $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml plugins/cpu/pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[demo]" -e plugins/cpu
	$(BYTECODE)
	touch $@

$(VENV)/.setup: pyproject.toml $(PACKAGES:=/pyproject.toml) | $(BIN)/python
	$(INSTALL) -e ".[dev]" $(addprefix -e ./,$(PACKAGES)) "$(TRITON)" $(EMULATION)
	$(BYTECODE)
	touch $@ $(VENV)/.demo
