//! Making locker nodes and other parents, and the mark that lets a locker node be removed again.
//!
//! A marked node was created and written once in one multi, and has no data. Anything that someone then stores in it
//! raises its version, and a node that someone makes in its place starts at 0. So a delete at version 1 hits neither.

use std::iter::repeat_n;
use std::rc::Rc;

use futures_util::future::join_all;

use super::Link;
use super::suspects::Shape;
use crate::error::Error;
use crate::session::{Acl, Fault, Mode, MultiFault, Op, Stat, path};

/// The version of a marked node.
pub(crate) const MARK: i32 = 1;

pub(crate) fn is_marked(stat: &Stat) -> bool {
    (stat.version, stat.mzxid, stat.data_length, stat.ephemeral_owner) == (MARK, stat.czxid, 0, 0)
}

/// A locker node, or a parent of one, that is [probably missing](super::parents).
pub(super) struct Guessed {
    pub(super) path: String,
    pub(super) marked: bool,
}

impl Link {
    /// How this locker makes locker nodes and their parents.
    pub(crate) fn parent_mode(&self) -> Mode {
        if self.config.container_parents { Mode::Container } else { Mode::Persistent }
    }

    /// Makes the missing nodes above `path`, to stay.
    pub(crate) async fn make_parents(&self, path: &str) -> Result<(), Error> {
        self.make_path(path::parent_or_root(path), Mode::Persistent, false).await
    }

    /// Makes `path` and whichever of its parents are missing. It works from the bottom up, so it
    /// needs no rights on ancestors that exist. The chroot is always persistent, and never `marked`.
    pub(crate) async fn make_path(&self, path: &str, mode: Mode, marked: bool) -> Result<(), Error> {
        let path = self.absolute(path);
        let mut missing = vec![path.as_str()];
        while let Some(&next) = missing.last() {
            let below_chroot = next.len() > self.chroot.len();
            let (mode, marked) = if below_chroot { (mode, marked) } else { (Mode::Persistent, false) };
            match (self.create_parent(next, mode, marked).await, path::parent(next)) {
                (Ok(()) | Err(Fault::NodeExists), _) => drop(missing.pop()),
                (Err(Fault::Unknown), _) => {}
                (Err(Fault::NoNode), Some(parent)) => missing.push(parent),
                // The server checks the parent's ACL before it looks whether the node is there.
                (Err(fault), _) => match self.read(Shape::at(next), |connection| connection.stat(next)).await {
                    Ok(Some(_)) | Err(Fault::NoAuth) => drop(missing.pop()),
                    _ => return Err(fault.at("create", if below_chroot { self.relative(next) } else { next })),
                },
            }
        }
        Ok(())
    }

    /// Makes all of `nodes` or none. It is not repeated: a contender whose locker node is still missing makes that itself.
    pub(super) async fn make_guessed(self: Rc<Self>, nodes: Vec<Guessed>) {
        let steps = |Guessed { path, marked }: &Guessed| {
            let (mode, acl) = (self.parent_mode(), self.config.parent_acl.clone());
            let mark = marked.then(|| Op::SetData { path: path.clone(), data: Vec::new(), version: None });
            [Op::Create { path: path.clone(), data: Vec::new(), mode, acl }].into_iter().chain(mark)
        };
        let paths = nodes.iter().map(|node| &*node.path);
        match self.guess_multi(&Vec::from_iter(nodes.iter().flat_map(steps))).await {
            Ok(()) => paths.for_each(|path| self.parents.note_made(path)),
            Err(fault) => self.parents.note_wrong_guess(paths, &fault),
        }
    }

    /// Forgets what the session knows of the locker node or parent at `path`, which has been removed.
    pub(crate) fn note_gone(&self, path: &str) {
        self.parents.note_gone(path);
        self.forget_acl(path);
    }

    /// Creates a locker node or a parent, at an absolute `path`.
    async fn create_parent(&self, path: &str, mode: Mode, marked: bool) -> Result<(), Fault> {
        let acl = self.acl_for(path, &self.config.parent_acl).await?;
        let has_mark =
            marked && self.create_at_version(self.relative(path), &[], mode, &acl, MARK as usize).await?.is_some();
        if !has_mark {
            let shape = Shape::new(true, path.len());
            self.write(shape, || true, |connection| connection.create(path, &[], mode, &acl)).await?;
        }
        // A guess would fail under an ACL that forbids the mark.
        if has_mark == marked && path.len() > self.chroot.len() {
            self.parents.note_made(self.relative(path));
        }
        // The contender that comes next need not read it back.
        let inherits = self.config.node_acl.is_empty() && (marked || mode == Mode::Container);
        if inherits && let Some(acl) = Acl::inherited_from(&acl) {
            self.contender_acls.note(self.relative(path), acl.into());
        }
        Ok(())
    }

    /// Creates a node and writes it `version` times, in one multi, and returns its `czxid`. `None` if a plain
    /// create has to do, since `version` is 0 or `acl` forbids writes.
    pub(super) async fn create_at_version(
        &self,
        path: &str,
        data: &[u8],
        mode: Mode,
        acl: &[Acl],
        version: usize,
    ) -> Result<Option<i64>, Fault> {
        let Some(earlier) = version.checked_sub(1) else { return Ok(None) };
        let write = |data: &[u8]| Op::SetData { path: path.into(), data: data.into(), version: None };
        let mut ops = vec![Op::Create { path: path.into(), data: Vec::new(), mode, acl: acl.into() }];
        ops.extend(repeat_n(write(&[]), earlier).chain([write(data)]));
        match self.multi(&ops).await {
            Ok(written) => written.stats.first().map(|stat| Some(stat.mzxid)).ok_or(Fault::Unknown),
            Err(MultiFault { step: Some(1), fault: Fault::NoAuth }) => Ok(None),
            Err(MultiFault { fault, .. }) => Err(fault),
        }
    }

    /// Has the node at `path` stay for good, if it is marked and we may write it. False if it is missing.
    pub(crate) async fn unmark(&self, path: &str) -> bool {
        loop {
            let (since, found) = (self.disconnects(), self.stat(path).await);
            if !matches!(&found, Ok(Some(stat)) if is_marked(stat)) {
                return found != Ok(None);
            }
            mark!("a locker node is unmarked");
            let write = [Op::SetData { path: path.into(), data: Vec::new(), version: Some(MARK) }];
            let outcome = self.multi_since(since, &write, || true).await;
            if !matches!(outcome, Err(MultiFault { fault: Fault::Unknown | Fault::Unwanted | Fault::NoNode, .. })) {
                return true;
            }
        }
    }

    /// Deletes each of `nodes` if it has the version that was read when [`disconnects`](Self::disconnects) was `since`.
    /// They have to fit one request. No delete is sent again once its outcome is unknown.
    pub(crate) async fn delete_each(&self, since: u64, nodes: &[(&str, i32)]) -> Vec<Result<(), Fault>> {
        let op = |(path, version): &(&str, i32)| Op::Delete { path: path.to_string(), version: Some(*version) };
        let delete = async |ops: &[Op]| self.multi_since(since, ops, || true).await.map(drop);
        let ops = Vec::from_iter(nodes.iter().map(op));
        match delete(&ops).await {
            // One step has failed them all.
            Err(MultiFault { step: Some(_), .. }) if ops.len() > 1 => {
                mark!("one locker node fails a batch of removals");
                let outcomes = join_all(ops.chunks(1).map(delete)).await;
                outcomes.into_iter().map(|outcome| outcome.map_err(|failure| failure.fault)).collect()
            }
            outcome => vec![outcome.map_err(|failure| failure.fault); ops.len()],
        }
    }
}
