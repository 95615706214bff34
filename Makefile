PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.package-installed

.PHONY: setup demo test test-slow test-gpu test-lowest test-highest lint

setup: $(READY)

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

# In the Python that is there, with its own torch, or else in that of `make setup`. It installs nothing.
test-gpu:
	@python=$(PYTHON); $$python -c 'import torch' 2> /dev/null || [ ! -e $(READY) ] || python=$(BIN)/python; \
	$$python -m tests.gpu

# The quick tests at one end of every declared range, in an environment of their own. CI does not run these.
test-lowest test-highest: test-%:
	$(PYTHON) -m venv $(VENV)-$*
	$(VENV)-$*/bin/python -m pip install -c constraints/$*.txt -e ".[dev]"
	$(VENV)-$*/bin/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first, so that nothing that depends on it picks another build.
$(VENV)/.requirements-installed: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install "$$(grep '^torch==' requirements.txt)"
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(READY): pyproject.toml $(VENV)/.requirements-installed
	$(BIN)/python -m pip install --no-deps -e .
	touch $@
