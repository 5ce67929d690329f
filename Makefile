PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test lint kernels test-slow test-installed demo

setup: .venv/installed

# The development environment pins PyTorch; the package itself accepts a range.
.venv/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev,datasets,lm-eval,serve,tensorboard]'
	touch $@

# The kernels compile while the linters run, or each test process would compile them again.
test: setup
	$(MAKE) --jobs 2 lint kernels
	$(BIN)/pytest --numprocesses 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

kernels: setup
	$(BIN)/python -c "import torch; from tarry.kernels.launch import linear; linear(torch.ones(1, 1), torch.ones(1, 1))"

test-slow: kernels
	$(BIN)/pytest --numprocesses 2 -m slow

test-installed: setup
	$(BIN)/pytest -m installed

demo: setup
	$(BIN)/python examples/demo.py
