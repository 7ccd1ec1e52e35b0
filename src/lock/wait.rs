//! How long a call may wait.

use std::time::Duration;

/// How long a call may wait for a holder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    Forever,
    Never,
    For(Duration),
}

impl Wait {
    /// Whether it has no deadline, or one that stands for none, such as `Duration::MAX`.
    pub(crate) fn is_endless(self) -> bool {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        matches!(self, Self::Forever) || matches!(self, Self::For(limit) if limit > CENTURY)
    }

    /// What is left after `spent`. A timed wait stays timed.
    pub(crate) fn less(self, spent: Duration) -> Self {
        match self {
            Self::For(limit) => Self::For(limit.saturating_sub(spent).max(Duration::from_nanos(1))),
            other => other,
        }
    }
}

impl From<Duration> for Wait {
    fn from(limit: Duration) -> Self {
        if limit.is_zero() { Self::Never } else { Self::For(limit) }
    }
}
