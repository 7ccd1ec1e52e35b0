//! Every recipe against one real server. With `ZKLOCK_TEST_SERVER=sim`, all but those in `real-only.txt` run on the model.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod batches;
mod blocking;
mod books;
mod cached;
mod causes;
mod cleanup;
mod contended;
mod controller;
mod cooldown;
mod counter;
mod data;
mod deadlocks;
mod election;
mod exits;
mod fenced_writes;
mod guesses;
mod latch;
mod locker_nodes;
mod loss;
mod moves;
mod multi;
mod mutex;
mod new_keys;
mod observers;
mod own_store;
mod participants;
mod presence;
mod prune;
mod reentry;
mod refusals;
mod round_trips;
mod rwlock;
mod semaphore;
mod servers;
mod sessions;
mod shards;
mod sizes;
mod tree;
mod writes;
