#!/usr/bin/env bash
# Usage: list-api.sh [--check]
# Rewrites the lists of both crates' public API in tests/api. With --check, it fails if that would change them.
# The lists come from rustdoc's JSON, and leave out blanket, auto-trait and derived impls.
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-$PWD/target}
work=$target/api
mkdir -p "$work"
# Stable rustdoc writes JSON only with RUSTC_BOOTSTRAP. If cargo saw that variable, it would rebuild most dependencies.
printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n' >"$work/rustdoc"
chmod +x "$work/rustdoc"
RUSTDOC=$work/rustdoc RUSTDOCFLAGS='-Z unstable-options --output-format json' cargo doc --workspace --all-features --no-deps

for crate in zklock zklock-testcontainers; do
    list=tests/api/$crate.txt
    cargo run --quiet --locked --manifest-path tests/api/Cargo.toml --target-dir "$work" -- "$target/doc/${crate/-/_}.json" >"$work/list"
    if [ "${1:-}" != --check ]; then
        cp "$work/list" "$list"
    elif ! diff -u "$list" "$work/list"; then
        echo "list-api: the public API of $crate has changed. If that is meant, run \`make api\` and commit $list." >&2
        exit 1
    fi
done
