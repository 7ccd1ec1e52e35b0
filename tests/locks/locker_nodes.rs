//! Which locker nodes a locker removes, and which it never does. The simulator's scenes cover its timer.

use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Acl, Dialect, Error, Locker, Permissions};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client as zk;
use zookeeper_client::CreateMode::{Persistent, PersistentSequential};

use crate::support::*;

async fn stat(world: &World<'_>, path: &str) -> Option<zk::Stat> {
    world.raw.check_stat(path).await.unwrap()
}

async fn is_marked(world: &World<'_>, path: &str) -> bool {
    stat(world, path).await.is_some_and(|stat| stat.version == 1 && stat.mzxid == stat.czxid && stat.data_length == 0)
}

/// The names under the root, without those of [`close_after_others`].
async fn left(world: &World<'_>) -> Vec<String> {
    let mut names = world.raw.list_children("/").await.unwrap();
    names.retain(|name| name != "last");
    names.sort();
    names
}

#[tokio::test]
async fn sixteen_locks_keep_their_nodes_and_cost_a_close_nothing() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    for _ in 0..2 {
        use_once(&locker, (0..8).map(|key| format!("/m/{key}"))).await;
        for key in 0..8 {
            locker.semaphore(&format!("/s/{key}"), 2).unwrap().lock().await.unwrap().unlock().await.unwrap();
        }
    }
    assert!(is_marked(&world, "/m").await && is_marked(&world, "/m/0").await && !is_marked(&world, "/").await);
    proxy.clear();
    locker.close().await;
    assert_eq!(world.raw.count_descendants_number("/").await, Ok(2 + 8 + 8 * 3));
    assert!(proxy.connections() == 0 && !ops(&proxy).contains(&Op::GetAcl), "{:?}", ops(&proxy));
}

#[tokio::test]
async fn a_close_removes_the_nodes_of_every_kind_of_lock_with_their_parents_and_tokens_go_on_growing() {
    let world = World::new().await;
    let locker = world.locker().await;
    let first = lock(&locker, "/deep/er/key").await.token();
    use_once(&locker, ["/nested", "/nested/inner", "/two/a", "/two/b"]).await;
    locker.rwlock("/rw").unwrap().read().plain().lock().await.unwrap().unlock().await.unwrap();
    locker.election("/election").unwrap().campaign().await.unwrap().unlock().await.unwrap();
    locker.multi_lock(["/multi/a", "/multi/b"]).unwrap().lock().await.unwrap().unlock().await.unwrap();
    locker.semaphore("/pools/one", 3).unwrap().permits(2).unwrap().lock().await.unwrap().unlock().await.unwrap();
    let _ = locker.mutex("/given/up").unwrap().lock_timeout(Duration::from_millis(2)).await;
    // The call that gave up may have got as far as making its parents, its locker node and its own.
    catch_up_by(&locker, 12).await;
    close_after_others(&locker).await;
    assert!(left(&world).await.is_empty(), "{:?}", left(&world).await);
    assert_eq!(world.queue("/last").await.len(), 16);
    assert!(lock(&world.locker().await, "/deep/er/key").await.token() > first);
}

#[tokio::test]
async fn locks_that_are_held_at_the_close_or_when_the_locker_is_dropped_go_too() {
    let world = World::new().await;
    let (closed, dropped) = (world.locker().await, world.locker().await);
    let _guards = join_all((0..40).map(async |key| lock(&closed, &format!("/closed/{key}")).await)).await;
    closed.close().await;
    assert_eq!(world.queue("/closed").await.len(), 16);
    use_once(&dropped, (0..40).map(|key| format!("/dropped/{key}"))).await;
    drop(dropped);
    world.queue_of("/dropped", 16).await;
}

#[tokio::test]
async fn a_key_that_several_lockers_have_used_goes_with_any_of_them_unless_it_is_held() {
    let world = World::new().await;
    let (maker, user, holder) = (world.locker().await, world.locker().await, world.locker().await);
    for locker in [&maker, &user, &maker] {
        use_once(locker, ["/idle", "/held", "/parent/lock"]).await;
        locker.semaphore("/pool", 1).unwrap().lock().await.unwrap().unlock().await.unwrap();
    }
    let guard = lock(&holder, "/held").await;
    maker.close().await;
    close_after_others(&user).await;
    assert_eq!((left(&world).await, guard.check()), (vec!["held".into()], Ok(())));
    guard.unlock().await.unwrap();
    close_after_others(&holder).await;
    assert!(left(&world).await.is_empty());
}

