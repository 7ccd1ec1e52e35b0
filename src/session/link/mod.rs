//! One ZooKeeper session, as the tasks on the session thread see it: its connection and its lease.

mod audit;
mod background;
mod batch;
mod books;
mod connections;
mod directories;
mod ephemerals;
mod inherit;
mod jams;
mod leases;
mod ledger;
mod members;
mod outbox;
mod parents;
mod patience;
mod requests;
mod standing;
mod suspects;
mod throttle;
mod wards;
mod watch;
mod xids;

use std::rc::Rc;
use std::sync::Arc;

use background::Background;
pub(crate) use batch::Listed;
use books::Books;
pub(crate) use books::{Booking, Space};
use connections::Connections;
pub(super) use connections::Parting;
pub(crate) use directories::{MARK, is_marked};
pub(crate) use ephemerals::{Ephemeral, Name};
use inherit::ContenderAcls;
pub(crate) use inherit::{AclOf, Acls};
pub(crate) use leases::Demand;
use leases::Leases;
use outbox::Outbox;
use parents::Parents;
pub(crate) use requests::{MultiFault, batches};
use standing::StandingWatches;
pub(crate) use standing::{Interest, News, Subscription};
use throttle::Throttle;
use watch::Watches;
pub(crate) use watch::{ChildrenVersion, Until, WatchState};

use super::dial::Handshake;
use super::keeper::Keeper;
use super::room::Room;
use super::{Config, Roster, Sharing};
use crate::error::LossReason;

/// Once its session has ended, no new request on a link ever returns. Whoever uses one also listens to
/// [`Links`](super::Links), and drops it then.
///
/// Each part's fields are private to its file, which also has the methods of the link that use them.
pub(crate) struct Link {
    pub(crate) config: Arc<Config>,
    /// Empty for none. Every method takes paths relative to it.
    pub(crate) chroot: String,
    pub(crate) room: Arc<Room>,
    pub(crate) sharing: Rc<Sharing>,
    roster: Arc<Roster>,

    connections: Connections,
    leases: Leases,
    throttle: Throttle,
    outbox: Outbox,
    parents: Parents,
    contender_acls: ContenderAcls,
    /// A path has its waiters in only one of these two at a time.
    watches: Watches,
    standing: StandingWatches,
    /// Every ephemeral create is in the books when it is sent, and a node that they cover is never taken for a stray.
    books: Rc<Books>,
    background: Background,
}

impl Link {
    /// `number` is how many connections the locker has had before.
    pub(super) fn new(keeper: &Keeper, handshake: Handshake, number: u64) -> Rc<Self> {
        Rc::new_cyclic(|link| Self {
            config: keeper.config.clone(),
            chroot: keeper.servers.chroot.clone(),
            room: keeper.room.clone(),
            sharing: Rc::default(),
            roster: keeper.servers.clone(),
            leases: Leases::new(handshake.connection.session().timeout),
            connections: Connections::new(handshake, number, keeper.health.clone()),
            throttle: Throttle::new(),
            outbox: Outbox::default(),
            parents: Parents::new(keeper.config.container_parents),
            contender_acls: ContenderAcls::new(&keeper.config.node_acl),
            watches: Watches::default(),
            standing: StandingWatches::default(),
            books: Rc::default(),
            background: Background::new(link.clone()),
        })
    }

    /// Ends every hold of the session.
    pub(super) fn end(&self, reason: LossReason) {
        let unstarted = self.background.end();
        self.leases.current().end(reason);
        self.books.log_losses();
        self.outbox.clear();
        drop(unstarted);
    }

    /// What a session does in the background, besides its heartbeats. Never returns.
    pub(super) async fn maintain(self: &Rc<Self>) {
        tokio::join!(
            self.expire_leases(),
            self.audit_after_losses(),
            self.audit_when_unsure(),
            self.remove_strays(),
            self.follow_members(),
            self.background.run()
        );
    }
}
