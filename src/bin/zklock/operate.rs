//! `revoke` and `break`: taking a lock from its holders.

use zklock::{Locker, Participant, ParticipantKind};

use crate::console::confirm;
use crate::failure::{Failure, USAGE};
use crate::status::table;
use crate::text::{is_revoked, name, say};
use crate::vacancy::Vacancy;

pub(crate) async fn revoke(locker: &Locker, path: &str, token: Option<i64>) -> Result<(), Failure> {
    let participants = locker.participants(path).await?;
    for holder in holders(locker, path, token, &participants).await? {
        if matches!(holder.kind, ParticipantKind::Latch | ParticipantKind::Controller) {
            let message = format!("the leader of {path:?} cannot be asked to let go; stop it, or use `zklock break`");
            return Err(Failure::new(USAGE, message));
        }
        let what = if is_revoked(holder) { "was asked again" } else { "was asked to let go" };
        report(holder, locker.revoke(holder).await?, what);
    }
    Ok(())
}

/// Deletes only the nodes that the user was shown, however long the answer takes.
pub(crate) async fn break_lock(
    locker: &Locker,
    path: &str,
    token: Option<i64>,
    confirmed: bool,
) -> Result<(), Failure> {
    let participants = locker.participants(path).await?;
    let holders = holders(locker, path, token, &participants).await?;
    if !confirmed && !holders.is_empty() {
        let which = token.map(|token| format!(" of the holder with token {token}")).unwrap_or_default();
        let warning = "The next in line will start even if a holder is still at work.";
        let question = format!("{}{warning} Break the lock{which}?", table(path, &participants)?);
        confirm(&question, "break the lock", "the lock stays as it is")?;
    }
    for holder in holders {
        report(holder, locker.evict(holder).await?, "no longer holds the lock");
    }
    Ok(())
}

/// All the holders, or the one with `token`. Says so if there is none.
async fn holders<'a>(
    locker: &Locker,
    path: &str,
    token: Option<i64>,
    participants: &'a [Participant],
) -> Result<Vec<&'a Participant>, Failure> {
    let meant = participants.iter().filter(|participant| token.is_none_or(|token| token == participant.token.get()));
    let (holders, waiters): (Vec<_>, Vec<_>) = meant.partition(|participant| participant.holds);
    match (token, &holders[..], &waiters[..]) {
        (None, [], []) => say(format!("nobody holds {path:?}: {}", Vacancy::at(locker, path).await?)),
        (None, [], _) => say(format!("nobody holds {path:?}")),
        (Some(token), [], []) => say(format!("no holder of {path:?} has token {token}; nothing was changed")),
        (Some(token), [], _) => say(format!("token {token} only waits for {path:?}; nothing was changed")),
        _ => {}
    }
    Ok(holders)
}

fn report(holder: &Participant, done: bool, what: &str) {
    say(format!("{} {}", name(holder), if done { what } else { "had let go already" }));
}
