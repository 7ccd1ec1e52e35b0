//! The program around a locker: its subscribers, wakers and forks, and its limits.
//!
//! These change the whole process, so such a test runs itself in a process of its own.

#[macro_use]
mod support;
#[path = "../examples/axum_service.rs"]
#[allow(dead_code, reason = "its `main` is not called here")]
mod axum_service;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Uid, fork, setresuid};
use support::child::{rerun, rerun_input};
use support::*;
use tracing::span;
use zklock::blocking::ReentrantMutex;
use zklock::{DeadlockKind, Error, Locker, LossReason, SessionEvent, blocking};
use zklock_testcontainers::Cut;

/// Runs `test`, which is the body of the test `name`, in a new process.
async fn alone(name: &str, test: impl AsyncFnOnce(World<'static>)) {
    if rerun_input().is_some() {
        return test(World::new().await).await;
    }
    let output = rerun(name, "").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("1 passed"), "{}: {said}", output.status);
}

/// Calls a function for each event of zklock and of its ZooKeeper client.
struct Subscriber<F>(F);

fn subscribe(on_event: impl Fn() + Send + Sync + 'static) {
    tracing::subscriber::set_global_default(Subscriber(on_event)).unwrap();
}

fn on_session_thread() -> bool {
    std::thread::current().name() == Some("zklock-session")
}

