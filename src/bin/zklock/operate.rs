//! `revoke` and `break`: taking a lock from its holders.

use std::io::{self, IsTerminal, Write};

use zklock::{Locker, Participant, ParticipantKind};

use crate::failure::{DECLINED, Failure, USAGE};
use crate::status::table;
use crate::text::{name, say};

pub(crate) async fn revoke(locker: &Locker, path: &str) -> Result<(), Failure> {
    for holder in holders(path, &locker.participants(path).await?) {
        if matches!(holder.kind, ParticipantKind::Latch | ParticipantKind::Controller) {
            let message = format!("the leader of {path:?} cannot be asked to let go; stop it, or use `zklock break`");
            return Err(Failure::new(USAGE, message));
        }
        report(holder, locker.revoke(holder).await?, "was asked to let go");
    }
    Ok(())
}

/// Deletes only the nodes that the user was shown, however long the answer takes.
pub(crate) async fn break_lock(locker: &Locker, path: &str, confirmed: bool) -> Result<(), Failure> {
    let participants = locker.participants(path).await?;
    let holders = holders(path, &participants);
    if !confirmed && !holders.is_empty() {
        confirm(&table(path, &participants)?)?;
    }
    for holder in holders {
        report(holder, locker.evict(holder).await?, "no longer holds the lock");
    }
    Ok(())
}

fn holders<'a>(path: &str, participants: &'a [Participant]) -> Vec<&'a Participant> {
    let holders: Vec<_> = participants.iter().filter(|participant| participant.holds).collect();
    if holders.is_empty() {
        say(format!("nobody holds {path:?}"));
    }
    holders
}

fn report(holder: &Participant, done: bool, what: &str) {
    say(format!("{} {}", name(holder), if done { what } else { "had let go already" }));
}

fn confirm(table: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::new(USAGE, "there is no terminal to confirm on; pass --yes to break the lock"));
    }
    write!(
        io::stderr(),
        "{table}The next in line will start even if a holder is still at work. Break the lock? [y/N] "
    )?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::new(DECLINED, "the lock stays as it is")),
    }
}
