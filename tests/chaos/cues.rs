//! How a fault asks a client process to behave differently for a while.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy)]
pub(crate) enum Cue {
    /// A crowd of impatient tasks asks for locks.
    Crowd,
    /// Holders keep their locks until they lose them.
    Linger,
}

/// A directory that has a file for each cue that applies to one client.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Cues(pub(crate) PathBuf);

impl Cues {
    /// Gives the cue for as long as `fault` runs.
    pub(crate) fn during<T>(&self, cue: Cue, fault: impl FnOnce() -> T) -> T {
        fs::write(self.file(cue), "").unwrap();
        let outcome = fault();
        fs::remove_file(self.file(cue)).unwrap();
        outcome
    }

    pub(crate) fn has(&self, cue: Cue) -> bool {
        self.file(cue).exists()
    }

    fn file(&self, cue: Cue) -> PathBuf {
        self.0.join(format!("{cue:?}"))
    }
}
