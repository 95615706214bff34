PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.package-installed
# Ranks often wait for each other, so a second file at a time fills the gaps.
PARALLEL ?= -n 2 --dist loadfile
TESTS ?= -n 2 -m portable tests/parity/test_parity.py

# The tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow test-all test-gpu test-lowest test-highest test-namespace test-libraries lint

setup: $(READY)

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL)

test-slow: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m "slow and not spare"

test-all: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m ""

# In the Python that is there, with its own torch, or else in that of `make setup`. It installs nothing.
test-gpu:
	@python=$(PYTHON); $$python -c 'import torch' 2> /dev/null || [ ! -e $(READY) ] || python=$(BIN)/python; \
	$$python -m tests.gpu

# The parity cases, or those named in TESTS, at one end of every declared range and in an environment of their own.
test-lowest test-highest: test-%: $(VENV)-%/.installed
	$(VENV)-$*/bin/python -m pytest $(TESTS)

# As test-highest, with Lightning imported as pytorch_lightning.
test-namespace: $(VENV)-highest/.installed
	$(VENV)-highest/bin/python -m tests.other_namespace $(TESTS)

$(VENV)-%/.installed: constraints/%.txt pyproject.toml
	test -e $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install uv
	$(@D)/bin/uv pip install --python $(@D)/bin/python -c $< -e ".[dev]"
	touch $@

# Published libraries against one device, or those named in LIBRARIES, in an environment of their own.
test-libraries: $(VENV)-libraries/.ready
	$(VENV)-libraries/bin/python -m tests.libraries $(LIBRARIES)

$(VENV)-libraries/.ready: tests/libraries/requirements.txt pyproject.toml
	test -e $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install "$$(grep '^torch==' requirements.txt)"
	$(@D)/bin/python -m pip install -r $< -e .
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first, so that nothing that depends on it picks another build.
$(VENV)/.requirements-installed: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile "$$(grep '^torch==' requirements.txt)"
	$(BIN)/python -m pip install --no-compile -r requirements.txt
	touch $@

$(READY): pyproject.toml $(VENV)/.requirements-installed
	$(BIN)/python -m pip install --no-deps -e .
	touch $@
