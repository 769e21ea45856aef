#!/usr/bin/env bash
# Builds one test binary and prints its path, so that it can run in an environment that cargo and
# rustc must not get. Usage: test_binary.sh --lib | --test NAME
set -euo pipefail
cd "$(dirname "$0")/.."
# The library's own tests are a second build of it, and need no speed.
[[ $1 == --lib ]] && set -- --config profile.release.package.pulsatrix.opt-level=0 "$@"
cargo test --quiet --release --no-run --message-format=json-render-diagnostics "$@" |
    grep -oP '"executable":"\K[^"]+/deps/[^"]+'
