//! The variables that the command gets.

use std::collections::BTreeMap;

use serde_json::json;
use zklock::Hold;

use super::nesting::{HELD_VARIABLE, Held, MARKS_VARIABLE};
use crate::args::{DETECT_VARIABLE, Job};

pub(super) type Variables = BTreeMap<&'static str, String>;

/// `held` is what this job and those around it hold.
pub(super) fn variables(job: &Job, hold: &Hold, epoch: Option<String>, held: &Held) -> Variables {
    let mut variables = Variables::from([
        ("ZKLOCK_TOKEN", hold.token().to_string()),
        ("ZKLOCK_PATH", hold.path().into()),
        (HELD_VARIABLE, json!(held.nodes).to_string()),
        (MARKS_VARIABLE, json!(held.marks).to_string()),
    ]);
    variables.extend(epoch.map(|epoch| ("ZKLOCK_EPOCH", epoch)));
    variables.extend(job.detects_deadlocks().then(|| (DETECT_VARIABLE, "1".into())));
    variables
}
