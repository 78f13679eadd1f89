PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.11.0

BIN := $(abspath $(VENV))/bin
# The build writes this last. The library's own name depends on the Python that builds it.
BUILT := python/spatial_hash/_built_for.py
SOURCES := Cargo.toml Cargo.lock build.rs setup.py \
	$(shell find src kernels torch_ops -type f) $(wildcard build_support/*.*)

WITH_TORCH := $(BIN)/python $(abspath build_support/with_torch.py)
# Torch's idle threads would otherwise spin on the other process's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2

.PHONY: test test-torch test-installed fuzz demo bench build cpp-example lint format docs
.PHONY: wheel check-wheel test-wheel

test: lint docs cpp-example
	$(WITH_TORCH) cargo test --release
	$(PYTEST) $(ARGS)

# The tests on another torch, in an environment of its own: `make test-torch VERSION=2.13`.
test-torch:
	$(if $(VERSION),,$(error name a release of torch, as in: make test-torch VERSION=2.13))
	$(MAKE) test-installed VENV=.venv-$(VERSION) TORCH="torch==$(VERSION).*"

# Tests an installed copy, and so leaves alone the library that is built in place.
test-installed: export CARGO_TARGET_DIR = $(abspath $(VENV))/target
test-installed: export SPATIAL_HASH_CPP_BUILD = $(abspath $(VENV))/cpp
test-installed: cpp-example
	$(BIN)/python -m pip install --no-build-isolation --no-deps --force-reinstall .
	$(PYTEST) -o pythonpath=tests $(ARGS)

wheel check-wheel test-wheel:
	$(MAKE) -f build_support/manylinux/wheel.mk $@

docs: build
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

# Needs cargo-fuzz. RUSTC_BOOTSTRAP lets a stable Rust take the sanitizer's flags.
SECONDS ?= 180
FUZZ_OPTIONS := -timeout=60 -max_len=600 -len_control=0
TARGETS ?= $$(cargo fuzz list)
fuzz: export RUSTC_BOOTSTRAP = 1
fuzz: $(VENV)/installed
	set -e; for target in $(TARGETS); do \
		$(WITH_TORCH) cargo fuzz run $$target -- -max_total_time=$(SECONDS) $(FUZZ_OPTIONS); \
	done

demo: build
	$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)") $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

build: $(BUILT)

cpp-example: $(VENV)/installed
	$(WITH_TORCH) $(MAKE) -C examples/cpp $(addprefix BUILD=,$(SPATIAL_HASH_CPP_BUILD))

lint: build
	cargo fmt --check
	$(WITH_TORCH) cargo clippy --release --all-targets --all-features -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/installed
	cargo fmt
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

$(BUILT): $(VENV)/installed $(SOURCES)
	$(RM) python/spatial_hash/_native*.so
	$(BIN)/python -m pip install --no-build-isolation --no-deps --editable .

$(VENV)/installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" --requirement $<
	touch $@
