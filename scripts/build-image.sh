#!/usr/bin/env bash
# Builds a ZooKeeper image from Debian's packages, for machines that cannot pull the official one.
# It takes the official image's settings and has its layout. Curator's jars are in /usr/share/java.
#
#   scripts/build-image.sh bookworm    builds zklock-zookeeper:3.8
#   scripts/build-image.sh trixie      builds zklock-zookeeper:3.9
#
# Packages are unpacked, not installed, which is quick and needs no root.
# DEBIAN_MIRROR selects another mirror.
set -euo pipefail

die() {
    echo "build-image: $*" >&2
    exit 1
}

suite=${1:-}
case $suite in
bookworm) tag=zklock-zookeeper:3.8 ;;
trixie) tag=zklock-zookeeper:3.9 ;;
*) die "usage: $0 bookworm|trixie" ;;
esac

command -v apt-get >/dev/null || die "this needs apt-get; elsewhere use the official zookeeper image"
docker info >/dev/null || die "no Docker engine answers; start one, or set ZKLOCK_TEST_BACKEND=local"

here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=SCRIPTDIR/private-apt.sh
. "$here/private-apt.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
umask 022

mkdir "$root"
echo "build-image: fetching Debian $suite's packages for $tag"
private_apt "$suite" "$work"
apt-get -qq --download-only install base-files bash coreutils dash grep sed \
    default-jre-headless libzookeeper-java libcurator-recipes-java >/dev/null
# Only for its start scripts: its dependencies include a desktop.
(cd "$work/archives" && apt-get -qq download zookeeper)

for dir in bin lib lib64 sbin; do
    mkdir -p "$root/usr/$dir"
    ln -s "usr/$dir" "$root/$dir"
done
for package in "$work"/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x -C "$root" --keep-directory-symlink \
        --exclude=./usr/share/{man,info,locale,maven-repo} --exclude=gconv --exclude=classes_nocoops.jsa
done

ln -s /usr/lib/jvm/default-java/bin/java "$root/usr/bin/java"
mkdir -p "$root"/{conf,data,datalog,logs}
printf '%s\n' root:x:0:0::/root:/bin/bash zookeeper:x:1000:1000::/data:/bin/bash >"$root/etc/passwd"
printf '%s\n' root:x:0: zookeeper:x:1000: >"$root/etc/group"
install "$here/image/entrypoint.sh" "$root/docker-entrypoint.sh"
rm -f "$root/usr/share/zookeeper/bin/zkEnv.sh"
install "$here/image/zkEnv.sh" "$root/usr/share/zookeeper/bin/zkEnv.sh"
chmod 1777 "$root"/{tmp,conf,data,datalog,logs}

tar -c -C "$root" --owner=0 --group=0 . | docker import \
    --change 'ENV PATH=/usr/sbin:/usr/bin:/usr/share/zookeeper/bin LANG=C.UTF-8' \
    --change 'ENV ZOO_CONF_DIR=/conf ZOO_DATA_DIR=/data ZOO_DATA_LOG_DIR=/datalog ZOO_LOG_DIR=/logs' \
    --change 'VOLUME ["/data", "/datalog", "/logs"]' \
    --change 'EXPOSE 2181 2888 3888 8080' \
    --change 'ENTRYPOINT ["/docker-entrypoint.sh"]' \
    --change 'CMD ["zkServer.sh", "start-foreground"]' \
    - "$tag" >/dev/null
echo "build-image: built $tag; select it with ZKLOCK_TEST_IMAGE=$tag"
