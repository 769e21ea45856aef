#!/usr/bin/env bash
# Checks, on Linux for x86-64, what runs on other machines. It needs micromamba, and Debian's
# mesa-vulkan-drivers, qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
# Usage: test_cross.sh [vulkan] [apple] [neon]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/tools:$PATH
export CARGO_TARGET_DIR=$PWD/target/cross

# The host's side needs no speed here, and wgpu takes minutes to optimize.
vulkan() {
    local test=(cargo test --features metal --config profile.dev.debug=false)
    cargo clippy --workspace --features metal --lib --test metal -- -D warnings
    "${test[@]}" --test metal
    local losing=$CARGO_TARGET_DIR/losing
    mkdir -p "$losing"
    cc -shared -fPIC tests/metal/losing_vulkan.c -o "$losing/libvulkan.so.1" -ldl
    REAL_LOADER=$(cc -print-file-name=libvulkan.so.1) LD_LIBRARY_PATH=$losing \
        "${test[@]}" --test metal -- --ignored
    export PULSATRIX_TEST_DEVICE=vulkan:0
    "${test[@]}" --test abi -- supported_dtypes table_of_ops
    "${test[@]}" --test conformance -- field:: known_answers fill_rounds_once transposes \
        strided_writes_and_reads copies_between_devices
}

# It is also the oldest Rust that the crate supports.
other_rust() {
    local version=1.94.0 prefix=$PWD/target/rust
    [[ -x $prefix/bin/cargo ]] || micromamba create --yes --quiet --no-deps --prefix "$prefix" \
        --channel conda-forge rust=$version \
        rust-std-{x86_64-unknown-linux-gnu,aarch64-unknown-linux-gnu,aarch64-apple-darwin}=$version
    PATH=$prefix/bin:$PATH
}

apple() {
    other_rust
    RUSTFLAGS="-D warnings" cargo check --features metal --target aarch64-apple-darwin
}

neon() {
    other_rust
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
    PULSATRIX_TEST_SMALL=1 cargo test --release --target aarch64-unknown-linux-gnu --test conformance -- --quiet
}

if (($# == 1)); then
    case $1 in
    vulkan | apple | neon) "$1" ;;
    *) echo "there is no check named $1" >&2 && exit 2 ;;
    esac
else
    (($#)) || set -- vulkan apple neon
    for check; do timed.sh "$check" "$0" "$check"; done
fi
