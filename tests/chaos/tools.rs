//! What every campaign needs: its settings, and a wait with a limit.

use std::fmt::Display;
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

pub(crate) fn setting<T: FromStr<Err: Display>>(name: &str, default: T) -> T {
    match std::env::var(name).unwrap_or_default().trim() {
        "" => default,
        text => text.parse().unwrap_or_else(|error| panic!("{name} must be a whole number, not {text:?}: {error}")),
    }
}

/// Whether `done` came true within `limit`.
pub(crate) fn within(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}
