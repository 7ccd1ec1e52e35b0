#!/usr/bin/env bash
# Usage: with-conda.sh PROGRAM=PACKAGE... -- COMMAND...
# Runs COMMAND with these programs on the PATH. Those that are missing come from conda-forge, into target/conda.
set -euo pipefail

prefix=$(cd "$(dirname "$0")/.." && pwd)/target/conda
export PATH=$PATH:$prefix/bin

programs=() packages=()
while [ "$1" != -- ]; do
    if ! command -v "${1%%=*}" >/dev/null; then
        programs+=("${1%%=*}")
        packages+=("${1#*=}")
    fi
    shift
done
shift

if [ ${#packages[@]} != 0 ]; then
    if ! command -v micromamba >/dev/null; then
        echo "with-conda: missing: ${programs[*]}. Put them on the PATH, or install micromamba, which can fetch them." >&2
        exit 1
    fi
    echo "with-conda: installing ${packages[*]}"
    verb=create
    [ ! -d "$prefix/conda-meta" ] || verb=install
    micromamba "$verb" --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
fi
exec "$@"
