# shellcheck shell=sh
# Owns one server. Its input is a pipe from the test process, so it cleans up however that ends.
# Arguments: the signal that stops the server, a command that prepares its directory, the server.
# Each line of input is a command to run in that directory. Its exit code goes to file descriptor 3.
signal=$1 prepare=$2 pid=
shift 2
# shellcheck disable=SC2046 # A list of process ids.
signal_all() { kill -s "$1" "$pid" $(cat "/proc/$pid/task/$pid/children") || true; } 2>/dev/null
dir=$(mktemp -d) && cd "$dir" || exit
trap 'signal_all CONT; while kill -s "$signal" "$pid" 2>/dev/null; do sleep 0.05; done; rm -rf "$dir"' EXIT
trap exit HUP INT TERM
eval "$prepare" || exit
"$@" </dev/null 3>&- &
pid=$!
while read -r order; do
    eval "$order" </dev/null
    echo "$?" >&3
done
