//! What is particular to PostgreSQL.

use std::time::Duration;

use futures_util::future::join_all;
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::conformance::refusal;
use crate::daemon::Port;
use crate::site::{Kind, Site, postgres_url};
use crate::support::{QUIET, granted, soon, until};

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
    assert!(soon(mutex(&url).lock()).await.unwrap().token() > guard.token());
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
    crate::support::settle().await;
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
    let store = Store::builder().postgres(&url).unwrap();
    let token = async |n: u32| store.mutex(&n.to_string()).unwrap().lock().await.unwrap().token().get();
    assert_eq!(soon(join_all((0..6).map(token))).await, [1; 6]);
}

#[tokio::test]
async fn a_wrong_password_or_address_is_named() {
    let addr = Site::new(Kind::Postgres).await.addrs[0];
    let connect = |url: String| refusal(Store::builder().postgres(&url));
    assert_err!(connect(format!("postgres://postgres:hunter2@{addr}")).await, Error::AuthFailed { .. });
    assert_err!(connect(format!("postgres://postgres@{addr}")).await, Error::AuthFailed { .. });
    assert_err!(connect(postgres_url(addr, "nowhere")).await, Error::Other { cause, .. } if cause.contains("nowhere"));
    let words = format!("host=127.0.0.1 port={}", addr.port());
    let store = Store::builder().credentials("postgres", "secret").postgres(&words).unwrap();
    store.mutex("by words").unwrap().try_lock().await.unwrap().unlock().await.unwrap();

    let tls = postgres_url(addr, "postgres?sslmode=require");
    for bad in ["".into(), format!("{words} password=my hunter2=x"), format!("postgres://me:a@hunter2@{addr}"), tls] {
        assert_err!(Store::builder().postgres(&bad), Error::InvalidInput { cause, .. } if !cause.contains("hunter2"));
    }
    let closed = Port::reserve();
    let url = format!("postgres://me:hunter2@{}", closed.addr);
    let store = Store::builder().connect_timeout(Duration::from_secs(1)).postgres(&url);
    assert_err!(refusal(store).await, Error::Unreachable { servers, .. } if servers.contains("refused"));
}
