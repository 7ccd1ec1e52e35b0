//! Why the command gives up, and the exit code that says so.

use std::time::Duration;

use parking_lot::Mutex;
use zklock::Error;
use zklock::store::{Delay, DelayKind};

use crate::text::{say, span};

pub(crate) const DECLINED: u8 = 1;
pub(crate) const USAGE: u8 = 2;
pub(crate) const UNREACHABLE: u8 = 69;
pub(crate) const OTHER: u8 = 70;
pub(crate) const BUSY: u8 = 75;
pub(crate) const LOST: u8 = 76;
const DENIED: u8 = 77;
pub(crate) const DEADLOCK: u8 = 78;

/// What looked wrong with the credentials when they were read.
static SUSPICIONS: Mutex<String> = Mutex::new(String::new());

#[derive(Debug)]
pub(crate) struct Failure {
    code: u8,
    message: Option<String>,
}

impl Failure {
    pub(crate) fn new(code: u8, message: impl ToString) -> Self {
        Self { code, message: Some(message.to_string()) }
    }

    /// For what has been said already, or needs no saying.
    pub(crate) fn silent(code: u8) -> Self {
        Self { code, message: None }
    }

    pub(crate) fn report(self) -> u8 {
        self.message.into_iter().for_each(say);
        self.code
    }
}

/// Adds a likely cause to every later refusal of the credentials. It must not repeat any part of them.
pub(crate) fn suspect(cause: String) {
    *SUSPICIONS.lock() += &format!("; {cause}");
}

/// Reports what a walk has left out, and fails as the first of those would.
pub(crate) fn report_skipped(skipped: Vec<Error>) -> Result<(), Failure> {
    let codes = Vec::from_iter(skipped.into_iter().map(|error| Failure::from(error).report()));
    codes.first().map_or(Ok(()), |code| Err(Failure::silent(*code)))
}

impl From<Error> for Failure {
    fn from(mut error: Error) -> Self {
        let code = match error {
            Error::Busy { .. } | Error::CoolingDown { .. } => BUSY,
            Error::Deadlock { .. } => DEADLOCK,
            Error::Unreachable { .. } | Error::UnknownOutcome { .. } => UNREACHABLE,
            Error::Lost { .. } => LOST,
            Error::PermissionDenied { .. } | Error::AuthFailed { .. } => DENIED,
            Error::InvalidInput { .. } | Error::WrongRecipe { .. } | Error::LimitExceeded { .. } => USAGE,
            _ => OTHER,
        };
        let message = match &mut error {
            Error::CoolingDown { path, remaining, .. } => {
                let left = span(remaining.saturating_add(Duration::from_millis(999)));
                format!("lock {path:?} is cooling down from its last run, for another {left}")
            }
            Error::Busy { path, cause: Some(delay), .. } => format!("lock {path:?} is busy: {}", explain(delay)),
            Error::Unreachable { cause, source: Some(source), .. } if source.is::<Delay>() => {
                *cause = source.downcast_ref().map(|delay| explain(delay).into());
                error.to_string()
            }
            _ if code == DENIED => format!("{error}{}", SUSPICIONS.lock()),
            _ => error.to_string(),
        };
        Self::new(code, message)
    }
}

/// The library's own words name its settings, and these name the command's flags.
fn explain(Delay { kind, left, .. }: &Delay) -> String {
    let remedy = match kind {
        DelayKind::RedisStarted | DelayKind::RedisPromoted | DelayKind::PostgresPromoted => {
            "--session-timeout sets that wait"
        }
        DelayKind::LeaseNotRenewed => {
            "the holder's --session-timeout sets that wait, and each run starts it anew, so use --try or a longer --wait"
        }
        _ => "the holder's --session-timeout sets that wait",
    };
    let seconds = left.as_millis().div_ceil(1000).max(1);
    format!("{kind}, so the lock is withheld for another {seconds}s at most, in case it is still in use; {remedy}")
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(OTHER, error)
    }
}
