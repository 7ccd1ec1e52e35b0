//! What is particular to PostgreSQL.

use std::time::Duration;

use futures_util::future::join_all;
use tokio_postgres::error::SqlState;
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::conformance::{insists_on_tls, refusal};
use crate::daemon::{Daemon, Port};
use crate::load::until_renewed;
use crate::site::{Kind, Site, postgres_url};
use crate::support::relay::Relay;
use crate::support::sources::{in_full, source};
use crate::support::{QUIET, assert_queued, granted, soon, until};

conformance!(Postgres);

pub(crate) async fn raw(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// The URL of a new database.
pub(crate) async fn database(name: &str) -> String {
    let addr = Site::new(Kind::Postgres).await.addrs[0];
    raw(&postgres_url(addr, "postgres")).await.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    postgres_url(addr, name)
}

fn mutex(url: &str) -> zklock::store::Mutex {
    Store::builder().ttl(QUIET).postgres(url).unwrap().mutex("job").unwrap()
}

const ADVISORY: &str = "FROM pg_locks JOIN pg_database ON oid = database
    WHERE locktype = 'advisory' AND datname = current_database()";

#[tokio::test]
async fn a_terminated_session_is_a_loss_at_once() {
    let url = database("terminated").await;
    let guard = mutex(&url).lock().await.unwrap();
    raw(&url).await.batch_execute(&format!("SELECT pg_terminate_backend(pid) {ADVISORY}")).await.unwrap();
    assert_eq!(soon(guard.lost()).await, LossReason::SessionExpired);
    // Its mark gives the holder time to stop, and goes with its guard.
    assert_err!(mutex(&url).try_lock().await, Error::Busy { .. });
    let token = guard.token();
    drop(guard);
    assert!(soon(mutex(&url).lock()).await.unwrap().token() > token);
}

#[tokio::test]
async fn many_waiters_share_one_connection_and_leave_none_waiting() {
    let url = database("crowded").await;
    let (raw, theirs) = (raw(&url).await, mutex(&url));
    let sessions = async || raw.query(&format!("SELECT {ADVISORY}"), &[]).await.unwrap().len();
    let guard = mutex(&url).lock().await.unwrap();
    let wait = || {
        let mutex = theirs.clone();
        tokio::spawn(async move { mutex.lock().await })
    };
    let quitter = wait();
    until("a waiting session", async || sessions().await == 2).await;
    quitter.abort();
    until("it to go", async || sessions().await == 1).await;

    // More than the server has connections.
    let waiters: Vec<_> = (0..150).map(|_| wait()).collect();
    assert_queued(&theirs, &waiters[149]).await;
    until("one waiting session", async || sessions().await == 2).await;
    drop(guard);
    for waiter in waiters {
        granted(waiter).await.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn clients_that_start_together_make_one_table_whatever_the_defaults() {
    let url = database("fresh").await;
    let defaults = "ALTER DATABASE fresh SET default_transaction_isolation = serializable;
        ALTER DATABASE fresh SET search_path = elsewhere";
    raw(&url).await.batch_execute(defaults).await.unwrap();
    let stores = [(); 3].map(|()| Store::builder().postgres(&url).unwrap());
    let token = async |n: usize| stores[n % 3].mutex(&n.to_string()).unwrap().lock().await.unwrap().token().get();
    let tokens = soon(join_all((0..6).map(token))).await;
    let rows = raw(&url).await.query("SELECT token FROM public.zklock_tokens ORDER BY path", &[]).await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.get::<_, i64>(0))), tokens);
}

#[tokio::test]
async fn a_wrong_password_or_address_is_named() {
    let addr = Site::new(Kind::Postgres).await.addrs[0];
    let connect = |url: String| refusal(Store::builder().postgres(&url));
    let wrong = connect(format!("postgres://postgres:hunter2@{addr}")).await;
    assert_err!(wrong, Error::AuthFailed { .. });
    assert_eq!(source::<tokio_postgres::Error>(&wrong).code(), Some(&SqlState::INVALID_PASSWORD));
    assert_err!(connect(format!("postgres://postgres@{addr}")).await, Error::AuthFailed { .. });
    assert_err!(connect(postgres_url(addr, "nowhere")).await, Error::Other { cause, .. } if cause.contains("nowhere"));
    let words = format!("host=127.0.0.1 port={}", addr.port());
    let store = Store::builder().credentials("postgres", "secret").postgres(&words).unwrap();
    store.mutex("by words").unwrap().try_lock().await.unwrap().unlock().await.unwrap();

    let misread = format!("postgres://{addr}?user=me@corp&password=hunter2");
    for bad in [
        "".into(),
        format!("{words} password=my hunter2=x"),
        format!("postgres://me:a@hunter2@{addr}"),
        misread,
        format!("postgres://me:p@hunter2/x@{addr}/db"),
        format!("postgres://{addr}/db&password=hunter2"),
    ] {
        assert_err!(Store::builder().postgres(&bad), error @ Error::InvalidInput { .. } if !in_full(error).contains("hunter2"));
    }
    let closed = Port::reserve();
    let url = format!("postgres://me:hunter2@{}", closed.addr);
    let store = Store::builder().connect_timeout(Duration::from_secs(1)).postgres(&url);
    let outcome = refusal(store).await;
    assert_err!(outcome, Error::Unreachable { cause: Some(cause), .. } if cause.contains("refused"));
    source::<tokio_postgres::Error>(&outcome);
}

