//! The doc examples of release 963502c, which must keep compiling. Nothing here runs.
//!
//! They may differ from that release only by the upgrade steps in CHANGELOG.md.

#![allow(unused, unreachable_pub, clippy::all, reason = "this code is kept as it was released")]

#[rustfmt::skip]
mod pages;
#[rustfmt::skip]
mod rustdoc;

#[rustfmt::skip]
mod examples {
    mod any_store;
    mod axum_service;
    mod bank;
    #[path = "controller/main.rs"]
    mod controller;
    mod own_test;
    mod ported_service;
}

/// What the fragments take for granted.
mod context {
    pub(crate) use std::time::Duration;

    pub(crate) use futures_util::TryStreamExt;
    pub(crate) use zklock::store::Store;
    pub(crate) use zklock::{Error, FencingToken, Hold, Locker};
    pub(crate) use zklock_testcontainers::{Cut, Ensemble, ZooKeeper};

    pub(crate) type Outcome = Result<(), Box<dyn std::error::Error>>;

    pub(crate) fn work(_: FencingToken) {}
    pub(crate) async fn adjust() {}
    pub(crate) async fn schedule(_: FencingToken) {}
    pub(crate) async fn update(_: FencingToken) {}
    pub(crate) async fn send_orders(_: i32) {}
    pub(crate) async fn serve_clients(_: Hold) {}

    pub(crate) fn edit(old: &[u8]) -> Vec<u8> {
        old.into()
    }

    pub(crate) async fn withdraw(_: FencingToken) -> Result<i64, Error> {
        Ok(0)
    }

    pub(crate) async fn register(_: &zookeeper_client::Client, _: &str) -> bool {
        true
    }
}
