PYTHON ?= python3
BIN := .venv/bin
MAMBA ?= micromamba
SEAWEEDFS := $(CURDIR)/.venv/seaweedfs

.PHONY: gpu-compiler latex run test test-slow test-buckets lint

# Huge pages spare a CPU the page faults of each step's buffers. Only Linux reads that variable.
run: .venv/.installed
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python train.py --config=configs/quickstart.py

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# Buckets, the long tests, BART-base, a served model, fresh installs, the lowest versions, and the tests again on
# SECOND_PYTHON (3.12 if unset).
test-slow: .venv/.installed-serving gpu-compiler latex test-buckets
	$(BIN)/pytest -q -n 2 --dist loadfile -m long
	CEG_SLOW_TESTS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "slow and not buckets"

# Runs in an S3 server on 127.0.0.1. MAMBA may also name mamba or conda.
test-buckets: .venv/.installed-buckets
	PATH="$(SEAWEEDFS)/bin:$$PATH" $(BIN)/pytest -q -m buckets

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The slow tests compile a paper's table. Elsewhere than on Debian or Ubuntu, install TeX Live and Poppler yourself.
latex:
	kpsewhich booktabs.sty && command -v pdftotext || \
		{ apt-get update && apt-get install -y --no-install-recommends texlive-latex-recommended poppler-utils; }

# For `ceg plan --device`. It has a folder of its own: on Python's path, it would make every run look for CUDA.
gpu-compiler: .venv/gpu-compiler/.installed

.venv/gpu-compiler/.installed: .venv/.installed
	rm -rf $(@D)
	$(BIN)/pip install -q --target $(@D) nvidia-cuda-nvcc-cu12 \
		jax-cuda12-plugin==$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)")
	touch $@

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

.venv/.installed-serving: requirements-serving.txt .venv/.installed-dev
	$(BIN)/pip install -q -r requirements-serving.txt
	touch $@

.venv/.installed-buckets: requirements-buckets.txt .venv/.installed-dev
	$(BIN)/pip install -q -r requirements-buckets.txt
	$(MAMBA) create -q -y -p "$(SEAWEEDFS)" --override-channels -c conda-forge seaweedfs=4.18
	touch $@
