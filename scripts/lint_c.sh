#!/usr/bin/env bash
# Checks the format and warnings of all C and C++. `make lint` puts clang's tools on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

sources() { find bench examples-c tests -name "$1" -not -path 'tests/emulator/*' | sort; }
mapfile -t c_files < <(sources '*.c')
mapfile -t cpp_files < <(sources '*.cpp')
mapfile -t headers < <(sources '*.h')
flags=(-Iinclude -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
# The emulator is GNU C++, so it goes without -Wpedantic; its .clang-tidy says what else it needs.
emulator_flags=(-std=gnu++17 -Wall -Wextra -Wshadow -Wconversion -Werror)

clang-format --dry-run --Werror "${c_files[@]}" "${cpp_files[@]}" "${headers[@]}" \
    tests/emulator/*.{cpp,h} kernels/*.{cu,cuh}
# Some warnings come only from the optimizer.
for file in "${c_files[@]}"; do cc -std=c99 -O2 "${flags[@]}" -S "$file" -o /dev/null; done
for file in "${cpp_files[@]}"; do c++ -std=c++17 -O2 "${flags[@]}" -S "$file" -o /dev/null; done
for file in tests/emulator/*.cpp; do g++ -O2 "${emulator_flags[@]}" -S "$file" -o /dev/null; done
clang-tidy --quiet "${c_files[@]}" -- -std=c99 "${flags[@]}"
clang-tidy --quiet "${cpp_files[@]}" -- -std=c++17 "${flags[@]}"
clang-tidy --quiet tests/emulator/*.cpp -- "${emulator_flags[@]}"
