PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
PYTHON_312 ?= python3.12
PYTHON_313 ?= python3.13
BIN := .venv/bin
PINNED := -c constraints.txt

.PHONY: demo test test-slow test-ranks test-zero test-devices test-hosts test-kernels lint fuzz bench gpu operators libraries wrong-gradients versions install-check screenshot

demo: .venv/.demo
	$(BIN)/python examples/digits.py

test: .venv/.test
	$(BIN)/pytest -q -n 2 -m 'not slow'

test-slow: .venv/.test
	$(BIN)/pytest -q -n 2 -m slow

test-ranks: .venv/.test .venv/.devices
	$(BIN)/pytest -q tests/ranks

# DeepSpeed changes how Accelerate and Lightning behave, so it stays out of the main environment.
test-zero: .venv-zero/.ready
	PATH="$(CURDIR)/.venv-zero/bin:$$PATH" .venv-zero/bin/pytest -q tests/zero

.venv-zero/.ready: pyproject.toml constraints.txt
	test -x .venv-zero/bin/pip || $(PYTHON) -m venv .venv-zero
	.venv-zero/bin/pip install -q $(PINNED) -e .
	DS_ACCELERATOR=cpu .venv-zero/bin/pip install -q $(PINNED) -e '.[zero]'
	touch $@

test-devices: .venv/.test .venv/.devices
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -q -n 2 tests/devices

test-hosts: .venv/.test .venv/.hosts
	$(BIN)/pytest -q -n 2 tests/hosts

# Triton changes how PyTorch compiles, so it stays out of the main environment.
test-kernels: .venv-kernels/.ready
	PATH="$(CURDIR)/.venv-kernels/bin:$$PATH" .venv-kernels/bin/pytest -q -n 2 tests/kernels

.venv-kernels/.ready: pyproject.toml constraints.txt
	test -x .venv-kernels/bin/pip || $(PYTHON) -m venv .venv-kernels
	.venv-kernels/bin/pip install -q $(PINNED) -e '.[kernels]'
	touch $@

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: .venv/.test .venv/.devices
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m tests.fuzz --jobs 2 $(ARGS)

bench: .venv/.bench
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks $(PARTS)

# For a bare machine: it installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

operators: .venv/.bench
	$(BIN)/python -m benchmarks.operators

screenshot: .venv/.test
	$(BIN)/python -m scripts.screenshot

install-check:
	PYTHON=$(PYTHON) scripts/install_check.sh

libraries: .venv-libraries/.ready
	.venv-libraries/bin/python -m benchmarks.libraries $(ARGS)
	$(if $(ARGS),,.venv-libraries/bin/python -m benchmarks.libraries.unedited)

wrong-gradients: .venv-libraries/.ready .venv-kernels/.ready
	.venv-libraries/bin/python -m benchmarks.libraries.wrong_gradients
	.venv-libraries/bin/python -m benchmarks.libraries.wrong_step
	.venv-kernels/bin/python -m benchmarks.libraries.frozen_backbone

.venv-libraries/.ready: pyproject.toml constraints.txt benchmarks/libraries/requirements.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install -q $(PINNED) -e . -r benchmarks/libraries/requirements.txt
	touch $@

versions: versions-oldest versions-python312 versions-python313 versions-newest gpu-python312
versions-oldest: PYTHON = $(OLDEST_PYTHON)
versions-python312: PYTHON = $(PYTHON_312)
versions-python313: PYTHON = $(PYTHON_313)

versions-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q -c scripts/$*.txt -e '.[test]'
	.venv-$*/bin/pytest -q -n 2

gpu-python312: versions-python312
	.venv-python312/bin/pip install -q -c scripts/python312.txt -e '.[devices]'
	.venv-python312/bin/python -m benchmarks.gpu --workers 2

.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(PINNED) -e '.[$*]'
	touch $@
