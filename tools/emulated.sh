#!/usr/bin/env bash
# Runs a command with the emulator in place of the GPU libraries; with SANITIZE=1, under ASan.
# Usage: emulated.sh [NAME=value...] COMMAND...
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
emulator=$root/target/emulator${SANITIZE:+-asan}
make --silent --no-print-directory -C "$root/tests/emulator" OUT="$emulator"

settings=(LD_LIBRARY_PATH="$emulator" PULSATRIX_CACHE_DIR="$emulator/cache" PULSATRIX_TEST_SMALL=1)
if [[ ${SANITIZE:-} ]]; then
    # Vendor libraries stay loaded on purpose; tests/gpu looks for leaks in the driver.
    settings+=(LD_PRELOAD="$(g++ -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0)
fi
exec env "${settings[@]}" "$@"
