//! What every store must do. Under the `QUIET` TTL nothing expires or is retried within a test, so
//! those tests pass only if releases and wake-ups work.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};
use zklock::{Election, Error, LossReason, Owner, ReentrantMutex};

use crate::site::{Client, Kind, Site};
use crate::support::child::{self, Child};
use crate::support::relay::Relay;
use crate::support::sources::in_full;
use crate::support::{DEADLINE, QUIET, SHORT, assert_queued, granted, let_tasks_run, soon, until};

const MOMENT: Duration = Duration::from_millis(300);

/// The in-process store has no link to cut and no other process to crash.
macro_rules! conformance {
    ($kind:ident without a link) => {
        conformance!($kind in conformance:
            a_leader_is_followed_by_the_next_candidate,
            contenders_exclude_each_other_and_tokens_grow,
            a_timeout_behind_a_holder_is_busy,
            a_call_cancelled_at_any_point_leaves_the_lock_free,
            a_hold_and_a_wait_outlast_the_ttl_on_a_blocked_runtime,
            a_longer_path_is_another_lock,
            reentry_keeps_the_token_and_the_lock,
            threads_reenter_without_a_runtime
        );
    };
    ($kind:ident) => {
        conformance!($kind with a link);
        conformance!($kind in conformance:
            an_exit_waits_for_the_release_of_a_dropped_guard,
            calls_that_give_up_never_look_like_a_crashed_holder
        );
        conformance!($kind in load:
            slow_answers_only_set_the_pace,
            ten_thousand_waiters_cost_no_holder_its_lock,
            hundreds_of_locks_are_held_at_once
        );
        conformance!($kind in command:
            the_command_shares_the_lock_and_passes_on_the_token,
            the_command_stops_its_job_when_the_link_goes_silent
        );
    };
    ($kind:ident with a link) => {
        conformance!($kind without a link);
        conformance!($kind in conformance:
            a_grant_whose_reply_came_too_late_is_given_back,
            a_release_during_an_outage_is_seen_through,
            a_crashed_holder_frees_the_lock,
            a_silent_link_tells_the_holder_before_anyone_else_gets_in,
            closing_ends_holds_and_waits_and_frees_the_lock
        );
    };
    ($kind:ident in $module:ident: $($test:ident),*) => {$(
        #[tokio::test]
        async fn $test() {
            crate::$module::$test(crate::site::Kind::$kind).await;
        }
    )*};
}

