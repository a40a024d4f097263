#!/usr/bin/env bash
# Builds the Dockerfile's targets around BINARY and runs them, with no Docker engine and no registry.
#
#   tools/check-image.sh BINARY [cpu] [cuda] [python]       (cpu if none is named)
#
# Needs root, buildah, debootstrap, ip, pgrep, strip, curl and python3. Everything is kept below TMPDIR and removed
# at the end; set SCRATCH to keep it in a folder, and reuse its layers in the next run.
# BUILD_FLAGS go to `buildah build`, as in BUILD_FLAGS="--build-arg TORCH= --build-arg PACKAGES=".
set -euo pipefail

most_bytes=150000000
binary=$(realpath "${1:?usage: tools/check-image.sh BINARY [cpu] [cuda] [python]}")
shift
cd "$(dirname "$0")/.."
read -ra build_flags <<<"${BUILD_FLAGS:-}"

scratch=${SCRATCH:-$(mktemp -d)}
buildah=(buildah --root "$scratch/images" --runroot "$scratch/run" --storage-driver overlay)
buildah() { command "${buildah[@]}" "$@"; }
server=

finish() {
    if [[ $server ]] && kill "$server" 2>/dev/null; then wait "$server" || true; fi
    buildah rm --all >/dev/null
    umount "$scratch/images/overlay" 2>/dev/null || true
    if [[ -z ${SCRATCH:-} ]]; then rm -rf "$scratch"; fi
}
trap finish EXIT

fail() {
    if [[ $server ]]; then tail -20 "$scratch/server.log" >&2; fi
    echo "FAILED: $*" >&2
    exit 1
}

