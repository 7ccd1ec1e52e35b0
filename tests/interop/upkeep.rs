//! Curator and kazoo beside a locker that removes its locker nodes, and beside one that inherits ACLs.

use std::cell::Cell;

use zklock::{Acl, Error, Locker, Permissions};

use crate::party::Lock::{Latch, Mutex, Semaphore, Write};
use crate::party::*;
use crate::peer::Library;
use crate::support::*;

#[tokio::test]
async fn curator_and_we_exclude_each_other_while_the_locker_node_comes_and_goes() {
    for (curator, kind) in CURATORS.into_iter().cycle().zip([Mutex, Write, Latch, Semaphore { limit: 1, permits: 1 }]) {
        let world = world().await;
        let (java, inside, removed) = (curator.join(&world, "java").await, Cell::new(false), Cell::new(0));
        let pass = async |party: &Party| {
            let held = party.acquire(kind).await;
            assert!(!inside.replace(true), "two holders of {kind}");
            world.raw.sync("/").await.unwrap();
            inside.set(false);
            held.release().await;
        };
        let contend = async {
            while removed.get() < 5 {
                pass(&java).await;
                tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..800))).await;
            }
        };
        let come_and_go = async {
            while removed.get() < 5 {
                let rust = RUST.join(&world, "rust").await;
                pass(&rust).await;
                let before = world.raw.check_stat(PATH).await.unwrap().filter(|stat| stat.version == 1);
                close_after_others(rust.locker()).await;
                let after = world.raw.check_stat(PATH).await.unwrap();
                let was_removed = before.is_some_and(|before| after.is_none_or(|after| after.czxid != before.czxid));
                removed.set(removed.get() + usize::from(was_removed));
            }
        };
        soon(async { tokio::join!(contend, come_and_go) }).await;
    }
}

#[tokio::test]
async fn a_kazoo_lock_goes_on_working_if_it_made_the_node_or_we_have_met_it_or_use_its_dialect() {
    for (kazoo, rust, we_make_it) in
        [(PATTERNED, RUST, false), (NEW_PATTERNED, RUST, true), (KAZOO, RUST_AS_KAZOO, true)]
    {
        let world = world().await;
        let (python, rust) = (kazoo.join(&world, "python").await, rust.join(&world, "rust").await);
        if we_make_it {
            rust.acquire(Mutex).await.release().await;
        }
        let holding = python.acquire(Mutex).await;
        assert!(rust.finds_busy(Mutex).await);
        holding.release().await;
        use_once(rust.locker(), ["/later"]).await;
        close_after_others(rust.locker()).await;
        assert_eq!(world.raw.check_stat("/later").await.unwrap().map(|stat| stat.version), Some(0));
        let _holding = python.acquire(Mutex).await;
        assert!(RUST.join(&world, "next").await.finds_busy(Mutex).await);
    }
}

#[tokio::test]
async fn curator_with_our_login_queues_with_us_in_a_protected_tree_and_in_an_open_one() {
    for protected in [true, false] {
        let mut world = world().await;
        world.root += "/tree";
        let login = Locker::builder().digest("ann", "hunter2");
        let acl = if protected { Acl::creator(Permissions::ALL) } else { Acl::anyone(Permissions::ALL) };
        world.locker_with(login.clone().acl([acl])).await.close().await;
        let (rust, stranger) =
            (world.locker_with(login).await, world.locker_with(Locker::builder().create_chroot(false)).await);
        let java = Client::Theirs(Library::Curator, "ann:hunter2").join(&world, "java").await;

        let guard = lock(&rust, PATH).await;
        let waiter = tokio::spawn(java.start(Mutex));
        until("Java's node", async || listed(&rust).await.len() == 2).await;
        // The holder watches its node, and so does Java once it has decided to wait.
        let both = async || world.watchers().await.iter().filter(|(path, _)| path == guard.node_path()).count() == 2;
        until("Java's watch", async || waiter.is_finished() || both().await).await;
        assert!(!waiter.is_finished(), "a waiter got in beside a holder");
        let seen = stranger.read(guard.node_path()).await;
        assert_eq!(matches!(seen, Err(Error::PermissionDenied { .. })), protected, "{seen:?}");
        drop(guard);
        let holding = held(waiter).await;
        assert_err!(rust.mutex(PATH).unwrap().try_lock().await, Error::Busy { .. });
        holding.release().await;
        lock(&rust, PATH).await.unlock().await.unwrap();
    }
}
