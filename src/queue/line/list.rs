//! Listing the queue: when to, and what a listing says about the members.

use std::rc::Rc;

use super::Line;
use super::members::Phase;
use super::view::View;
use crate::error::{Error, RecipeKind};
use crate::queue::listing::{Listing, Strangers};
use crate::queue::node::Node;
use crate::session::{ChildrenVersion, Link};

/// A waiter with more members than this ahead of it is left for a later listing to show.
const WINDOW: usize = 64;
/// Listings in flight. Beyond this, new members share the next one.
const MOST_IN_FLIGHT: usize = 4;

/// Which listing a reply is for: its serial, and how many connections had ended when it was requested.
pub(super) struct ListingId(u64, u64);

#[derive(Default)]
pub(super) struct Lists {
    /// How many have been requested, which is the serial of the last.
    pub(super) sent: u64,
    /// The serial of the one that the view is from.
    applied: u64,
    /// How many connections had ended when that one was requested, and its [`Listing::version`].
    pub(super) seen: (u64, Option<ChildrenVersion>),
    pub(super) in_flight: usize,
    /// Whether the first waiter cannot go on without another.
    pub(super) wanted: bool,
    /// Kept between listings only if there are any.
    strangers: Option<Rc<Strangers>>,
}

impl Lists {
    /// Counts a listing that is about to be requested. Returns what earlier ones have learnt of strangers too.
    pub(super) fn begin(&mut self, disconnects: u64) -> (ListingId, Rc<Strangers>) {
        self.sent += 1;
        self.in_flight += 1;
        (ListingId(self.sent, disconnects), self.strangers.get_or_insert_default().clone())
    }
}

impl Line {
    /// `created` says that creates have just gone out, which a listing can follow in the same round trip.
    pub(super) fn send_list(&mut self, link: &Rc<Link>, created: bool) {
        let (lists, members) = (&self.lists, self.members.by_phase());
        let follows_creates = created && members.waiters.len() < WINDOW && lists.in_flight < MOST_IN_FLIGHT;
        let shows_a_waiter = || {
            members.unlisted.first().is_some_and(|first| {
                members.waiters.count_before(first) <= WINDOW
                    || members.impatient.keys().rev().any(|node| members.unlisted.contains_key(node))
            })
        };
        if follows_creates || lists.in_flight == 0 && (lists.wanted || shows_a_waiter()) {
            self.list(link);
        }
    }

    pub(super) fn listed(&mut self, link: &Rc<Link>, which: ListingId, listing: Result<Listing, Error>) {
        self.lists.in_flight -= 1;
        self.lists.wanted = false;
        self.lists.strangers.take_if(|strangers| Rc::get_mut(strangers).is_some_and(Strangers::is_empty));
        match listing {
            Ok(listing) if which.0 > self.lists.applied => self.apply(link, which, listing),
            Ok(_) => {}
            Err(error) => {
                mark!("a listing is refused");
                for id in Vec::from_iter(self.members.by_phase().waiters.values().copied()) {
                    self.refuse(Some(link), id, error.clone());
                }
            }
        }
    }

    /// Makes `listing` the view. The members that it shows start to wait, and those that it lacks have lost their nodes.
    fn apply(&mut self, link: &Rc<Link>, ListingId(serial, disconnects): ListingId, listing: Listing) {
        self.sweeper.inspect(self.path(), &listing);
        let Listing { mut nodes, semaphore, version, .. } = listing;
        let members = self.members.by_phase();
        nodes.retain(|node| !members.leaving.contains_key(node));
        let firsts = first_of_each_kind(&nodes);
        let (mut missing, mut shown) = (Vec::new(), Vec::new());
        for (node, &id) in members.holders.iter().chain(members.waiters.iter()) {
            if nodes.binary_search(node).is_err() {
                missing.push(id);
            } else if members.unlisted.contains_key(node) {
                let clash = firsts.iter().filter(|first| **first < node).find_map(|first| node.kind.clash(first.kind));
                shown.push((id, clash.or(semaphore.then_some(RecipeKind::Semaphore))));
            }
        }
        for id in missing {
            mark!("a listing lacks a member's node");
            match self.members.phase(id).and_then(Phase::place) {
                Some(place) if serial > place.lists_before => self.vanished(id),
                // The listing may be older than the node, or the node may have gone. The next one tells.
                _ => self.members.shift(id, Phase::unlisted),
            }
        }

        let members = self.members.by_phase();
        self.view = View::new(nodes, members.waiters.keys().next_back(), |node| members.contains(node), disconnects);
        (self.lists.applied, self.lists.seen) = (serial, (disconnects, version));
        for (id, other_recipe) in shown {
            self.members.shift(id, Phase::listed);
            if let Some(recipe) = other_recipe {
                mark!("a contender meets another recipe");
                self.refuse(Some(link), id, Error::WrongRecipe { path: self.path().to_string(), recipe });
            }
        }
    }
}

fn first_of_each_kind(nodes: &[Node]) -> Vec<&Node> {
    let mut firsts: Vec<&Node> = Vec::new();
    for node in nodes {
        if firsts.iter().all(|first| first.kind != node.kind) {
            firsts.push(node);
        }
    }
    firsts
}
