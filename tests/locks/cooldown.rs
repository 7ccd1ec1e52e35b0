//! One run per period.

use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Error, Locker, Owner};
use zklock_testcontainers::{Cut, Op};

use crate::support::child::{rerun, rerun_input};
use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

async fn run(locker: &Locker, path: &str, period: Duration) -> Result<(), Error> {
    let guard = lock(locker, path).await;
    locker.start_cooldown(&guard, period).await
}

#[tokio::test]
async fn a_stamp_is_per_path_outlasts_its_locker_node_and_is_not_moved_by_a_refused_run() {
    let world = World::new().await;
    let (first, second) = (world.locker().await, world.locker().await);
    for path in ["/a/b", "/a", "/a/b/c"] {
        run(&first, path, HOUR).await.unwrap();
    }
    first.close().await;
    second.delete_recursive("/a").await.unwrap();
    let stamp = second.read("/zklock/cooldowns/a").await.unwrap();
    for path in ["/a/b", "/a", "/a/b/c"] {
        let refused = run(&second, path, HOUR).await;
        assert_err!(refused, Error::CoolingDown { remaining, .. } if (HOUR / 2..=HOUR).contains(remaining));
    }
    assert_err!(run(&second, "/a", Duration::MAX).await, Error::CoolingDown { .. });
    assert_eq!(second.read("/zklock/cooldowns/a").await.unwrap(), stamp);
    assert_eq!(second.children("/zklock/cooldowns").await.unwrap(), ["a"]);
    run(&second, "/a", Duration::ZERO).await.unwrap();
    assert_ne!(second.read("/zklock/cooldowns/a").await.unwrap(), stamp);
}

#[tokio::test]
async fn the_time_counts_until_the_grant_and_not_until_the_waiter_queued() {
    let world = World::new().await;
    let (locker, period) = (world.locker().await, Duration::from_secs(1));
    let guard = lock(&locker, "/a").await;
    let waiter = world.waiter(&locker, "/a").await;
    locker.start_cooldown(&guard, period).await.unwrap();
    tokio::time::sleep(period * 2).await;
    drop(guard);
    let guard = granted(waiter).await;
    locker.start_cooldown(&guard, period).await.unwrap();
}

#[tokio::test]
async fn of_many_readers_one_runs() {
    let world = World::new().await;
    let locker = world.locker().await;
    let lock = locker.rwlock("/a").unwrap();
    for _ in ["no stamp", "an empty one"] {
        let read = async |_| locker.start_cooldown(&lock.read().lock(&Owner::new()).await.unwrap(), HOUR).await;
        let outcomes = join_all((0..20).map(read)).await;
        let refused = outcomes.iter().filter(|outcome| matches!(outcome, Err(Error::CoolingDown { .. })));
        assert!(refused.count() == 19 && outcomes.contains(&Ok(())), "{outcomes:?}");
        locker.set("/zklock/cooldowns/a", "").await.unwrap();
    }
}

#[tokio::test]
async fn a_lost_request_or_reply_neither_skips_the_run_nor_its_stamp() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    for path in ["/request", "/reply"] {
        let guard = lock(&locker, path).await;
        let trap = if path == "/reply" {
            proxy.swallow_reply(Op::Multi, Cut::Reset)
        } else {
            proxy.drop_request(Op::Multi, Cut::Reset)
        };
        let heal = async {
            until("the trap", async || trap.sprung()).await;
            proxy.heal();
        };
        tokio::join!(locker.start_cooldown(&guard, HOUR), heal).0.unwrap();
        assert_err!(locker.start_cooldown(&guard, HOUR).await, Error::CoolingDown { .. });
    }
}

#[tokio::test]
async fn only_a_standing_hold_of_one_path_can_stamp() {
    let world = World::new().await;
    let (locker, other) = (world.locker().await, world.locker().await);
    let (guard, both) = (lock(&locker, "/a").await, locker.multi_lock(["/b", "/c"]).unwrap().lock().await.unwrap());
    assert_err!(other.start_cooldown(&guard, HOUR).await, Error::InvalidInput { .. });
    assert_err!(locker.start_cooldown(&both, HOUR).await, Error::InvalidInput { .. });
    world.delete(guard.node_path()).await;
    assert_err!(locker.start_cooldown(&guard, HOUR).await, Error::Lost { .. });
    assert_eq!(locker.exists("/zklock").await, Ok(None));
    locker.start_cooldown(&locker.semaphore("/s", 2).unwrap().lock().await.unwrap(), HOUR).await.unwrap();
}

/// The server runs in a child of this test, whose clock libfaketime sets from a file.
#[tokio::test]
async fn a_run_while_the_servers_clock_is_a_year_ahead_holds_the_next_back_for_one_period() {
    let Some(clock) = rerun_input() else {
        let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        assert!(std::path::Path::new(&library).exists(), "{library} is missing; `make test` installs it");
        let clock = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&clock, "+365d").unwrap();
        let mut test = rerun(std::thread::current().name().unwrap(), clock.path().to_str().unwrap());
        test.env("LD_PRELOAD", library)
            .env("FAKETIME_TIMESTAMP_FILE", clock.path())
            .env("FAKETIME_CACHE_DURATION", "1");
        test.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("FAKETIME_FORCE_MONOTONIC_FIX", "0");
        let output = test.env("ZKLOCK_TEST_BACKEND", "local").env_remove("ZKLOCK_TEST_IMAGE").output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    };
    let world = World::new().await;
    let (locker, period) = (world.locker().await, Duration::from_secs(2));
    run(&locker, "/a", period).await.unwrap();
    let ahead = world.raw.check_stat("/zklock/cooldowns/a").await.unwrap().unwrap().mtime;
    std::fs::write(clock, "+0").unwrap();
    until("the right time", async || world.raw.overwrite("/", &[]).await.mtime < ahead - 1_000_000).await;
    assert_err!(run(&locker, "/a", period).await, Error::CoolingDown { remaining, .. } if *remaining == period);
    until("the next run", async || run(&locker, "/a", period).await.is_ok()).await;
}