pub(crate) async fn contenders_exclude_each_other_and_tokens_grow(kind: Kind) {
    let site = Site::new(kind).await;
    let clients = join_all((0..3).map(|_| site.client(QUIET))).await;
    let (inside, tokens) = (&AtomicUsize::new(0), &Mutex::new(Vec::new()));
    let contenders = clients.iter().chain(&clients).map(async |client| {
        for _ in 0..10 {
            let work = |hold: zklock::Hold| async move {
                assert_eq!(inside.fetch_add(1, SeqCst), 0, "two holders at once");
                tokens.lock().push(hold.token());
                sleep(Duration::from_millis(2)).await;
                inside.fetch_sub(1, SeqCst);
            };
            client.mutex.with_lock(work).await.unwrap();
        }
    });
    soon(join_all(contenders)).await;
    let tokens = tokens.lock();
    assert_eq!(tokens.len(), 60);
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

pub(crate) async fn a_leader_is_followed_by_the_next_candidate(kind: Kind) {
    let site = Site::new(kind).await;
    let (first, second) = (site.client(QUIET).await, site.client(QUIET).await);
    let term = soon(Election::from(first.mutex.clone()).campaign()).await.unwrap();
    let (rival, for_threads) =
        (Election::from(second.mutex.clone()), zklock::blocking::AnyMutex::from(second.mutex.clone()));
    assert_err!(rival.try_campaign().await, Error::Busy { .. });
    assert_err!(std::thread::spawn(move || for_threads.try_lock().map(drop)).join().unwrap(), Error::Busy { .. });
    let next = tokio::spawn(async move { rival.lead(async |hold| hold.token()).await });
    assert_queued(&*second.mutex, &next).await;
    let token = term.token();
    term.unlock().await.unwrap();
    assert!(soon(next).await.unwrap().unwrap() > token);
}

pub(crate) async fn a_timeout_behind_a_holder_is_busy(kind: Kind) {
    let site = Site::new(kind).await;
    let (holder, rival) = (site.client(QUIET).await, site.client(QUIET).await);
    let guard = holder.mutex.try_lock().await.unwrap();
    for client in [&holder, &rival] {
        assert_err!(client.mutex.try_lock().await, Error::Busy { path, .. } if *path == site.path);
        let (start, limit) = (Instant::now(), Duration::from_secs(1));
        assert_err!(soon(client.mutex.lock_timeout(limit)).await, Error::Busy { .. });
        assert!(start.elapsed() >= limit);
    }
    guard.unlock().await.unwrap();
    soon(rival.mutex.lock_timeout(Duration::MAX)).await.unwrap().unlock().await.unwrap();
    holder.lock().await.check().unwrap();
}

pub(crate) async fn a_call_cancelled_at_any_point_leaves_the_lock_free(kind: Kind) {
    let site = Site::new(kind).await;
    let (quitter, other) = (site.client(QUIET).await, site.client(QUIET).await);
    for step in 0..24 {
        let holder = if step % 2 == 0 { Some(other.lock().await) } else { None };
        let mut call = quitter.mutex.lock();
        let first_poll = futures_util::future::poll_immediate(&mut call).await;
        std::thread::sleep(Duration::from_micros(step * step * 40));
        drop((call, first_poll, holder));
        other.lock().await.unlock().await.unwrap();
    }
    quitter.lock().await.check().unwrap();
}

pub(crate) async fn a_hold_and_a_wait_outlast_the_ttl_on_a_blocked_runtime(kind: Kind) {
    let site = Site::new(kind).await;
    let guard = site.client(SHORT).await.lock().await;
    let rival = site.client(SHORT).await;
    let waiter = rival.queued().await;
    std::thread::sleep(SHORT + Duration::from_secs(1));
    assert_queued(&*rival.mutex, &waiter).await;
    assert!(guard.valid_for() < SHORT);
    let first = guard.token();
    guard.unlock().await.unwrap();
    assert!(granted(waiter).await.token() > first);
}

pub(crate) async fn a_longer_path_is_another_lock(kind: Kind) {
    let site = Site::new(kind).await;
    let (one, other) = (site.client(QUIET).await, site.client(QUIET).await);
    let outer = one.lock().await;
    let mut inner = Vec::new();
    for n in 0..10 {
        inner.push(one.mutex_at(&format!("{}/it's \"ü\" {n}", site.path)).try_lock().await.unwrap());
    }
    assert_err!(other.mutex.try_lock().await, Error::Busy { .. });
    outer.unlock().await.unwrap();
    other.lock().await.check().unwrap();
}

pub(crate) async fn reentry_keeps_the_token_and_the_lock(kind: Kind) {
    let site = Site::new(kind).await;
    let (client, rival) = (site.client(QUIET).await, site.client(QUIET).await);
    let [mutex, twin] = [(); 2].map(|()| ReentrantMutex::from(client.mutex_at(&site.path)));
    let owner = Owner::new();
    let (outer, inner) = (mutex.lock(&owner).await.unwrap(), soon(twin.lock(&owner)).await.unwrap());
    assert_eq!(outer.token(), inner.token());
    outer.unlock().await.unwrap();
    assert_err!(rival.mutex.try_lock().await, Error::Busy { .. });
    assert_err!(mutex.try_lock(&Owner::new()).await, Error::Busy { .. });
    inner.unlock().await.unwrap();

    let nested = async |hold: zklock::Hold| {
        assert_eq!(twin.with_lock(async |again| again.token()).await, Ok(hold.token()));
        assert_err!(client.mutex.lock().await, Error::Deadlock { .. });
    };
    soon(mutex.with_lock(nested)).await.unwrap();
    rival.lock().await.check().unwrap();
}

pub(crate) async fn threads_reenter_without_a_runtime(kind: Kind) {
    let mutex = Site::new(kind).await.client(QUIET).await.blocking();
    let thread = std::thread::spawn(move || {
        let (outer, inner) = (mutex.lock().unwrap(), mutex.try_lock().unwrap());
        assert_eq!(outer.token(), inner.token());
        let elsewhere = || std::thread::scope(|scope| scope.spawn(|| mutex.try_lock().map(drop)).join().unwrap());
        assert_err!(elsewhere(), Error::Busy { .. });
        inner.unlock().and(outer.unlock()).unwrap();
        std::thread::spawn(move || mutex.lock_timeout(DEADLINE).map(drop)).join().unwrap().unwrap();
    });
    thread.join().unwrap();
}

/// A store may need several requests for a grant, so each round lets one more reply through. The rounds end when the
/// call would have had every reply, and one of them must have left the lock taken.
pub(crate) async fn a_grant_whose_reply_came_too_late_is_given_back(kind: Kind) {
    let site = Site::new(kind).await;
    let ((quitter, relay), rival) = (site.relayed(QUIET).await, site.client(QUIET).await);
    let (mut passes, mut limit, mut seen_taken) = (0, MOMENT, false);
    loop {
        relay.hold_replies_after(passes);
        let mutex = quitter.mutex.clone();
        let call = tokio::spawn(async move { mutex.lock_timeout(limit).await });
        until("a reply is held", async || relay.has_held() || call.is_finished()).await;
        let taken = match soon(rival.mutex.try_lock()).await {
            Err(Error::Busy { .. }) => true,
            free => free.unwrap().unlock().await.map(|()| false).unwrap(),
        };
        let outcome = soon(call).await.unwrap();
        relay.heal();
        if let Ok(guard) = outcome {
            guard.unlock().await.unwrap();
            if seen_taken {
                return;
            }
            // The call had given the lock back before the rival looked.
            (passes, limit) = (0, limit * 2);
            assert!(limit < DEADLINE / 2, "no held reply was a grant");
            continue;
        }
        assert_err!(outcome, Error::Unreachable { .. });
        rival.lock().await.unlock().await.unwrap();
        quitter.lock().await.unlock().await.unwrap();
        (passes, seen_taken) = (passes + 1, seen_taken || taken);
    }
}

pub(crate) async fn a_release_during_an_outage_is_seen_through(kind: Kind) {
    let site = Site::new(kind).await;
    let (holder, relay) = site.relayed(QUIET).await;
    let guard = holder.lock().await;
    let waiter = site.client(QUIET).await.queued().await;
    relay.silence();
    assert!(timeout(MOMENT, guard.unlock()).await.is_err(), "confirmed by nobody");
    assert!(!waiter.is_finished());
    relay.heal();
    granted(waiter).await.check().unwrap();
}

pub(crate) async fn a_crashed_holder_frees_the_lock(kind: Kind) {
    if let Some(input) = child::rerun_input() {
        let (path, addrs) = input.split_once(' ').unwrap();
        let addrs = addrs.split(' ').map(|addr| addr.parse().unwrap()).collect();
        let guard = Site { kind, addrs, path: path.into() }.client(SHORT).await.lock().await;
        return child::report_and_wait(guard.token().get());
    }
    let site = Site::new(kind).await;
    let addrs: Vec<_> = site.addrs.iter().map(ToString::to_string).collect();
    let mut holder = Child::of_this_test(&format!("{} {}", site.path, addrs.join(" ")));
    let token = holder.report();
    let waiter = site.client(QUIET).await.queued().await;
    holder.signal(Signal::KILL);
    assert!(granted(waiter).await.token().get() > token);
}

pub(crate) async fn an_exit_waits_for_the_release_of_a_dropped_guard(kind: Kind) {
    if let Some(input) = child::rerun_input() {
        let (path, addrs) = input.split_once(' ').unwrap();
        let addrs = addrs.split(',').map(|addr| addr.parse().unwrap()).collect();
        drop(Site { kind, addrs, path: path.into() }.client(QUIET).await.lock().await);
        std::process::exit(0);
    }
    let site = Site::new(kind).await;
    let (client, relay) = site.relayed(QUIET).await;
    for _ in 0..5 {
        let input = format!("{} {}", site.path, relay.connect_string());
        let output = child::rerun(std::thread::current().name().unwrap(), &input).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        client.mutex.lock_timeout(DEADLINE / 3).await.unwrap().unlock().await.unwrap();
    }
}

pub(crate) async fn calls_that_give_up_never_look_like_a_crashed_holder(kind: Kind) {
    let site = Site::new(kind).await;
    let clients = join_all((0..3).map(|_| site.client(QUIET))).await;
    let given_up = AtomicUsize::new(0);
    let churn = clients.iter().zip(0..).map(async |(client, seed)| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..150 {
            match client.mutex.lock_timeout(Duration::from_micros(random.u64(..20_000) >> random.u8(..4))).await {
                Ok(guard) => guard.unlock().await.unwrap(),
                Err(Error::Busy { cause: None, .. } | Error::Unreachable { .. }) => _ = given_up.fetch_add(1, SeqCst),
                Err(error) => panic!("{error}"),
            }
        }
    });
    soon(join_all(churn)).await;
    assert!(given_up.load(SeqCst) > 0, "no call gave up");
    clients[0].mutex.lock_timeout(DEADLINE / 2).await.unwrap().check().unwrap();
}

