PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python examples/demo.py --model $(MODEL)

# Tests often wait for a lease or a heartbeat, so it takes four processes to fill two cores. They start hundreds of
# services, each of which would compile the source again without a bytecode cache.
test: .venv/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 4

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml ops/constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Headrace needs Python 3.11 or later; try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint ops/constraints.txt --editable '.[dev]'
	touch $@
