# make demo      trains on the slice of Fashion-MNIST in data/, or on DATA=dir, and explains the result
# make examples  builds the library, and the examples into build/
# make test      runs the Rust tests, the examples under CTest, and the GPU checks that need no GPU
# make test-reliability  sweeps bad arguments, fails allocations and writes, and checks the ABI
# make abi-baseline      adds what is new in the header to the tests' baselines; BREAK=1 takes more
# make memcheck  runs the examples under valgrind
# make sanitize  runs them, and the hosts of test-reliability, under ASan and UBSan
# make fuzz      fuzzes the readers of files. It takes ONLY="target ..." and TIME=seconds for each
# make lint      checks format, warnings and types, and what the library exports and links
# make header    renews include/pulsatrix.h, and the Python modules and the pages made from it
# make install   installs into PREFIX, by default /usr/local. It takes DESTDIR=dir and LIBDIR=lib64
# make dist      packs the same, and the Python wheel, into build/dist. Both take
#                PULSATRIX_PREBUILT=target/release, and then run no cargo
# make packages  builds both for any Linux with glibc 2.28, into build/packages. It takes ARCH=x86_64 or aarch64
# make test-install  uses the archive and the wheel from C, C++, Python, Go and JavaScript
# make test-systems  runs the Windows build under wine and the aarch64 one under qemu, and links for macOS
# make test-fetch    builds from a git URL, through FetchContent and pip
# make test-onnx runs the node tests that the onnx package generates, and a sample on emulated GPUs
# make parity    compares results with PyTorch
# make faithfulness  scores the methods of explaining on real pictures and texts
# make bench     compares speed with the peers. It takes ONLY="name ...", DATA=dir, THREADS=n,
#                ROUNDS=n, PEERS=eager (without the peers that compile a graph), LIBRARY=file and
#                DEVICE=cuda:0
# make bench-publish  records that run under its processor, and renews the docs' tables and chart
# make bench-compare BASE=file  times this build against another, and takes the same options
#
# Without a GPU:
# make test-kernels    compiles every kernel with NVRTC and hipRTC; or add -nvidia or -amd. With
#                      PULSATRIX_TEST_VARIANTS=all, for every type and every target
# make test-streaming  holds the streaming kernels to 12 instructions a byte on sm_90
# make kernel-resources  also prints the other kernels' registers, and times a first use
# make test-emulated   runs the suites and a short training on emulated CUDA and HIP drivers
# make test-specialized  runs the suites there with each streaming kernel compiled for one in 40 of its
#                      sets of constants. With SAMPLE=1 it compiles all of them, which takes hours
# make test-sanitized  runs the conformance suite there under AddressSanitizer
# make test-hip-sys    checks the table of HIP's functions against the hip-sys crate
# make test-cross      runs the Metal back end on Vulkan and NEON under qemu, and checks Metal for macOS
# make test-twin       runs the kernels of AVX-512, its bf16 products and AMX on scalar twins, on any processor
# With one:
# make gpu-check       runs the suites on DEVICE, by default cuda:0
# make gpu-kit         builds build/gpu-kit, which checks and times a GPU on another machine

PYTHON ?= python3
RELEASE_LIBRARY := target/release/libpulsatrix.so
PREFIX ?= /usr/local
LIBDIR ?= lib
BUILT := $(abspath $(or $(PULSATRIX_PREBUILT),target/release))
DIST := build/dist

.PHONY: demo examples library test memcheck lint header parity bench gpu-check gpu-kit
.PHONY: test-kernels test-kernels-nvidia test-kernels-amd test-emulated test-sanitized test-hip-sys
.PHONY: kernel-resources test-cross test-reliability abi-baseline old-checkpoints sanitize fuzz
.PHONY: faithfulness test-onnx test-twin bench-compare bench-publish test-streaming test-specialized
.PHONY: test-systems install dist packages archive wheel test-python test-install test-fetch lint-languages
.DELETE_ON_ERROR:
.DEFAULT_GOAL := examples
MAKEFLAGS += --no-print-directory

# Python's tools go into target/NAME, as tools/requirements/NAME.txt lists them.
target/%/.installed: tools/requirements/%.txt
	$(PYTHON) -m venv target/$*
	target/$*/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

# These go into folders of their own, without their dependencies, for the peers' Python to import.
PEER_FOLDERS := target/lxt/.installed target/llama/.installed target/openvino/.installed