/// Lets `span` pass on the thread of a store that holds the site's lock. That thread keeps the call's time limit, so
/// it has also served its earlier timers and looked at its sockets.
async fn let_its_time_pass(holder: &Client, span: Duration) {
    assert_err!(soon(holder.mutex.lock_timeout(span)).await, Error::Busy { .. });
}

/// Waits until a holder watches its lock, if its store can. It starts after 50 ms, and so ahead of this other lock.
pub(crate) async fn until_watching(site: &Site, holder: &Client) {
    let_its_time_pass(holder, Duration::from_millis(100)).await;
    soon(holder.mutex_at(&format!("{}-other", site.path)).lock()).await.unwrap().unlock().await.unwrap();
}

/// Waits until the client of a relay that is cut has tried again after a failure, or it is `over`.
async fn until_tries_fail(relay: &Relay, over: impl Fn() -> bool) {
    let before = relay.connections();
    until("further tries", async || over() || relay.connections() >= before + 3 * relay.addrs.len()).await;
}

/// Cuts a holder's link, and waits until its store knows.
pub(crate) async fn cut_off(site: &Site, holder: &Client, relay: &Relay) {
    relay.cut();
    if !matches!(site.kind, Kind::Redis | Kind::Redlock) {
        return until_tries_fail(relay, || false).await;
    }
    // This holder has no watch, so it only sees its connections end. The relay ends those before it ends a new one.
    for _ in 0..3 {
        let mut probe = tokio::net::TcpStream::connect(relay.addrs[0]).await.unwrap();
        assert!(soon(tokio::io::AsyncReadExt::read_u8(&mut probe)).await.is_err());
        let_its_time_pass(holder, Duration::from_millis(5)).await;
    }
}

