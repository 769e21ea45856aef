#!/usr/bin/env bash
# Checks what the shared library exports, weighs and links. Usage: check_library.sh LIBRARY
set -euo pipefail
library=$1
header="$(dirname "$0")/../include/pulsatrix.h"
max_bytes=16000000
c_runtime='^(libc|libm|libdl|libpthread|librt|libgcc_s|ld-linux[-_a-z0-9]*)\.so'

fail() {
    echo "$library $*" >&2
    exit 1
}

exported=$(nm --dynamic --defined-only "$library" | awk '{ print $NF }' | sort)
declared=$(sed 's://.*::' "$header" | grep -oP '\bpx_\w+(?=\()' | sort -u)
difference=$(diff <(echo "$exported") <(echo "$declared")) ||
    fail "must export (<) just the px_ functions that the header declares (>):"$'\n'"$difference"

stripped=$(mktemp)
trap 'rm -f "$stripped"' EXIT
strip -o "$stripped" "$library"
bytes=$(wc -c <"$stripped")
((bytes <= max_bytes)) || fail "has $bytes bytes when stripped; $max_bytes are allowed"

needed=$(objdump --private-headers "$library" | awk '$1 == "NEEDED" { print $2 }')
if foreign=$(grep -Ev "$c_runtime" <<<"$needed"); then
    fail "links more than the C runtime: $foreign"
fi

echo "$library: $(wc -l <<<"$exported") functions, $bytes bytes stripped, links ${needed//$'\n'/ }"
