//! Spans, events and metrics. They have a binary of their own, since their receivers are global.

#[macro_use]
mod support;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use parking_lot::Mutex;
use support::*;
use tracing::span;
use zklock::store::Grant;
use zklock::{Error, FencingToken, Guard, LockId};

/// Each series' value. For a histogram, its number of samples.
static SERIES: Mutex<BTreeMap<String, f64>> = Mutex::new(BTreeMap::new());
static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Series(String);

impl Series {
    fn of(key: &Key) -> Arc<Self> {
        Arc::new(Self(key.labels().fold(key.name().into(), |name, label| format!("{name} {}", label.value()))))
    }

    fn add(&self, value: f64) {
        *SERIES.lock().entry(self.0.clone()).or_default() += value;
    }
}

#[rustfmt::skip]
mod receivers {
    use super::*;

    impl metrics::CounterFn for Series {
        fn increment(&self, value: u64) { self.add(value as f64) }
        fn absolute(&self, _: u64) { unreachable!() }
    }

    impl metrics::GaugeFn for Series {
        fn increment(&self, value: f64) { self.add(value) }
        fn decrement(&self, value: f64) { self.add(-value) }
        fn set(&self, _: f64) { unreachable!() }
    }

    impl metrics::HistogramFn for Series {
        fn record(&self, seconds: f64) { self.add(f64::from(seconds > 0.0)) }
    }

    pub(super) struct Receiver;

    impl metrics::Recorder for Receiver {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter { Counter::from_arc(Series::of(key)) }
        fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge { Gauge::from_arc(Series::of(key)) }
        fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram { Histogram::from_arc(Series::of(key)) }
    }

    impl tracing::Subscriber for Receiver {
        fn enabled(&self, about: &tracing::Metadata<'_>) -> bool { about.target().starts_with("zklock::") }
        fn event(&self, event: &tracing::Event<'_>) { log("", |visitor| event.record(visitor)) }
        fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
            log(span.metadata().name(), |visitor| span.record(visitor));
            span::Id::from_u64(1)
        }
        fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
        fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
        fn enter(&self, _: &span::Id) {}
        fn exit(&self, _: &span::Id) {}
    }
}

fn log(name: &str, record: impl FnOnce(&mut dyn tracing::field::Visit)) {
    let mut line = name.to_owned();
    record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
        write!(line, " {field}={value:?}").unwrap()
    });
    LOG.lock().push(line);
}

#[tokio::test]
async fn the_life_of_a_lock_is_logged_and_counted_without_its_path_in_any_label() {
    metrics::set_global_recorder(receivers::Receiver).ok().unwrap();
    tracing::subscriber::set_global_default(receivers::Receiver).unwrap();
    let world = World::new().await;
    let ((ours, proxy), theirs) = (world.proxied(NORMAL).await, world.locker().await);

    let guard = lock(&ours, "/a").await;
    assert_err!(theirs.mutex("/a").unwrap().try_lock().await, Error::Busy { .. });
    let (next, cancelled) = (world.waiter(&theirs, "/a").await, world.waiter(&theirs, "/a").await);
    assert_eq!(["zklock_holders", "zklock_waiters"].map(|name| SERIES.lock()[name]), [1.0, 2.0]);
    cancelled.abort();
    proxy.expire_sessions().unwrap();
    soon(guard.lost()).await;
    granted(next).await.unlock().await.unwrap();
    let token = guard.token();
    drop(guard);
    soon(ours.children("/")).await.unwrap();

    let expected = [
        ("zklock_hold_seconds", 2.0),
        ("zklock_holders", 0.0),
        ("zklock_losses_total session_expired", 1.0),
        ("zklock_session_renewals_total", 1.0),
        ("zklock_wait_seconds busy", 1.0),
        ("zklock_wait_seconds cancelled", 1.0),
        ("zklock_wait_seconds granted", 2.0),
        ("zklock_waiters", 0.0),
    ];
    assert_eq!(*SERIES.lock(), expected.map(|(name, value)| (name.to_owned(), value)).into());
    let log = LOG.lock().join("\n");
    for line in [
        "acquire path=\"/a\"",
        "message=queued path=\"/a\"",
        "message=waiting path=\"/a\"",
        &format!("message=granted path=\"/a\" token={token}"),
        &format!("message=lost path=\"/a\" token={token} reason=its session expired"),
        "message=released path=\"/a\"",
        "message=session changed event=Expired",
    ] {
        assert!(log.contains(line), "no {line} in\n{log}");
    }
    let on_a_store = zklock::store::Store::local().unwrap().mutex("/a").unwrap();
    let _held = on_a_store.lock().await.unwrap();
    assert_err!(on_a_store.try_lock().await, Error::Busy { .. });
    assert_eq!(["granted", "busy"].map(|outcome| SERIES.lock()[&format!("zklock_wait_seconds {outcome}")]), [3.0, 2.0]);
    a_deadlock_is_counted_and_a_lack_of_rights_is_logged_once(&world).await;
    a_lazy_locker_warns_again_and_again_of_why_it_has_no_server(&world).await;
    a_shortened_session_and_a_refused_clean_up_are_each_logged_once(&world).await;
    a_loss_is_logged_and_counted_once_while_nobody_looks(&world).await;
    shards_are_counted_as_they_are_owned_and_move(&world).await;
}