/// `remove` takes away the lock at a hold's node, as an operator might.
pub(crate) async fn a_release_after_a_cut_finds_a_loss(kind: Kind, remove: impl AsyncFn(&Site, &str)) {
    let site = Site::new(kind).await;
    let (client, relay) = site.relayed(QUIET).await;
    for (healed, removed) in [(true, true), (false, true), (false, false)] {
        let guard = client.lock().await;
        until_watching(&site, &client).await;
        cut_off(&site, &client, &relay).await;
        if removed {
            remove(&site, guard.node_path()).await;
        }
        if healed {
            relay.heal();
        }
        let release = tokio::spawn(guard.unlock());
        if !healed {
            let_tasks_run().await;
            until_tries_fail(&relay, || release.is_finished()).await;
        }
        relay.heal();
        match soon(release).await.unwrap() {
            Ok(()) => assert!(!removed, "forgiven, though no try had arrived"),
            Err(error) => assert!(removed && matches!(error, Error::Lost { .. }), "{error}"),
        }
    }
}

pub(crate) async fn a_silent_link_tells_the_holder_before_anyone_else_gets_in(kind: Kind) {
    let site = Site::new(kind).await;
    let (holder, relay) = site.relayed(SHORT).await;
    let guard = holder.lock().await;
    let hold = guard.hold();
    // Nothing but the store's own timer wakes this task.
    let told = tokio::spawn(async move { hold.lost().await });
    let waiter = site.client(QUIET).await.queued().await;
    relay.silence();

    let successor = granted(waiter).await;
    assert!(told.is_finished(), "the successor was first");
    assert_eq!(told.await.unwrap(), LossReason::LeaseExpired);
    assert!(successor.token() > guard.token());
    assert_err!(soon(holder.mutex.lock_timeout(MOMENT)).await, Error::Unreachable { .. });

    relay.heal();
    assert_err!(guard.unlock().await, Error::Lost { .. });
    // It would get in if the old holder had released the new holder's lock.
    let again = holder.queued().await;
    let second = successor.token();
    successor.unlock().await.unwrap();
    assert!(granted(again).await.token() > second);
}

