#!/usr/bin/env bash
# Builds one test binary and prints its path, so that it can run in an environment that cargo and
# rustc must not get. Usage: test_binary.sh --lib | --test NAME
set -euo pipefail
cd "$(dirname "$0")/.."
name='[^"]+'
if [[ $1 == --lib ]]; then
    # Only the core has unit tests. They are a second build of it, and need no speed. Selecting the whole
    # workspace keeps the features of the dependencies, which then need no second build.
    name='pulsatrix_core-[^"]+'
    set -- --workspace --config=profile.release.package.pulsatrix{,-core}.opt-level=0 "$@"
fi
cargo test --quiet --release --no-run --message-format=json-render-diagnostics "$@" |
    grep -oP '"executable":"\K[^"]+/deps/'"$name"
