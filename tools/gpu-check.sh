#!/usr/bin/env bash
# The checks that need a real GPU: `all` of them, or one stage of a few minutes. See docs/cuda.md.
set -euo pipefail
root=$(dirname "$0")/..
export PLIMSOLL_BINARY=${PLIMSOLL_BINARY:-$root/target/release/plimsoll}
plimsoll=$PLIMSOLL_BINARY
python=${PYTHON:-python3}
configs=$root/tests/fixtures/configs
stage=${1:-}
# They come last, and so override the stage's own.
flags=("${@:2}")

# PyTorch's wheels bring NVRTC and NCCL. NVRTC finds its own builtins only through this variable.
wheels=$("$python" -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null || true)
while read -r wheel; do
    for folder in "$wheel"/{cu13,cuda_nvrtc,nccl}/lib; do
        if [[ $wheel && -d $folder ]]; then
            export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
        fi
    done
done <<<"$wheels"

# A published model on random weights.
full_size() { "$plimsoll" selftest --device cuda --model "$configs/$stage" "$@" "${flags[@]}"; }

case $stage in
all) exec "$python" "$root/tools/gpu_check.py" "${flags[@]}" ;;
selftest) "$plimsoll" selftest --device cuda "${flags[@]}" ;;
serve) "$python" "$root/tools/gpu_serve.py" --binary "$plimsoll" "${flags[@]}" ;;
memcheck | racecheck | synccheck)
    # NCCL makes calls that it expects to fail. Any of ours that fails ends the run anyway.
    compute-sanitizer --tool "$stage" --error-exitcode 1 --report-api-errors no \
        "$plimsoll" selftest --device cuda --quick --sanitized "${flags[@]}"
    ;;
# Each GPU is held to the size of a smaller one.
flan-t5-xxl) full_size --gpu-memory 14.56GiB --quantize int8 ;;
llama-2-13b) full_size --gpu-memory 22.2GiB --quantize int8 ;;
flan-ul2) full_size --gpu-memory 44.39GiB ;;
falcon-40b) full_size --gpu-memory 44.39GiB --quantize int8 ;;
llama-3-8b) full_size ;;
products | generation)
    "$python" "$root/tools/gpu_compare.py" "$stage" --binary "$plimsoll" \
        --model "$configs/flan-t5-xl" "${flags[@]}"
    ;;
prompts)
    "$python" "$root/tools/gpu_compare.py" "$stage" --binary "$plimsoll" \
        --model "$configs/llama-3-8b" "${flags[@]}"
    ;;
*)
    echo "usage: $0 all [PART...] | $0 STAGE [FLAG...]" >&2
    echo "stages: selftest serve memcheck racecheck synccheck flan-t5-xxl llama-2-13b flan-ul2" \
        "falcon-40b llama-3-8b prompts products generation" >&2
    exit 2
    ;;
esac
