# shellcheck shell=sh
# Read by the shell that owns one server. The shell's input is a pipe from the test process, so
# it reaches end of file, and cleans up, however that process ends.
# The backend defines $root, launch() and cleanup().

: "${root?}"
pid=
# Set while the test keeps the server paused.
paused=
# The library that controls the disk, if the test asked for one.
preload=
umask 022
mkdir -p "$root/conf/files" "$root/data/version-2" "$root/datalog" "$root/logs"
: >"$root/logs/server.log"

# Forgets the id of a dead server, as the system may reuse it.
running() {
    jobs >/dev/null
    if [ -n "$pid" ] && kill -0 "$pid" 2>/dev/null; then return 0; fi
    pid=
    return 1
}

start() {
    (
        if [ -n "$preload" ]; then
            export LD_PRELOAD="$preload${LD_PRELOAD:+:$LD_PRELOAD}" ZKLOCK_DISK_DELAY="$root/conf/delay"
        fi
        launch
    ) </dev/null >>"$root/logs/server.log" 2>&1 &
    pid=$!
}

stop() {
    if running; then
        kill -s KILL "$pid"
        wait "$pid" 2>/dev/null
    fi
    pid=
    paused=
}

freeze() {
    running || return 0
    kill -s STOP "$pid"
    # Threads stop some time after the signal is sent.
    while grep -qs '^State:.[RS]' "/proc/$pid/task/"*/status; do kill -s STOP "$pid"; done
}

thaw() {
    if [ -z "$paused" ] && running; then kill -s CONT "$pid"; fi
}

pause() {
    paused=yes
    freeze
}

resume() {
    paused=
    thaw
}

save() {
    mkdir -p "$root/backups/$1" && cp -pR "$root/data" "$root/datalog" "$root/backups/$1"
}

is_saved() {
    [ -d "$root/backups/$1" ]
}

# The two directories themselves stay, as in a container they can be mount points.
put_back() {
    rm -rf "$root/data/"* "$root/datalog/"* &&
        cp -pR "$root/backups/$1/data/." "$root/data" &&
        cp -pR "$root/backups/$1/datalog/." "$root/datalog"
}

trap 'stop; cleanup' EXIT
trap exit HUP INT PIPE TERM
