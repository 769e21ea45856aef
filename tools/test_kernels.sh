#!/usr/bin/env bash
# Compiles every kernel with a vendor's real compiler, which needs no GPU.
# Usage: test_kernels.sh nvidia | amd
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/tools:$PATH

hip_runtime=hip-runtime-amd=6.3.3
rocm=$PWD/target/rocm

case $1 in
nvidia) launcher=(target/nvrtc/bin/python tools/with_cuda_libraries.py) ;;
amd)
    if [[ ! -e $rocm/lib/libhiprtc.so ]]; then
        if ! command -v micromamba >/dev/null && [[ ! ${CI:-} ]]; then
            echo "skipped: the kernels for AMD, because hipRTC is installed with micromamba"
            exit 0
        fi
        timed.sh "installing $hip_runtime" \
            micromamba create --yes --quiet --prefix "$rocm" --channel conda-forge $hip_runtime
    fi
    launcher=(env LD_LIBRARY_PATH="$rocm/lib")
    ;;
*) echo "usage: $0 nvidia | amd" >&2 && exit 2 ;;
esac

tests=("$(test_binary.sh --lib)" --ignored "compile_tests::$1_")
# A filter that matches nothing would pass.
[[ $("${tests[@]}" --list) == *": test"* ]] || { echo "no test is named $1_*" >&2 && exit 1; }
# A compiler that never returns must fail the check.
[[ ${PULSATRIX_TEST_VARIANTS:-} == all ]] && patience=60m || patience=10m
timed.sh "kernels for $1" timeout $patience "${launcher[@]}" "${tests[@]}"
# For NVIDIA, `make test-streaming` compiles specialized kernels.
if [[ $1 == amd ]]; then
    collect_programs.sh hip:0
    timed.sh "specialized kernels for amd" timeout $patience "${launcher[@]}" \
        target/python/bin/python tools/real_compilers.py target/programs
fi