#[tokio::test]
async fn a_node_stays_if_it_is_someone_elses_or_has_data_children_or_an_acl_of_its_own() {
    let world = World::new().await;
    let locker = world.locker().await;
    world.create("/theirs", b"", Persistent).await;
    locker.create("/dir/file", "").await.unwrap();
    locker.delete("/dir/file").await.unwrap();
    use_once(&locker, ["/acl", "/child", "/data", "/dir/lock", "/emptied", "/gone", "/parent/lock", "/theirs"]).await;
    let rights = zk::Permission::READ | zk::Permission::CREATE | zk::Permission::DELETE;
    world.raw.allow("/acl", rights).await;
    locker.create("/child/file", "").await.unwrap();
    for (path, data) in [("/data", "kept"), ("/parent", "kept"), ("/emptied", "")] {
        locker.set(path, data).await.unwrap();
    }
    close_after_others(&locker).await;
    assert_eq!(left(&world).await, ["acl", "child", "data", "dir", "emptied", "parent", "theirs"]);
    assert_eq!((stat(&world, "/dir/lock").await, stat(&world, "/parent/lock").await), (None, None));
    assert_eq!(world.raw.get_data("/parent").await.unwrap().0, b"kept");
}

/// Runs `change` after the server has answered the read of `path` that `work` makes, and before `work` hears of it.
pub(crate) async fn after_the_read_of<T>(
    world: &World<'_>,
    (op, path): (Op, &str),
    proxy: &Proxy,
    work: impl Future<Output = T>,
    change: impl Future<Output = ()>,
) -> T {
    proxy.delay(Duration::from_secs(2));
    proxy.clear();
    let interfere = async {
        let is_read = |sent: &zklock_testcontainers::Request| {
            sent.op == op && sent.path.as_ref().is_some_and(|sent| sent.ends_with(path))
        };
        let sent = async || proxy.requests_with_xids().into_iter().find(|(_, sent)| is_read(sent));
        let (xid, _) = until_some("the read", sent).await;
        proxy.hold_replies();
        until_connection(world.server.addr(), &proxy.sessions(), |figure| figure("lcxid") >= xid.into()).await;
        change.await;
        proxy.delay(Duration::ZERO);
        proxy.clear();
        proxy.release_replies();
    };
    tokio::join!(work, interfere).0
}

#[tokio::test]
async fn a_node_that_is_made_anew_written_or_taken_after_it_was_read_stays() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().session_timeout(QUIET).connect_timeout(DEADLINE)).await;
    use_once(&locker, ["/anew", "/gone", "/taken", "/written"]).await;
    use_once(&locker, (0..16).map(|key| format!("/last/{key}"))).await;
    let (rival, mut guard) = (world.locker().await, None);
    let change = async {
        world.delete("/anew").await;
        world.create("/anew", b"new", Persistent).await;
        rival.set("/written", "kept").await.unwrap();
        guard = Some(lock(&rival, "/taken").await);
    };
    after_the_read_of(&world, (Op::GetAcl, "/written"), &proxy, locker.close(), change).await;
    let deletes = ops(&proxy).into_iter().filter(|op| *op == Op::Multi).count();
    assert_eq!((left(&world).await, deletes), (["anew", "taken", "written"].map(String::from).into(), 1 + 4));
    assert_eq!((rival.read("/anew").await.unwrap().0, guard.unwrap().check()), (b"new".into(), Ok(())));
}

#[tokio::test]
async fn a_delete_whose_reply_is_lost_is_not_repeated_and_the_parent_still_goes() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().session_timeout(QUIET).connect_timeout(DEADLINE)).await;
    use_once(&locker, ["/a/lock", "/b/lock"]).await;
    use_once(&locker, (0..16).map(|key| format!("/last/{key}"))).await;
    let trap = proxy.swallow_reply(Op::Multi, Cut::Reset);
    let remake = async {
        until("the trap", async || trap.sprung()).await;
        world.create("/b/lock", b"", Persistent).await;
        world.raw.overwrite("/b/lock", b"at version 1").await;
        proxy.heal();
    };
    tokio::join!(locker.close(), remake);
    assert_eq!((left(&world).await, stat(&world, "/b/lock").await.is_some()), (vec!["b".into()], true));
}

#[tokio::test]
async fn a_close_frees_the_locks_before_it_removes_anything_and_keeps_its_time_limit() {
    let world = World::new().await;
    let builder = Locker::builder().session_timeout(QUIET).connect_timeout(SHORT);
    let (locker, proxy) = world.proxied_with(builder).await;
    use_once(&locker, (0..40).map(|key| format!("/keys/{key}"))).await;
    let _guard = lock(&locker, "/held").await;
    let trap = proxy.drop_request(Op::GetAcl, Cut::Silence);
    soon(locker.close()).await;
    assert!(trap.sprung() && world.queue("/held").await.is_empty());
    assert_eq!(world.queue("/keys").await.len(), 40);
}

