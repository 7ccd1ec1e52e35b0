//! Deleting unused locker nodes while things change. The command's tests cover which nodes count as unused.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Error, Locker};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client::CreateMode::{Persistent, PersistentSequential};

use crate::locker_nodes::after_the_read_of;
use crate::support::*;

#[tokio::test]
async fn a_node_that_has_changed_since_it_was_found_stays() {
    let world = World::new().await;
    let locker = world.locker().await;
    use_once(&locker, ["/acl", "/again", "/data", "/gone", "/held", "/same"]).await;
    let mut unused = locker.find_unused("/", drop).await.unwrap();
    assert_eq!(unused.paths().len(), 6);
    world.raw.allow("/acl", zookeeper_client::Permission::READ).await;
    world.delete("/again").await;
    use_once(&locker, ["/again"]).await;
    locker.set("/data", "kept").await.unwrap();
    world.delete("/gone").await;
    let _held = lock(&locker, "/held").await;
    assert_eq!(locker.prune(&mut unused, drop).await, Ok(1));
    assert_eq!(locker.children("/").await.unwrap(), ["acl", "again", "data", "held"]);
}

#[tokio::test]
async fn it_goes_on_after_a_lost_reply_and_past_a_parent_that_refuses() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    use_once(&locker, (0..2000).map(|index| format!("/{}/{index}", ["closed", "open"][index % 2]))).await;
    for parent in ["/closed", "/open"] {
        locker.set(parent, "kept").await.unwrap();
    }
    let mut unused = locker.find_unused("/", drop).await.unwrap();
    let no_delete = zookeeper_client::Permission::READ | zookeeper_client::Permission::CREATE;
    world.raw.allow("/closed", no_delete).await;
    let trap = proxy.swallow_reply(Op::Multi, Cut::Reset);
    let heal = async {
        until("the trap", async || trap.sprung()).await;
        proxy.heal();
    };
    assert_eq!(tokio::join!(locker.prune(&mut unused, drop), heal).0, Ok(1000));
    assert!(
        matches!(&unused.skipped[..], [Error::PermissionDenied { path, .. }] if path == "/closed"),
        "{:?}",
        unused.skipped
    );
    assert_eq!((world.queue("/closed").await.len(), world.queue("/open").await.len()), (1000, 0));
}

#[tokio::test]
async fn contenders_keep_exclusion_and_growing_tokens_while_their_locker_node_is_pruned() {
    let world = World::new().await;
    let (operator, pruned, last) = (world.locker().await, Cell::new(0), Cell::new(Some(0)));
    let contend = async |_| {
        let locker = world.locker().await;
        let (mut seen, mut longest) = (0, 100);
        while pruned.get() < 20 {
            let guard = lock(&locker, "/locks/a").await;
            assert!(last.take().expect("two holders") < guard.token().get());
            assert!(longest < DEADLINE.as_millis() as u64, "the node is no longer pruned");
            locker.children("/").await.unwrap();
            last.set(Some(guard.token().get()));
            guard.unlock().await.unwrap();
            // A slow machine takes longer to prune, so the pauses grow until it gets its chance.
            (seen, longest) = (pruned.get(), if pruned.get() == seen { longest + longest / 4 } else { 100 });
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..longest))).await;
        }
    };
    let prune = async {
        while pruned.get() < 20 {
            let mut unused = operator.find_unused("/locks", drop).await.unwrap();
            pruned.set(pruned.get() + operator.prune(&mut unused, drop).await.unwrap());
        }
    };
    tokio::join!(join_all((0..2).map(contend)), prune);
}

async fn prune(locker: &Locker, root: &str) -> Vec<String> {
    let mut unused = locker.find_unused(root, drop).await.unwrap();
    assert_eq!((locker.prune(&mut unused, drop).await, &unused.skipped), (Ok(unused.paths().len()), &Vec::new()));
    unused.paths().map(String::from).collect()
}

