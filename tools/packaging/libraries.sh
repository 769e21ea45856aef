#!/usr/bin/env bash
# Makes the libraries that ship out of those that cargo built. Usage: libraries.sh BUILT_DIR LIB_DIR
set -euo pipefail
built=$1 out=$2
version=$("$(dirname "$0")/version.sh")
soname=libpulsatrix.so.${version%%.*}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${STRIP:-strip}" -o "$scratch/libpulsatrix.so" "$built/libpulsatrix.so"

# Cargo's archive has all of every dependency, and Rust's own symbols, which would clash with those
# of another Rust library. This is one object with what the API reaches, and only the API's names.
"${NM:-nm}" --dynamic --defined-only "$built/libpulsatrix.so" | awk '{ print $NF }' >"$scratch/names"
sed 's/^/--undefined=/' "$scratch/names" >"$scratch/roots"
"${LD:-ld}" --relocatable --gc-sections --force-group-allocation --strip-debug @"$scratch/roots" \
    "$built/libpulsatrix.a" -o "$scratch/pulsatrix.o"
"${OBJCOPY:-objcopy}" --keep-global-symbols="$scratch/names" --strip-unneeded \
    --remove-section=.llvmbc --remove-section=.llvmcmd "$scratch/pulsatrix.o"
"${AR:-ar}" rcsD "$scratch/libpulsatrix.a" "$scratch/pulsatrix.o"

install -d "$out"
install -m 644 "$scratch/libpulsatrix.a" "$out"
install -m 755 "$scratch/libpulsatrix.so" "$out/libpulsatrix.so.$version"
ln -sf "libpulsatrix.so.$version" "$out/$soname"
ln -sf "$soname" "$out/libpulsatrix.so"
