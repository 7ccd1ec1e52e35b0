//! The ACL that a new node gets from the node above it, if its locker has credentials and no ACL of its own.
//!
//! A contender's node takes an ACL that was read lately, so that a lock in steady use pays no round trip. Every
//! other create reads the ACL afresh.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::{Link, MultiFault};
use crate::session::commit::LONGEST_REQUEST;
use crate::session::{Acl, Fault, Op, Stat, path};
use crate::time::Moment;

/// A locker node's ACL that is older than this is still used, and is read again in the background.
const FRESH: Duration = Duration::from_secs(10);
/// One that is older than this is not used.
const USABLE: Duration = Duration::from_secs(60);
const MOST_PATHS: usize = 32_768;

/// A node's ACL and `Stat`, or `None` if it is missing.
pub(crate) type AclOf = Result<Option<(Vec<Acl>, Stat)>, Fault>;
pub(crate) type Acls<'a> = BTreeMap<&'a str, AclOf>;

pub(super) struct ContenderAcls {
    /// The locker's own, in the form that contenders share.
    own: Rc<[Acl]>,
    /// What they inherit, by the path of their locker node. It is used only if `own` is empty.
    inherited: RefCell<BTreeMap<Box<str>, Reading>>,
}

struct Reading {
    acl: Rc<[Acl]>,
    at: Moment,
    is_being_renewed: bool,
}

impl ContenderAcls {
    pub(super) fn new(own: &[Acl]) -> Self {
        Self { own: own.into(), inherited: RefCell::default() }
    }

    pub(super) fn note(&self, path: &str, acl: Rc<[Acl]>) {
        debug_assert!(self.own.is_empty(), "a locker that has an ACL inherits one");
        let mut readings = self.inherited.borrow_mut();
        if readings.len() >= MOST_PATHS {
            readings.clear();
        }
        readings.insert(path.into(), Reading { acl, at: Moment::now(), is_being_renewed: false });
    }
}

impl Link {
    /// The ACL for a contender under the locker node at `path`. `None` until [`learn_acl`](Self::learn_acl) has read it.
    pub(crate) fn contenders_acl(self: &Rc<Self>, path: &str) -> Option<Rc<[Acl]>> {
        if !self.contender_acls.own.is_empty() {
            return Some(self.contender_acls.own.clone());
        }
        let (mut readings, now) = (self.contender_acls.inherited.borrow_mut(), Moment::now());
        let reading = readings.get_mut(path).filter(|reading| now < reading.at + USABLE)?;
        if reading.at + FRESH < now && !std::mem::replace(&mut reading.is_being_renewed, true) {
            let (link, path) = (self.clone(), path.to_owned());
            self.spawn(async move { link.learn_acl(&path).await.unwrap_or_else(|_| link.forget_acl(&path)) });
        }
        Some(reading.acl.clone())
    }

    pub(crate) async fn learn_acl(&self, path: &str) -> Result<(), Fault> {
        self.bequest(&self.absolute(path)).await.map(|acl| self.contender_acls.note(path, acl))
    }

    pub(crate) fn forget_acl(&self, path: &str) {
        self.contender_acls.inherited.borrow_mut().remove(path);
    }

    /// `acl`, unless that is empty. Then it is what a node at the absolute `path` inherits.
    pub(super) async fn acl_for(&self, path: &str, acl: &[Acl]) -> Result<Rc<[Acl]>, Fault> {
        match acl {
            [] => self.bequest(path::parent_or_root(path)).await.map_err(unreadable),
            acl => Ok(acl.into()),
        }
    }

    /// `ops` with an ACL in each create.
    pub(super) async fn with_acls<'a>(&self, ops: &'a [Op]) -> Result<Cow<'a, [Op]>, MultiFault> {
        let inherits = |op: &Op| matches!(op, Op::Create { acl, .. } if acl.is_empty());
        if !ops.iter().any(inherits) {
            return Ok(ops.into());
        }
        let (mut created, mut parents) = (BTreeSet::new(), BTreeSet::new());
        for op in ops.iter().filter(|op| matches!(op, Op::Create { .. })) {
            parents.extend(Some(path::parent_or_root(op.path())).filter(|parent| !created.contains(parent)));
            created.insert(op.path());
        }
        let found = self.bequests(&Vec::from_iter(parents.iter().map(|path| self.absolute(path)))).await;
        let mut bequests = BTreeMap::from_iter(parents.into_iter().zip(found));
        let (mut whole, mut size) = (Vec::new(), 0);
        for (step, op) in ops.iter().enumerate() {
            let (mut complete, failure) = (op.clone(), |fault| MultiFault { step: Some(step), fault });
            if let Op::Create { acl, .. } = &mut complete {
                if acl.is_empty() {
                    *acl = bequests[path::parent_or_root(op.path())].clone().map_err(unreadable).map_err(failure)?;
                }
                bequests.insert(op.path(), Acl::inherited_from(acl).ok_or(Fault::CannotInherit));
            }
            size += self.chroot.len() + complete.size(&self.config);
            if size > LONGEST_REQUEST {
                return Err(failure(Fault::TooLarge));
            }
            whole.push(complete);
        }
        Ok(whole.into())
    }

    /// Reads ACLs once this session's server has caught up. No request reads several, so they are only sent together.
    pub(crate) async fn acls<'a>(&self, paths: BTreeSet<&'a str>) -> Acls<'a> {
        let found = self.acls_at(&Vec::from_iter(paths.iter().map(|path| self.absolute(path)))).await;
        paths.into_iter().zip(found).collect()
    }

    async fn acls_at(&self, absolute: &[String]) -> Vec<AclOf> {
        let read = async || Ok(join_all(absolute.iter().map(|path| self.acl_at(path))).await);
        let unsynced = |error: crate::Error| vec![Err(Fault::Other(crate::error::Cause::of(error))); absolute.len()];
        self.synced("/", read).await.unwrap_or_else(unsynced)
    }

    /// What a child of the node at the absolute `path` inherits.
    async fn bequest(&self, path: &str) -> Result<Rc<[Acl]>, Fault> {
        self.bequests(&[path.into()]).await.remove(0).map(Rc::from)
    }

    async fn bequests(&self, absolute: &[String]) -> Vec<Result<Vec<Acl>, Fault>> {
        let bequest = async |(path, node): (&String, AclOf)| {
            let (acl, stat) = node?.ok_or(Fault::NoNode)?;
            match Acl::inherited_from(&acl) {
                None if stat.aversion == 0 => self.bequest_of_ancestor(path, &acl).await,
                bequest => bequest,
            }
            .ok_or(Fault::CannotInherit)
        };
        Box::pin(async { join_all(absolute.iter().zip(self.acls_at(absolute).await).map(bequest)).await }).await
    }

    /// For a node whose `acl` has masked digests. If other lockers have only added those for themselves, an
    /// ancestor has the rest of that ACL. So one login does not shut the others out of a tree that they may all use.
    async fn bequest_of_ancestor(&self, path: &str, acl: &[Acl]) -> Option<Vec<Acl>> {
        let ancestors = Vec::from_iter(path::ancestors(path).chain(["/"]).map(String::from));
        let mut above = self.acls_at(&ancestors).await.into_iter().map_while(|node| node.ok().flatten());
        above.find_map(|(above, _)| Acl::inherited_from(&above).filter(|_| Acl::is_heir(acl, &above)))
    }
}

/// A locker may have the right to create under a node that it may not read.
fn unreadable(fault: Fault) -> Fault {
    if fault == Fault::NoAuth { Fault::CannotInherit } else { fault }
}