#[tokio::test]
async fn a_thousand_locks_take_a_few_connections_and_are_released_one_by_one() {
    let url = database("thousand").await;
    let (store, raw) = (Store::builder().postgres(&url).unwrap(), raw(&url).await);
    let mut guards =
        soon(join_all((0..1000).map(async |n| store.mutex(&n.to_string()).unwrap().lock().await.unwrap()))).await;
    let count = async |rows: &str| raw.query(&format!("SELECT {rows}"), &[]).await.unwrap().len();
    assert_eq!(count(ADVISORY).await, 1000);
    assert!(count("FROM pg_stat_activity WHERE datname = 'thousand' AND application_name = 'zklock'").await <= 8);

    let rival = Store::builder().postgres(&url).unwrap();
    assert_err!(rival.mutex("999").unwrap().try_lock().await, Error::Busy { .. });
    let (theirs, last) = (rival.mutex("theirs").unwrap().lock().await.unwrap(), guards.pop().unwrap());
    let token = last.token();
    last.unlock().await.unwrap();
    assert!(rival.mutex("999").unwrap().try_lock().await.unwrap().token() > token);
    // Neither a wait nor a cancelled one may cost the others their connection.
    assert_err!(store.mutex("theirs").unwrap().lock_timeout(Duration::from_secs(1)).await, Error::Busy { .. });
    drop(theirs);
    until_renewed(&guards[500]).await;
    assert!(guards.iter().all(|guard| guard.check().is_ok()));
    store.close().await;
    until("no lock", async || count(ADVISORY).await == 0).await;
}

#[tokio::test]
async fn a_frozen_first_host_is_passed_over() {
    let site = Site::new(Kind::Postgres).await;
    let frozen = Relay::to(&site.addrs);
    frozen.silence();
    let url = format!("postgres://postgres:secret@{},{}/postgres", frozen.addrs[0], site.addrs[0]);
    Store::builder()
        .ttl(QUIET)
        .postgres(&url)
        .unwrap()
        .mutex(&site.path)
        .unwrap()
        .try_lock()
        .await
        .unwrap()
        .unlock()
        .await
        .unwrap();
    assert!(frozen.connections() > 0);
}

#[tokio::test]
async fn a_commit_that_waits_for_a_standby_is_an_error_and_leaves_no_lock() {
    let server = Daemon::postgres();
    let url = postgres_url(server.addr, "postgres");
    let store = Store::builder().connect_timeout(Duration::from_secs(4)).postgres(&url).unwrap();
    // So many that the next ones go by the shared connections.
    let mut held = Vec::new();
    for n in 0..4 {
        until("the server", async || {
            store.mutex(&n.to_string()).unwrap().try_lock().await.map(|guard| held.push(guard)).is_ok()
        })
        .await;
    }
    let raw = raw(&url).await;
    raw.batch_execute("ALTER SYSTEM SET synchronous_standby_names = absent").await.unwrap();
    raw.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    let fresh = Store::builder().connect_timeout(Duration::from_secs(4)).postgres(&url).unwrap();
    for store in [&fresh, &store] {
        until("a refusal", async || {
            store
                .mutex("stuck")
                .unwrap()
                .try_lock()
                .await
                .inspect_err(|error| {
                    assert!(
                        matches!(error, Error::Unreachable { cause: Some(cause), .. } if cause.contains("standby")),
                        "{error}"
                    );
                })
                .is_err()
        })
        .await;
        until("its lock to go", async || raw.query(&format!("SELECT {ADVISORY}"), &[]).await.unwrap().len() == 4).await;
    }
    for guard in held {
        guard.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn a_pooler_works_in_session_mode_and_is_refused_by_name_in_transaction_mode() {
    let site = Site::new(Kind::Postgres).await;
    let [session, transaction] = ["session", "transaction"].map(|mode| Daemon::pgbouncer(site.addrs[0], mode));
    let pooled = site.store_at(&[session.addr], Store::builder()).mutex(&site.path).unwrap();
    let guard = soon(pooled.lock()).await.unwrap();
    assert_err!(site.client(QUIET).await.mutex.try_lock().await, Error::Busy { .. });
    guard.unlock().await.unwrap();
    for _ in 0..3 {
        let store = site.store_at(&[transaction.addr], Store::builder());
        assert_err!(refusal(Ok(store)).await, Error::Other { cause, .. } if cause.contains("PgBouncer"));
    }
}

#[tokio::test]
async fn tls_is_checked_both_ways_and_never_dropped() {
    let options = "-c ssl=on -c ssl_cert_file=server.pem -c ssl_ca_file=ca.pem";
    let access = "hostssl template1 all all password\nhostssl all all all password clientcert=verify-ca";
    let (server, plain) = (Daemon::postgres_with(access, options), Site::new(Kind::Postgres).await.addrs[0]);
    let at = |addr| {
        move |builder: zklock::store::Builder| builder.postgres(&postgres_url(addr, "postgres?sslmode=verify-full"))
    };
    insists_on_tls(at(server.addr), at(plain)).await;

    // As in `psql`, these two encrypt without checking the server.
    let connect = |addr, database| Store::builder().postgres(&postgres_url(addr, database));
    for database in ["template1?sslmode=require", "template1?sslmode=prefer"] {
        connect(server.addr, database).unwrap().mutex("job").unwrap().lock().await.unwrap().unlock().await.unwrap();
    }
    assert_err!(refusal(connect(server.addr, "template1?sslmode=disable")).await, Error::AuthFailed { .. });
    assert_err!(refusal(connect(plain, "postgres?sslmode=require")).await, Error::AuthFailed { .. });
}
