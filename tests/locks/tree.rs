//! The locker node, its parents, their ACLs, and whatever else lives there.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use zklock::{Acl, Error, Locker, Owner, Permissions, RecipeKind};
use zklock_testcontainers::Op;
use zookeeper_client::CreateMode::{EphemeralSequential, Persistent};
use zookeeper_client::{self as zk};

use crate::support::*;

#[tokio::test]
async fn children_that_are_not_contenders_are_ignored_and_left_alone() {
    let world = World::new().await;
    let locker = world.locker().await;
    let _inner = lock(&locker, "/a/0").await;
    for name in ["config", "x-1", ".meta", "0000000000", "my-lock-0000000000", "leases"] {
        world.create(&format!("/a/{name}"), b"", Persistent).await;
    }
    let before = world.queue("/a").await;
    locker.mutex("/a").unwrap().try_lock().await.unwrap().unlock().await.unwrap();
    assert_eq!(world.queue("/a").await.len(), before.len());
}

#[tokio::test]
async fn an_earlier_node_of_any_dialect_or_of_none_is_waited_for() {
    let world = World::new().await;
    let (locker, hex) = (world.locker().await, "0123456789abcdef0123456789abcdef");
    for stem in [
        "x-1234-".into(),
        String::new(),
        format!("{hex}__lock__"),
        format!("{hex}__rlock__"),
        format!("_c_{hex}-lock-"),
    ] {
        let theirs = world.create(&format!("/a/{stem}"), b"", EphemeralSequential).await;
        let waiter = world.waiter(&locker, "/a").await;
        world.until_watched(&theirs).await;
        assert!(!waiter.is_finished());
        world.delete(&theirs).await;
        granted(waiter).await.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn a_path_in_use_by_a_recipe_that_would_not_exclude_ours_names_that_recipe() {
    let world = World::new().await;
    let (locker, owner) = (world.locker().await, Owner::new());
    let _permit = locker.semaphore("/s", 2).unwrap().lock().await.unwrap();
    let _reader = locker.rwlock("/r").unwrap().read().lock(&owner).await.unwrap();
    let _mutex = lock(&locker, "/m").await;
    world.create("/l/_c_0b1c2d3e-aaaa-4bbb-8ccc-012345678901-latch-", b"", EphemeralSequential).await;
    world.create("/reaped/leases/_c_0b1c2d3e-aaaa-4bbb-8ccc-012345678901-lease-", b"", EphemeralSequential).await;
    for (path, name) in [("/s", "semaphore"), ("/reaped", "semaphore"), ("/r", "read/write"), ("/l", "latch")] {
        assert_err!(soon(locker.mutex(path).unwrap().lock()).await, Error::WrongRecipe { recipe, .. } if recipe.to_string().contains(name));
    }
    let (semaphore, rwlock) = (locker.semaphore("/m", 1).unwrap(), locker.rwlock("/m").unwrap());
    assert_err!(soon(semaphore.lock()).await, Error::WrongRecipe { recipe: RecipeKind::Mutex, .. });
    assert_err!(soon(rwlock.read().lock(&owner)).await, Error::WrongRecipe { recipe: RecipeKind::Mutex, .. });
}

#[tokio::test]
async fn locking_goes_on_while_the_empty_locker_node_keeps_being_deleted() {
    let world = World::new().await;
    let (tokens, deletions) = (std::cell::RefCell::new(Vec::new()), std::cell::Cell::new(0));
    let contend = async |locker: Locker| {
        while deletions.get() < 30 {
            let guard = lock(&locker, "/a/b").await;
            tokens.borrow_mut().push(guard.token());
            guard.unlock().await.unwrap();
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let reap = async {
        loop {
            deletions.set(deletions.get() + usize::from(world.raw.remove("/a/b").await.is_ok()));
            let _ = world.raw.remove("/a").await;
        }
    };
    let lockers = [world.locker().await, world.locker().await];
    tokio::select! {
        _ = soon(join_all(lockers.map(contend))) => {}
        () = reap => {}
    }
    assert!(tokens.borrow().is_sorted_by(|a, b| a < b));
}

#[tokio::test]
async fn nodes_and_parents_get_their_own_acls() {
    let world = World::new().await;
    let parents = [Acl::creator(Permissions::ALL), Acl::anyone(Permissions::READ)];
    let builder = Locker::builder().digest("ann", "pw").acl([Acl::anyone(Permissions::READ | Permissions::WRITE)]);
    let guard = lock(&world.locker_with(builder.parent_acl(parents)).await, "/a/b").await;
    let acl = async |path| {
        let (entries, _) = world.raw.get_acl(path).await.unwrap();
        entries.iter().map(|entry| (entry.scheme().to_owned(), entry.permission())).collect::<Vec<_>>()
    };
    for parent in ["/a", "/a/b"] {
        assert_eq!(acl(parent).await, [("digest".into(), zk::Permission::ALL), ("world".into(), zk::Permission::READ)]);
    }
    assert_eq!(acl(guard.node_path()).await, [("world".into(), zk::Permission::READ | zk::Permission::WRITE)]);
}

#[tokio::test]
async fn rights_are_needed_only_where_the_lock_lives() {
    let world = World::new().await;
    world.create("/org/app", b"", Persistent).await;
    let nobody = [zk::Acl::new(zk::Permission::ALL, zk::AuthId::new("ip", "192.0.2.1"))];
    world.raw.set_acl("/org", &nobody, None).await.unwrap();

    let locker = world.locker().await;
    lock(&locker, "/org/app/locks/a").await.unlock().await.unwrap();
    let inside = Locker::connect(&(world.connect_string() + "/org/app/chroot")).await.unwrap();
    lock(&inside, "/a").await.unlock().await.unwrap();

    for denied in ["/org", "/org/other/a"] {
        let outcome = soon(locker.mutex(denied).unwrap().lock()).await;
        assert_err!(outcome, Error::PermissionDenied { path, .. } if path.contains("/org"));
    }
    let outcome = Locker::connect(&(world.connect_string() + "/org/other")).await;
    assert_err!(outcome, Error::PermissionDenied { path, .. } if path.ends_with("/org/other"));
}

#[tokio::test]
async fn a_holder_under_an_unreadable_chroot_keeps_its_lease() {
    let world = World::new().await;
    let locker = world.locker_with(Locker::builder().session_timeout(SHORT)).await;
    let guard = lock(&locker, "/a").await;
    world.raw.allow("/", zk::Permission::ADMIN).await;
    tokio::time::sleep(SHORT).await;
    guard.check().unwrap();
}

#[tokio::test]
async fn a_missing_right_is_a_prompt_error() {
    let world = World::new().await;
    let with = async |permissions| world.locker_with(Locker::builder().parent_acl([Acl::anyone(permissions)])).await;
    let blind = with(Permissions::CREATE | Permissions::DELETE).await.mutex("/blind").unwrap();
    assert_err!(soon(blind.lock()).await, Error::PermissionDenied { action: "list", .. });
    assert_eq!(world.raw.count_descendants_number("/").await, Ok(1));

    let stuck = lock(&with(Permissions::CREATE | Permissions::READ).await, "/stuck").await;
    assert_err!(stuck.unlock().await, Error::PermissionDenied { action: "delete", .. });

    let anonymous = world.locker_with(Locker::builder().acl([Acl::creator(Permissions::ALL)])).await;
    let outcome = soon(anonymous.mutex("/a").unwrap().lock()).await;
    assert_err!(outcome, Error::Other { cause, .. } if cause.contains("needs credentials"));

    let ephemeral = world.create("/e", b"", zk::CreateMode::Ephemeral).await;
    let outcome = soon(world.locker().await.mutex(&ephemeral).unwrap().lock()).await;
    assert_err!(outcome, Error::Other { cause, .. } if cause.contains("ephemeral"));
}

#[tokio::test]
async fn locks_named_like_a_semaphores_children_are_unrelated_to_their_parent() {
    let world = World::new().await;
    let locker = world.locker().await;
    let mut below = vec![lock(&locker, "/app/locks").await, lock(&locker, "/app/leases").await];
    let mut changes = locker.observe_participants("/app").unwrap();
    assert_eq!(soon(changes.next()).await, Some(Ok(vec![])));
    for _ in 0..=below.len() {
        assert_eq!(locker.participants("/app").await, Ok(vec![]));
        let guard = locker.mutex("/app").unwrap().try_lock().await.unwrap();
        let [holder] = soon(changes.next()).await.unwrap().unwrap().try_into().unwrap();
        assert_eq!(holder.node_path, guard.node_path());
        guard.unlock().await.unwrap();
        assert_eq!(soon(changes.next()).await, Some(Ok(vec![])));
        below.pop();
    }
}

#[tokio::test]
async fn a_mutex_taken_while_a_semaphores_caller_is_at_the_turnstile_refuses_that_caller() {
    let world = World::new().await;
    let locker = world.locker().await;
    let semaphore = locker.semaphore("/s", 1).unwrap();
    semaphore.lock().await.unwrap().unlock().await.unwrap();
    let gate = lock(&locker, "/s/locks").await;
    let caller = world.enqueue("/s/locks", async move { semaphore.lock().await }).await;
    let _mutex = lock(&world.locker().await, "/s").await;
    drop(gate);
    assert_err!(soon(caller).await.unwrap(), Error::WrongRecipe { .. });
    world.queue_of("/s/leases", 0).await;
}

/// Persistent children of `/a` whose names end in the ten digits of `first` and up.
async fn timestamps(world: &World<'_>, first: u64, count: u64, data: &[u8]) {
    world.raw.mkdir("/a", &open(Persistent)).await.unwrap();
    let create = async |time| world.raw.create(&format!("/a/{time}"), data, &open(Persistent)).await.unwrap();
    join_all((first..first + count).map(create)).await;
}

#[tokio::test]
async fn children_with_numbers_that_the_counter_has_not_reached_cost_no_request() {
    let world = World::new().await;
    timestamps(&world, 1_700_000_000, 2_000, b"").await;
    let (locker, proxy) = world.proxied(QUIET).await;
    proxy.clear();
    let _guard = lock(&locker, "/a").await;
    assert_eq!(locker.participants("/a").await.unwrap().len(), 1);
    assert!(ops(&proxy).len() < 10 && !ops(&proxy).contains(&Op::MultiRead), "{:?}", ops(&proxy));
}

#[tokio::test]
async fn children_that_could_be_contenders_are_read_in_batches_once_in_a_wait() {
    let world = World::new().await;
    timestamps(&world, 1_700_000_000_000, 700, b"").await;
    let mut rivals = Vec::new();
    for _ in 0..6 {
        rivals.push(world.create("/a/x-", b"", EphemeralSequential).await);
    }
    timestamps(&world, 1_700_000_000_800, 1_300, b"").await;
    let (locker, proxy) = world.proxied(QUIET).await;
    proxy.clear();
    let waiter = world.waiter(&locker, "/a").await;
    world.until_watched(&rivals[5]).await;
    assert!(ops(&proxy).len() < 25, "{} requests", ops(&proxy).len());

    proxy.clear();
    while let Some(rival) = rivals.pop() {
        world.until_watched(&rival).await;
        assert!(!waiter.is_finished());
        world.delete(&rival).await;
    }
    granted(waiter).await.check().unwrap();
    assert!(ops(&proxy).contains(&Op::GetChildren) && !ops(&proxy).contains(&Op::MultiRead), "{:?}", ops(&proxy));
}

#[tokio::test]
async fn the_data_of_large_children_is_not_fetched() {
    let world = World::new().await;
    timestamps(&world, 1_700_000_000_000, 40, &[0; 100_000]).await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    let mut of_others = proxy
        .requests()
        .into_iter()
        .filter(|sent| !sent.path.as_ref().is_some_and(|path| path.ends_with(guard.node_path())));
    assert!(!of_others.any(|sent| matches!(sent.op, Op::MultiRead | Op::GetData)), "{:?}", ops(&proxy));
}
