//! Members in several languages on one lock, some of whom are killed.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use zklock_testcontainers::Cut;
use zookeeper_client::CreateMode::Persistent;

use crate::party::*;
use crate::peer::{Library, Process};
use crate::support::*;

/// How often each survivor takes the lock while the counter runs.
const ROUNDS: usize = 12;

/// Who takes part.
pub struct Crowd {
    pub ours: Client,
    /// The first is the one whose process is killed.
    pub theirs: &'static [Client],
    pub lock: Lock,
    /// Whether some members read, while the others take `lock`.
    pub readers: bool,
}

/// A member whose link can be cut.
struct Mortal {
    party: Party,
    proxy: Proxy,
}

impl Mortal {
    async fn new(world: &World<'_>, client: Client, process: impl FnOnce(Library) -> Arc<Process>) -> Self {
        let proxy = world.server.proxy();
        Self { party: client.connect(world, "mortal", &proxy.connect_string(), process).await, proxy }
    }

    /// Nothing more is heard of it, and the server ends its session without the long wait.
    fn die(&self) {
        self.proxy.cut(Cut::Silence);
        self.proxy.expire_sessions().unwrap();
    }
}

struct Queued {
    member: Mortal,
    lock: Lock,
    waiter: Option<Waiter>,
    held: Option<Held>,
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.waiter.take().into_iter().for_each(Waiter::abort);
    }
}

impl Crowd {
    pub async fn run(&self) {
        tokio::join!(self.keeps_order(), self.keeps_count());
    }

    /// Every other member is ours.
    fn client(&self, index: usize) -> Client {
        if index % 2 == 1 { self.ours } else { self.theirs[index / 2 % self.theirs.len()] }
    }

    /// Readers come in pairs, one of each side.
    fn lock(&self, index: usize) -> Lock {
        if self.readers && [2, 3].contains(&(index % 5)) { Lock::Read } else { self.lock }
    }

    /// How many of a queue's first members hold.
    fn holders(&self, queue: &[Queued]) -> usize {
        let readers = queue.iter().take_while(|queued| queued.lock == Lock::Read).count();
        readers.max(self.lock.room()).min(queue.len())
    }

    /// Waits for those whose turn it is, and sees that nobody else has got in.
    async fn assert_turns(&self, world: &World<'_>, queue: &mut [Queued]) {
        // Shown if the test fails.
        println!("{} members, and these nodes: {:#?}", queue.len(), world.queue(&self.lock.queue()).await);
        let (holders, waiters) = queue.split_at_mut(self.holders(queue));
        for holder in holders {
            if let Some(waiter) = holder.waiter.take() {
                holder.held = Some(held(waiter).await);
            }
        }
        // The next in line is the one that a departure wakes, and the last is the one that has just come.
        for queued in waiters.first().into_iter().chain(waiters.last().filter(|_| waiters.len() > 1)) {
            assert_waits(world, queued.waiter.as_ref().expect("this waiter got in before its turn")).await;
        }
        let early = waiters.iter().position(|queued| queued.waiter.as_ref().is_none_or(Waiter::is_finished));
        assert_eq!(early, None, "this waiter got in before its turn");
    }

    /// Twelve queue one by one. As the queue drains, holders and waiters of each side die.
    async fn keeps_order(&self) {
        let world = world().await;
        let mut queue = Vec::new();
        for index in 0..12 {
            let (member, lock) = (Mortal::new(&world, self.client(index), Library::shared).await, self.lock(index));
            let waiter = if index < self.lock.room() {
                member.party.spawn(lock)
            } else {
                member.party.enqueue(&world, lock).await
            };
            queue.push(Queued { member, lock, waiter: Some(waiter), held: None });
            self.assert_turns(&world, &mut queue).await;
        }
        // Two waiters far back, the first holder, the one after it, and whoever is then next in line.
        let deaths = [Some(8), Some(5), Some(0), Some(0), None];
        for death in deaths {
            queue.remove(death.unwrap_or(self.holders(&queue))).member.die();
            self.assert_turns(&world, &mut queue).await;
        }
        while !queue.is_empty() {
            // Its link must outlive the call, since Curator's elections resign in the background.
            let mut leaver = queue.remove(self.holders(&queue) - 1);
            leaver.held.take().unwrap().release().await;
            self.assert_turns(&world, &mut queue).await;
        }
    }

