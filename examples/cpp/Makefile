# Builds the library without Python, and the program that loads it.
# LIBTORCH is the folder that holds torch's include/ and lib/.
LIBTORCH ?= $(error set LIBTORCH, or run `make cpp-example` at the top of the repository)
BUILD ?= build
CARGO_TARGET_DIR ?= ../../target

.PHONY: all library

all: library $(BUILD)/run_model

library: | $(BUILD)
	cargo build --release --manifest-path ../../Cargo.toml
	cp $(CARGO_TARGET_DIR)/release/libspatial_hash.so $(BUILD)/

# Nothing names a symbol of libtorch.so, which is what brings in CUDA: hence --no-as-needed.
$(BUILD)/run_model: run_model.cpp $(LIBTORCH)/lib/libtorch.so | $(BUILD)
	$(CXX) -std=c++20 $(CXXFLAGS) -isystem $(LIBTORCH)/include $< -o $@ \
		-L$(LIBTORCH)/lib -Wl,-rpath,$(LIBTORCH)/lib -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10 -ldl

$(BUILD):
	mkdir -p $@
