//! One broker: it registers, serves its share of a topic's partitions, and stands for controller. As controller it
//! publishes who serves which partition. It has one session, and nothing polls.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::signal::unix::{SignalKind, signal};
use zklock::{Error, Hold, Locker, Participant, Shards};

pub(crate) const PARTITIONS: u32 = 6;
/// Its data is the controller's epoch, and then each partition's broker, or `-`.
pub(crate) const ROUTES: &str = "/routes";

/// Returns after `SIGTERM`, once its partitions have gone to the others.
pub(crate) async fn run(servers: &str, id: i32) -> Result<(), Box<dyn std::error::Error>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let locker = Locker::builder().session_timeout(Duration::from_secs(4)).connect(servers).await?;
    let (broker, candidate) = (locker.cluster("/")?.broker(id, "")?, locker.controller(id)?);
    let partitions = locker.shards("/topics/orders", PARTITIONS)?.with_data(id.to_string())?;
    // After a loss, each of these drops its bodies, comes back, and runs them anew.
    tokio::select! {
        outcome = partitions.serve_until(terminate.recv(), |partition, hold| serve(id, partition, hold)) => outcome?,
        Err(error) = broker.serve(|_| std::future::pending::<()>()) => return Err(error.into()),
        failure = candidate.lead(|term, epoch| control(&locker, &partitions, term, epoch)) => match failure?? {},
    }
    locker.close().await;
    Ok(())
}

async fn serve(id: i32, partition: u32, hold: Hold) {
    println!("  broker {id} serves partition {partition} with token {}", hold.token());
    hold.revoked().await;
    // A real broker would flush here, with that token.
}

async fn control(locker: &Locker, partitions: &Shards, term: Hold, epoch: i32) -> Result<Infallible, Error> {
    let mut changes = partitions.observe_owners();
    loop {
        let name = |owner: Option<Participant>| owner.map_or("-".into(), |owner| owner.identity);
        let owners = Vec::from_iter(changes.try_next().await?.ok_or(Error::Closed)?.into_iter().map(name));
        loop {
            match publish(locker, &term, format!("{epoch} {}", owners.join(" "))).await {
                // The write may have landed or not, so it is made again. Returning would resign for good.
                Err(Error::UnknownOutcome { .. } | Error::Unreachable { .. } | Error::BadVersion { .. }) => {}
                // If the term is over, `lead` discards this error and stands again.
                outcome => break outcome?,
            }
        }
    }
}

/// The fence keeps a former controller's write out, and the version one of our own whose reply was lost.
async fn publish(locker: &Locker, term: &Hold, routes: String) -> Result<(), Error> {
    let (_, stat) = locker.read(ROUTES).await?;
    locker.transaction(term).check_version(ROUTES, stat.version).set_data(ROUTES, routes).commit().await
}
