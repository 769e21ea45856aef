#!/usr/bin/env bash
# Tries the builds for other systems, on Linux for x86-64: `make test-systems`. It needs rustup, and Debian's
# wine, wine64, gcc-mingw-w64-x86-64-win32, qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
# Usage: test_systems.sh windows|aarch64|macos
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
PATH=$root/target/packaging/bin:$PATH
export CARGO_TARGET_DIR=$root/target/cross
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# shellcheck disable=SC2016
sed -n '/^```c$/,/^```$/{/```/!p}' README.md >"$scratch/main.c"

# exercise COMMAND...: trains and saves with it, and lets this machine's build read what it saved.
exercise() {
    local native=$root/target/release/pulsatrix
    cp -r "$root/data/tables/parcels.csv" "$root/tests/data/llama" .
    "$@" table train parcels.csv --target price --ignore vehicle --save prïce.safetensors | grep 'R2 0\.9'
    "$native" table predict prïce.safetensors parcels.csv >here.csv
    "$@" table predict prïce.safetensors parcels.csv >there.csv
    paste -d, here.csv there.csv |
        awk -F, 'NR > 1 && ($2 - $4) ^ 2 < 1e-6 { same++ } END { exit NR < 100 || same != NR - 1 }'
    # The second time replaces the folder's files.
    "$@" convert llama folder
    "$@" convert llama folder --force
    "$@" convert folder model.gguf
    local prompt=(--prompt "Once upon" --tokens 8)
    "$native" generate llama "${prompt[@]}" >here.txt
    "$@" generate model.gguf "${prompt[@]}" | cmp - here.txt
}

windows() {
    local target=x86_64-pc-windows-gnu cc=x86_64-w64-mingw32-gcc
    rustup target add $target
    RUSTFLAGS="-D warnings" cargo build --release --locked --target $target
    export WINEPREFIX=$CARGO_TARGET_DIR/wine WINEDEBUG=-all LC_ALL=C.UTF-8
    cd "$scratch"
    cp "$CARGO_TARGET_DIR/$target"/release/pulsatrix.{dll,exe} .
    $cc -shared "$root/tests/cross/bcryptprimitives.c" -o bcryptprimitives.dll -ladvapi32
    $cc -I"$root/include" main.c pulsatrix.dll -o main.exe
    wine main.exe | grep 'accuracy 1'
    exercise wine pulsatrix.exe
}

aarch64() {
    local qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
    tools/packaging/manylinux.sh aarch64 "$scratch"
    cd "$scratch"
    tar --extract --strip-components=1 --file pulsatrix-*-aarch64.tar.gz
    aarch64-linux-gnu-gcc -Iinclude main.c -Llib -lpulsatrix -Wl,-rpath,"$PWD/lib" -o main
    "${qemu[@]}" main | grep 'accuracy 1'
    exercise "${qemu[@]}" bin/pulsatrix
}

# Nothing here can run it, so it is built without optimization.
macos() {
    local target=aarch64-apple-darwin
    rustup target add $target
    RUSTFLAGS="-L framework=$root/tests/cross" cargo zigbuild --locked --target $target --config profile.dev.debug=false
    python -m ziglang cc -target aarch64-macos -Iinclude "$scratch/main.c" \
        "$CARGO_TARGET_DIR/$target/debug/libpulsatrix.dylib" -o "$scratch/main"
}

case ${1-} in
windows | aarch64 | macos) "$1" ;;
*) echo "there is no check named ${1-}" >&2 && exit 2 ;;
esac
