#!/usr/bin/env bash
# Runs the kernels' tests for 64-bit Arm, NEON included, under qemu on another kind of machine.
# Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, and Rust 1.94 or later
# with the target aarch64-unknown-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/.."

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# Graviton 2's core.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
cargo test --locked --ignore-rust-version --target aarch64-unknown-linux-gnu -p plimsoll-cpu "$@"