pub(crate) async fn closing_ends_holds_and_waits_and_frees_the_lock(kind: Kind) {
    let site = Site::new(kind).await;
    let client = site.client(QUIET).await;
    let (guard, waiter) = (client.lock().await, client.queued().await);
    soon(client.close()).await;
    assert_err!(guard.check(), Error::Lost { reason: LossReason::Closed, .. });
    assert_err!(soon(waiter).await.unwrap(), Error::Closed);
    assert_err!(client.mutex.try_lock().await, Error::Closed);
    site.client(QUIET).await.mutex.try_lock().await.unwrap().check().unwrap();
}

/// The error of a store that cannot work, which must not show the password `hunter2`, even in a source.
pub(crate) async fn refusal(store: Result<zklock::store::Store, Error>) -> Result<(), Error> {
    let error = match store {
        Ok(store) => {
            assert!(!format!("{:?}", store.mutex("/refused")).contains("hunter2"));
            soon(store.mutex("/refused").unwrap().lock()).await.unwrap_err()
        }
        Err(error) => error,
    };
    assert!(!in_full(&error).contains("hunter2"), "{error}");
    Err(error)
}

/// `secure` makes a store for a server that speaks only TLS and wants a client certificate. `downgraded` asks
/// for TLS of a server that has none.
pub(crate) async fn insists_on_tls(
    secure: impl Fn(zklock::store::Builder) -> Result<zklock::store::Store, Error>,
    downgraded: impl Fn(zklock::store::Builder) -> Result<zklock::store::Store, Error>,
) {
    use zklock::Tls;

    use crate::support::pki::{file, tls_as};
    let builder = |limit| zklock::store::Store::builder().connect_timeout(limit);
    let saved = |name| format!("\u{feff}{}", crate::support::pki::pem(name).replace('\n', "\r\n"));
    let from_windows = Tls::from_ca_pem(saved("ca.pem")).client_pem(saved("ann.pem"), saved("ann.key"));
    let from_java = Tls::from_trust_store(file("ca.p12"), "hunter2").key_store(file("ann.p12"), "hunter2");
    for tls in [from_windows, from_java] {
        let mutex = secure(builder(DEADLINE).tls(tls)).unwrap().mutex("secure").unwrap();
        soon(mutex.lock()).await.unwrap().unlock().await.unwrap();
    }

    let misled = Tls::from_ca_file(file("rogue.pem")).client_files(file("ann.pem"), file("ann.key"));
    for builder in [builder(DEADLINE).tls(misled), builder(DEADLINE)] {
        assert_err!(refusal(secure(builder)).await, Error::AuthFailed { cause, .. } if cause.contains("certificate"));
    }
    // In TLS 1.3 a server refuses a client after the handshake, so that can look like a broken connection.
    let brief = || builder(Duration::from_secs(2));
    for store in [secure(brief().tls(tls_as("mallory"))), downgraded(brief().tls(tls_as("ann"))), downgraded(brief())] {
        assert_err!(refusal(store).await, Error::AuthFailed { .. } | Error::Unreachable { .. });
    }
    assert_err!(secure(brief().tls(Tls::from_ca_file("/no/such.pem"))), Error::InvalidInput { .. });
}