    /// Six take the lock over and over. Meanwhile two of ours, then two of theirs in a process that
    /// gets `SIGKILL`, die: one while it holds, and one that has asked for the lock after it.
    async fn keeps_count(&self) {
        let world = world().await;
        let tally = Tally::new(&world, self.lock.room()).await;
        let Client::Theirs(library, _) = self.theirs[0] else { panic!("it takes a peer") };
        let process = library.start();
        let mut mortals = Vec::new();
        for client in [self.ours, self.ours, self.theirs[0], self.theirs[0]] {
            mortals.push(Mortal::new(&world, client, |_| process.clone()).await);
        }
        let survivors = join_all((0..6).map(|index| self.client(index).join(&world, "survivor"))).await;

        let over = Cell::new(false);
        let survive = join_all(survivors.iter().enumerate().map(async |(index, party)| {
            let mut rounds = 0;
            while rounds < ROUNDS {
                tally.round(party, self.lock(index)).await;
                // Each goes on past the last death, to show that it stranded nobody.
                rounds += usize::from(over.get() || rounds < ROUNDS / 2);
            }
        }));
        let die = async {
            for (pair, process) in mortals.chunks(2).zip([None, Some(&process)]) {
                join_all(pair.iter().map(|mortal| tally.round(&mortal.party, self.lock))).await;
                let held = pair[0].party.acquire(self.lock).await;
                let seat = tally.enter(self.lock);
                // Long enough for the other to queue, and for a wrong grant to meet the seat.
                let mut other = Box::pin(pair[1].party.acquire(self.lock));
                let outcome = tokio::time::timeout(Duration::from_millis(100), &mut other).await;
                assert!(outcome.is_err() || self.lock.room() > 1, "two holders");
                drop(seat);
                process.iter().for_each(|process| process.kill());
                pair.iter().for_each(Mortal::die);
                drop((held, outcome, other));
            }
            over.set(true);
        };
        tokio::join!(survive, die);
        assert_eq!(tally.total().await, tally.increments.get());
        assert!(tally.increments.get() >= 4 * ROUNDS);
    }
}

/// Counters that only the lock protects: one for each caller that it lets in at a time.
struct Tally<'a> {
    world: &'a World<'a>,
    taken: RefCell<Vec<bool>>,
    readers: Cell<usize>,
    increments: Cell<usize>,
}

/// A place inside the lock: a counter's index, or `None` for a reader.
struct Seat<'a>(&'a Tally<'a>, Option<usize>);

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        match self.1 {
            Some(index) => self.0.taken.borrow_mut()[index] = false,
            None => self.0.readers.set(self.0.readers.get() - 1),
        }
    }
}

impl<'a> Tally<'a> {
    async fn new(world: &'a World<'a>, room: usize) -> Self {
        for index in 0..room {
            world.create(&format!("/counter-{index}"), b"0", Persistent).await;
        }
        Self { world, taken: vec![false; room].into(), readers: 0.into(), increments: 0.into() }
    }

    fn enter(&self, lock: Lock) -> Seat<'_> {
        let mut taken = self.taken.borrow_mut();
        let free = taken.iter().position(|taken| !taken).expect("one holder too many");
        if lock == Lock::Read {
            self.readers.set(self.readers.get() + 1);
            return Seat(self, None);
        }
        assert_eq!(self.readers.get(), 0, "a writer among readers");
        taken[free] = true;
        Seat(self, Some(free))
    }

    async fn read(&self, index: usize) -> usize {
        let (data, _) = self.world.raw.get_data(&format!("/counter-{index}")).await.unwrap();
        String::from_utf8(data).unwrap().parse().unwrap()
    }

    /// One hold, under which a reader reads twice and anyone else adds one without a version check.
    async fn round(&self, party: &Party, lock: Lock) {
        let held = party.acquire(lock).await;
        let seat = self.enter(lock);
        let before = self.read(seat.1.unwrap_or(0)).await;
        tokio::time::sleep(Duration::from_millis(2)).await;
        if let Some(index) = seat.1 {
            let after = (before + 1).to_string();
            self.world.raw.set_data(&format!("/counter-{index}"), after.as_bytes(), None).await.unwrap();
            self.increments.set(self.increments.get() + 1);
        } else {
            assert_eq!(self.read(0).await, before);
        }
        drop(seat);
        held.release().await;
    }

    async fn total(&self) -> usize {
        let room = self.taken.borrow().len();
        join_all((0..room).map(|index| self.read(index))).await.iter().sum()
    }
}
