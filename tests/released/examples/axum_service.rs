//! An HTTP service with one lock per account, and a graceful shutdown.
//!
//! `cargo run --example axum_service -- 127.0.0.1:2181` serves on loopback until Ctrl-C. With no
//! argument, it starts a ZooKeeper, sends itself concurrent deposits and checks that none is lost.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklock::{Error, Locker};
use zklock_testcontainers::ZooKeeper;

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

struct Bank {
    locker: Locker,
    /// Stands in for a database that all instances share.
    balances: Mutex<HashMap<u32, u64>>,
}

impl Bank {
    async fn deposit(&self, account: u32) -> Result<u64, Error> {
        let lock = self.locker.mutex(&format!("/accounts/{account}"))?;
        // The body is dropped at an await if the lock is lost or the client hangs up.
        lock.with_lock_timeout(Duration::from_secs(10), |_hold| async move {
            let balance = self.balances.lock().unwrap().get(&account).unwrap_or(&0) + 1;
            tokio::time::sleep(Duration::from_millis(20)).await;
            // Send `_hold.token()` with a real write, so that the database can refuse a late one.
            self.balances.lock().unwrap().insert(account, balance);
            balance
        })
        .await
    }
}

// The id is a number because it goes into a lock's path, where text could bring a `/`.
async fn deposit(State(bank): State<Arc<Bank>>, Path(account): Path<u32>) -> (StatusCode, String) {
    match bank.deposit(account).await {
        Ok(balance) => (StatusCode::OK, format!("{balance}\n")),
        Err(Error::Busy { .. }) => (StatusCode::CONFLICT, "the account is busy\n".into()),
        Err(error) => {
            eprintln!("account {account}: {error}");
            (StatusCode::SERVICE_UNAVAILABLE, "the deposit was not confirmed\n".into())
        }
    }
}

async fn serve(servers: &str, listener: TcpListener, stop: impl Future + Send + 'static) -> Result<()> {
    // Without container parents, each account would leave a node behind.
    let locker = Locker::builder().container_parents(true).connect(servers).await?;
    let bank = Arc::new(Bank { locker: locker.clone(), balances: Mutex::default() });
    let app = Router::new().route("/accounts/{account}/deposit", post(deposit)).with_state(bank);

    println!("serving POST http://{}/accounts/1/deposit", listener.local_addr()?);
    let served = axum::serve(listener, app).with_graceful_shutdown(async { _ = stop.await }).await;
    // Close only after the requests have drained: it ends the holds of any that still run.
    locker.close().await;
    Ok(served?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    match std::env::args().nth(1) {
        Some(servers) => serve(&servers, listener, tokio::signal::ctrl_c()).await,
        None => demo(listener).await,
    }
}

async fn demo(listener: TcpListener) -> Result<()> {
    let zk = ZooKeeper::start()?;
    let (servers, addr) = (zk.connect_string(), listener.local_addr()?);
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let clients = async {
        let mut balances = try_join_all((0..10).map(|i| request(addr, i % 2))).await?;
        _ = stop.send(());
        balances.sort();
        assert_eq!(balances, [1, 1, 2, 2, 3, 3, 4, 4, 5, 5], "two deposits overlapped");
        Ok(())
    };
    tokio::try_join!(serve(&servers, listener, stopped), clients)?;
    assert_eq!(zk.counts()?.ephemerals, 0, "a lock outlived the service");
    println!("10 concurrent deposits to 2 accounts: none lost, no lock left");
    Ok(())
}

/// Makes one deposit over HTTP, and returns the new balance.
async fn request(addr: SocketAddr, account: u32) -> Result<u64> {
    let mut stream = TcpStream::connect(addr).await?;
    stream.write_all(format!("POST /accounts/{account}/deposit HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    let balance = reply.lines().last().and_then(|body| body.parse().ok());
    Ok(balance.ok_or(reply)?)
}
