#!/usr/bin/env bash
# Fills target/programs with what the library compiles for an emulated card. Usage: collect_programs.sh DEVICE
set -euo pipefail
cd "$(dirname "$0")/.."
rm -rf target/programs
tools/emulated.sh PULSATRIX_LIBRARY="$PWD/target/release/libpulsatrix.so" PYTHONPATH=bindings/python \
    target/python/bin/python tools/streaming_programs.py target/programs "$1"
