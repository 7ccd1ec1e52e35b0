//! The textbook lock on the bare client, with a mistake that real libraries have shipped.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use zookeeper_client as zk;

use crate::client::Orders;
use crate::history::{Lock, Report, Tenure, now, observe};
use crate::process::{idle, report, running};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mistake {
    /// It takes the lock to be held until the client says that the session has expired.
    TrustsSessionState,
    /// It leaves its node in the queue when a wait is cancelled.
    SkipsCleanUp,
}

pub(crate) async fn run(orders: &Orders, mistake: Mistake) {
    let connector = || zk::Client::connector().with_session_timeout(orders.session_timeout);
    loop {
        let Ok(client) = connector().connect(&orders.servers).await else { continue };
        while !client.state().is_terminated() {
            if !running() {
                idle().await;
            }
            if cycle(&client, orders, mistake).await.is_err() {
                // Closing the session takes the node with it.
                break;
            }
        }
    }
}

async fn cycle(client: &zk::Client, orders: &Orders, mistake: Mistake) -> Result<(), zk::Error> {
    let (path, acls) = (Lock::Mutex.path(), zk::Acls::anyone_all());
    client.mkdir(&path, &zk::CreateMode::Persistent.with_acls(acls)).await?;
    let options = zk::CreateMode::EphemeralSequential.with_acls(acls);
    let (stat, number) = client.create(&format!("{path}/n"), &[], &options).await?;
    let name = format!("n{number}");
    let turn = async {
        while let Some(lower) = client.list_children(&path).await?.into_iter().filter(|other| *other < name).max() {
            if let (Some(_), watcher) = client.check_and_watch_stat(&format!("{path}/{lower}")).await? {
                watcher.changed().await;
            }
        }
        Ok::<_, zk::Error>(())
    };
    let patience = if mistake == Mistake::SkipsCleanUp { Duration::from_millis(100) } else { Duration::MAX };
    let Ok(turn) = timeout(patience, turn).await else {
        report(Report::GaveUp);
        return Ok(());
    };
    turn?;
    let (token, place) = (stat.czxid, number.into_i64());
    let mut tenure = Tenure { client: orders.client, token, place, granted: now(), ..Tenure::default() };
    let work = async {
        sleep(Duration::from_millis(200)).await;
        while client.sync("/").await.is_err() && !client.state().is_terminated() {}
    };
    observe(&mut tenure, || (!client.state().is_terminated()).then_some(Duration::ZERO), work).await;
    report(Report::Held(Tenure { released: now(), ..tenure }));
    client.delete(&format!("{path}/{name}"), None).await
}
