#!/usr/bin/env bash
# Fuzzes under ASan, with overflow checks. Usage: fuzz.sh SECONDS [TARGET...]
# What it learns stays in target/fuzz/corpus, and an input that fails goes to tests/fuzz/artifacts.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1
shift
# Sanitizers are not stable in rustc, but the stable tool chain has them.
export RUSTC_BOOTSTRAP=1 PATH=$PWD/target/cargo-fuzz/bin:$PATH
# The library asks for memory that it may not get, which is no fault.
export ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=64

# The versions that ship.
cp Cargo.lock tests/fuzz/
target/python/bin/python tests/fuzz/seeds.py target/fuzz/corpus
TMPDIR=$(mktemp -d -p /dev/shm)
export TMPDIR
trap 'rm -r "$TMPDIR"' EXIT

for target in ${*:-$(cargo fuzz list --fuzz-dir tests/fuzz)}; do
    tools/timed.sh "fuzzing $target" \
        cargo fuzz run --fuzz-dir tests/fuzz --target-dir target/fuzz --codegen-units 64 --debug-assertions --release \
        "$target" "target/fuzz/corpus/$target" -- -max_total_time="$seconds" -timeout=60 \
        -max_len=16384 -malloc_limit_mb=-1 -verbosity=0 -print_final_stats=1
done
