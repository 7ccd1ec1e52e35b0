//! The first lock at a path, which has its locker node made in the same round trip if that is probably missing.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use zklock::{Acl, Guard, Locker, Permissions};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client::CreateMode::Persistent;

use crate::support::*;

/// Long enough that no reply overtakes a request which was sent together with the one before it.
const DELAY: Duration = Duration::from_millis(400);

fn multis(proxy: &Proxy) -> usize {
    ops(proxy).into_iter().filter(|op| *op == Op::Multi).count()
}

/// A locker behind a proxy, and an empty node `/keys`.
async fn prepared(world: &World<'_>, builder: zklock::Builder) -> (Locker, Proxy) {
    world.create("/keys", b"", Persistent).await;
    world.proxied_with(builder.session_timeout(QUIET)).await
}

async fn is_marked(world: &World<'_>, path: &str) -> bool {
    world.raw.check_stat(path).await.unwrap().is_some_and(|stat| stat.version == 1 && stat.mzxid == stat.czxid)
}

async fn assert_sole_holders(world: &World<'_>, guards: &[Guard]) {
    for guard in guards {
        assert_eq!(world.queue(guard.path()).await, [guard.node_path()]);
        assert_eq!(world.raw.check_stat(guard.node_path()).await.unwrap().unwrap().czxid, guard.token().get());
    }
}

#[tokio::test]
async fn a_new_key_takes_one_round_trip_and_a_used_one_no_more_requests() {
    let keeping = Locker::builder().keep_locker_nodes(true);
    let case = async |(builder, marked)| {
        let world = World::new().await;
        let (locker, proxy) = prepared(&world, builder).await;
        proxy.delay(DELAY);
        for (path, guesses) in [("/keys/a", 1), ("/keys/b", 1), ("/keys/a", 0), ("/keys/c/deep/down", 1)] {
            proxy.clear();
            let guard = lock(&locker, path).await;
            assert_eq!((proxy.round_trips(), multis(&proxy)), (1, guesses), "{path}");
            assert_eq!(is_marked(&world, path).await, marked);
            guard.unlock().await.unwrap();
        }
    };
    join_all(
        [(Locker::builder(), true), (keeping, false), (Locker::builder().container_parents(true), false)].map(case),
    )
    .await;
}

#[tokio::test]
async fn a_new_semaphore_takes_one_round_trip_after_its_check_and_its_nodes_go_again() {
    let world = World::new().await;
    let (locker, proxy) = prepared(&world, Locker::builder()).await;
    use_once(&locker, ["/keys/first"]).await;
    proxy.delay(DELAY);
    proxy.clear();
    let guard = soon(locker.semaphore("/keys/pool", 2).unwrap().lock()).await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
    proxy.delay(Duration::ZERO);
    guard.unlock().await.unwrap();
    close_after_others(&locker).await;
    assert_eq!(world.queue("/keys").await, [""; 0]);
}

#[tokio::test]
async fn keys_that_exist_cost_one_refused_write_and_no_round_trip() {
    let world = World::new().await;
    world.used_locker_nodes(40).await;
    let (locker, proxy) = world.proxied(QUIET).await;
    proxy.delay(DELAY);
    proxy.clear();
    let guard = lock(&locker, "/locks/k0").await;
    assert_eq!(proxy.round_trips(), 1);
    proxy.delay(Duration::ZERO);
    guard.unlock().await.unwrap();
    for key in 1..40 {
        use_once(&locker, [format!("/locks/k{key}")]).await;
    }
    assert_eq!(multis(&proxy), 1);
    assert!(!is_marked(&world, "/locks/k0").await);
}

#[tokio::test]
async fn many_new_keys_share_their_requests() {
    for builder in [Locker::builder(), Locker::builder().container_parents(true)] {
        let world = World::new().await;
        let (locker, proxy) = prepared(&world, builder).await;
        use_once(&locker, ["/keys/first"]).await;
        proxy.delay(DELAY);
        proxy.clear();
        let guards = join_all((0..400).map(async |key| lock(&locker, &format!("/keys/{key}")).await)).await;
        let writes = ops(&proxy).into_iter().filter(|op| matches!(op, Op::Multi | Op::Create)).count();
        assert!(writes < 400, "{:?}", ops(&proxy));
        assert_sole_holders(&world, &guards).await;
    }
}

