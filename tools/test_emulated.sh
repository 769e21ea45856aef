#!/usr/bin/env bash
# The GPU back ends against the emulator. A missing barrier may show in one order of threads only,
# so cuda:0 (warps of 32) runs them forward and hip:0 (64) in reverse.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/tools:$PATH
if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "skipped: the emulated GPU checks, which need Linux on x86-64"
    exit 0
fi

for suite in conformance abi models; do
    binary=$(test_binary.sh --test $suite)
    timed.sh "$suite on emulated cuda:0" emulated.sh PULSATRIX_TEST_DEVICE=cuda:0 "$binary" --quiet
    timed.sh "$suite on emulated hip:0, reversed" \
        emulated.sh PULSATRIX_TEST_DEVICE=hip:0 EMULATOR_ORDER=reversed "$binary" --quiet
done
# The two warpgroups of Hopper's attention kernels play different parts, so they run in both orders.
binary=$(test_binary.sh --test conformance)
for order in forward reversed; do
    timed.sh "experimental attention on emulated cuda:0, $order" emulated.sh PULSATRIX_TEST_DEVICE=cuda:0 \
        PULSATRIX_EXPERIMENTAL_KERNELS=1 EMULATOR_ORDER=$order "$binary" --quiet attention
done
for device in cuda:0 hip:0; do
    timed.sh "Python on emulated $device" emulated.sh PULSATRIX_TEST_DEVICE=$device \
        PULSATRIX_LIBRARY="$PWD/target/release/libpulsatrix.so" target/python/bin/python -m pytest -q tests/python
done
binary=$(test_binary.sh --test gpu)
for experimental in 0 1; do
    timed.sh "tests/gpu, emulated, with PULSATRIX_EXPERIMENTAL_KERNELS=$experimental" \
        emulated.sh PULSATRIX_EXPERIMENTAL_KERNELS=$experimental "$binary" --quiet --ignored
done
timed.sh "train_mlp on emulated cuda:0 and hip:0" \
    emulated.sh python3 tools/check_loss_curves.py build/train_mlp data/fashion-mnist cuda:0 hip:0
