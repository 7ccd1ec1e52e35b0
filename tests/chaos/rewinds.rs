//! The two faults that turn the servers' history back.

use std::thread::sleep;
use std::time::Duration;

use zklock_testcontainers::Error;

use crate::campaign::Campaign;
use crate::history::{Rewind, now};

/// Copies the servers' data, lets the clients work on for `age`, and restores the copy.
pub(crate) fn restore(campaign: &Campaign, age: Duration) -> Result<(), Error> {
    let backup = campaign.ensemble.back_up()?;
    sleep(age);
    let sessions = campaign.sessions();
    rewind(campaign, || campaign.ensemble.restore(&backup))?;
    // A client that has had a grant has either resumed its session or opened another.
    campaign.await_progress();
    println!("clients that resumed their session from the copy: {:?}", campaign.kept(&sessions));
    Ok(())
}

/// Wipes the servers and makes the registers again, with values that no earlier history had.
pub(crate) fn refill(campaign: &Campaign) -> Result<(), Error> {
    let value = 1_000_000 * (campaign.history.lock().rewinds.len() + 1);
    rewind(campaign, || campaign.ensemble.wipe().map(|()| campaign.create_registers(value)))
}

fn rewind(campaign: &Campaign, start_anew: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    (0..campaign.ensemble.size()).try_for_each(|member| campaign.ensemble.kill(member))?;
    let from = now();
    start_anew()?;
    let registers = campaign.read_registers();
    // A grant that takes longer than a session timeout to reach its task has no lease left. The steady client's
    // lease is longer, but no fault stops that process.
    let to = now().max(from + campaign.settings.session_timeout);
    campaign.history.lock().rewinds.push(Rewind { from, to, registers });
    Ok(())
}
