#!/usr/bin/env bash
# Fails if a type and its blocking twin differ in their methods, or an async type has no twin.
# It reads what `cargo doc --all-features` has written.
set -euo pipefail
cd "$(dirname "$0")/.."
known=$PWD/scripts/twins.txt
cd "${CARGO_TARGET_DIR:-target}/doc/zklock"

# A type's own methods, without those of traits or of the type that it derefs to.
methods() {
    sed -E 's/id="(deref-methods|trait-implementations|synthetic-implementations)/\n&/g' "$1" |
        sed '/^id="/,$d' | { grep -o 'id="method\.[a-z_]*' || true; } | cut -d. -f2 | sort -u
}

differences() {
    for page in struct.*.html; do
        name=${page#struct.} name=${name%.html}
        if [ -e "blocking/$page" ]; then
            comm -23 <(methods "$page") <(methods "blocking/$page") | sed "s/^/only async: $name::/"
            comm -13 <(methods "$page") <(methods "blocking/$page") | sed "s/^/only blocking: $name::/"
        elif grep -q 'pub async fn' "$page"; then
            echo "no twin: $name"
        fi
    done
}

if ! diff <(grep -v '^#\|^$' "$known" | sort) <(differences | sort); then
    echo "check-twins: add what is missing, or list the difference with its reason in scripts/twins.txt" >&2
    exit 1
fi
