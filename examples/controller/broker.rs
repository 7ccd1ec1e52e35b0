//! One broker: it registers, stands for controller, and as controller assigns the partitions.

use std::thread;
use std::time::Duration;

use zklock::blocking::{Cluster, Locker};
use zklock::{Error, Hold};

const PARTITIONS: usize = 6;
pub(crate) const ASSIGNMENT: &str = "/assignment";

pub(crate) fn run(servers: &str, id: i32) -> Result<(), Error> {
    let locker = zklock::Locker::builder().session_timeout(Duration::from_secs(4)).connect_blocking(servers)?;
    let cluster = locker.cluster("/")?;

    // A real broker serves its partitions here. After a loss it is registered again.
    let broker = cluster.broker(id, format!("pid {}", std::process::id()))?;
    thread::spawn(move || broker.serve(|hold| hold.lost_blocking(Duration::MAX)));

    cluster.controller(id)?.lead(|hold, epoch| {
        println!("broker {id} is controller in epoch {epoch}");
        let error = control(&locker, &cluster, &hold, epoch);
        if let Error::ControllerMoved { .. } = error {
            println!("broker {id} had a late write refused: {error}");
        }
        // If the term is over, `lead` discards this and stands again.
        Err(error)
    })?
}

/// Spreads the partitions over the live brokers, again and again. It never checks its hold, to show
/// that the fence alone stops it.
fn control(locker: &Locker, cluster: &Cluster, hold: &Hold, epoch: i32) -> Error {
    loop {
        let brokers = cluster.brokers().unwrap_or_default();
        let owners: Vec<_> = brokers.iter().map(|broker| broker.id).cycle().take(PARTITIONS).collect();
        if !owners.is_empty() {
            match locker.transaction(hold).set_data(ASSIGNMENT, format!("epoch {epoch}: {owners:?}")).commit() {
                // The next round writes it again.
                Ok(()) | Err(Error::UnknownOutcome { .. } | Error::Unreachable { .. }) => {}
                Err(error) => return error,
            }
        }
        thread::sleep(Duration::from_millis(200));
    }
}