$(PEER_FOLDERS) target/explanations/.installed: \
	target/%/.installed: tools/requirements/%.txt | target/peers/.installed
	target/peers/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target $(@D) $(PIP_FLAGS) -r $<
	touch $@

# A wheel, or pip's cache, would hold a build for some other processor. Compiling takes minutes.
target/llama/.installed: private PIP_FLAGS := --no-cache-dir --no-binary llama-cpp-python
target/llama/.installed: private export CMAKE_ARGS := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF \
	-DLLAMA_BUILD_COMMON=OFF
target/llama/.installed: private export CXXFLAGS := -include $(CURDIR)/bench/native/tile_config.h

ifeq ($(shell command -v cmake),)
CMAKE_BIN := target/cmake/bin/
examples test-install test-fetch: target/cmake/.installed
endif

ifeq ($(shell command -v go),)
GO_BIN := target/go/bin/
test-install lint-languages: target/go/bin/go
endif

library:
	cargo build --release
	$(PYTHON) tools/packaging/notices.py target/release

examples: library
	$(CMAKE_BIN)cmake -S examples-c -B build --log-level=WARNING
	$(CMAKE_BIN)cmake --build build

install archive wheel test-python test-reliability abi-baseline old-checkpoints \
	test-streaming kernel-resources: \
	$(if $(PULSATRIX_PREBUILT),,library)

install:
	tools/packaging/install.sh "$(BUILT)" "$(DESTDIR)$(PREFIX)" "$(LIBDIR)"

dist: archive wheel

packages: target/packaging/.installed
	for arch in $(or $(ARCH),x86_64 aarch64); do tools/packaging/manylinux.sh $$arch build/packages || exit; done

archive:
	tools/packaging/dist.sh "$(BUILT)" $(DIST)

wheel:
	PULSATRIX_PREBUILT="$(BUILT)" $(PYTHON) -m pip wheel --quiet --disable-pip-version-check \
		--no-deps --wheel-dir $(DIST) ./bindings/python

demo: examples
	build/train_mlp --data "$(or $(DATA),data/fashion-mnist)" \
		--save build/mlp.safetensors --curve build/loss.svg
	build/explain --model build/mlp.safetensors --data "$(or $(DATA),data/fashion-mnist)" \
		--out build/explanations.png

test: examples
	tools/timed.sh "Rust tests" cargo test --release --test '*'
	tools/timed.sh "unit tests" "$$(tools/test_binary.sh --lib)"
	tools/timed.sh examples $(CMAKE_BIN)ctest --test-dir build --output-on-failure --no-tests=error
	$(MAKE) test-python
	$(MAKE) test-kernels-nvidia test-streaming
	tools/test_emulated.sh

test-python: target/python/.installed target/bench/libsampler.so
	PULSATRIX_LIBRARY="$(BUILT)/libpulsatrix.so" target/python/bin/python -m pytest -q tests/python tests/command tests/bench

WITH_PACKAGE := PULSATRIX_LIBRARY="$(BUILT)/libpulsatrix.so" PYTHONPATH=.:bindings/python

test-onnx: library target/python/.installed
	$(WITH_PACKAGE) target/python/bin/python -m pytest -qs tests/onnx_nodes
	for device in cuda:0 hip:0; do \
		$(WITH_PACKAGE) tools/emulated.sh PULSATRIX_TEST_DEVICE=$$device PULSATRIX_TEST_SAMPLE=7 \
			target/python/bin/python -m pytest -qs tests/onnx_nodes || exit; \
	done

test-reliability: target/python/.installed
	$(MAKE) --silent -C tests/reliability BUILT="$(BUILT)"
	$(WITH_PACKAGE) LD_PRELOAD="$(CURDIR)/target/reliability/faults.so" \
		target/python/bin/python -m pytest -q tests/reliability $(if $(ONLY),-k "$(ONLY)")

abi-baseline: target/python/.installed
	$(WITH_PACKAGE) target/python/bin/python tests/reliability/abi.py $(if $(BREAK),--break)

old-checkpoints: target/python/.installed
	$(WITH_PACKAGE) target/python/bin/python tests/reliability/make_checkpoints.py

test-install test-fetch: export PATH := $(PATH):$(CURDIR)/target/cmake/bin:$(CURDIR)/target/go/bin

