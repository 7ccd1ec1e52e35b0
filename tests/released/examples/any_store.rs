//! Runs one function under a lock in whichever stores are named.
//!
//! ```sh
//! cargo run --features etcd,postgres,redis --example any_store -- local zk://localhost:2181 \
//!     etcd://localhost:2379 redis://localhost postgres://me@localhost/db \
//!     redis://r1,redis://r2,redis://r3
//! ```

use std::process::ExitCode;
use std::sync::Arc;

use futures_util::future::try_join_all;
use zklock::fence::Gate;
use zklock::store::Store;
use zklock::{DistributedLock, Error, Hold, Locker};

const PATH: &str = "/examples/any-store";

/// Four workers each make 25 deposits. The read and the write are apart, so only the lock keeps the
/// sum right, and only the gate stops a worker that has lost the lock.
async fn deposit(lock: &dyn DistributedLock) -> Result<u32, Error> {
    let balance = Gate::new("balance", 0);
    let add_one = async |hold: Hold| {
        let before = *balance.enter(hold.token()).await?;
        tokio::task::yield_now().await;
        *balance.enter(hold.token()).await? = before + 1;
        Ok::<_, Error>(())
    };
    try_join_all((0..4).map(async |_| {
        for _ in 0..25 {
            lock.with_lock(add_one).await??;
        }
        Ok::<_, Error>(())
    }))
    .await?;
    Ok(balance.into_inner())
}

async fn open(url: &str) -> Result<Arc<dyn DistributedLock>, Box<dyn std::error::Error>> {
    let store = match url.split_once("://").unwrap_or((url, "")) {
        ("zk", servers) => return Ok(Arc::new(Locker::connect(servers).await?.mutex(PATH)?)),
        ("local", "") => Store::local(),
        ("etcd", endpoints) => Store::builder().etcd(endpoints),
        ("redis", rest) if rest.contains(",redis://") => Store::builder().redlock(url.split(',')),
        ("redis", _) => Store::builder().redis(url),
        ("postgres" | "postgresql", _) => Store::builder().postgres(url),
        _ => return Err("name a store as local, zk://.., etcd://.., redis://.. or postgres://..".into()),
    };
    Ok(Arc::new(store?.mutex(PATH)?))
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut urls: Vec<_> = std::env::args().skip(1).collect();
    if urls.is_empty() {
        urls.push("local".into());
    }
    for url in urls {
        let run = async { Ok::<_, Box<dyn std::error::Error>>(deposit(&*open(&url).await?).await?) };
        match run.await {
            // Only the scheme: the rest may hold a password.
            Ok(sum) => println!("{}: 100 deposits add up to {sum}", url.split(':').next().unwrap_or_default()),
            Err(error) => {
                eprintln!("{error}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
