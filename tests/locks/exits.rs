//! A process that exits just after it has dropped what it held.

use std::sync::OnceLock;
use std::time::Duration;

use zklock::Locker;

use crate::support::child::{rerun, rerun_input};
use crate::support::*;

/// Takes `what`, and returns with it in scope.
async fn main_of(what: &str, servers: &str) {
    static KEPT: OnceLock<Locker> = OnceLock::new();
    let locker = Locker::builder().session_timeout(QUIET).connect(servers).await.unwrap();
    if what != "cached" {
        KEPT.get_or_init(|| locker.clone());
    }
    let _held: Box<dyn Send> = match what {
        "lock" | "kept" => Box::new(lock(&locker, "/a").await),
        "cached" => Box::new(locker.mutex("/a").unwrap().cached(QUIET).lock().await.unwrap()),
        "controller" => Box::new(locker.cluster("/a").unwrap().controller(1).unwrap().campaign().await.unwrap()),
        _ => Box::new(locker.presence("/a/me", "").await.unwrap()),
    };
    if what == "kept" {
        std::process::exit(0);
    }
}

#[test]
fn what_was_dropped_is_released_and_what_is_still_held_is_not() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    if let Some((what, servers)) = rerun_input().as_ref().and_then(|input| input.split_once(' ')) {
        runtime.block_on(main_of(what, servers));
        std::process::exit(0);
    }
    for what in ["lock", "cached", "controller", "presence"].repeat(5).into_iter().chain(["kept"]) {
        let world = runtime.block_on(World::new());
        let proxy = world.server.proxy();
        proxy.delay(Duration::from_millis(20));
        let input = format!("{what} {}{}", proxy.connect_string(), world.root);
        let output = rerun(std::thread::current().name().unwrap(), &input).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        // A controller leaves its epoch.
        let lasting = usize::from(matches!(what, "controller" | "kept"));
        runtime.block_on(async {
            if what == "kept" {
                // What the process has sent is ahead of this in the proxy.
                catch_up(&Locker::connect(&proxy.connect_string()).await.unwrap()).await;
            }
            world.queue_of("/a", lasting).await
        });
    }
}
