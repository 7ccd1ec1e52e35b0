//! Turning a transaction's steps into ZooKeeper's operations, given which nodes exist. No I/O.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use crate::error::Error;
use crate::session::{Config, Fault, Mode, Op, path};

#[derive(Clone)]
pub(super) struct Step {
    pub(super) op: Op,
    pub(super) if_exists: IfExists,
}

/// What a create does about a node that is in its way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfExists {
    Fail,
    Set,
    /// If that node is ephemeral.
    Replace,
}

/// What a plan has to know of a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Missing,
    /// It is persistent, or may not be read.
    Lasting,
    Ephemeral {
        is_ours: bool,
        version: Option<i32>,
    },
}

impl Found {
    /// After an earlier step has set its data.
    fn rewritten(self) -> Self {
        match self {
            Self::Ephemeral { is_ours, version } => {
                Self::Ephemeral { is_ours, version: version.map(|v| v.wrapping_add(1)) }
            }
            other => other,
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Steps {
    pub(super) list: Vec<Step>,
    /// Whether creates make their missing parents.
    pub(super) parents: bool,
}

/// An operation, and the faults of it that only mean that a node has come or gone since it was planned.
pub(super) type Planned = (Op, &'static [Fault]);

impl Steps {
    /// The paths of which [`plan`](Self::plan) has to know what is there.
    pub(super) fn questions(&self) -> Vec<String> {
        let mut paths = BTreeSet::new();
        for Step { op, if_exists } in self.list.iter().filter(|step| matches!(step.op, Op::Create { .. })) {
            paths.extend((*if_exists != IfExists::Fail).then(|| op.path()));
            paths.extend(path::ancestors(op.path()).filter(|_| self.parents));
        }
        paths.into_iter().map(String::from).collect()
    }

    /// The smallest plan that there can be.
    pub(super) fn least(&self) -> impl Iterator<Item = Cow<'_, Op>> {
        self.list.iter().map(|Step { op, if_exists }| match op {
            Op::Create { path, data, .. } if *if_exists == IfExists::Set => Cow::Owned(set(path, data)),
            op => Cow::Borrowed(op),
        })
    }

    pub(super) fn plan<'a>(
        &'a self,
        mut nodes: BTreeMap<&'a str, Found>,
        config: &Config,
    ) -> Result<Vec<Planned>, Error> {
        let mut planned: Vec<Planned> = Vec::new();
        for Step { op, if_exists } in &self.list {
            let Op::Create { path, data, .. } = op else {
                match op {
                    Op::Delete { path, .. } => drop(nodes.insert(path, Found::Missing)),
                    Op::SetData { path, .. } => drop(nodes.entry(path).and_modify(|found| *found = found.rewritten())),
                    _ => {}
                }
                planned.push((op.clone(), &[]));
                continue;
            };
            let found = nodes.get(&**path).copied().unwrap_or(Found::Missing);
            match (if_exists, found) {
                (IfExists::Set, Found::Ephemeral { is_ours: false, .. }) => {
                    let cause = "it is another session's ephemeral node, and the data would go with that session; \
                                 use `replace_ephemeral` to take the node over, or `set_data` to write it as it is";
                    return Err(Error::other(path, "create or set", cause));
                }
                (IfExists::Set, Found::Ephemeral { .. } | Found::Lasting) => {
                    nodes.insert(path, found.rewritten());
                    planned.push((set(path, data), &[Fault::NoNode]));
                    continue;
                }
                (IfExists::Replace, Found::Ephemeral { version, .. }) => {
                    planned.push((Op::Delete { path: path.clone(), version }, &[Fault::NoNode, Fault::BadVersion]));
                }
                _ => {}
            }
            for parent in Vec::from_iter(path::ancestors(path).filter(|_| self.parents)).into_iter().rev() {
                if nodes.insert(parent, Found::Lasting) == Some(Found::Missing) {
                    let (data, acl) = (Vec::new(), config.parent_acl.clone());
                    let create = Op::Create { path: parent.into(), data, mode: Mode::Persistent, acl };
                    planned.push((create, &[Fault::NodeExists, Fault::NoNode]));
                }
            }
            let own = Found::Ephemeral { is_ours: true, version: None };
            nodes.insert(path, if op.is_ephemeral() { own } else { Found::Lasting });
            planned.push((
                op.clone(),
                match (*if_exists != IfExists::Fail && found != Found::Lasting, self.parents) {
                    (true, true) => &[Fault::NodeExists, Fault::NoNode],
                    (true, false) => &[Fault::NodeExists],
                    (false, true) => &[Fault::NoNode],
                    (false, false) => &[],
                },
            ));
        }
        Ok(planned)
    }
}

fn set(path: &str, data: &[u8]) -> Op {
    Op::SetData { path: path.into(), data: data.into(), version: None }
}
