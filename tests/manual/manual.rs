//! Compiles every Rust block of `docs/` and the README's fragments, and runs those that are tests.
//! `build.rs` collects them.

#![allow(unused, clippy::redundant_closure, reason = "the blocks are fragments")]

/// What the fragments take for granted.
#[macro_use]
#[allow(non_upper_case_globals)]
mod context {
    pub(crate) use std::time::Duration;

    pub(crate) use zklock::{Error, FencingToken, Hold, Locker};

    pub(crate) type Outcome = Result<(), Box<dyn std::error::Error>>;

    pub(crate) const id: i32 = 1;

    pub(crate) fn given<T>() -> T {
        panic!("fragments are compiled, and never run")
    }

    macro_rules! in_task {
        ($locker:ident, $mutex:ident, $guard:ident, $token:ident, $cache:ident, $db:ident) => {
            let ($locker, $mutex, $guard, $token): (Locker, zklock::ReentrantMutex, zklock::Guard, FencingToken) =
                given();
            let (mut $cache, mut $db): (redis::aio::MultiplexedConnection, tokio_postgres::Client) = given();
        };
    }

    macro_rules! on_thread {
        ($locker:ident, $mutex:ident, $($others:ident),*) => {
            let ($locker, $mutex): (zklock::blocking::Locker, zklock::blocking::Mutex) = given();
        };
    }

    pub(crate) fn work(_: FencingToken) {}
    pub(crate) async fn adjust() {}
    pub(crate) async fn schedule(_: FencingToken) {}
    pub(crate) async fn update(_: FencingToken) {}
    pub(crate) async fn shutdown() {}
    pub(crate) async fn index(_: u32, _: FencingToken) {}
    pub(crate) async fn flush(_: u32, _: FencingToken) {}
    pub(crate) async fn send_orders(_: i32) {}
    pub(crate) async fn serve_clients(_: Hold) {}

    pub(crate) async fn withdraw(_: FencingToken) -> Result<i64, Error> {
        Ok(0)
    }
}

include!(concat!(env!("OUT_DIR"), "/code.rs"));
