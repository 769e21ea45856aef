#!/usr/bin/env bash
# Installs what cargo built. No file names the prefix, so the result can be moved.
# Usage: install.sh BUILT_DIR PREFIX LIBDIR, where the last is relative to the prefix.
set -euo pipefail
built=$1 prefix=$2 libdir=$3
here=$(dirname "$0")
version=$("$here/version.sh")
if [[ -z $libdir || $libdir == /* || $libdir == *..* ]]; then
    echo "LIBDIR is \"$libdir\", expected a folder relative to PREFIX, such as lib64" >&2
    exit 2
fi
lib=$prefix/$libdir

"$here/libraries.sh" "$built" "$lib"
install -d "$prefix/bin" "$prefix/include" "$lib/pkgconfig" "$lib/cmake/pulsatrix"
install --strip --strip-program="${STRIP:-strip}" "$built/pulsatrix" "$prefix/bin"
if [[ -f $built/NOTICES.txt ]]; then
    install -D -m 644 "$built/NOTICES.txt" "$prefix/share/doc/pulsatrix/NOTICES.txt"
fi
install -m 644 "$here"/../../include/* "$prefix/include"
install -m 644 "$here/pulsatrix-targets.cmake" "$lib/cmake/pulsatrix"

# fill TEMPLATE FOLDER
fill() {
    sed -e "s|@VERSION@|$version|g; s|@MAJOR@|${version%%.*}|g" \
        -e "s|@PREFIX_FROM_LIBDIR@|$(realpath --no-symlinks --relative-to="$lib" "$prefix")|g" \
        "$here/$1.in" >"$2/$1"
    chmod 644 "$2/$1"
}
fill pulsatrix.pc "$lib/pkgconfig"
fill pulsatrix-config.cmake "$lib/cmake/pulsatrix"
fill pulsatrix-config-version.cmake "$lib/cmake/pulsatrix"
echo "installed Pulsatrix $version in $prefix"
