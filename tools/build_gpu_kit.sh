#!/usr/bin/env bash
# Gathers all that checks and times a GPU on a machine without Rust or a network. It keeps the
# repository's layout where the benchmark relies on it. `make gpu-kit` builds the parts first.
set -euo pipefail
cd "$(dirname "$0")/.."
kit=build/gpu-kit
max_bytes=40000000

rm -rf $kit
mkdir -p $kit/{bin,lib,python}
# If the other machine's glibc is older than 2.36, build with PULSATRIX_OLD_GLIBC=1.
strip -o $kit/lib/libpulsatrix.so target/release/libpulsatrix.so
cp --no-dereference target/release/libpulsatrix.so.* $kit/lib
for suite in conformance abi models; do
    binary=$(tools/test_binary.sh --test $suite)
    strip -o $kit/bin/$suite "$binary"
    # Each has the whole library inside.
    gzip $kit/bin/$suite
done
for example in devices kernels minimize custom_layer train_mlp; do
    strip -o $kit/bin/$example build/$example
done
cp --parents -r data/fashion-mnist tests/data include/pulsatrix.h bench/*.py bench/workloads/*.py \
    tools/codegen/{__init__,header}.py bench/native/loops.h target/bench/libloops.so \
    tools/{check_loss_curves,with_cuda_libraries}.py $kit
cp tools/run_gpu_kit.sh $kit/run

# PyTorch does not bring cffi. The builds for several Pythons differ in one file, so they can share
# a folder.
for version in 3.11 3.12 3.13 3.14; do
    wheels=target/cffi/$version
    [[ $wheels -nt tools/requirements/peers.txt ]] ||
        python3 -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
            --no-compile --only-binary=:all: --python-version $version --upgrade --target $wheels \
            "$(grep '^cffi==' tools/requirements/peers.txt)"
    cp -r $wheels/. $kit/python
done

bytes=$(du --summarize --bytes $kit | cut -f1)
echo "$kit has $((bytes / 1000000)) MB. Copy it to the machine with the GPU, and start its ./run."
((bytes < max_bytes)) || { echo "that is over the limit of $max_bytes bytes" >&2 && exit 1; }
