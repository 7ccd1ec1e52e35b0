#!/usr/bin/env bash
# Usage: check-semver.sh COMMIT
# Fails if either crate has lost or changed anything that was public in that release.
set -euo pipefail
cd "$(dirname "$0")/.."

export PATH=$PATH:$PWD/target/tools/bin
# Its manifest optimises 400 dependencies even in a debug build, which takes far longer than the check.
command -v cargo-semver-checks >/dev/null || cargo install --locked --debug --root target/tools cargo-semver-checks \
    --config 'profile.dev.package."*".opt-level=0' --config profile.dev.debug=false
cargo semver-checks --baseline-rev "$1" --release-type minor --all-features --package zklock --package zklock-testcontainers
