#!/bin/sh
# Installs what `make demo` and `make test` need and this machine lacks: ZooKeeper's jars, a Java
# runtime and a C linker, and any Debian packages named as arguments.
set -eu

missing=
need() { missing="$missing $1"; }

[ -n "${ZOOKEEPER_HOME:-}" ] || [ -f /usr/share/java/zookeeper.jar ] || need libzookeeper-java
"${JAVA_HOME:-/nonexistent}/bin/java" -version >/dev/null 2>&1 ||
    java -version >/dev/null 2>&1 || need default-jre-headless
command -v cc >/dev/null || need gcc

if ! command -v apt-get >/dev/null; then
    [ -n "$missing$*" ] || exit 0
    cat >&2 <<EOF
install-deps: there is no apt-get here to install the Debian packages:$missing $*
  macOS:     xcode-select --install; brew install zookeeper
             export ZOOKEEPER_HOME="\$(brew --prefix zookeeper)" JAVA_HOME="\$(brew --prefix openjdk)"
  elsewhere: install a C compiler and Java 11 or later, and set ZOOKEEPER_HOME to an unpacked release
EOF
    # With a linker and Docker, the servers can run as containers.
    if [ $# = 0 ] && command -v cc >/dev/null && docker info >/dev/null 2>&1; then
        echo "install-deps: going on with Docker instead" >&2
        exit 0
    fi
    exit 1
fi

for package in libc6-dev "$@"; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || need "$package"
done
[ -n "$missing" ] || exit 0

sudo=
if [ "$(id -u)" != 0 ]; then
    sudo=sudo
    if ! command -v sudo >/dev/null; then
        echo "install-deps: there is no sudo; as root, run: apt-get install$missing" >&2
        exit 1
    fi
fi

echo "install-deps: installing$missing"
# One broken third-party source must not stop the installation.
$sudo apt-get -qq update || echo "install-deps: going on with the package lists at hand" >&2
# shellcheck disable=SC2086 # A list of names.
$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing >/dev/null
