#!/usr/bin/env bash
# Checks the format and warnings of all C and C++. `make lint` puts clang's tools on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

sources() { find bench examples-c tests -name "$1" -not -path 'tests/emulator/*' | sort; }
mapfile -t c_files < <(sources '*.c')
mapfile -t cpp_files < <(sources '*.cpp')
mapfile -t headers < <(sources '*.h')
flags=(-Iinclude -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
if command -v mpicc >/dev/null; then
    for folder in $(mpicc --showme:incdirs); do flags+=(-isystem "$folder"); done
else
    echo "skipped: the programs that need mpi.h"
    mapfile -t c_files < <(grep --files-without-match pulsatrix_mpi.h "${c_files[@]}")
fi
# The emulator is GNU C++, so it goes without -Wpedantic; its .clang-tidy says what else it needs.
emulator_flags=(-std=gnu++17 -Wall -Wextra -Wshadow -Wconversion -Werror)

clang-format --dry-run --Werror "${c_files[@]}" "${cpp_files[@]}" "${headers[@]}" \
    include/pulsatrix{.hpp,_mpi.h} tests/emulator/*.{cpp,h} core/kernels/*.{cu,cuh}

# each COMMAND...: runs it on all cores for each line of the input, which stands in for {}.
each() { xargs --max-procs="$(nproc)" -I{} "$@"; }
lines() { printf '%s\n' "$@"; }
# Some warnings come only from the optimizer.
lines "${c_files[@]}" | each cc -std=c99 -O2 "${flags[@]}" -S {} -o /dev/null
lines "${cpp_files[@]}" | each c++ -std=c++17 -O2 "${flags[@]}" -S {} -o /dev/null
lines tests/emulator/*.cpp | each g++ -O2 "${emulator_flags[@]}" -S {} -o /dev/null
lines "${c_files[@]}" | each clang-tidy --quiet {} -- -std=c99 "${flags[@]}"
lines "${cpp_files[@]}" | each clang-tidy --quiet {} -- -std=c++17 "${flags[@]}"
lines tests/emulator/*.cpp | each clang-tidy --quiet {} -- "${emulator_flags[@]}"
