//! The variables that the command gets, and those that an enclosing job has given us.

use std::collections::BTreeMap;

use zklock::Hold;

use crate::args::{DETECT_VARIABLE, Job};
use crate::failure::{Failure, USAGE};

const HELD_VARIABLE: &str = "ZKLOCK_HELD";

pub(super) type Variables = BTreeMap<&'static str, String>;

/// The nodes of the jobs that this one runs inside. Only deadlock detection depends on them.
pub(super) fn enclosing_nodes(job: &Job) -> Result<Vec<String>, Failure> {
    let text = std::env::var_os(HELD_VARIABLE).filter(|text| !text.is_empty()).unwrap_or("[]".into());
    match serde_json::from_slice(text.as_encoded_bytes()) {
        Err(error) if job.detects_deadlocks() => Err(Failure::new(
            USAGE,
            format!("{HELD_VARIABLE} must be a JSON list of paths, as zklock sets it: {error}"),
        )),
        nodes => Ok(nodes.unwrap_or_default()),
    }
}

/// `held` are the ZooKeeper nodes of this job and of those around it.
pub(super) fn variables(job: &Job, hold: &Hold, epoch: Option<String>, held: Vec<String>) -> Variables {
    let mut variables = Variables::from([
        ("ZKLOCK_TOKEN", hold.token().to_string()),
        ("ZKLOCK_PATH", hold.path().into()),
        (HELD_VARIABLE, serde_json::json!(held).to_string()),
    ]);
    variables.extend(epoch.map(|epoch| ("ZKLOCK_EPOCH", epoch)));
    variables.extend(job.detects_deadlocks().then(|| (DETECT_VARIABLE, "1".into())));
    variables
}