test-install: dist target/python/.installed bindings/javascript/node_modules
	PULSATRIX_PREBUILT="$(BUILT)" target/python/bin/python -m pytest -q tests/install \
		--ignore tests/install/test_fetching.py

test-fetch: target/python/.installed
	target/python/bin/python -m pytest -q tests/install/test_fetching.py

# This build of Go brings no C compiler, and takes the machine's.
target/go/bin/go:
	micromamba create --yes --quiet --prefix "$(CURDIR)/target/go" --channel conda-forge go-nocgo=1.26.3

bindings/javascript/node_modules: bindings/javascript/package-lock.json
	cd $(@D) && npm ci --silent --no-audit --no-fund --ignore-scripts
	touch $@

test-kernels: test-kernels-nvidia test-kernels-amd

test-kernels-nvidia: target/nvrtc/.installed
	tools/test_kernels.sh nvidia

test-kernels-amd: library target/python/.installed
	tools/test_kernels.sh amd

WITH_NVRTC := target/nvrtc/bin/python tools/with_cuda_libraries.py

test-streaming kernel-resources: target/python/.installed target/nvrtc/.installed target/sass/.installed

test-streaming:
	tools/collect_programs.sh cuda:0
	$(WITH_NVRTC) target/sass/bin/python -m tools.kernel_resources target/programs

kernel-resources:
	tools/collect_programs.sh cuda:0
	rm -rf target/images
	$(WITH_NVRTC) "$$(tools/test_binary.sh --lib)" --ignored write_images_for_sm_90
	$(WITH_NVRTC) target/sass/bin/python -m tools.kernel_resources target/programs target/images

test-specialized:
	for suite in conformance models; do \
		tools/timed.sh "$$suite on emulated cuda:0, specialized" tools/emulated.sh \
			PULSATRIX_TEST_DEVICE=cuda:0 EMULATOR_SPECIALIZE=$(or $(SAMPLE),40) PULSATRIX_CACHE_DIR= \
			"$$(tools/test_binary.sh --test $$suite)" --quiet || exit; \
	done

test-emulated: examples target/python/.installed
	tools/test_emulated.sh

# hip:1 is AMD with warps of 32, which test-emulated leaves out.
test-sanitized:
	SANITIZE=1 tools/timed.sh "conformance on emulated hip:1, under ASan" tools/emulated.sh \
		PULSATRIX_TEST_DEVICE=hip:1 "$$(tools/test_binary.sh --test conformance)" --quiet

# `cargo check` would not evaluate the assertions on the arguments' sizes. An rlib links nothing,
# and with DOCS_RS the crate offers its bindings without looking for ROCm.
test-hip-sys:
	DOCS_RS=1 cargo rustc --release --package pulsatrix-core --features hip-sys -- \
		-C opt-level=0 -D warnings

# Its own folder spares the usual library a rebuild.
test-twin: target/python/.installed
	CARGO_TARGET_DIR=target/twin cargo test --release --features avx512-twin --test conformance --test models
	PULSATRIX_LIBRARY="$(CURDIR)/target/twin/release/deps/libpulsatrix.so" target/python/bin/python -m pytest -q \
		tests/python/test_convolutions.py tests/python/test_panel_convolutions.py

test-cross:
	tools/test_cross.sh

test-systems: library target/packaging/.installed
	tools/packaging/manylinux.sh x86_64 build/packages
	for system in $(or $(ONLY),windows aarch64 macos); do \
		tools/timed.sh $$system tools/test_systems.sh $$system || exit; \
	done

gpu-check: examples
	tools/gpu_check.sh $(or $(DEVICE),cuda:0)

gpu-kit: examples target/bench/libloops.so
	tools/build_gpu_kit.sh

# One fit of train_mlp is slow enough here; custom_layer and minimize cover L-BFGS.
memcheck: examples
	$(CMAKE_BIN)cmake -S examples-c -B build/memcheck --log-level=WARNING -DUNDER_VALGRIND=ON
	$(CMAKE_BIN)cmake --build build/memcheck
	$(CMAKE_BIN)ctest --test-dir build/memcheck --output-on-failure --parallel 2 -E 'gd|armijo|wolfe'

sanitize: library $(if $(CMAKE_BIN),target/cmake/.installed)
	PATH="$$PATH:$(CURDIR)/target/cmake/bin" tools/sanitize.sh

