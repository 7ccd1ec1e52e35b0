//! Giving a cooldown's period back when the command has not started, so that another host can run it.

use serde_json::Value;
use zklock::{Error, Hold, Locker};

/// Empties the stamp that `identity` has written under `hold`. A node without data is no stamp.
pub(super) async fn refund(locker: &Locker, hold: &Hold, bookkeeping: &str, identity: &str) -> Result<(), Error> {
    let stamp = format!("{}/cooldowns{}", bookkeeping.trim_end_matches('/'), hold.path());
    loop {
        let (data, stat) = match locker.read(&stamp).await {
            Err(Error::NoNode { .. }) => return Ok(()),
            found => found?,
        };
        // Another reader, or the holder of another permit, may have started a run since.
        if !serde_json::from_slice::<Value>(&data).is_ok_and(|stamp| stamp["identity"] == identity) {
            return Ok(());
        }
        match locker.transaction(hold).check_version(&stamp, stat.version).set_data(&stamp, "").commit().await {
            Err(Error::BadVersion { .. } | Error::NoNode { .. } | Error::UnknownOutcome { .. }) => {}
            outcome => return outcome,
        }
    }
}
