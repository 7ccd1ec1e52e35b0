#!/usr/bin/env bash
# Runs all fuzz targets side by side, for FUZZ_SECONDS (600 by default). A failing input is left in tests/fuzz/artifacts.
# They parse connect strings, paths, node names, deadlock notes, plans of shards, the ensemble's configuration,
# a handshake's replies, stores' URLs and the frames in the kit's proxy.
set -euo pipefail
cd "$(dirname "$0")/.."

export PATH=$PATH:$PWD/target/tools/bin
command -v cargo-fuzz >/dev/null || cargo install --locked --debug --root target/tools cargo-fuzz
# The parsers have no unsafe code, and without a sanitizer stable Rust will do.
options=(--fuzz-dir tests/fuzz --sanitizer none --debug-assertions --codegen-units 16 --target-dir target/fuzz)
cargo fuzz build "${options[@]}"
cargo fuzz list --fuzz-dir tests/fuzz | xargs -P 0 -I TARGET cargo fuzz run "${options[@]}" TARGET -- \
    -max_total_time="${FUZZ_SECONDS:-600}" -dict=tests/fuzz/words.txt -verbosity=0 -print_funcs=0 -print_final_stats=1
