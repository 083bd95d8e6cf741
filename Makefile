# Needs only Python 3.11 or later. Each target builds the environment that it uses.
PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-integrations lint

demo: .venv/demo
	$(BIN)/python examples/inbox/demo.py --seed $(SEED)

test: .venv/dev
	$(BIN)/python -m pytest -q

test-slow: .venv/dev
	$(BIN)/python -m pytest -q -m slow

test-integrations: .venv-integrations/installed
	.venv-integrations/bin/python -m pytest -q tests/integrations

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(BIN)/python $(PIP) -c constraints.txt -e '.[train]' openai
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP) -c constraints.txt -e '.[dev]'
	touch $@

# The frameworks pin versions that the trainer does not, so they get an environment of their own.
.venv-integrations/installed: integrations/requirements.txt
	$(PYTHON) -m venv .venv-integrations
	.venv-integrations/bin/python $(PIP) -r integrations/requirements.txt
	touch $@
