#!/usr/bin/env bash
# Checks both crates, with every feature, on the oldest Rust that Cargo.toml allows.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
prefix=$PWD/target/rust-$version
if rustup run "$version" rustc --version >/dev/null 2>&1; then
    RUSTC=$(rustup which --toolchain "$version" rustc)
elif command -v micromamba >/dev/null; then
    [ -d "$prefix" ] || micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "rust=$version"
    RUSTC=$prefix/bin/rustc
else
    echo "check-msrv: Rust $version is missing; run \`rustup toolchain install $version\`, or install micromamba" >&2
    exit 1
fi
export RUSTC
"$RUSTC" --version | grep -F "rustc $version"
"${RUSTC%rustc}cargo" check --locked --all-features --package zklock --package zklock-testcontainers --target-dir target/msrv
