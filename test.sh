#!/usr/bin/env bash
# Runs every test. Needs Rust, Python 3.11 or later, and the Hugging Face Hub for a few small models.
set -euo pipefail
cd "$(dirname "$0")"

case "$*" in
# Many tests wait more than they compute, so three workers keep two cores busy.
"") cargo_flags=() pytest_flags=() workers=(--numprocesses 3 --dist worksteal) ;;
# The largest models need the memory to themselves, and some of their tests share what they install.
--full) cargo_flags=(--include-ignored) pytest_flags=(--full) workers=() ;;
*)
    echo "usage: ./test.sh [--full]    (--full adds the soaks and the largest models)" >&2
    exit 2
    ;;
esac

target=${CARGO_TARGET_DIR:-target}
export PLIMSOLL_BINARY=$target/debug/plimsoll
pytest=("$target/venv/bin/python" -m pytest -ra --durations=10 ${pytest_flags[@]+"${pytest_flags[@]}"})

# The test of /ui drives Chromium, and says that it was skipped where there is none.
install_chromium() {
    if command -v chromium || command -v chromium-browser; then return; fi
    if [[ $EUID == 0 ]] && command -v apt-get; then
        apt-get update -qq &&
            DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium &&
            return
    fi
    echo "Chromium is not on PATH and could not be installed: its test will be skipped." >&2
}

# Downloads go on while the compiler works.
{
    .ci/venv "$target/venv" tests/requirements.txt
    install_chromium >/dev/null
    # Compiles the tests' imports once, not in every worker. The real run reports any error.
    "${pytest[@]}" --collect-only >/dev/null || true
} &
installing=$!
trap 'kill $installing 2>/dev/null || true' EXIT
cargo build --workspace --all-targets --locked
wait $installing
trap - EXIT

# Every suite runs even if another fails, so that one run shows every failure.
status=0
# The CUDA tests compile and emulate for minutes. They start first, beside the Rust tests, which
# unlike the servers' tests do not mind a busy machine.
"${pytest[@]}" tests/test_cuda.py -p no:cacheprovider >"$target/cuda-tests.log" 2>&1 &
emulating=$!
trap 'kill $emulating 2>/dev/null || true' EXIT
cargo test --workspace --locked --no-fail-fast -- ${cargo_flags[@]+"${cargo_flags[@]}"} || status=1
"${pytest[@]}" --ignore tests/test_cuda.py ${workers[@]+"${workers[@]}"} || status=1
wait $emulating || status=1
trap - EXIT
cat "$target/cuda-tests.log"
exit $status
