//! What contenders carry for others to read.

use zklock::{Dialect, Error, Locker, LossReason, Owner};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

const BINARY: &[u8] = b"10.0.0.7\xff\0";

#[tokio::test]
async fn every_recipe_carries_its_data_and_the_plain_handle_keeps_the_identity() -> Result<(), Error> {
    let world = World::new().await;
    let (locker, owner) = (world.locker_with(Locker::builder().identity("me")).await, Owner::new());
    let plain = locker.mutex("/plain")?;
    let _ = plain.with_data("unused")?;
    let _guards = [
        plain.lock().await?,
        locker.mutex("/mutex")?.with_data(BINARY)?.lock().await?,
        locker.reentrant_mutex("/reentrant")?.with_data(BINARY)?.lock(&owner).await?,
        locker.rwlock("/rw")?.with_data(BINARY)?.write().lock(&owner).await?,
        locker.rwlock("/rw")?.with_data(BINARY)?.read().lock(&owner).await?,
        locker.semaphore("/semaphore", 3)?.with_data(BINARY)?.permits(2)?.lock().await?,
        locker.multi_lock(["/m1", "/m2"])?.with_data(BINARY)?.lock().await?,
        locker.reentrant_multi_lock(["/m3"])?.with_data(BINARY)?.lock(&owner).await?,
        locker.election("/election")?.with_data(BINARY)?.selector_mode().campaign().await?,
        locker.controller(1)?.with_data(BINARY)?.campaign().await?.into(),
    ];
    let data = async |path| Vec::from_iter(locker.participants(path).await.unwrap().into_iter().map(|one| one.data));
    assert_eq!(data("/plain").await, [b"me"]);
    for path in ["/mutex", "/reentrant", "/m1", "/m2", "/m3", "/election", "/controller"] {
        assert_eq!(data(path).await, [BINARY], "{path}");
    }
    assert_eq!(data("/rw").await, [BINARY; 2]);
    assert_eq!(data("/semaphore").await, [BINARY; 2]);
    assert_eq!(locker.cluster("/")?.leader().await?.unwrap().broker_id, 1);
    Ok(())
}

#[tokio::test]
async fn data_that_would_confuse_another_client_is_refused() {
    let world = World::new().await;
    let mutex = world.locker().await.mutex("/a").unwrap();
    mutex.with_data(vec![0; 65_536]).unwrap().try_lock().await.unwrap().unlock().await.unwrap();
    assert_err!(mutex.with_data(vec![0; 65_537]), Error::InvalidInput { .. });
    for revoked in ["__REVOKE__", "__REVOKE__:", "__REVOKE__:x"] {
        assert_err!(mutex.with_data(revoked), Error::InvalidInput { .. });
        assert_err!(Locker::builder().identity(revoked).connect_lazy("127.0.0.1:1"), Error::InvalidInput { .. });
    }
    assert!(mutex.with_data("__REVOKE__x").is_ok());
    let kazoo = world.locker_with(Locker::builder().dialect(Dialect::Kazoo)).await;
    assert_err!(kazoo.mutex("/a").unwrap().with_data(BINARY), Error::InvalidInput { .. });
    assert!(!format!("{:?}", mutex.with_data("hunter2")).contains("hunter2"));
}

#[tokio::test]
async fn an_observer_sees_a_leaders_address_come_change_and_go() {
    let world = World::new().await;
    let election = world.locker().await.election("/leader").unwrap();
    let mut leaders = election.observe();
    assert_eq!(next(&mut leaders).await, None);
    let term = election.with_data("a:80").unwrap().campaign().await.unwrap();
    assert_eq!(next(&mut leaders).await.unwrap().data, b"a:80");
    world.raw.overwrite(term.node_path(), b"b:80").await;
    assert_eq!(next(&mut leaders).await.unwrap().data, b"b:80");
    drop(term);
    assert_eq!(next(&mut leaders).await, None);
}

#[tokio::test]
async fn a_broker_updates_its_registration_and_keeps_it_unless_someone_else_writes() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let broker = locker.cluster("/").unwrap().broker(1, "0").unwrap();
    let mut brokers = world.locker().await.cluster("/").unwrap().observe_brokers();
    let registration = broker.register().await.unwrap();
    for edition in 1..20 {
        broker.set(&registration, edition.to_string()).await.unwrap();
    }
    proxy.swallow_reply(Op::Multi, Cut::Reset);
    assert_err!(broker.set(&registration, "in doubt").await, Error::UnknownOutcome { .. });
    proxy.heal();
    broker.set(&registration, "last").await.unwrap();
    let seen = next_where(&mut brokers, |brokers| brokers.first().is_some_and(|broker| broker.data == b"last")).await;
    assert_eq!(seen[0].token, registration.token());
    world.until_watched("/brokers/ids/1").await;
    registration.check().unwrap();
    assert_err!(broker.set(&*lock(&locker, "/other").await, "").await, Error::InvalidInput { .. });

    world.raw.overwrite("/brokers/ids/1", b"foreign").await;
    assert_eq!(soon(registration.lost()).await, LossReason::Superseded);
    drop(registration);
    let _again = soon(broker.register()).await.unwrap();
    assert_eq!(locker.read("/brokers/ids/1").await.unwrap().0, b"last");
}
