//! The faults that turn the servers' history back, so that they hand out old zxids again.

use std::time::Duration;

use zklock::sim::faults::during;
use zklock::sim::machine::{sleep, trace};
use zklock::sim::model::{self, Effect, Tree};

use super::judge::Generations;
use super::plan::{part, pick};
use super::{Run, first_nodes};

/// Takes a copy, and restores it once it has this `age`. Its sessions come back, with their nodes.
pub(super) async fn restore(run: &Run, age: Duration) {
    let (copy, generations) = (model::with(|model| model.copy()), run.judge.generations());
    sleep(age).await;
    rewind(run, copy, generations).await;
}

/// Gives the servers either their first nodes, or the nodes of today with the same zxids and other values.
pub(super) async fn refill(run: &Run) {
    let mut tree = Tree::default();
    if fastrand::bool() {
        first_nodes().iter().for_each(|effect| tree.apply(effect, 1));
        return rewind(run, tree, Generations::default()).await;
    }
    tree = model::with(|model| model.copy());
    for session in Vec::from_iter(tree.sessions.keys().copied()) {
        tree.end_of(session).iter().for_each(|effect: &Effect| tree.apply(effect, tree.zxid));
    }
    for (_, node) in tree.nodes.iter_mut().filter(|(path, _)| path.starts_with("/sim/service/a")) {
        node.data.iter_mut().for_each(|digit| *digit = fastrand::u8(b'0'..=b'9'));
    }
    rewind(run, tree, run.judge.generations()).await;
}

async fn rewind(run: &Run, tree: Tree, generations: Generations) {
    let t = run.plan.timeout;
    // A grant needs a lease, which on the slowest clock runs for 4T/7.
    run.judge.rewind(&tree, generations, t * 4 / 7);
    trace!("REWOUND to zxid {}.{}", tree.zxid >> 32, tree.zxid as u32);
    // The copy may have been taken while a fault had taken a right.
    run.restricted.borrow_mut().extend(tree.restricted().cloned());
    during(part(t, 0.0, pick(&[0.05, 0.3, 1.5])), |model, begins| {
        for member in 0..model.servers.len() {
            if begins { model.kill(member) } else { model.servers[member].kills -= 1 }
        }
        if begins { model.rewind(&tree) } else { model.elect() }
    })
    .await;
}
