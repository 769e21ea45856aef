#!/usr/bin/env bash
# Builds the archive and the wheel for any Linux with glibc 2.28 or later, as `make packages` calls it.
# Usage: manylinux.sh x86_64|aarch64 OUT_DIR
set -euo pipefail
cd "$(dirname "$0")/../.."
export ARCH=$1
target=$ARCH-unknown-linux-gnu platform=manylinux_2_28_$ARCH
built=$PWD/target/cross/$target/release
PATH=$PWD/target/packaging/bin:$PATH
# Debian's binutils for the other processor have its name before theirs.
if [[ $ARCH != "$(uname -m)" ]]; then
    prefix=$ARCH-linux-gnu-
    export STRIP=${prefix}strip NM=${prefix}nm LD=${prefix}ld OBJCOPY=${prefix}objcopy AR=${prefix}ar
fi

rustup target add "$target"
PULSATRIX_OLD_GLIBC=1 cargo zigbuild --release --locked --target "$target.2.28" --target-dir target/cross
python tools/packaging/notices.py "$built" --target "$target"
tools/packaging/dist.sh "$built" "$2"
PULSATRIX_PREBUILT=$built PULSATRIX_PLATFORM=$platform python -m pip wheel --quiet \
    --disable-pip-version-check --no-deps --wheel-dir "$2" ./bindings/python

# auditwheel names the oldest platform that has all that the library and the command need.
report=$(auditwheel show "$2"/*-"$platform".whl | tr '\n' ' ')
echo "$report"
[[ $report =~ tag:\ \"manylinux_2_([0-9]+)_$ARCH ]] && ((BASH_REMATCH[1] <= 28))
