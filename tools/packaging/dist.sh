#!/usr/bin/env bash
# Makes an archive of an installation. Usage: dist.sh BUILT_DIR OUT_DIR
# ARCH names the processor that it was built for, if that is not this one.
set -euo pipefail
here=$(dirname "$0")
name=pulsatrix-$("$here/version.sh")-$(uname -s | tr '[:upper:]' '[:lower:]')-${ARCH:-$(uname -m)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$here/install.sh" "$1" "$scratch/$name" lib >/dev/null
mkdir -p "$2"
tar --create --gzip --file "$2/$name.tar.gz" --directory "$scratch" --sort=name \
    --owner=0 --group=0 --numeric-owner "$name"
echo "$2/$name.tar.gz"