target/cargo-fuzz/bin/cargo-fuzz:
	cargo install --quiet --locked --debug --root target/cargo-fuzz cargo-fuzz@0.13.2

fuzz: target/cargo-fuzz/bin/cargo-fuzz target/python/.installed
	tools/fuzz.sh $(or $(TIME),60) $(ONLY)
	cargo clippy --manifest-path tests/fuzz/Cargo.toml --target-dir target/fuzz -- -D warnings

header: library target/lint/.installed
	PULSATRIX_WRITE_HEADER=1 cargo test --release --test header
	target/lint/bin/python -m tools.codegen $(RELEASE_LIBRARY)

lint: library target/lint/.installed lint-languages
	cargo fmt --all --check
	cargo fmt --check --manifest-path bench/crates/Cargo.toml
	rustfmt --check --edition 2024 tests/fuzz/src/lib.rs tests/fuzz/targets/*.rs
	cargo clippy --release --workspace --all-targets -- -D warnings
	PATH="$(CURDIR)/target/lint/bin:$$PATH" tools/lint_c.sh
	target/lint/bin/ruff check
	target/lint/bin/ruff format --check
	target/lint/bin/mypy
	target/lint/bin/python -m tools.codegen --check $(RELEASE_LIBRARY)
	target/lint/bin/python -m bench.publish --check
	tools/check_library.sh $(RELEASE_LIBRARY)

# `go vet` needs an installation, so `make test-install` runs it.
lint-languages: bindings/javascript/node_modules
	! $(GO_BIN)gofmt -d bindings/go | grep .
	cd bindings/javascript && node_modules/.bin/eslint

parity: examples target/peers/.installed target/lxt/.installed target/llama/.installed \
	target/explanations/.installed
	target/peers/bin/python -m pytest tests/parity

faithfulness: library target/peers/.installed target/explanations/.installed
	$(WITH_PACKAGE) target/peers/bin/python -m bench.faithfulness

target/bench/probe: bench/native/probe.c
	mkdir -p $(@D)
	$(CC) -O2 -march=native -ffp-contract=fast -pthread $< -o $@

target/bench/load: bench/native/load.c include/pulsatrix.h
	mkdir -p $(@D)
	$(CC) -O2 -Iinclude $< -o $@ -ldl

target/bench/libloops.so: bench/native/loops.c bench/native/loops.h include/pulsatrix.h
	mkdir -p $(@D)
	$(CC) -O2 -shared -fPIC -Iinclude $< -o $@

target/bench/libsampler.so: bench/native/sampler.c
	mkdir -p $(@D)
	$(CC) -O2 -shared -fPIC $< -o $@

# The models and tables that the benchmark generates last until the code that writes them changes.
target/bench/files/.current: $(addprefix bench/,gguf_files.py llm.py llama_1b.py llama_peer.py onnx_models.py resnets.py \
	workloads/act.py workloads/bert_train.py workloads/lora.py workloads/lrp_encoders.py workloads/table.py)
	rm -rf $(@D)
	mkdir -p $(@D)
	touch $@

BENCH := PYTHONPATH=target/llama:target/openvino \
	target/peers/bin/python tools/with_cuda_libraries.py target/peers/bin/python -m
BENCH_FLAGS = --library "$(or $(LIBRARY),$(RELEASE_LIBRARY))" --device $(or $(DEVICE),cpu) \
	--data "$(or $(DATA),/usr/share/datasets/fashion-mnist)" $(if $(ONLY),--only $(ONLY)) \
	$(if $(THREADS),--threads $(THREADS)) $(if $(ROUNDS),--rounds $(ROUNDS))

bench bench-compare: $(if $(LIBRARY),,library) target/peers/.installed target/bench/files/.current
bench bench-compare: target/bench/libloops.so target/bench/libsampler.so
bench bench-compare: $(if $(filter-out cpu,$(DEVICE)),,$(PEER_FOLDERS))

bench: target/bench/load target/bench/probe
	cargo build --quiet --release --manifest-path bench/crates/Cargo.toml --target-dir target/bench
	$(BENCH) bench $(BENCH_FLAGS) $(if $(PEERS),--peers $(PEERS))

bench-compare:
	$(BENCH) bench.compare $(BENCH_FLAGS) --base "$(or $(BASE),$(error Give the other build as BASE=file))"

bench-publish: target/lint/.installed
	target/lint/bin/python -m bench.publish --record