/// It shares the receivers of the test above.
async fn shards_are_counted_as_they_are_owned_and_move(world: &World<'_>) {
    let (record, group) = (group::Record::default(), world.locker().await.shards("/g", 6).unwrap());
    let counted = async |owned_and_moved: [f64; 2]| {
        let now = || ["zklock_shards_owned", "zklock_shard_moves_total"].map(|name| SERIES.lock()[name]);
        until("the shards' counts", async || now() == owned_and_moved).await;
    };
    let first = record.join(&group, 0);
    soon(record.until_even(6, &[0])).await;
    counted([6.0, 6.0]).await;
    let second = record.join(&group, 1);
    counted([6.0, 9.0]).await;
    first.leave().await;
    counted([6.0, 12.0]).await;
    second.leave().await;
    counted([0.0, 12.0]).await;
}

/// It shares the receivers of the test above.
async fn a_loss_is_logged_and_counted_once_while_nobody_looks(world: &World<'_>) {
    let lost = || {
        let log = LOG.lock();
        let paths = log.iter().filter_map(|line| line.strip_prefix(" message=lost path=\"")?.split('"').next());
        let mut paths = Vec::from_iter(paths.map(str::to_owned));
        paths.sort();
        paths
    };
    let expect =
        async |reason: &str, paths: &[&str], guards: Vec<Guard>, lose: &dyn Fn(), close: LocalBoxFuture<'_, ()>| {
            let series = format!("zklock_losses_total {reason}");
            let counted = || SERIES.lock().remove(&series).unwrap_or_default() as usize;
            LOG.lock().clear();
            counted();
            lose();
            until(&series, async || SERIES.lock().get(&series).is_some_and(|count| *count as usize >= paths.len()))
                .await;
            assert_eq!(lost(), paths);
            drop(guards);
            // A close returns when the thread that counts losses has ended.
            soon(close).await;
            assert_eq!((lost().len(), counted()), (paths.len(), paths.len()));
        };

    for reason in ["lease_expired", "session_expired", "closed"] {
        let (locker, proxy) = world.proxied(if reason == "lease_expired" { SHORT } else { NORMAL }).await;
        let cached = |path| locker.mutex(path).unwrap().cached(QUIET);
        cached("/idle").lock().await.unwrap().unlock().await.unwrap();
        let guards = vec![
            lock(&locker, "/mutex").await,
            cached("/turn").lock().await.unwrap(),
            locker.multi_lock(["/x", "/y"]).unwrap().lock().await.unwrap(),
            locker.election("/election").unwrap().campaign().await.unwrap(),
            locker.controller(1).unwrap().campaign().await.unwrap().into(),
        ];
        let lose = || match reason {
            "lease_expired" => proxy.cut(zklock_testcontainers::Cut::Silence),
            "session_expired" => proxy.expire_sessions().unwrap(),
            _ => drop(locker.close().now_or_never()),
        };
        let close = async {
            proxy.heal();
            locker.close().await;
        };
        expect(
            reason,
            &["/controller", "/election", "/mutex", "/turn", "/x", "/y"],
            guards,
            &lose,
            close.boxed_local(),
        )
        .await;
    }

    let store = zklock::store::Store::local().unwrap();
    let guard = store.mutex("/local").unwrap().lock().await.unwrap();
    expect("closed", &["/local"], vec![guard], &|| _ = store.close().now_or_never(), store.close().boxed_local()).await;

    let (id, token, lease) = (LockId::new("/own"), FencingToken::new(1), std::time::Duration::from_millis(100));
    let issued = Mutex::new(None);
    let issue = || Grant::issue(&id, token, std::time::Instant::now(), lease, || async { Ok(()) });
    expect("lease_expired", &["/own"], Vec::new(), &|| *issued.lock() = Some(issue()), async {}.boxed_local()).await;
    drop(issued);
    assert_eq!(lost(), ["/own"]);
}

