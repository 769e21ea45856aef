# make demo      trains on the slice of Fashion-MNIST in data/, or on DATA=dir
# make examples  builds the library, and the examples into build/
# make test      runs the Rust tests, and then the examples under CTest
# make lint      checks format, warnings and types, and what the library exports and links
# make header    renews include/pulsatrix.h
# make parity    compares results with PyTorch
# make bench     compares speed with the peers. It takes ONLY="name ...", DATA=dir, THREADS=n,
#                ROUNDS=n, PEERS=eager (without torch.compile and ONNX Runtime) and LIBRARY=file

PYTHON ?= python3
RELEASE_LIBRARY := target/release/libpulsatrix.so

.PHONY: demo examples library test lint header parity bench
.DELETE_ON_ERROR:
.DEFAULT_GOAL := examples

# Python's tools go into target/NAME, as requirements/NAME.txt lists them.
target/%/.installed: requirements/%.txt
	$(PYTHON) -m venv target/$*
	target/$*/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

ifeq ($(shell command -v cmake),)
CMAKE_BIN := target/cmake/bin/
examples: target/cmake/.installed
endif

library:
	cargo build --release

examples: library
	$(CMAKE_BIN)cmake -S examples-c -B build --log-level=WARNING
	$(CMAKE_BIN)cmake --build build

demo: examples
	build/train_mlp --data "$(or $(DATA),data/fashion-mnist)" \
		--save build/mlp.safetensors --curve build/loss.svg

test: examples
	cargo test --release
	$(CMAKE_BIN)ctest --test-dir build --output-on-failure --no-tests=error

header:
	PULSATRIX_WRITE_HEADER=1 cargo test --release --test header

lint: library target/lint/.installed
	cargo fmt --check
	cargo fmt --check --manifest-path bench/crates/Cargo.toml
	cargo clippy --release --all-targets -- -D warnings
	PATH="$(CURDIR)/target/lint/bin:$$PATH" scripts/lint_c.sh
	target/lint/bin/ruff check
	target/lint/bin/ruff format --check
	target/lint/bin/mypy
	scripts/check_library.sh $(RELEASE_LIBRARY)

parity: library target/peers/.installed
	target/peers/bin/python -m pytest tests/parity

target/bench/probe: bench/native/probe.c
	mkdir -p $(@D)
	$(CC) -O2 -march=native -ffp-contract=fast -pthread $< -o $@

target/bench/libloops.so: bench/native/loops.c bench/native/loops.h include/pulsatrix.h
	mkdir -p $(@D)
	$(CC) -O2 -shared -fPIC -Iinclude $< -o $@

bench: $(if $(LIBRARY),,library) target/peers/.installed target/bench/probe target/bench/libloops.so
	cargo build --quiet --release --manifest-path bench/crates/Cargo.toml --target-dir target/bench
	target/peers/bin/python -m bench --library "$(or $(LIBRARY),$(RELEASE_LIBRARY))" \
		--data "$(or $(DATA),/usr/share/datasets/fashion-mnist)" \
		$(if $(ONLY),--only $(ONLY)) $(if $(PEERS),--peers $(PEERS)) \
		$(if $(THREADS),--threads $(THREADS)) $(if $(ROUNDS),--rounds $(ROUNDS))
