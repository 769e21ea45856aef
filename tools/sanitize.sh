#!/usr/bin/env bash
# Runs the C and C++ programs under ASan and UBSan. Of the library, which is the one that ships, they
# see the heap and the calls of the C runtime; `make memcheck` and `make fuzz` see the rest.
set -euo pipefail
cd "$(dirname "$0")/.."
out=$PWD/build/sanitize
flags="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
# Where a test looks for a pattern, CTest ignores the exit status, but not a signal.
export ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1

cmake -S examples-c -B "$out" --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_C_FLAGS="$flags" -DCMAKE_CXX_FLAGS="$flags"
cmake --build "$out"
ctest --test-dir "$out" --output-on-failure --no-tests=error -E '^mpi'
# Open MPI leaks.
ASAN_OPTIONS+=:detect_leaks=0 ctest --test-dir "$out" --output-on-failure --no-tests=error -R '^mpi'

make --silent -C tests/reliability OUT="$out" CFLAGS="$flags" "$out/churn" "$out/host"
root=$PWD
cd "$out"
export LD_LIBRARY_PATH=$root/target/release
./churn 20000
for habit in plain exit-at-work call-in-exit; do
    ./host $habit "$root"
done
