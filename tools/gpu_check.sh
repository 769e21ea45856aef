#!/usr/bin/env bash
# The test suites on a real GPU, at full size. It fails if there is none. Usage: gpu_check.sh DEVICE
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/tools:$PATH
device=$1

if [[ $device != cuda:* && $device != hip:* ]] || ! build/devices --device "$device"; then
    echo "nothing was checked: $device is not a GPU that can be opened" >&2
    exit 1
fi
unset PULSATRIX_TEST_SMALL
for suite in conformance abi models; do
    binary=$(test_binary.sh --test $suite)
    timed.sh "$suite on $device" env PULSATRIX_TEST_DEVICE="$device" "$binary" --quiet
done
timed.sh "train_mlp on $device" \
    python3 tools/check_loss_curves.py build/train_mlp data/fashion-mnist "$device"