#[tokio::test]
async fn new_keys_among_old_ones_are_all_granted_and_only_the_new_ones_go() {
    let world = World::new().await;
    world.used_locker_nodes(100).await;
    let locker = world.locker().await;
    for round in 0..2 {
        let paths =
            (50 * round..50 * (round + 1)).flat_map(|key| [format!("/locks/k{key}"), format!("/locks/new{key}")]);
        let guards = join_all(paths.map(async |path| lock(&locker, &path).await)).await;
        assert_sole_holders(&world, &guards).await;
        try_join_all(guards.into_iter().map(Guard::unlock)).await.unwrap();
    }
    close_after_others(&locker).await;
    let left = world.queue("/locks").await;
    assert!(left.len() == 100 && left.iter().all(|path| path.starts_with("/locks/k")), "{left:?}");
}

#[tokio::test]
async fn a_guess_that_is_lost_or_refused_still_ends_in_a_grant() {
    let world = World::new().await;
    let (locker, proxy) = prepared(&world, Locker::builder()).await;
    for (key, lose) in [zklock_testcontainers::Proxy::drop_request, zklock_testcontainers::Proxy::swallow_reply]
        .into_iter()
        .enumerate()
    {
        let (trap, path) = (lose(&proxy, Op::Multi, Cut::Reset), format!("/keys/{key}"));
        let heal = async {
            until("the loss", async || trap.sprung()).await;
            proxy.heal();
        };
        assert_sole_holders(&world, &[tokio::join!(lock(&locker, &path), heal).0]).await;
        assert!(is_marked(&world, &path).await);
        world.queue_of(&path, 0).await;
    }
    proxy.refuse(Op::Multi, THROTTLED, 1);
    assert_sole_holders(&world, &[lock(&locker, "/keys/throttled").await]).await;
}

#[tokio::test]
async fn an_acl_that_forbids_the_mark_ends_the_guessing() {
    let world = World::new().await;
    let no_write = Acl::anyone(Permissions::READ | Permissions::CREATE | Permissions::DELETE);
    let (locker, proxy) = prepared(&world, Locker::builder().acl([no_write])).await;
    for (key, refused) in [(0, 2), (1, 1), (2, 1)] {
        proxy.clear();
        use_once(&locker, [format!("/keys/{key}")]).await;
        assert_eq!(multis(&proxy), refused);
    }
}

#[tokio::test]
async fn nodes_that_have_been_touched_stay_and_their_data_is_not_fetched() {
    let world = World::new().await;
    let (locker, proxy) = prepared(&world, Locker::builder()).await;
    let (key, is_gone) =
        (|key: usize| format!("/keys/{key}"), async |path| world.raw.check_stat(path).await == Ok(None));
    let use_keys = async |keys: std::ops::Range<usize>| {
        for first in keys.step_by(100) {
            use_once(&locker, (first..first + 100).map(key)).await;
        }
    };
    use_keys(0..8100).await;
    until("the first removals", async || is_gone("/keys/0").await).await;
    world.raw.allow("/keys/700", zookeeper_client::Permission::ALL).await;
    world.raw.allow("/keys/701", zookeeper_client::Permission::READ).await;
    world.raw.overwrite("/keys/702", b"kept").await;
    world.delete("/keys/703").await;
    let rights = zookeeper_client::Permission::READ | zookeeper_client::Permission::WRITE;
    let guarded = [zookeeper_client::Acl::new(rights, zookeeper_client::AuthId::anyone())];
    let mut lookalike = world.raw.new_multi_writer();
    lookalike.add_create("/keys/703", b"", &Persistent.with_acls(zookeeper_client::Acls::new(&guarded))).unwrap();
    lookalike.add_set_data("/keys/703", b"", None).unwrap();
    lookalike.commit().await.unwrap();

    proxy.clear();
    use_keys(8100..8900).await;
    until("later removals", async || is_gone("/keys/700").await && is_gone("/keys/799").await).await;
    for path in ["/keys/701", "/keys/702", "/keys/703"] {
        assert!(!is_gone(path).await, "{path}");
    }
    // A reply with the data of hundreds of nodes can be more than the server has memory for.
    let idle_key = |path: &str| {
        path.rsplit_once("/keys/").and_then(|(_, key)| key.parse::<usize>().ok()).filter(|key| *key < 8100)
    };
    let on_idle_nodes = proxy.requests().into_iter().filter(|sent| sent.path.as_deref().and_then(idle_key).is_some());
    let kinds = Vec::from_iter(on_idle_nodes.map(|sent| sent.op));
    assert!(kinds.contains(&Op::GetAcl) && !kinds.contains(&Op::GetData) && !kinds.contains(&Op::MultiRead));
}
