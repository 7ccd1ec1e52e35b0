//! Measures a free lock and a hand-over on each store. `docs/stores.md` has the command.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::daemon::Daemon;
use crate::site::{Client, Kind, Site};
use crate::support::relay::Relay;
use crate::support::{QUIET, granted};

/// So long that the servers' own work hardly counts.
const ROUND_TRIP: Duration = Duration::from_millis(200);

pub(crate) async fn measure(kinds: &[Kind]) {
    println!("| store | free lock and unlock | hand-over | median cycle on loopback |\n|---|--:|--:|--:|");
    for &kind in kinds {
        row(&format!("{kind:?}"), Site::new(kind).await, 0).await;
        if kind == Kind::Postgres {
            row("Postgres, shared connection", Site::new(kind).await, 3).await;
        } else if kind == Kind::Redis {
            let primary = Daemon::redis("--repl-diskless-sync-delay 0");
            let _replica = Daemon::redis(&format!("--replicaof 127.0.0.1 {}", primary.addr.port()));
            sleep(Duration::from_secs(3)).await;
            row("Redis with a replica", Site { kind, addrs: vec![primary.addr], path: "job".into() }, 0).await;
        }
    }
}

/// The holder keeps so many `others` throughout.
async fn row(name: &str, site: Site, others: usize) {
    let hold_others = async |client: &Client, name: &str| {
        let paths = (0..others).map(|other| format!("{}-{name}{other}", site.path));
        futures_util::future::try_join_all(paths.map(async |path| client.mutex_at(&path).lock().await)).await.unwrap()
    };
    let cycle = async |client: &Client| {
        let start = Instant::now();
        client.lock().await.unlock().await.unwrap();
        start.elapsed()
    };
    let direct = site.client(QUIET).await;
    let (_held, mut cycles) = (hold_others(&direct, "direct").await, Vec::new());
    for _ in 0..1000 {
        cycles.push(cycle(&direct).await);
    }

    let ((holder, first), (rival, second)) = (site.relayed(QUIET).await, site.relayed(QUIET).await);
    let (_held, mut free, mut hand_overs) = (hold_others(&holder, "relayed").await, Vec::new(), Vec::new());
    [&first, &second].into_iter().for_each(|relay: &Relay| relay.delay(ROUND_TRIP));
    for _ in 0..5 {
        free.push(cycle(&holder).await);
        let (guard, waiter) = (holder.lock().await, rival.waiter());
        sleep(ROUND_TRIP * 10).await;
        let start = Instant::now();
        drop(guard);
        let guard = granted(waiter).await;
        hand_overs.push(start.elapsed());
        guard.unlock().await.unwrap();
        sleep(ROUND_TRIP * 3).await;
    }
    let [cycle, free, hand_over] = [cycles, free, hand_overs].map(|mut times| {
        times.sort();
        times[times.len() / 2]
    });
    let [free, hand_over] = [free, hand_over].map(|time| time.div_duration_f64(ROUND_TRIP));
    println!("| {name} | {free:.1} | {hand_over:.1} | {cycle:.2?} |");
}
