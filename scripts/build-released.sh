#!/usr/bin/env bash
# Usage: build-released.sh COMMIT
# Builds that release's command, and tests/compat/peer.rs against its library, in target/released/COMMIT. It needs the git history.
set -euo pipefail
cd "$(dirname "$0")/.."

dir=$PWD/target/released/$1
mkdir -p "$dir/source/src/bin"
git archive "$1" | tar -x --touch -C "$dir/source"
cp -p tests/compat/peer.rs "$dir/source/src/bin/peer.rs"
features=cli,etcd,postgres,redis
if grep -q '^consul =' "$dir/source/Cargo.toml"; then
    features+=,consul,kubernetes
fi
cargo build --locked --features "$features" --bin zklock --bin peer \
    --manifest-path "$dir/source/Cargo.toml" --target-dir "$dir/../build"
cp "$dir/../build/debug/zklock" "$dir/../build/debug/peer" "$dir"
