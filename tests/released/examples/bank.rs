//! Separate processes withdraw from one account: without a lock, with one, and with a holder that
//! is paused past its session. Run it with `make demo`; it starts its own ZooKeeper.
//!
//! This process is the bank. The tellers are copies of it, which send requests as lines on stdout.

use std::error::Error;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use zklock_testcontainers::ZooKeeper;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const OPENING: i64 = 1000;
const TELLERS: i64 = 4;
const WITHDRAWALS: i64 = 25;
const SESSION_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [servers, mode, times] => teller(servers, mode == "locked", times.parse()?),
        _ => story(),
    }
}

/// Withdraws 1, `times` times.
fn teller(servers: &str, locked: bool, times: i64) -> Result<()> {
    let locker = zklock::Locker::builder().session_timeout(SESSION_TIMEOUT).connect_blocking(servers)?;
    let mutex = locker.mutex("/accounts/42")?;
    let ask = |request: String| -> Result<String> {
        println!("{request}");
        Ok(std::io::stdin().lines().next().ok_or("the bank has gone")??)
    };
    ask("ready".into())?;
    for _ in 0..times {
        let guard = if locked { Some(mutex.lock()?) } else { None };
        let balance: i64 = ask("read".into())?.parse()?;
        std::thread::sleep(Duration::from_millis(2));
        let token = guard.as_ref().map_or(0, |guard| guard.token().get());
        ask(format!("write {} {token}", balance - 1))?;
    }
    Ok(())
}

/// The resource. It knows nothing of ZooKeeper: it only remembers the highest token that it has seen.
struct Account {
    balance: i64,
    highest_token: i64,
}

impl Account {
    fn open() -> Self {
        Self { balance: OPENING, highest_token: 0 }
    }

    fn answer(&mut self, request: &str) -> Result<String> {
        let ["write", balance, token] = request.split(' ').collect::<Vec<_>>()[..] else {
            return Ok(self.balance.to_string());
        };
        let token = token.parse()?;
        if token < self.highest_token {
            return Ok(format!("refused: token {token} is older than {}", self.highest_token));
        }
        *self = Self { balance: balance.parse()?, highest_token: token };
        Ok(format!("accepted with token {token}"))
    }
}

struct Teller {
    process: Child,
    requests: Lines<BufReader<ChildStdout>>,
}

impl Teller {
    /// Returns once it is connected, and waiting for the word to go.
    fn hire(servers: &str, mode: &str, times: i64) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([servers, mode, &times.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn()?;
        let mut requests = BufReader::new(process.stdout.take().ok_or("no stdout")?).lines();
        requests.next().ok_or("a teller failed to start")??;
        Ok(Self { process, requests })
    }

    /// Answers its last request, and returns its next one.
    fn tell(&mut self, answer: &str) -> Result<Option<String>> {
        writeln!(self.process.stdin.as_ref().ok_or("no stdin")?, "{answer}")?;
        Ok(self.requests.next().transpose()?)
    }

    /// Serves it from `answer` on until it exits, and returns the last answer.
    fn serve(mut self, account: &Mutex<Account>, mut answer: String) -> Result<String> {
        while let Some(request) = self.tell(&answer)? {
            answer = account.lock().unwrap().answer(&request)?;
        }
        if self.process.wait()?.success() { Ok(answer) } else { Err("a teller failed".into()) }
    }
}

fn rush(servers: &str, mode: &str) -> Result<i64> {
    let account = Mutex::new(Account::open());
    let tellers = (0..TELLERS).map(|_| Teller::hire(servers, mode, WITHDRAWALS)).collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let serve = |teller: Teller| scope.spawn(|| teller.serve(&account, "go".into()));
        let threads: Vec<_> = tellers.into_iter().map(serve).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
    })?;
    Ok(account.into_inner()?.balance)
}

fn story() -> Result<()> {
    let zookeeper = ZooKeeper::start()?;
    let (servers, expected) = (zookeeper.connect_string(), OPENING - TELLERS * WITHDRAWALS);
    println!("{TELLERS} processes each withdraw 1 from {OPENING}, {WITHDRAWALS} times. That should leave {expected}.");
    let unlocked = rush(&servers, "unlocked")?;
    println!("  without the lock: {unlocked} ({} updates lost)", unlocked - expected);
    let locked = rush(&servers, "locked")?;
    println!("  with the lock:    {locked} ({} updates lost)", locked - expected);

    println!("A takes the lock, reads the balance, and is paused for longer than its {SESSION_TIMEOUT:?} session.");
    let account = Mutex::new(Account::open());
    let (mut a, b) = (Teller::hire(&servers, "locked", 1)?, Teller::hire(&servers, "locked", 2)?);
    let read = a.tell("go")?.ok_or("A failed")?;
    let stale = account.lock().unwrap().answer(&read)?;
    let (pid, paused) = (Pid::from_child(&a.process), Instant::now());
    kill_process(pid, Signal::STOP)?;
    let takeover = b.serve(&account, "go".into());
    kill_process(pid, Signal::CONT)?;
    println!("  B takes over after {:.1?} and withdraws twice: {}", paused.elapsed(), takeover?);
    println!("  A wakes and writes its stale balance: {}", a.serve(&account, stale)?);
    let balance = account.into_inner()?.balance;
    println!("  the balance is {balance}");

    if locked == expected && balance == OPENING - 2 { Ok(()) } else { Err("the lock failed".into()) }
}
