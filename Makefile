PYTHON ?= python3
BIN := .venv/bin

.PHONY: gpu-compiler run test test-slow lint

run: .venv/.installed
	$(BIN)/python train.py --config=configs/quickstart.py

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# The long tests, BART-base, fresh installs, and the tests again on the Python that SECOND_PYTHON names (3.12 if unset).
test-slow: .venv/.installed-dev gpu-compiler
	$(BIN)/pytest -q -n 2 --dist loadfile -m long
	CEG_SLOW_TESTS=1 $(BIN)/pytest -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For `ceg plan --device`. It has a folder of its own: on Python's path, it would make every run look for CUDA.
gpu-compiler: .venv/gpu-compiler/.installed

.venv/gpu-compiler/.installed: .venv/.installed
	rm -rf $(@D)
	$(BIN)/pip install -q --target $(@D) nvidia-cuda-nvcc-cu12 \
		jax-cuda12-plugin==$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)")
	touch $@

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
