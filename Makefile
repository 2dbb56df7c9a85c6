PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint

run: .venv/.installed
	$(BIN)/python train.py --config=configs/quickstart.py

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# The long tests, BART-base, fresh installs, and the tests again on the Python that SECOND_PYTHON names (3.12 if unset).
test-slow: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m long
	CEG_SLOW_TESTS=1 $(BIN)/pytest -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
