#!/usr/bin/env bash
# The checks that need a real GPU, in stages of a few minutes each. See docs/cuda.md.
set -euo pipefail
cd "$(dirname "$0")/.."
plimsoll=${PLIMSOLL_BINARY:-target/release/plimsoll}

# A published model on random weights, with each GPU held to the size of a smaller one.
full_size() {
    local model=$1 gpu_memory=$2
    shift 2
    "$plimsoll" selftest --device cuda --model "tests/fixtures/configs/$model" \
        --gpu-memory "$gpu_memory" "$@"
}

case "${1:-}" in
selftest) "$plimsoll" selftest --device cuda ;;
memcheck | racecheck | synccheck)
    compute-sanitizer --tool "$1" --error-exitcode 1 "$plimsoll" selftest --device cuda --quick
    ;;
flan-t5-xxl) full_size "$1" 14.56GiB --quantize int8 ;;
llama-2-13b) full_size "$1" 22.2GiB --quantize int8 ;;
flan-ul2) full_size "$1" 44.39GiB ;;
falcon-40b) full_size "$1" 44.39GiB --quantize int8 ;;
*)
    echo "usage: $0 selftest|memcheck|racecheck|synccheck|flan-t5-xxl|llama-2-13b|flan-ul2|falcon-40b" >&2
    exit 2
    ;;
esac
