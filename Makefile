PYTHON ?= python3
KERNELS_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
NATIVE_FILES := hatch_build.py $(shell find native -type f)

# Packages are installed without bytecode, so Python must be able to cache it on the first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test kernels wheels benchmark clean

demo: $(VENV)/plain
	$(BIN)/eadnet predict --out out

test: $(VENV)/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

kernels: kernels/.venv/installed
	cd kernels && .venv/bin/python -m eadnet_kernels $(if $(SYSTEM),--system $(SYSTEM))

wheels: $(VENV)/dev
	EADNET_MACHINE=x86_64 $(BIN)/python -m build --wheel --no-isolation
	EADNET_MACHINE=aarch64 $(BIN)/python -m build --wheel --no-isolation

benchmark: $(VENV)/peers
	$(BIN)/python benchmarks/engine.py

clean:
	rm -rf $(VENV) kernels/.venv kernels/.object_cache build dist

# The build tools stay in the environment, so that a rebuild need not unpack Zig's 20,000 files.
$(VENV)/tools: pyproject.toml
	test -e $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --upgrade hatchling editables ziglang
	touch $@

$(VENV)/plain: $(VENV)/tools $(NATIVE_FILES)
	$(PIP_INSTALL) --no-build-isolation --editable .
	touch $@

$(VENV)/dev: $(VENV)/tools $(NATIVE_FILES)
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/plain

# The benchmark only builds Ultralytics' network, so most of its dependencies are not needed.
$(VENV)/peers: benchmarks/requirements.txt $(VENV)/dev
	$(BIN)/pip install --quiet --requirement $<
	$(BIN)/pip install --quiet --no-deps ultralytics torchvision
	touch $@

kernels/.venv/installed: kernels/pyproject.toml
	cd kernels && $(KERNELS_PYTHON) -m venv .venv && .venv/bin/pip install --quiet --editable .
	touch $@
