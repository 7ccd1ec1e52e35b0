# shellcheck shell=sh
# Owns one server. Its input is a pipe from the test process, so it cleans up however that ends.
# Arguments: the signal that stops the server, a command that prepares its directory, the server.
signal=$1 prepare=$2 pid=
shift 2
dir=$(mktemp -d) && cd "$dir" || exit
trap 'while kill -s "$signal" "$pid" 2>/dev/null; do sleep 0.05; done; rm -rf "$dir"' EXIT
trap exit HUP INT TERM
eval "$prepare" || exit
"$@" </dev/null &
pid=$!
read -r _
