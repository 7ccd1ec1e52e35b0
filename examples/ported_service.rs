//! A Java service with nested locking and a leader, ported from Curator to the blocking API.
//!
//! Run it with `cargo run --example ported_service`. It starts a server of its own, or takes a
//! connect string as its argument and works under `/ported-service` there.
//!
//! The original keeps one `InterProcessMutex` per account, since re-entry works only through the
//! same object. `transfer` calls `adjust`, which is also public and so locks for itself:
//!
//! ```java
//! private final Map<String, InterProcessMutex> mutexes = new ConcurrentHashMap<>();
//!
//! private InterProcessMutex mutex(String account) {
//!     return mutexes.computeIfAbsent(account, a -> new InterProcessMutex(client, "/locks/" + a));
//! }
//!
//! public boolean adjust(String account, long amount) throws Exception {
//!     InterProcessMutex mutex = mutex(account);
//!     if (!mutex.acquire(30, SECONDS)) throw new TimeoutException(account);
//!     try {
//!         long balance = balance(account) + amount;
//!         if (balance < 0) return false;
//!         client.setData().forPath("/balances/" + account, Long.toString(balance).getBytes(UTF_8));
//!         return true;
//!     } finally {
//!         mutex.release();
//!     }
//! }
//!
//! public boolean transfer(String from, String to, long amount) throws Exception {
//!     boolean sorted = from.compareTo(to) < 0;
//!     try (Locker first = new Locker(mutex(sorted ? from : to), 30, SECONDS);
//!          Locker second = new Locker(mutex(sorted ? to : from), 30, SECONDS)) {
//!         return adjust(from, -amount) && adjust(to, amount);
//!     }
//! }
//! ```
//!
//! One instance at a time also sends out the statements. A `LeaderLatch` chooses it, and stands
//! again by itself whenever it has lost:
//!
//! ```java
//! LeaderLatch latch = new LeaderLatch(client, "/statements");
//! latch.start();
//! timer.scheduleAtFixedRate(() -> { if (latch.hasLeadership()) sendStatements(); }, 0, 1, HOURS);
//! ```
//!
//! The port uses the same paths, so it can run beside instances of the original.

use std::thread;
use std::time::Duration;

use zklock::blocking::{Locker, ReentrantGuard};
use zklock_testcontainers::ZooKeeper;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ACCOUNTS: [&str; 3] = ["ann", "bob", "eve"];

struct Bank {
    locker: Locker,
}

impl Bank {
    /// No map of mutexes: any handle from the same locker and path re-enters. A timeout is an
    /// error, not a `false` that a caller could overlook.
    fn lock(&self, account: &str) -> Result<ReentrantGuard> {
        let mutex = self.locker.reentrant_mutex(&format!("/locks/{account}"))?;
        Ok(mutex.lock_timeout(Duration::from_secs(30))?)
    }

    fn balance(&self, account: &str) -> Result<i64> {
        let (data, _) = self.locker.read(&format!("/balances/{account}"))?;
        Ok(String::from_utf8(data)?.parse()?)
    }

    fn adjust(&self, account: &str, amount: i64) -> Result<bool> {
        // Inside `transfer` this re-enters, with no I/O. The guard stands in for `finally`.
        let guard = self.lock(account)?;
        let balance = self.balance(account)? + amount;
        if balance < 0 {
            return Ok(false);
        }
        // Unlike the original's write, this one is refused if the lock has moved on meanwhile.
        self.locker.transaction(&guard).set_data(&format!("/balances/{account}"), balance.to_string()).commit()?;
        Ok(true)
    }

    fn transfer(&self, from: &str, to: &str, amount: i64) -> Result<bool> {
        let _first = self.lock(from.min(to))?;
        let _second = self.lock(from.max(to))?;
        Ok(self.adjust(from, -amount)? && self.adjust(to, amount)?)
    }
}

/// One thread's work: transfers in both directions between all the accounts. Returns how many went through.
fn teller(bank: &Bank, number: usize) -> Result<usize> {
    (0..20).try_fold(0, |done, round| {
        let from = (number + round) % ACCOUNTS.len();
        let to = (from + 1 + number % 2) % ACCOUNTS.len();
        Ok(done + usize::from(bank.transfer(ACCOUNTS[from], ACCOUNTS[to], 10 * (number as i64 + 1))?))
    })
}

fn main() -> Result<()> {
    let zk;
    let servers = match std::env::args().nth(1) {
        Some(servers) => servers,
        None => {
            zk = ZooKeeper::start()?;
            zk.connect_string()
        }
    };
    // The chroot is what Curator calls a namespace.
    let connect = || Locker::connect(&format!("{servers}/ported-service")).map(|locker| Bank { locker });
    let instances = [connect()?, connect()?];
    for account in ACCOUNTS {
        instances[0].locker.update(&format!("/balances/{account}"), |_| b"100".into())?;
    }
    let latch = |bank: &Bank| bank.locker.election("/statements").map(|election| election.latch());
    let latches = [latch(&instances[0])?, latch(&instances[1])?];

    let done = thread::scope(|scope| {
        let banks = instances.iter().cycle().take(4).enumerate();
        let tellers: Vec<_> = banks.map(|(number, bank)| scope.spawn(move || teller(bank, number))).collect();
        tellers.into_iter().map(|teller| teller.join().expect("a teller panicked")).sum::<Result<usize>>()
    })?;

    let balances = ACCOUNTS.iter().map(|account| instances[0].balance(account)).collect::<Result<Vec<_>>>()?;
    println!("4 threads in 2 instances made {done} transfers; {ACCOUNTS:?} now have {balances:?}");
    assert_eq!(balances.iter().sum::<i64>(), 300, "money was made or lost");

    let leaders = latches.iter().filter(|latch| latch.hold().is_some()).count();
    println!("{leaders} of the 2 instances would send the statements");
    assert!(leaders <= 1, "both instances lead");
    Ok(())
}
