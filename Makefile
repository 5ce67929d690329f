PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test test-installed demo

setup: .venv/installed

# The development environment pins PyTorch; the package itself accepts a range.
.venv/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev,datasets,lm-eval,tensorboard]'
	touch $@

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

test-installed: setup
	$(BIN)/pytest -m installed

demo: setup
	$(BIN)/python examples/demo.py