#[rustfmt::skip]
impl<F: Fn() + 'static> tracing::Subscriber for Subscriber<F> {
    fn enabled(&self, about: &tracing::Metadata<'_>) -> bool { about.target().starts_with("zklock::") || on_session_thread() }
    fn register_callsite(&self, _: &'static tracing::Metadata<'static>) -> tracing::subscriber::Interest { tracing::subscriber::Interest::sometimes() }
    fn event(&self, _: &tracing::Event<'_>) { self.0() }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id { span::Id::from_u64(1) }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

struct Waking<F>(F);

impl<F: Fn()> Wake for Waking<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

#[cfg(feature = "metrics")]
struct PanickingRecorder;

#[cfg(feature = "metrics")]
#[rustfmt::skip]
impl metrics::Recorder for PanickingRecorder {
    fn describe_counter(&self, _: metrics::KeyName, _: Option<metrics::Unit>, _: metrics::SharedString) {}
    fn describe_gauge(&self, _: metrics::KeyName, _: Option<metrics::Unit>, _: metrics::SharedString) {}
    fn describe_histogram(&self, _: metrics::KeyName, _: Option<metrics::Unit>, _: metrics::SharedString) {}
    fn register_counter(&self, _: &metrics::Key, _: &metrics::Metadata<'_>) -> metrics::Counter { panic!("on purpose") }
    fn register_gauge(&self, _: &metrics::Key, _: &metrics::Metadata<'_>) -> metrics::Gauge { panic!("on purpose") }
    fn register_histogram(&self, _: &metrics::Key, _: &metrics::Metadata<'_>) -> metrics::Histogram { panic!("on purpose") }
}

#[tokio::test]
async fn a_subscriber_and_a_recorder_that_always_panic_cost_no_lock() {
    alone("a_subscriber_and_a_recorder_that_always_panic_cost_no_lock", async |world| {
        let (locker, proxy) = world.proxied(NORMAL).await;
        let guard = lock(&locker, "/a").await;
        subscribe(|| panic!("on purpose"));
        #[cfg(feature = "metrics")]
        metrics::set_global_recorder(PanickingRecorder).ok().unwrap();
        let next = world.waiter(&world.locker().await, "/a").await;
        // The client's own log ends its connection once.
        soon(locker.children("/")).await.unwrap();
        reconnect(&locker, &proxy).await;
        guard.unlock().await.unwrap();
        let next = granted(next).await;
        world.delete(next.node_path()).await;
        assert_eq!(soon(next.lost()).await, LossReason::NodeDeleted);

        let guard = lock(&locker, "/a").await;
        proxy.expire_sessions().unwrap();
        assert_eq!(soon(guard.lost()).await, LossReason::SessionExpired);
        lock(&locker, "/a").await.unlock().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_holder_hears_first_while_a_subscriber_blocks_every_thread() {
    alone("a_holder_hears_first_while_a_subscriber_blocks_every_thread", async |world| {
        static BLOCKING: AtomicBool = AtomicBool::new(false);
        subscribe(|| {
            while BLOCKING.load(Ordering::SeqCst) {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let (locker, _proxy) = world.proxied(SHORT).await;
        let guard = lock(&locker, "/a").await;
        BLOCKING.store(true, Ordering::SeqCst);
        assert_eq!(soon(guard.lost()).await, LossReason::LeaseExpired);
        assert_eq!(world.queue("/a").await, [guard.node_path()]);
        let timed = locker.mutex("/b").unwrap().lock_timeout(Duration::from_secs(1)).await;
        assert_err!(timed, Error::Unreachable { .. });

        BLOCKING.store(false, Ordering::SeqCst);
        drop(guard);
        lock(&locker, "/a").await.unlock().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn every_holder_hears_of_a_close_and_of_a_lapse_while_a_subscriber_blocks_on_the_first_loss() {
    alone("every_holder_hears_of_a_close_and_of_a_lapse_while_a_subscriber_blocks_on_the_first_loss", async |world| {
        let locker = world.locker_with(Locker::builder().session_timeout(QUIET)).await;
        let store = zklock::store::Store::builder().ttl(QUIET).local().unwrap();
        let mut guards = vec![lock(&locker, "/a").await, lock(&locker, "/b").await];
        for path in ["/a", "/b"] {
            guards.push(store.mutex(path).unwrap().lock().await.unwrap());
        }
        let own = [1, 2].map(|seconds| {
            let (id, token) = (zklock::LockId::new("/own"), zklock::FencingToken::new(1));
            let (now, lease) = (std::time::Instant::now(), Duration::from_secs(seconds));
            zklock::store::Grant::issue(&id, token, now, lease, || async { Ok(()) }).0
        });
        static BLOCKING: AtomicBool = AtomicBool::new(true);
        subscribe(|| {
            while BLOCKING.load(Ordering::SeqCst) {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        assert!(locker.close().now_or_never().is_none());
        // This store has no thread, so it logs on that of its caller.
        std::thread::spawn(move || store.close().now_or_never());
        let reasons =
            join_all(guards.iter().chain(&own).map(|guard| tokio::time::timeout(DEADLINE, guard.lost()))).await;
        BLOCKING.store(false, Ordering::SeqCst);
        assert_eq!(reasons[..4], [const { Ok(LossReason::Closed) }; 4]);
        assert_eq!(reasons[4..], [const { Ok(LossReason::LeaseExpired) }; 2]);
    })
    .await;
}

#[tokio::test]
async fn the_example_service_finishes_its_requests_on_term_and_leaves_no_lock() {
    alone("the_example_service_finishes_its_requests_on_term_and_leaves_no_lock", async |world| {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (servers, addr) = (world.connect_string(), listener.local_addr().unwrap());
        let service = axum_service::serve(&servers, listener, axum_service::stop_signal().unwrap());
        let guard = lock(&world.locker().await, "/accounts/1").await;
        let operator = async {
            world.queue_of("/accounts/1", 2).await;
            nix::sys::signal::raise(nix::sys::signal::SIGTERM).unwrap();
            until("the port to close", async || tokio::net::TcpStream::connect(addr).await.is_err()).await;
            drop(guard);
        };
        let (served, balance, ()) = tokio::join!(soon(service), axum_service::request(addr, 1), operator);
        served.unwrap();
        assert_eq!((balance.unwrap(), world.queue("/accounts/1").await), (1, Vec::new()));
    })
    .await;
}

#[tokio::test]
async fn a_blocking_call_from_a_subscriber_is_refused_and_does_not_hang_the_session() {
    alone("a_blocking_call_from_a_subscriber_is_refused_and_does_not_hang_the_session", async |world| {
        static OUTCOME: OnceLock<Result<(), Error>> = OnceLock::new();
        let locker = world.locker().await;
        let inner = blocking::Locker::from(locker.clone());
        subscribe(move || {
            if on_session_thread() && inner.session_id().is_some() {
                OUTCOME.get_or_init(|| inner.mutex("/log").unwrap().lock().map(drop));
            }
        });
        lock(&locker, "/a").await.unlock().await.unwrap();
        assert_err!(OUTCOME.get().unwrap(), Error::Deadlock { cause: DeadlockKind::LibraryThread, .. });
    })
    .await;
}

#[tokio::test]
async fn a_waker_that_panics_harms_no_other_caller() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let (woken, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(Waking(move || {
        woken.send(()).unwrap();
        panic!("on purpose");
    })));
    let (guard, mutex, mut events) = (lock(&locker, "/a").await, locker.mutex("/b").unwrap(), locker.events());
    proxy.hold_replies();
    let mut careless = [
        mutex.lock().map(drop).boxed(),
        locker.read("/a").map(drop).boxed(),
        events.next().map(drop).boxed(),
        guard.lost().map(drop).boxed(),
    ];
    assert!(careless.iter_mut().all(|call| call.poll_unpin(&mut Context::from_waker(&waker)).is_pending()));
    let hold = guard.hold();
    let bystander = tokio::spawn(async move { hold.lost().await });
    proxy.release_replies();
    reconnect(&locker, &proxy).await;
    (0..3).for_each(|_| wakes.recv_timeout(DEADLINE).unwrap());
    guard.check().unwrap();

    locker.close().await;
    assert_eq!(soon(bystander).await.unwrap(), LossReason::Closed);
    wakes.recv_timeout(DEADLINE).unwrap();
}

#[tokio::test]
async fn a_holder_hears_first_while_a_waker_blocks_the_session_thread() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    let guard = lock(&locker, "/a").await;
    let next = world.waiter(&world.locker().await, "/a").await;
    let gate = Arc::new(std::sync::Barrier::new(2));
    let theirs = gate.clone();
    let waker = Waker::from(Arc::new(Waking(move || _ = theirs.wait())));
    let mutex = locker.mutex("/b").unwrap();
    let mut blocker = pin!(mutex.lock());
    proxy.hold_replies();
    assert!(blocker.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    proxy.release_replies();

    assert_eq!(soon(guard.lost()).await, LossReason::LeaseExpired);
    assert!(!next.is_finished());
    drop(granted(next).await);
    gate.wait();
    lock(&locker, "/a").await.check().unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_process_at_its_thread_limit_reconnects_and_keeps_its_lock() {
    alone("a_process_at_its_thread_limit_reconnects_and_keeps_its_lock", async |world| {
        let proxy = world.server.proxy();
        let by_name = proxy.connect_string().replace("127.0.0.1", "localhost") + &world.root;
        let locker = Locker::connect(&by_name).await.unwrap();
        let (guard, mut events) = (lock(&locker, "/a").await, locker.events());

        // The limit does not apply to root.
        let (me, (soft, hard)) = (Uid::current(), getrlimit(Resource::RLIMIT_NPROC).unwrap());
        let limited = if me.is_root() { Uid::from_raw(65534) } else { me };
        setrlimit(Resource::RLIMIT_NPROC, 1, hard).unwrap();
        setresuid(limited, limited, me).unwrap();
        assert!(std::thread::Builder::new().spawn(|| {}).is_err());
        reconnect(&locker, &proxy).await;
        guard.check().unwrap();
        assert_err!(Locker::connect(&by_name).await, Error::Other { action: "start a thread for", .. });
        proxy.cut(Cut::Reset);
        assert_eq!(soon(guard.lost()).await, LossReason::LeaseExpired);
        until_event(&mut events, SessionEvent::Expired).await;
        proxy.heal();

        setrlimit(Resource::RLIMIT_NPROC, soft, hard).unwrap();
        lock(&locker, "/a").await.check().unwrap();
        // This comes last, since in glibc it deadlocks with a thread's start that is failing at that moment.
        setresuid(me, me, me).unwrap();
    })
    .await;
}

#[tokio::test]
async fn every_call_in_a_forked_child_ends_and_the_parent_keeps_its_lock() {
    alone("every_call_in_a_forked_child_ends_and_the_parent_keeps_its_lock", async |world| {
        let locker = blocking::Locker::from(world.locker().await);
        let (mutex, servers) = (locker.mutex("/a").unwrap(), world.connect_string());
        let guard = mutex.lock().unwrap();
        // SAFETY: The child only makes the calls under test, and then exits.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            nix::unistd::alarm::set(DEADLINE.as_secs() as u32);
            let named = |outcome: Result<(), Error>| outcome.is_err_and(|error| error.to_string().contains("forked"));
            let ended = [
                named(mutex.lock_timeout(DEADLINE * 2).map(drop)),
                named(mutex.lock().map(drop)),
                named(locker.read("/a").map(drop)),
                named(locker.create("/b", "")),
                named(blocking::Locker::connect(&servers).map(drop)),
                locker.events().next().is_none(),
                guard.lost_blocking(DEADLINE * 2).is_some(),
                guard.unlock().is_err(),
            ];
            locker.close();
            drop((mutex, locker));
            // SAFETY: It ends the process, without the clean-up that is the parent's to do.
            unsafe { nix::libc::_exit(ended.iter().position(|ended| !ended).map_or(0, |index| index as i32 + 1)) }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        assert_eq!(locker.participants("/a").unwrap()[0].node_path, guard.node_path());
        guard.unlock().unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_thread_that_ends_releases_its_hold_on_zookeeper_and_on_a_store() {
    alone("a_thread_that_ends_releases_its_hold_on_zookeeper_and_on_a_store", async |world| {
        let (locker, store) = (world.locker().await, zklock::store::Store::local().unwrap());
        let locks = [ReentrantMutex::new(locker.mutex("/a").unwrap()), ReentrantMutex::new(store.mutex("/a").unwrap())];
        for mutex in locks {
            let theirs = mutex.clone();
            let careless = move || theirs.acquire().and_then(|_| theirs.release()).and_then(|()| theirs.acquire());
            std::thread::spawn(careless).join().unwrap().unwrap();
            mutex.lock_timeout(DEADLINE).unwrap().unlock().unwrap();
        }
    })
    .await;
}

/// A DNS in which `zk1.invalid` to `zk3.invalid` have the addresses `127.0.SUBNET.1` to `127.0.SUBNET.3`.
///
/// nss_wrapper cannot stand in for it, since that crashes if several threads look up names after its file has changed.
#[cfg(target_os = "linux")]
mod dns {
    use std::ffi::{CStr, CString, c_char, c_int};
    use std::sync::atomic::{AtomicU8, Ordering};

    use nix::libc::{RTLD_NEXT, addrinfo, dlsym};

    pub(super) static SUBNET: AtomicU8 = AtomicU8::new(0);

    type Lookup = unsafe extern "C" fn(*const c_char, *const c_char, *const addrinfo, *mut *mut addrinfo) -> c_int;

    /// Takes the place of the C library's function in this program.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn getaddrinfo(
        name: *const c_char,
        service: *const c_char,
        hints: *const addrinfo,
        found: *mut *mut addrinfo,
    ) -> c_int {
        // SAFETY: A name is null or a C string.
        let text = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        let number = text.as_deref().and_then(|text| text.strip_prefix("zk")?.strip_suffix(".invalid"));
        let address =
            number.and_then(|last| CString::new(format!("127.0.{}.{last}", SUBNET.load(Ordering::SeqCst))).ok());
        // SAFETY: The next function of this name is the C library's, and has this type.
        let lookup: Lookup = unsafe { std::mem::transmute(dlsym(RTLD_NEXT, c"getaddrinfo".as_ptr())) };
        // SAFETY: These are the caller's arguments, or a C string that outlives the call.
        unsafe { lookup(address.as_ref().map_or(name, |address| address.as_ptr()), service, hints, found) }
    }
}

/// As in Kubernetes, where a server that restarts gets a new address and nothing answers at the old one.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_holder_follows_names_to_their_new_addresses() {
    let world = World::new().await;
    let port = world.server.proxy().addr().port();
    let serve = |step: u8| {
        dns::SUBNET.store(step, Ordering::SeqCst);
        let start =
            |name| zklock_testcontainers::Proxy::start_on(([127, 0, step, name], port).into(), world.server.addr());
        [1, 2, 3].map(|name| start(name).unwrap())
    };
    let mut proxies = vec![serve(1)];
    let servers = [1, 2, 3].map(|name| format!("zk{name}.invalid:{port}")).join(",") + &world.root;
    let locker = Locker::connect(&servers).await.unwrap();
    let (guard, mut events) = (lock(&locker, "/a").await, locker.events());
    for step in 2..4 {
        let new = serve(step);
        for old in proxies.last().unwrap() {
            old.cut(Cut::Reset);
            old.cut(Cut::Silence);
        }
        proxies.push(new);
        tokio::select! {
            () = until_event(&mut events, SessionEvent::Reconnected) => {}
            reason = guard.lost() => panic!("{reason}"),
        }
    }
}

#[tokio::test]
async fn silent_hosts_in_the_list_do_not_use_up_the_connect_timeout() {
    let world = World::new().await;
    let silent = [(); 4].map(|()| world.server.proxy());
    silent.iter().for_each(|proxy| proxy.cut(Cut::Silence));
    let servers = silent.each_ref().map(|proxy| proxy.connect_string() + ",").concat() + &world.connect_string();
    // Each locker tries the hosts in an order of its own.
    let builder = Locker::builder().session_timeout(QUIET).connect_timeout(Duration::from_secs(15));
    for outcome in join_all((0..16).map(|_| builder.clone().connect(&servers))).await {
        outcome.unwrap();
    }
}

#[tokio::test]
async fn threads_that_start_and_abandon_calls_without_pause_cost_no_lock() {
    let world = World::new().await;
    let locker = world.locker_with(Locker::builder().session_timeout(SHORT * 2)).await;
    let (guard, start) = (lock(&locker, "/a").await, std::time::Instant::now());
    let flood = || {
        while start.elapsed() < SHORT * 6 / 5 {
            locker.read("/").now_or_never();
        }
    };
    std::thread::scope(|threads| drop([threads.spawn(flood), threads.spawn(flood)]));
    guard.check().unwrap();
}

#[tokio::test]
async fn a_heartbeat_does_not_queue_behind_a_sync_for_each_of_very_many_reads() {
    let world = World::new().await;
    let builder = Locker::builder().session_timeout(NORMAL * 2).connect_timeout(DEADLINE);
    let (locker, proxy) = world.proxied_with(builder).await;
    let guard = lock(&locker, "/a").await;
    // The holder's watch and the read of the ensemble's configuration are answered, and then take none of the places.
    world.until_watched(guard.node_path()).await;
    catch_up(&locker).await;
    proxy.hold_replies();
    proxy.clear();
    let read = |locker: Locker, key| tokio::spawn(begun(async move { locker.exists(&format!("/{key}")).await }));
    let reads = Vec::from_iter((0..4000).map(|key| read(locker.clone(), key)));
    let for_reads = || ops(&proxy).into_iter().filter(|op| *op != zklock_testcontainers::Op::Multi).count();
    until("the first requests", async || for_reads() >= 3000).await;
    until_heartbeats(&proxy, 1).await;
    assert_eq!(for_reads(), 3000);
    proxy.release_replies();
    for read in reads {
        soon(read).await.unwrap().unwrap();
    }
}
