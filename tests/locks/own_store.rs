//! A store that is written outside the crate, and the conveniences that work over any lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use zklock::store::Grant;
use zklock::{
    DistributedLock, DistributedLockExt, Election, Error, FencingToken, Guard, LockId, LossReason, Owner,
    ReentrantMutex, blocking,
};

use crate::support::*;

#[derive(Debug, Clone)]
struct Fake {
    id: LockId,
    lease: Duration,
    taken: Arc<tokio::sync::Mutex<()>>,
    tokens: Arc<AtomicI64>,
    latest: Arc<parking_lot::Mutex<Option<Grant>>>,
}

impl Fake {
    fn new(lease: Duration) -> Self {
        let (taken, tokens, latest) = Default::default();
        Self { id: LockId::new("/fake"), lease, taken, tokens, latest }
    }

    fn latest(&self) -> Grant {
        self.latest.lock().clone().unwrap()
    }
}

#[zklock::async_trait]
impl DistributedLock for Fake {
    fn id(&self) -> &LockId {
        &self.id
    }

    async fn lock(&self) -> Result<Guard, Error> {
        let taken = self.taken.clone().lock_owned().await;
        let token = FencingToken::new(self.tokens.fetch_add(1, Ordering::SeqCst));
        let (guard, grant) = Grant::issue(&self.id, token, Instant::now(), self.lease, || {
            drop(taken);
            async { Ok(()) }
        });
        *self.latest.lock() = Some(grant);
        Ok(guard)
    }

    async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
        // Unlike tokio's, this timer also works on a plain thread.
        tokio::select! {
            biased;
            guard = self.lock() => guard,
            _ = async_io::Timer::after(timeout) => Err(Error::busy(self.id.path())),
        }
    }
}

/// It also shows that the future is `Send` for any lock.
async fn token_under<L: DistributedLock + 'static>(lock: L) -> Result<FencingToken, Error> {
    tokio::spawn(async move { lock.with_lock(|hold| async move { hold.token() }).await }).await.unwrap()
}

#[tokio::test]
async fn it_gets_reentry_elections_and_with_lock() {
    let fake = Fake::new(Duration::MAX);
    let (mutex, owner) = (ReentrantMutex::new(fake.clone()), Owner::new());
    let (outer, inner) = (mutex.lock(&owner).await.unwrap(), soon(mutex.lock(&owner)).await.unwrap());
    assert_eq!(Election::new(fake.clone()).try_campaign().await.unwrap_err(), Error::busy("/fake"));
    assert_err!(mutex.participants().await, Error::InvalidInput { .. });
    let for_threads = zklock::blocking::AnyMutex::new(fake.clone());
    assert_err!(std::thread::spawn(move || for_threads.try_lock().map(drop)).join().unwrap(), Error::Busy { .. });
    drop((outer, inner));
    assert_eq!(soon(token_under(fake.clone())).await, Ok(FencingToken::new(1)));
    assert_err!(soon(fake.with_lock(|_| fake.with_lock(async |_| ()))).await.unwrap(), Error::Deadlock { .. });
    assert!(fake.id.sibling("/fake") == fake.id && LockId::new("/fake") != fake.id);
}

#[tokio::test]
async fn its_holds_end_when_it_says_so_or_fails_to_renew() {
    let fake = Fake::new(QUIET);
    let body = async |_| {
        fake.latest().end(LossReason::NodeDeleted);
        std::future::pending::<()>().await;
    };
    assert_eq!(soon(fake.with_lock(body)).await, Err(Error::lost("/fake", LossReason::NodeDeleted)));
    let guard = soon(fake.lock()).await.unwrap();
    assert!(fake.latest().renew(Instant::now(), 2 * QUIET) && guard.valid_for() > QUIET);

    let brief = Fake::new(Duration::from_millis(50));
    let guard = brief.lock().await.unwrap();
    assert_eq!(soon(guard.lost()).await, LossReason::LeaseExpired);
    assert!(!brief.latest().renew(Instant::now(), QUIET));
}

#[tokio::test]
async fn a_borrowed_id_does_not_pass_for_the_lockers_own_hold() {
    let locker = World::new().await.locker().await;
    let real = locker.mutex("/a").unwrap();
    real.lock().await.unwrap().unlock().await.unwrap();
    let guard = Fake { id: real.id().clone(), ..Fake::new(QUIET) }.lock().await.unwrap();
    assert_err!(locker.transaction(&guard).create("/b", "").commit().await, Error::InvalidInput { .. });
}

#[tokio::test]
async fn a_lost_term_is_released_while_its_guard_is_kept() {
    let fake = Fake::new(Duration::from_millis(200));
    let kept = Election::new(fake.clone()).campaign().await.unwrap();
    let _next = soon(fake.lock()).await.unwrap();
    assert_err!(kept.unlock().await, Error::Lost { reason: LossReason::LeaseExpired, .. });
}