/// It shares the receivers of the test above.
async fn a_lazy_locker_warns_again_and_again_of_why_it_has_no_server(world: &World<'_>) {
    let proxy = world.server.proxy();
    proxy.cut(zklock_testcontainers::Cut::Silence);
    let builder = zklock::Locker::builder().session_timeout(std::time::Duration::from_millis(500));
    let _locker = builder.connect_lazy(&proxy.connect_string()).unwrap();
    let cause = format!("cause=\"{}: it does not answer", proxy.addr());
    let is_warning = |line: &&String| line.contains("cannot connect to any server") && line.contains(&cause);
    until("two warnings", async || LOG.lock().iter().filter(is_warning).count() >= 2).await;
}

/// It shares the receivers of the test above.
async fn a_deadlock_is_counted_and_a_lack_of_rights_is_logged_once(world: &World<'_>) {
    let lock_twice = async |bookkeeping: &str, paths: &[&str]| {
        let builder = zklock::Locker::builder().detect_deadlocks(true).bookkeeping_path(bookkeeping);
        let (locker, proxy) = world.proxied_with(builder).await;
        let locker = zklock::blocking::Locker::from(locker);
        let start = |path: &&str| {
            let mutex = locker.mutex(path).unwrap();
            tokio::task::spawn_blocking(move || mutex.lock().and_then(|_held| mutex.lock()))
        };
        (Vec::from_iter(paths.iter().map(start)), locker, proxy)
    };
    let (mut told, _locker, _proxy) = lock_twice("/notes", &["/b"]).await;
    assert_err!(soon(told.remove(0)).await.unwrap(), Error::Deadlock { .. });
    assert_eq!(SERIES.lock()["zklock_deadlocks_total"], 1.0);

    let read_only = zookeeper_client::CreateMode::Persistent.with_acls(zookeeper_client::Acls::anyone_read());
    world.raw.create("/closed", &[], &read_only).await.unwrap();
    let (stuck, locker, proxy) = lock_twice("/closed", &["/c", "/d"]).await;
    let warnings = || LOG.lock().iter().filter(|line| line.contains("cannot detect deadlocks")).count();
    until("a warning", async || warnings() > 0).await;
    // The threads look at their notes every second, and a heartbeat takes longer than that.
    until_heartbeats(&proxy, 2).await;
    let waiting = stuck.iter().all(|thread| !thread.is_finished());
    locker.close();
    assert!(waiting && warnings() == 1);
}

/// It shares the receivers of the test above.
async fn a_shortened_session_and_a_refused_clean_up_are_each_logged_once(world: &World<'_>) {
    use zookeeper_client::{Acl, Acls, AuthId, CreateMode, Permission};

    let no_delete = [Acl::new(Permission::READ | Permission::CREATE, AuthId::anyone())];
    world.raw.create("/kept", &[], &CreateMode::Persistent.with_acls(Acls::new(&no_delete))).await.unwrap();
    let locker = world.locker_with(zklock::Locker::builder().session_timeout(QUIET * 2)).await;
    use_once(&locker, ["/kept/a", "/kept/b"]).await;
    close_after_others(&locker).await;
    let count =
        |texts: [&str; 2]| LOG.lock().iter().filter(|line| texts.iter().all(|text| line.contains(text))).count();
    assert_eq!([count(["maxSessionTimeout", "asked=1200s granted=600s"]), count(["may pile up", "/kept/"])], [1, 1]);
}
