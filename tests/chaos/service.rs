//! What each client does besides locking: it keeps two presences, and follows everyone's.
//!
//! After each round of faults the campaign writes a new number to [`ROUND`]. Each client copies it into its
//! presences, and reports once its tree and its list of names show just two presences of each client, with that number.

use std::convert::Infallible;

use futures_util::StreamExt;
use zklock::{Error, Locker, Tree};

use crate::client::Orders;
use crate::history::Report;
use crate::process::report;

pub(crate) const ROUND: &str = "/round";
const MEMBERS: &str = "/members";

pub(crate) async fn run(locker: &Locker, orders: &Orders) -> Result<Infallible, Error> {
    tokio::select! {
        outcome = answer_rounds(locker, orders) => outcome,
        outcome = follow_members(locker, orders) => outcome,
    }
}

/// The data keeps changing between rounds, so that faults meet writes and events on their way.
async fn answer_rounds(locker: &Locker, orders: &Orders) -> Result<Infallible, Error> {
    let named = locker.presence(&format!("{MEMBERS}/{}", orders.client), "0").await?;
    let numbered = locker.presence_sequential(&format!("{MEMBERS}/{}-", orders.client), "0").await?;
    let (mut rounds, mut round) = (locker.observe_data(ROUND)?, b"0".to_vec());
    loop {
        if let Ok(item) = tokio::time::timeout(orders.session_timeout / 4, rounds.next()).await {
            round = item.expect("the stream ended")?.map_or(round, |(data, _)| data);
        }
        for presence in [&named, &numbered] {
            match presence.set(&*round).await {
                // The node that is in the way is that of this client's last session.
                Ok(()) | Err(Error::Unreachable { .. } | Error::NodeExists { .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

async fn follow_members(locker: &Locker, orders: &Orders) -> Result<Infallible, Error> {
    let (mut trees, mut listings) = (locker.observe_tree(MEMBERS)?, locker.observe_children(MEMBERS)?);
    let (mut tree, mut names, mut reported) = (None::<Tree>, Vec::new(), 0);
    loop {
        tokio::select! {
            item = trees.next() => tree = Some(item.expect("the stream ended")?),
            item = listings.next() => names = item.expect("the stream ended")?,
        }
        let whole = |tree: &&Tree| names.len() == 2 * orders.clients && tree.children(MEMBERS).eq(&names);
        let Some(tree) = tree.as_ref().filter(whole) else { continue };
        let rounds = tree.iter().skip(1).map(|(_, data)| str::from_utf8(data).unwrap().parse().unwrap());
        if let Some(round) = rounds.min().filter(|round| *round > reported) {
            reported = round;
            report(Report::Converged { client: orders.client, round });
        }
    }
}
