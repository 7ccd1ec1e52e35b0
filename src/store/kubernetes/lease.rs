//! A Lease as the server has it, and the name of a path's Lease.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::store::backend::Fault;

/// How every name starts that is made from a hash, and no other.
const HASHED: &str = "zklock.";

pub(super) struct Lease {
    /// A write sends all of it back, so fields that others have set stay.
    json: Value,
    /// `None` for a Lease that is yet to be created.
    pub(super) version: Option<i64>,
}

impl Lease {
    pub(super) fn missing(name: &str) -> Self {
        let json = json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": { "name": name } });
        Self { json, version: None }
    }

    pub(super) fn parse(json: Value) -> Result<Self, Fault> {
        let cause = match json["metadata"]["resourceVersion"].as_str().map(str::parse) {
            Some(Err(_)) => "the server's resource versions are not numbers, so they are no tokens",
            Some(Ok(version)) if json["spec"].is_object() || json["spec"].is_null() => {
                return Ok(Self { json, version: Some(version) });
            }
            _ => "the reply is not a Lease; check the kubeconfig's server",
        };
        Err(Fault::Refused(cause.into()))
    }

    /// Empty if it is free.
    pub(super) fn holder(&self) -> &str {
        self.json["spec"]["holderIdentity"].as_str().unwrap_or_default()
    }

    pub(super) fn duration(&self) -> Duration {
        Duration::from_secs(self.json["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0))
    }

    /// Whether it has run out by our wall clock. That only decides whether a try is worth a wait.
    pub(super) fn looks_old(&self) -> bool {
        let renewed = self.json["spec"]["renewTime"].as_str().and_then(|time| time.parse().ok());
        renewed.is_none_or(|renewed| Timestamp::now().duration_since(renewed).unsigned_abs() > self.duration())
    }

    /// The body of a write that gives it to `holder` for `ttl`. Its uid keeps a late update from making a deleted
    /// Lease again.
    pub(super) fn given_to(mut self, holder: &str, ttl: Duration) -> Value {
        let (now, spec) = (json!(format!("{:.6}", Timestamp::now())), &mut self.json["spec"]);
        if !holder.is_empty() && spec["holderIdentity"] != holder {
            let transitions = spec["leaseTransitions"].as_i64().map_or(0, |count| count.min(i32::MAX as i64 - 1) + 1);
            (spec["acquireTime"], spec["leaseTransitions"]) = (now.clone(), transitions.into());
        }
        // client-go compares times in whole seconds, so it can take a Lease up to one second early.
        spec["leaseDurationSeconds"] = (ttl.as_secs_f64().ceil() as i32 + 1).into();
        (spec["holderIdentity"], spec["renewTime"]) = (holder.into(), now);
        self.json
    }

    /// The body of a request that deletes this very version, however late it arrives. `None` if the user has named
    /// the Lease, or if a finalizer would keep it with its holder.
    pub(super) fn deletion(&self) -> Option<Value> {
        let metadata = &self.json["metadata"];
        let preconditions = json!({ "uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"] });
        let wanted = metadata["name"].as_str()?.starts_with(HASHED) && metadata["finalizers"][0].is_null();
        wanted.then(|| json!({ "apiVersion": "v1", "kind": "DeleteOptions", "preconditions": preconditions }))
    }
}

pub(super) fn is_label(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

/// No two paths have the same.
pub(super) fn lease_name(path: &str) -> String {
    if path.len() <= 253 && path.split('.').all(is_label) && !path.starts_with(HASHED) {
        return path.into();
    }
    let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let hint: String = words.flat_map(|word| word.chars().chain(['-'])).take(40).collect();
    let hash = Sha256::digest(path).iter().take(20).map(|byte| format!("{byte:02x}")).collect::<String>();
    format!("{HASHED}{}{hash}", hint.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_valid_distinct_and_stay_as_they_are() {
        let hashed = lease_name("/a");
        assert_eq!(hashed, "zklock.a-6a50dc8584134c7de537c0052ff6d236bf874355");
        let long = "x".repeat(1024);
        let paths = ["a", "/a", "A", "a/", "a.b", "a/b", "a-b", "a..b", "-", "ü", &hashed, &long, &long[1..]];
        let names = std::collections::BTreeSet::from(paths.map(lease_name));
        assert_eq!(names.len(), paths.len());
        assert!(names.iter().all(|name| name.len() <= 253 && !name.ends_with('-') && name.is_ascii()), "{names:?}");
        assert_eq!(lease_name("my-operator.example.com"), "my-operator.example.com");
    }
}
