#!/usr/bin/env bash
# Unpacks Debian trixie's Curator and kazoo into target/peers, for tests/interop. They run beside
# the installed releases, and use those packages' dependencies. This needs neither root nor Docker.
# It does nothing if they are there already.
set -euo pipefail

die() {
    echo "fetch-peers: $*" >&2
    exit 1
}

here=$(cd "$(dirname "$0")" && pwd)
peers=$here/../target/peers
[ ! -d "$peers" ] || exit 0
command -v apt-get >/dev/null || die "this needs apt-get, as on Debian or Ubuntu"

# shellcheck source=SCRIPTDIR/private-apt.sh
. "$here/private-apt.sh"
mkdir -p "$here/../target"
work=$(mktemp -d "$peers.XXXXXX")
trap 'rm -rf "$work"' EXIT

echo "fetch-peers: fetching Curator and kazoo from Debian trixie"
private_apt trixie "$work"
cd "$work/archives"
apt-get -qq download libcurator-{client,framework,recipes}-java python3-kazoo
for package in *.deb; do
    dpkg-deb --extract "$package" "$work/root"
done
# In one step, so that an interrupted run leaves nothing that looks complete.
mv "$work/root" "$peers"
