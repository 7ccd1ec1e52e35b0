#!/usr/bin/env bash
# Checks what users get: both crates package, each feature builds alone, and outside the checkout a
# new project takes a lock and `cargo install` gives a working command, from the packaged crate and
# from a git URL alike. It checks the last commit, so commit first.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# One quick build of the dependencies serves every step.
export CARGO_TARGET_DIR=$repository/target/package-check CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
export ZKLOCK_TEST_BACKEND=local

cd "$repository"
cargo package --package zklock --package zklock-testcontainers
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
    tar -xzf "$crate" -C "$work"
done
packaged=$(echo "$work"/zklock-[0-9]*)
kit=$(echo "$work"/zklock-testcontainers-*)

sed -n '/^\[features\]/,/^\[dep/s/^\([a-z]*\) = .*/\1/p' Cargo.toml | while read -r feature; do
    echo "check-package: feature $feature alone"
    cargo check --features "$feature"
done
echo "check-package: the kit without Docker"
cargo check --package zklock-testcontainers --no-default-features

# Takes the arguments by which cargo finds the crate.
try_from() {
    cd "$(mktemp -d -p "$work")"
    cargo install --debug --features cli --root . "$@"
    cargo init --name newcomer
    cargo add "$@"
    cargo add --path "$kit"
    cat >src/main.rs <<'RUST'
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let zookeeper = zklock_testcontainers::ZooKeeper::start()?;
    let servers = zookeeper.connect_string();
    let try_command = || {
        let arguments = ["--connect", &servers, "run", "--try", "/a", "--", "true"];
        std::process::Command::new("bin/zklock").args(arguments).status()
    };
    let guard = zklock::blocking::Locker::connect(&servers)?.mutex("/a")?.lock()?;
    assert_eq!(try_command()?.code(), Some(75));
    guard.unlock()?;
    assert_eq!(try_command()?.code(), Some(0));
    Ok(())
}
RUST
    cargo run
    echo "check-package: the library and the command work with $*"
}

try_from --path "$packaged"
try_from --git "file://$repository" zklock