#[tokio::test]
async fn no_sequential_queue_starts_again_beside_a_lock_or_under_its_node() {
    let world = World::new().await;
    let (locker, producer) = (world.locker().await, world.locker().await);
    let queues = ["/beside", "/ours", "/presence", "/seen", "/waiting", "/pool"];
    let take_a_permit = async || locker.semaphore("/pool", 1).unwrap().lock().await.unwrap().unlock().await.unwrap();
    take_a_permit().await;
    use_once(&locker, ["/beside/lock", "/ours", "/presence", "/seen", "/waiting"]).await;
    let item = async |queue: &str| world.create(&format!("{queue}/item-"), b"", PersistentSequential).await;
    let presence = producer.presence_sequential("/presence/item-", "").await.unwrap();
    let firsts = [
        item("/beside").await,
        producer.create_sequential("/ours/item-", "").await.unwrap(),
        presence.path(),
        item("/seen").await,
        item("/waiting").await,
        item("/pool").await,
    ];
    use_once(&locker, ["/seen"]).await;
    take_a_permit().await;
    presence.remove().await.unwrap();
    for first in [&firsts[0], &firsts[1], &firsts[3], &firsts[5]] {
        world.delete(first).await;
    }
    close_after_others(&locker).await;
    world.delete(&firsts[4]).await;
    assert_eq!(stat(&world, "/beside/lock").await, None);
    assert_eq!(
        producer.find_unused("/", drop).await.unwrap().paths().filter(|path| !path.starts_with("/last")).count(),
        0
    );
    for (queue, first) in queues.into_iter().zip(firsts) {
        assert!(item(queue).await > first, "{queue}");
    }
}

#[tokio::test]
async fn some_settings_make_nodes_that_stay() {
    let no_write = Acl::anyone(Permissions::READ | Permissions::CREATE | Permissions::DELETE);
    let settings = [Locker::builder().keep_locker_nodes(true), Locker::builder().dialect(Dialect::Kazoo)];
    for builder in settings.into_iter().chain([Locker::builder().acl([no_write])]) {
        let world = World::new().await;
        let locker = world.locker_with(builder).await;
        use_once(&locker, ["/a/b"]).await;
        close_after_others(&locker).await;
        assert_eq!(stat(&world, "/a/b").await.map(|stat| stat.version), Some(0));
        assert_eq!(world.locker().await.find_unused("/", drop).await.unwrap().paths().len(), 0);
    }
}

#[tokio::test]
async fn a_refused_delete_is_not_repeated_and_fails_no_call() {
    let world = World::new().await;
    let no_delete = zk::Permission::READ | zk::Permission::CREATE;
    world.create("/keys", b"", Persistent).await;
    world.raw.allow("/keys", no_delete).await;
    let (locker, proxy) = world.proxied_with(Locker::builder().session_timeout(QUIET).connect_timeout(QUIET)).await;
    use_once(&locker, (0..20).map(|key| format!("/keys/{key}"))).await;
    proxy.clear();
    soon(locker.close()).await;
    assert_eq!(ops(&proxy).into_iter().filter(|op| *op == Op::Multi).count(), 1 + 4);
    assert_err!(locker.exists("/keys").await, Error::Closed);
    assert_eq!(world.queue("/keys").await.len(), 20);
}

#[tokio::test]
async fn a_keys_parent_goes_although_another_locker_has_a_lock_under_it_but_a_fixed_lock_beside_ours_stays() {
    let world = World::new().await;
    let (payer, shipper) = (world.locker().await, world.locker().await);
    use_once(&payer, (0..50).map(|order| format!("/app/orders/{order}/pay")).chain(["/app/fixed/a".into()])).await;
    use_once(&shipper, (0..50).map(|order| format!("/app/orders/{order}/ship")).chain(["/app/fixed/b".into()])).await;
    let guard = lock(&shipper, "/app/orders/7/ship").await;
    close_after_others(&payer).await;
    assert_eq!(world.queue("/app/orders").await, ["/app/orders/7"]);
    assert_eq!((world.queue("/app/fixed").await, guard.check()), (vec!["/app/fixed/b".into()], Ok(())));
}

#[tokio::test]
async fn a_close_between_two_sessions_removes_nodes_too() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    use_once(&locker, (0..40).map(|key| format!("/keys/{key}"))).await;
    while_cut_off(&locker, &proxy, true, async {}).await;
    locker.close().await;
    assert_eq!(world.queue("/keys").await.len(), 16);
}

#[tokio::test]
async fn a_locker_that_keeps_its_nodes_also_keeps_those_that_another_has_made() {
    let world = World::new().await;
    let (maker, keeper) = (world.locker().await, world.locker_with(Locker::builder().keep_locker_nodes(true)).await);
    use_once(&maker, ["/kept", "/other"]).await;
    use_once(&keeper, ["/kept"]).await;
    keeper.close().await;
    close_after_others(&maker).await;
    assert_eq!(left(&world).await, ["kept"]);
}
