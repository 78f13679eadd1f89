# One manylinux wheel with a library for each release of torch. `make wheel` runs this.
#
# Only the C++ depends on torch's headers. So cargo builds one static library with no C++ in it,
# which is linked once for each release.
ARCH = x86_64
RELEASES = 2.11 2.12 2.13 2.14 2.15 2.16

HERE := build_support/manylinux
WORK := build/wheel/$(ARCH)
TOOLS := $(abspath $(WORK))/tools
PLATFORM := manylinux_2_28_$(ARCH)
RUST_TARGET := $(ARCH)-unknown-linux-gnu
CONDA_TARGET := linux-$(ARCH:x86_64=64)
ARCHIVE := $(WORK)/target/$(RUST_TARGET)/release/libspatial_hash.a
WHEEL = $(wildcard dist/*-$(PLATFORM).whl)
ENVIRONMENTS = $(or $(TMPDIR),/tmp)/spatial-hash-torch
SHIM := $(notdir $(basename $(wildcard torch_ops/*.cpp)))

# Found before the tools' own hides it.
export PYTHON := $(shell $(or $(PYTHON),python3) -c 'import sys; print(sys.executable)')
export PATH := $(TOOLS)/bin:$(PATH)
CXX := $(ARCH)-conda-linux-gnu-g++
COMPILE := $(CXX) -c -std=c++20 -fPIC -ffunction-sections -fdata-sections \
	-ffile-prefix-map=$(CURDIR)/=

.PHONY: wheel check-wheel test-wheel always
.SECONDARY:
.DELETE_ON_ERROR:

wheel: $(RELEASES:%=$(WORK)/%/_native.abi3.so)
	$(RM) -r $(WORK)/package $(WHEEL)
	mkdir -p $(WORK)/package/python
	cp pyproject.toml README.md LICENSE $(HERE)/setup.py $(WORK)/package
	cp -r python/spatial_hash $(WORK)/package/python
	$(RM) $(addprefix $(WORK)/package/python/spatial_hash/,*.so _built_for.py)
	$(foreach release,$(RELEASES),install -D $(WORK)/$(release)/_native.abi3.so \
		-t $(WORK)/package/python/spatial_hash/_torch_$(subst .,_,$(release)) &&) true
	cd $(WORK)/package && python -c "from setuptools.build_meta import build_wheel; \
		build_wheel('dist', {'--build-option': '--plat-name=linux_$(ARCH)'})" > /dev/null
	twine check --strict $(WORK)/package/dist/*.whl
	auditwheel repair --exclude libtorch_cpu.so --exclude libc10.so \
		--wheel-dir $(WORK)/package/tagged $(WORK)/package/dist/*.whl
	@# auditwheel's --plat knows only the host. A symbol that is too new gives another tag, and fails here.
	install -D -m 644 -t dist $(WORK)/package/tagged/*-$(PLATFORM).whl

check-wheel:
	set -e; for release in $(RELEASES); do \
		$(HERE)/check.sh $(WHEEL) $$release $(ENVIRONMENTS)-$$release; \
	done

test-wheel: check-wheel
	set -e; for release in $(RELEASES); do \
		uv pip install --quiet --python $(ENVIRONMENTS)-$$release --requirement requirements-dev.txt; \
		OMP_WAIT_POLICY=passive $(ENVIRONMENTS)-$$release/bin/python -m pytest --numprocesses 2 \
			-o pythonpath=tests $(ARGS); \
	done

$(TOOLS)/installed:
	micromamba create --quiet --yes --prefix $(TOOLS) --override-channels --channel conda-forge \
		gxx_impl_$(CONDA_TARGET)=14.3 sysroot_$(CONDA_TARGET)=2.28 \
		rust=1.94 rust-std-$(RUST_TARGET)=1.94 patchelf unzip python=3.12 pip
	$(TOOLS)/bin/python -m pip install --quiet auditwheel twine uv "setuptools>=77"
	touch $@

# A release's first version, whose symbols the later ones keep.
$(WORK)/%/torch/version.py: | $(TOOLS)/installed
	python -m pip download --quiet --no-deps --no-cache-dir --platform $(PLATFORM) \
		--dest $(WORK)/$* torch==$*.0
	unzip -qo $(WORK)/$*/torch-*.whl -d $(WORK)/$* \
		'torch/include/*' torch/lib/libtorch_cpu.so torch/lib/libc10.so torch/version.py
	$(RM) $(WORK)/$*/torch-*.whl

# Settings under a crate's `links` name stand in for its build script, and so leave the C++ out.
$(ARCHIVE): always | $(TOOLS)/installed
	PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1 CC=$(CXX:g++=gcc) AR=$(CXX:g++=ar) \
	RUSTFLAGS="--remap-path-prefix=$(or $(CARGO_HOME),$(HOME)/.cargo)=cargo" \
	cargo rustc --locked --release --lib --crate-type staticlib --features python \
		--target $(RUST_TARGET) --target-dir $(WORK)/target \
		--config 'target.$(RUST_TARGET).tch.rustc-link-lib=[]' \
		--config 'target.$(RUST_TARGET).torch_ops.rustc-link-lib=[]'

# Both of torch-sys's files as one, so that torch's headers are parsed once.
$(WORK)/%/tch.o: build_support/removed_operators.h | $(WORK)/%/torch/version.py
	cargo fetch --locked
	cd $$(dirname $$(cargo metadata --locked --format-version 1 | python -c "$(FIND_TORCH_SYS)")) && \
	$(COMPILE) -O0 -w -ffile-prefix-map=$$PWD=torch-sys -DGLOG_USE_GLOG_EXPORT \
		-isystem $(abspath $(@D))/torch/include \
		-isystem $(abspath $(@D))/torch/include/torch/csrc/api/include \
		-include $(abspath $<) -include libtch/torch_api.cpp libtch/torch_api_generated.cpp \
		-o $(abspath $@)
FIND_TORCH_SYS := import json, sys; print(*(crate['manifest_path'] \
	for crate in json.load(sys.stdin)['packages'] if crate['name'] == 'torch-sys'))

# With the flags of build.rs.
define shim_rule
$(WORK)/%/$(1).o: torch_ops/$(1).cpp | $(WORK)/%/torch/version.py
	$(COMPILE) -O3 -Wall -Wextra -MMD -MP -DAT_PER_OPERATOR_HEADERS \
		-isystem $$(@D)/torch/include $$< -o $$@
endef
$(foreach file,$(SHIM),$(eval $(call shim_rule,$(file))))
-include $(wildcard $(WORK)/*/*.d)

$(WORK)/old_libstdcxx.o: $(HERE)/old_libstdcxx.cpp | $(TOOLS)/installed
	$(COMPILE) -O2 $< -o $@

# libstdc++ comes before torch, which exports some of its newer functions: auditwheel would miss
# those, and another build of torch may lack them.
$(WORK)/%/_native.abi3.so: $(addprefix $(WORK)/%/,$(SHIM:=.o) tch.o) $(WORK)/old_libstdcxx.o $(ARCHIVE)
	$(CXX) -shared $^ -o $@ -L$(@D)/torch/lib \
		-Wl,--as-needed -lstdc++ -ltorch_cpu -lc10 -lpthread -ldl \
		-Wl,--undefined=PyInit__native,--version-script=$(HERE)/exports.map \
		-Wl,--gc-sections,--strip-debug,-z,now,-z,relro,-z,noexecstack
	patchelf --remove-rpath $@
