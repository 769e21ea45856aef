#!/usr/bin/env bash
# Checks a GPU and times it beside PyTorch. This is `run` in the folder that `make gpu-kit` builds. It
# needs Python 3.11 or later, and for the timings PyTorch, torchvision, transformers and NumPy.
#
# Usage: [PYTHON=python3] [OUT=results] [PEERS=all] ./run [--quick] [--device cuda:0] [PART...]
#
# The parts are below, the most valuable first, and all run by default. Each ends within nine minutes.
#   smoke      the examples, and a short training against the CPU's
#   models     the timings of training GPT-2 and ResNet-50
#   decoding   the timings of generating text with GPT-2 and a Llama, which writes a file of 5 GB
#   kernels    the other timings
#   suites     the test suites, with a process for each family of ops
#   sanitizer  compute-sanitizer
# Run it a second time with PULSATRIX_EXPERIMENTAL_KERNELS=1 on an H100 or later.
# With PEERS=all the timings include torch.compile, which takes minutes more.
# All logs go into one archive in OUT, and a summary is printed last. --quick tries the kit itself, on
# few and tiny cases, and proves nothing about a GPU.
set -uo pipefail
out=$(realpath -m "${OUT:-$(dirname "$0")/results}")
cd "$(dirname "$0")" && mkdir -p "$out" && logs=$(mktemp --directory) || exit 1
trap 'rm -rf "$logs"' EXIT

all_parts=(smoke models decoding kernels suites sanitizer)
part_seconds=530
quick= device=cuda:0 parts=() python=${PYTHON:-python3}
while (($#)); do
    case $1 in
    --quick) quick=1 ;;
    --device) device=${2:-} && shift ;;
    *) [[ " ${all_parts[*]} " == *" $1 "* ]] && parts+=("$1") ||
        { echo "$1 is not one of the parts: ${all_parts[*]}" >&2 && exit 2; } ;;
    esac
    shift
done
((${#parts[@]})) || parts=("${all_parts[@]}")

for packed in bin/*.gz; do
    [[ ! -e $packed || -e ${packed%.gz} ]] || gunzip --keep "$packed" || exit 1
done
LD_LIBRARY_PATH=$PWD/lib:$("$python" tools/with_cuda_libraries.py printenv LD_LIBRARY_PATH) || exit 1
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH%:} PULSATRIX_TEST_DEVICE=$device
export PULSATRIX_CACHE_DIR=${PULSATRIX_CACHE_DIR:-$PWD/cache}
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}
export PULSATRIX_TEST_SMALL=${quick:-0}

note() { echo "$*" | tee --append "$logs/summary"; }

# step NAME SECONDS COMMAND...: a step that fails or hangs does not keep the others from running.
step() {
    local name=$1 start=$SECONDS left=$((deadline - SECONDS)) status=124 verdict=FAILED
    : >"$logs/$name.log"
    if ((left > 0)); then
        timeout --kill-after=5 $((left < $2 ? left : $2)) "${@:3}" >"$logs/$name.log" 2>&1
        status=$?
    fi
    ((status == 0)) && verdict=ok || tail -n 12 "$logs/$name.log"
    ((status == 124)) && verdict="FAILED, out of time"
    note "$name: $verdict after $((SECONDS - start)) s"
    return $status
}

has_modules() { "$python" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@"; }

# bench WORKLOAD SECONDS MODULE...
bench() {
    has_modules numpy torch "${@:3}" || { note "bench-$1: skipped, because $python lacks one of numpy torch ${*:3}" && return; }
    step "bench-$1" "$2" "$python" -m bench --library lib/libpulsatrix.so --device "$device" \
        --data data/fashion-mnist --only "$1" --peers "${PEERS:-eager}" --json "$logs/$1.json" ${quick:+--quick --rounds 1}
    grep "^$1  " "$logs/bench-$1.log" | tr --squeeze-repeats ' ' | sed 's/^/    /' | tee --append "$logs/summary"
}

smoke() {
    for example in kernels minimize custom_layer; do
        step $example 60 bin/$example --device "$device"
    done
    step loss-curves 120 "$python" tools/check_loss_curves.py bin/train_mlp data/fashion-mnist "$device"
}

models() {
    bench gpt2-train 240
    bench resnet50-train 240 torchvision safetensors
}

decoding() {
    bench gpt2-decode 120 transformers
    bench llm-1b-decode 400 transformers
}

kernels() {
    for workload in rows gemm mlp attention mamba field; do
        bench $workload 120
    done
}

# each_family NAME SUITE COMMAND...: a fault on a card fails all later calls of its process, so each
# family of a suite's tests has a process of its own. Several run at once, since most of their time
# goes to compiling and to the reference.
each_family() {
    local tests family chosen
    tests=$("bin/$2" --list | sed -n 's/: test$//p')
    [[ $tests ]] || note "$1: FAILED, because bin/$2 lists no test"
    for family in $(cut -d: -f1 <<<"$tests" | uniq | grep -E "${quick:+^(softmax|buffers|checkpoints)$}"); do
        while (($(jobs -rp | wc -l) > $(nproc) / 2)); do wait -n; done
        mapfile -t chosen < <(grep "^$family::" <<<"$tests")
        step "$1-$family" 400 "${@:3}" "bin/$2" --nocapture --exact "${chosen[@]}" &
    done
}

# Specializing the kernels for every case of the suites would not end in time.
suites() {
    for suite in conformance models abi; do
        PULSATRIX_GENERAL_KERNELS=${PULSATRIX_GENERAL_KERNELS:-1} each_family $suite $suite
    done
    wait
    grep --only-matching --no-messages 'worst error: F32.*' "$logs/conformance-accuracy.log" >>"$logs/summary"
}

sanitizer() {
    PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
    if [[ $device != cuda:* ]] || ! command -v compute-sanitizer >/dev/null; then
        note "sanitizer: skipped, because compute-sanitizer is not installed or $device is not NVIDIA's"
        return
    fi
    # The suites provoke errors of the driver on purpose.
    local tool=(compute-sanitizer --error-exitcode 1 --report-api-errors no --tool)
    step memcheck-training 60 "${tool[@]}" memcheck bin/train_mlp --device "$device" --epochs 1
    step racecheck-training 60 "${tool[@]}" racecheck bin/train_mlp --device "$device" --epochs 1
    step racecheck-kernels 60 "${tool[@]}" racecheck bin/kernels --device "$device"
    PULSATRIX_GENERAL_KERNELS=1 PULSATRIX_TEST_SMALL=1 each_family memcheck conformance "${tool[@]}" memcheck
    wait
}

if [[ $device != cuda:* && $device != hip:* ]] || ! bin/devices --device "$device" | tee "$logs/devices.log"; then
    echo "nothing was checked: $device is not a GPU that can be opened" >&2
    exit 1
fi
for part in "${parts[@]}"; do
    deadline=$((SECONDS + part_seconds))
    $part
done

archive=$out/$(IFS=- && echo "${parts[*]}").tar.gz
tar --create --gzip --file "$archive" --directory "$logs" . || exit 1
failures=$(grep --count FAILED "$logs/summary")
echo
echo "${quick:+A quick trial of the kit. }On $device, $(grep --count ': ok after' "$logs/summary") steps passed and $failures failed, in $SECONDS s."
grep --invert-match ': ok after' "$logs/summary"
echo "The logs are in $archive."
((failures == 0))
