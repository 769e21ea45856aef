#!/usr/bin/env bash
# Prints the project's version.
sed -n '0,/^version/s/^version = "\(.*\)"/\1/p' "$(dirname "$0")/../../Cargo.toml"
