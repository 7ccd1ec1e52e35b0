#!/bin/bash
# Turns the ZOO_* settings of the official image into zoo.cfg and myid, unless those exist.
set -euf

settings() {
    cat <<EOF
dataDir=$ZOO_DATA_DIR
dataLogDir=$ZOO_DATA_LOG_DIR
tickTime=${ZOO_TICK_TIME:-2000}
initLimit=${ZOO_INIT_LIMIT:-5}
syncLimit=${ZOO_SYNC_LIMIT:-2}
maxClientCnxns=${ZOO_MAX_CLIENT_CNXNS:-60}
standaloneEnabled=${ZOO_STANDALONE_ENABLED:-true}
admin.enableServer=${ZOO_ADMINSERVER_ENABLED:-true}
autopurge.purgeInterval=${ZOO_AUTOPURGE_PURGEINTERVAL:-0}
autopurge.snapRetainCount=${ZOO_AUTOPURGE_SNAPRETAINCOUNT:-3}
${ZOO_4LW_COMMANDS_WHITELIST:+4lw.commands.whitelist=$ZOO_4LW_COMMANDS_WHITELIST}
EOF
    # shellcheck disable=SC2086 # Both are lists of lines, separated by spaces.
    printf '%s\n' ${ZOO_SERVERS:-'server.1=localhost:2888:3888;2181'} ${ZOO_CFG_EXTRA:-}
}

[ -e "$ZOO_CONF_DIR/zoo.cfg" ] || settings >"$ZOO_CONF_DIR/zoo.cfg"
[ -e "$ZOO_DATA_DIR/myid" ] || echo "${ZOO_MY_ID:-1}" >"$ZOO_DATA_DIR/myid"

if [ "$EUID" = 0 ] && [ "${1:-}" = zkServer.sh ]; then
    chown -R zookeeper "$ZOO_DATA_DIR" "$ZOO_DATA_LOG_DIR" "$ZOO_LOG_DIR"
    set -- chroot --userspec=zookeeper:zookeeper / "$@"
fi
exec "$@"
