//! Turning a transaction's steps into ZooKeeper's operations, given which nodes exist. No I/O.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use crate::session::{Config, Fault, Mode, Op, path};

#[derive(Clone)]
pub(super) struct Step {
    pub(super) op: Op,
    /// For a create: whether it sets the data of a node that exists.
    pub(super) or_set: bool,
}

#[derive(Clone, Default)]
pub(super) struct Steps {
    pub(super) list: Vec<Step>,
    /// Whether creates make their missing parents.
    pub(super) parents: bool,
}

/// An operation, and the faults of it that only mean that a node has come or gone since it was planned.
pub(super) type Planned = (Op, &'static [Fault]);

fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(path::parent(path), |path| path::parent(path))
}

impl Steps {
    /// The paths of which [`plan`](Self::plan) has to know whether they exist.
    pub(super) fn questions(&self) -> Vec<String> {
        let mut paths = BTreeSet::new();
        for Step { op, or_set } in self.list.iter().filter(|step| matches!(step.op, Op::Create { .. })) {
            paths.extend(or_set.then(|| op.path()));
            paths.extend(ancestors(op.path()).filter(|_| self.parents));
        }
        paths.into_iter().map(String::from).collect()
    }

    /// The smallest plan that there can be.
    pub(super) fn least(&self) -> impl Iterator<Item = Cow<'_, Op>> {
        self.list.iter().map(|Step { op, or_set }| match op {
            Op::Create { path, data, .. } if *or_set => {
                Cow::Owned(Op::SetData { path: path.clone(), data: data.clone(), version: None })
            }
            op => Cow::Borrowed(op),
        })
    }

    pub(super) fn plan<'a>(&'a self, mut exists: BTreeMap<&'a str, bool>, config: &Config) -> Vec<Planned> {
        let mut planned: Vec<Planned> = Vec::new();
        for Step { op, or_set } in &self.list {
            match op {
                Op::Create { path, data, .. } if *or_set && exists.get(&**path) == Some(&true) => {
                    planned.push((
                        Op::SetData { path: path.clone(), data: data.clone(), version: None },
                        &[Fault::NoNode],
                    ));
                }
                Op::Create { path, .. } => {
                    for parent in Vec::from_iter(ancestors(path).filter(|_| self.parents)).into_iter().rev() {
                        if exists.insert(parent, true) == Some(false) {
                            let (data, acl) = (Vec::new(), config.parent_acl.clone());
                            let create = Op::Create { path: parent.into(), data, mode: Mode::Persistent, acl };
                            planned.push((create, &[Fault::NodeExists, Fault::NoNode]));
                        }
                    }
                    exists.insert(path, true);
                    planned.push((
                        op.clone(),
                        match (or_set, self.parents) {
                            (true, true) => &[Fault::NodeExists, Fault::NoNode],
                            (true, false) => &[Fault::NodeExists],
                            (false, true) => &[Fault::NoNode],
                            (false, false) => &[],
                        },
                    ));
                }
                Op::Delete { path, .. } => {
                    exists.insert(path, false);
                    planned.push((op.clone(), &[]));
                }
                _ => planned.push((op.clone(), &[])),
            }
        }
        planned
    }
}