#[test]
fn a_blocking_body_does_not_start_on_a_hold_that_has_ended() {
    let (fake, ran) = (Fake::new(Duration::ZERO), |_| panic!("the body ran"));
    let (plain, reentrant) = (blocking::AnyMutex::new(fake.clone()), blocking::ReentrantMutex::new(fake.clone()));
    let outcomes: [Result<(), _>; 4] = [
        plain.with_lock(ran),
        plain.with_lock_timeout(DEADLINE, ran),
        reentrant.with_lock(ran),
        reentrant.with_lock_timeout(DEADLINE, ran),
    ];
    assert_eq!(outcomes, [(); 4].map(|()| Err(Error::lost("/fake", LossReason::LeaseExpired))));
}

#[tokio::test]
async fn a_blocking_lead_pauses_between_terms_that_arrive_lost() {
    let (fake, cancel, start) = (Fake::new(Duration::ZERO), blocking::Cancel::new(), Instant::now());
    let (candidate, theirs) = (blocking::Election::new(fake.clone()), cancel.clone());
    let leader = std::thread::spawn(move || theirs.run(|| candidate.lead::<()>(|_| panic!("the body ran"))));
    until("twenty campaigns", async || fake.tokens.load(Ordering::SeqCst) > 20 || leader.is_finished()).await;
    cancel.cancel();
    assert_eq!(leader.join().unwrap(), Err(Error::Cancelled));
    assert!(start.elapsed() >= 20 * Duration::from_millis(10), "it spun");
}

#[tokio::test]
async fn data_and_participants_reach_through_any_wrapper_of_a_lock_that_has_them() {
    let locker = World::new().await.locker().await;
    let shared: Arc<dyn DistributedLock> = Arc::new(locker.mutex("/a").unwrap());
    let cached = locker.mutex("/b").unwrap().cached(QUIET);
    for mutex in [ReentrantMutex::from(shared), ReentrantMutex::new(cached)] {
        let _guard = soon(mutex.with_data("mine").unwrap().lock(&Owner::new())).await.unwrap();
        assert_eq!(mutex.participants().await.unwrap()[0].data, b"mine");
    }
    let election = Election::new(locker.mutex("/c").unwrap());
    let term = soon(election.with_data("me").unwrap().campaign()).await.unwrap();
    assert_eq!(
        election.leader().await.unwrap().map(|leader| (leader.token, leader.data)),
        Some((term.token(), "me".into()))
    );
}

#[tokio::test]
async fn the_trait_hides_no_method_of_a_mutex_behind_a_wrapper() {
    #[derive(Debug)]
    struct Wrapper(zklock::Mutex);

    impl std::ops::Deref for Wrapper {
        type Target = zklock::Mutex;

        fn deref(&self) -> &zklock::Mutex {
            &self.0
        }
    }

    #[zklock::async_trait]
    impl DistributedLock for Wrapper {
        fn id(&self) -> &LockId {
            self.0.id()
        }

        async fn lock(&self) -> Result<Guard, Error> {
            self.0.lock().await
        }

        async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
            self.0.lock_timeout(timeout).await
        }
    }

    let wrapper = Wrapper(World::new().await.locker().await.mutex("/a").unwrap());
    let _guard = soon(wrapper.with_data("mine").unwrap().lock()).await.unwrap();
    assert_eq!(wrapper.participants().await.unwrap()[0].data, b"mine");
}

#[tokio::test]
async fn an_election_over_it_says_that_it_cannot_tell_who_leads() {
    let election = Election::new(Fake::new(Duration::MAX)).selector_mode();
    let _term = election.try_campaign().await.unwrap();
    assert_err!(election.leader().await, Error::InvalidInput { cause, .. } if cause.contains("ZooKeeper"));
    assert_err!(election.with_data("me"), Error::InvalidInput { .. });
    assert!(matches!(soon(election.observe().collect::<Vec<_>>()).await[..], [Err(Error::InvalidInput { .. })]));
}

/// A lock whose first call panics, and whose release needs the runtime in which it was taken.
#[derive(Debug)]
struct Moody(Fake, std::sync::Once);

#[zklock::async_trait]
impl DistributedLock for Moody {
    fn id(&self) -> &LockId {
        self.0.id()
    }

    async fn lock(&self) -> Result<Guard, Error> {
        if !self.1.is_completed() {
            self.1.call_once(|| {});
            std::panic::resume_unwind(Box::new(()));
        }
        let (inner, runtime) = (std::mem::ManuallyDrop::new(self.0.lock().await?), tokio::runtime::Handle::current());
        let (guard, grant) = Grant::issue(self.id(), inner.token(), Instant::now(), Duration::MAX, move || {
            runtime.spawn(async move {
                tokio::time::sleep(Duration::from_millis(50)).await;
                drop(std::mem::ManuallyDrop::into_inner(inner));
            });
            async { Ok(()) }
        });
        std::mem::forget(grant);
        Ok(guard)
    }

    async fn lock_timeout(&self, _: Duration) -> Result<Guard, Error> {
        unreachable!("a latch waits for as long as it takes")
    }
}

#[tokio::test]
async fn a_latch_gets_over_its_locks_panic_and_leaves_it_a_runtime_for_the_release() {
    let fake = Fake::new(Duration::MAX);
    let latch = Election::new(Moody(fake.clone(), std::sync::Once::new())).latch();
    assert_err!(soon(latch.leading()).await, Error::Other { cause, .. } if cause.contains("panicked"));
    until("a term", async || latch.hold().is_some()).await;
    drop(latch);
    drop(soon(fake.lock()).await.unwrap());
}
