PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.11.0

BIN := $(abspath $(VENV))/bin
LIBRARY := python/spatial_hash/_native.abi3.so
SOURCES := Cargo.toml Cargo.lock build.rs setup.py $(shell find src kernels torch_ops -type f)

# The environment that setup.py gives cargo, so that both share one build of the dependencies.
TORCH_DIR = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")/torch
CARGO = LIBTORCH=$(TORCH_DIR) LIBTORCH_CXX11_ABI=1 LD_LIBRARY_PATH=$(TORCH_DIR)/lib \
	PYO3_PYTHON=$(BIN)/python PYO3_BUILD_EXTENSION_MODULE=1 cargo

.PHONY: test demo bench build lint format

test: lint
	$(CARGO) test --release
	$(BIN)/python -m pytest

demo: build
	$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)") $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

build: $(LIBRARY)

lint: build
	cargo fmt --check
	$(CARGO) clippy --release --all-targets --all-features -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/installed
	cargo fmt
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

$(LIBRARY): $(VENV)/installed $(SOURCES)
	$(BIN)/python -m pip install --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" --requirement $<
	touch $@
