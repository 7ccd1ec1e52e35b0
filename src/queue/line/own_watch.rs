//! Watching the members' own nodes, which someone else may delete or revoke.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;

use super::members::Phase;
use super::{AbortOnDrop, Event, Line};
use crate::queue::inbox::Id;
use crate::queue::{REVOKE, REVOKED};
use crate::session::{Change, Fault, Link, MultiFault, Op, Until, path};
use crate::time::local_sleep;

/// A node that is released within this time is never watched, which saves a request.
const GRACE: Duration = Duration::from_millis(50);

/// The members whose nodes are not watched yet.
#[derive(Default)]
pub(super) struct Unwatched {
    ids: Vec<Id>,
    grace: Option<AbortOnDrop>,
}

impl Line {
    /// Has a member's node watched after the grace period at the latest.
    pub(super) fn watch_soon(&mut self, id: Id) {
        self.unwatched.ids.push(id);
    }

    pub(super) fn start_grace(&mut self, link: &Rc<Link>) {
        if !self.unwatched.ids.is_empty() && self.unwatched.grace.is_none() {
            let grace = self.start_abortable(link, |_, _| local_sleep(GRACE).map(|()| Event::GraceOver));
            self.unwatched.grace = Some(grace);
        }
    }

    pub(super) fn watch_now(&mut self, link: &Rc<Link>) {
        for id in std::mem::take(&mut self.unwatched).ids {
            let place = self.members.phase(id).and_then(Phase::wanted_place);
            if let Some(czxid) = place.filter(|place| place.watch.is_none()).map(|place| place.czxid) {
                self.watch_own(link, id, czxid);
            }
        }
    }

    /// `mzxid` is the last that the node is known to have had.
    fn watch_own(&mut self, link: &Rc<Link>, id: Id, mzxid: i64) {
        let Some(place) = self.members.phase(id).and_then(Phase::wanted_place) else { return };
        let (node, state) = (place.node.clone(), place.watch_state.clone());
        let watch = self.start_abortable(link, |link, parent| async move {
            let path = || path::join(&parent, &node.name);
            match link.follow(path, Until::DataDiffers(Some(mzxid)), Some(&state)).await {
                Change::Gone => Event::Vanished(id),
                Change::Changed => Box::pin(read_rewritten(&link, id, path(), mzxid)).await,
            }
        });
        if let Some(place) = self.members.wanted_place_mut(id) {
            place.watch = Some(watch);
        }
    }

    pub(super) fn rewritten(&mut self, link: &Rc<Link>, id: Id, mzxid: i64, revocation: Option<i32>) {
        if let Some(version) = revocation {
            self.revoked(link, id, version);
        }
        self.watch_own(link, id, mzxid);
    }

    /// Tells the holder, and puts back the data that the request at `version` has replaced.
    fn revoked(&mut self, link: &Rc<Link>, id: Id, version: i32) {
        let Some(place) = self.members.wanted_place_mut(id) else { return };
        place.revoked = true;
        let node = place.node.clone();
        let Some(member) = self.members.get(id) else { return };
        member.phase().hold().inspect(|hold| hold.revoke());
        let data = [REVOKED, member.request.data.get().unwrap_or(link.config.identity.as_bytes())].concat();
        let write = [Op::SetData { path: self.node_path(&node), data, version: Some(version) }];
        self.start(link, |link, _| async move {
            while let Err(MultiFault { fault: Fault::Unknown, .. }) = link.multi(&write).await {}
            Event::DataRestored
        });
    }
}

/// Finds out what has become of a member's node, whose `mzxid` is no longer the `known` one.
async fn read_rewritten(link: &Link, id: Id, path: String, known: i64) -> Event {
    let rewritten = match link.data(&path).await {
        Ok(node) => node.map(|(data, stat)| (stat.mzxid, (data == REVOKE).then_some(stat.version))),
        Err(_) => link.stat(&path).await.map_or(Some((known, None)), |stat| stat.map(|stat| (stat.mzxid, None))),
    };
    rewritten.map_or(Event::Vanished(id), |(mzxid, revocation)| Event::Rewritten(id, mzxid, revocation))
}