# Debian's least system, less what its slim image leaves out.
make_base() {
    local root=$scratch/base container
    debootstrap --variant=minbase bookworm "$root" >"$scratch/debootstrap.log"
    rm -rf "$root"/var/cache/apt/*.bin "$root"/var/cache/apt/archives/*.deb \
        "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,info,locale,man}/*
    echo 'Dir::Cache::pkgcache ""; Dir::Cache::srcpkgcache "";
        DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };' >"$root/etc/apt/apt.conf.d/slim"
    # The build trusts what this machine trusts, as it must behind a proxy.
    cp -rL /usr/local/share/ca-certificates "$root/usr/local/share/" 2>/dev/null || true
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$root" /
    buildah commit --quiet --rm "$container" localhost/base >/dev/null
    rm -rf "$root"
}

# buildah 1.28 skips a stage that only an argument's default names, so DEVICE is given too.
build() {
    buildah build --pull-never --isolation chroot --layers --target "$1" --tag "localhost/$1" \
        --build-arg BASE=localhost/base --build-arg RUST=localhost/base \
        --build-arg BINARY=prebuilt --build-arg DEVICE=cpu "${build_flags[@]}" \
        "$scratch/context" >"$scratch/$1.log" 2>&1 ||
        fail "$1 did not build: $(tail -20 "$scratch/$1.log")"
}

describe() { buildah inspect --type image --format "$1" "localhost/$target"; }

inside() { buildah run --isolation chroot "$container" -- "$@"; }

# Asks at 127.0.0.2, which a server that listens only on 127.0.0.1 refuses.
ask() {
    nsenter --net --target "$server" curl --silent --fail --noproxy '*' "${@:2}" "127.0.0.2:$port$1"
}

invoke() { ask /invocations --header 'Content-Type: application/json' --data '{"inputs": "tea"}'; }

# serve FOLDER PORT [FLAG…] starts the entry point as SageMaker does, in a network of its own.
serve() {
    local entry_point
    read -ra entry_point <<<"$(describe '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}')"
    port=$2
    unshare --net sh -c 'ip link set lo up && exec "$@"' - \
        "${buildah[@]}" run --isolation chroot --volume "$1:/opt/ml/model:ro" "${@:3}" \
        "$container" -- "${entry_point[@]}" serve >"$scratch/server.log" 2>&1 </dev/null &
    server=$!
    for _ in {1..1200}; do
        kill -0 "$server" 2>/dev/null || break
        if grep -qs "listening on" "$scratch/server.log" && ask /ping >/dev/null; then return; fi
        sleep 0.1
    done
    fail "$target never answered /ping on port $port"
}

# buildah would turn the signal into SIGKILL, so it goes to the entry point below it.
stop() {
    local process=$server
    while [[ $(<"/proc/$process/comm") != plimsoll ]]; do process=$(pgrep --parent "$process"); done
    kill "$process"
    wait "$server" || fail "$target did not stop cleanly at SIGTERM"
    server=
    rm "$scratch/server.log"
}

check_any() {
    local model=$PWD/tests/fixtures/tiny/t5 expected
    for label in com.amazonaws.sagemaker.capabilities.{accept-bind-to-port,multi-models}; do
        [[ $(describe '{{.OCIv1.Config.Labels}}') == *$label:true* ]] || fail "no label $label"
    done
    expected=$("$binary" run --json --model "$model" tea 2>/dev/null)
    serve "$model" 8080
    [[ $(invoke) == "$expected" ]] || fail "$target answers $(invoke), and the binary $expected"
    stop
    serve "$model" 9123 --env SAGEMAKER_BIND_TO_PORT=9123 --user 65532:65532
    stop
}

check_cpu() {
    ((bytes < most_bytes)) || fail "cpu has $bytes bytes, and the limit is $most_bytes"
    inside sh -c '! command -v python3' || fail "cpu has Python"
}

# check_nccl LIBRARY ARCHITECTURE…: without machine code, a driver compiles NCCL for minutes.
check_nccl() {
    local found
    [[ -z $(inside env "LD_PRELOAD=$1" true 2>&1) ]] || fail "$1 does not load"
    found=$(python3 tools/fatbin_architectures.py "$(buildah mount "$container")$1")
    for architecture in "${@:2}"; do
        [[ $found == *$architecture* ]] || fail "$1 has code for $found, and not $architecture"
    done
}

check_cuda() {
    # Code for sm_70 runs on a T4, and that for sm_80 on an A10G, an L4 and an L40S.
    check_nccl /usr/local/lib/libnccl.so.2 sm_70 sm_80 sm_90
    check_nccl /usr/local/lib/cuda-11/libnccl.so.2 sm_70 sm_80
    inside plimsoll selftest --compile || fail "NVRTC 12 does not work"
    # With no driver to go by, the binary takes NVRTC 11 only if there is no other.
    inside rm /usr/local/lib/libnvrtc.so.12
    inside plimsoll selftest --compile || fail "NVRTC 11 does not work"
}

check_python() {
    local model=$scratch/handled
    rm -rf "$model" && cp -r tests/fixtures/tiny/t5 "$model" && mkdir "$model/code"
    echo 'def output_fn(prediction, accept): return f"{len(prediction)} handled"' \
        >"$model/code/inference.py"
    serve "$model" 8080
    [[ $(invoke) == "1 handled" ]] || fail "the hook did not run: $(invoke)"
    stop
    if [[ ${BUILD_FLAGS:-} =~ (^| )(TORCH|PACKAGES)=( |$) ]]; then
        echo "python: model_fn was not tried, since torch or transformers was left out"
        return
    fi
    cat >"$model/code/inference.py" <<'END'
from transformers import pipeline
def model_fn(folder): return pipeline("text2text-generation", folder)
END
    serve "$model" 8080
    [[ $(invoke) == *generated_text* ]] || fail "model_fn did not run: $(invoke)"
    stop
}

mkdir -p "$scratch/context/target/release"
cp Dockerfile .dockerignore LICENSE "$scratch/context"
strip -o "$scratch/context/target/release/plimsoll" "$binary"
buildah inspect --type image localhost/base >/dev/null 2>&1 || make_base
for target in "${@:-cpu}"; do
    build "$target"
    container=$(buildah from --pull-never "localhost/$target")
    # The layers, uncompressed.
    bytes=$(($(describe '{{.Manifest}}' | grep -o '"size":[0-9]*' | cut -d: -f2 | paste -sd+)))
    check_any
    "check_$target"
    echo "$target: passed, $((bytes / 1000000)) MB"
done