#[tokio::test]
async fn an_emptied_work_queue_stays_even_if_a_lock_has_made_its_node() {
    let world = World::new().await;
    let locker = world.locker().await;
    use_once(&locker, ["/beside/lock", "/only/lock", "/under"]).await;
    let mut firsts = Vec::new();
    for queue in ["/beside", "/theirs"] {
        firsts.push(world.create(&format!("{queue}/item-"), b"", PersistentSequential).await);
    }
    for queue in ["/ours", "/under"] {
        firsts.push(locker.create_sequential(&format!("{queue}/item-"), "").await.unwrap());
    }
    join_all(firsts.iter().map(|first| world.delete(first))).await;
    assert_eq!(prune(&locker, "/").await, ["/beside/lock", "/only", "/only/lock"]);
    assert_eq!(prune(&locker, "/").await, [""; 0]);
    let emptied = locker.find_emptied("/", drop).await.unwrap();
    assert!(emptied.paths().eq(["/beside", "/ours", "/theirs", "/under"]));
}

#[tokio::test]
async fn a_node_that_is_made_anew_between_the_read_and_the_delete_keeps_its_data() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    use_once(&locker, ["/a"]).await;
    let mut unused = locker.find_unused("/", drop).await.unwrap();
    let remake = async {
        world.delete("/a").await;
        world.create("/a", b"new", Persistent).await;
    };
    assert_eq!(
        after_the_read_of(&world, (Op::MultiRead, "/a"), &proxy, locker.prune(&mut unused, drop), remake).await,
        Ok(0)
    );
    assert_eq!((ops(&proxy), locker.read("/a").await.unwrap().0), (vec![Op::Multi], b"new".into()));
}

#[tokio::test]
async fn stamps_go_once_they_have_run_out() {
    let world = World::new().await;
    let (locker, brief, hour) = (world.locker().await, Duration::from_millis(1), Duration::from_secs(3600));
    let runs = [("/jobs/a/1", brief), ("/jobs/b", hour), ("/jobs/b/1", brief), ("/jobs/c/1", hour), ("/other", brief)];
    let by_hand = [("/jobs/b", Duration::ZERO), ("/jobs/d", Duration::ZERO)];
    for (path, period) in runs.into_iter().chain(by_hand) {
        let guard = lock(&locker, path).await;
        locker.start_cooldown(&guard, period).await.unwrap();
        guard.unlock().await.unwrap();
    }
    world
        .create("/zklock/cooldowns/jobs/old", br#"{"identity":"","run":"of a release with no period"}"#, Persistent)
        .await;
    // Periods run on the server's clock.
    let now = async || world.raw.overwrite("/", b"").await.mtime;
    let stamped = now().await;
    until("the brief periods to end", async || now().await > stamped + 2).await;
    let stamps = |paths: Vec<String>| {
        Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix("/zklock/cooldowns")).map(String::from))
    };
    assert_eq!(stamps(prune(&locker, "/jobs").await), ["/jobs/a", "/jobs/a/1", "/jobs/b/1"]);
    assert_eq!(stamps(prune(&locker, "/").await), ["/other"]);
    for path in ["/jobs/b", "/jobs/c/1", "/jobs/d", "/jobs/old"] {
        assert_err!(locker.start_cooldown(&*lock(&locker, path).await, hour).await, Error::CoolingDown { .. });
    }
}

#[tokio::test]
async fn a_semaphore_goes_whole_or_not_at_all() {
    let world = World::new().await;
    let locker = world.locker().await;
    let permit = locker.semaphore("/pool", 2).unwrap().lock().await.unwrap();
    world.queue_of("/pool/locks", 0).await;
    assert_eq!(prune(&locker, "/").await, [""; 0]);
    permit.unlock().await.unwrap();
    assert_eq!(prune(&locker, "/").await, ["/pool", "/pool/leases", "/pool/locks"]);
}
