//! What a service does besides locking: it keeps presences, follows the tree, and writes to it.
//!
//! In the end the observers must agree with the servers, and each presence must be there with its latest data.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::{Stream, StreamExt};
use tokio::sync::Notify;
use zklock::sim::machine::{self, sleep};
use zklock::sim::model;
use zklock::sim::model::Effect;
use zklock::sim::rig::timeout;
use zklock::{BrokerInfo, Error, Locker, Participant, Presence, Tree, TreeChange};

use super::Run;
use super::judge::CHROOT;
use super::plan::{part, pick};
use super::plots::operate_on;

/// Observers of several kinds meet at each of these, and at some of them the locks' own watches too.
const OBSERVED: &[&str] =
    &["/service", "/service/members", "/service/a", "/service/a/x", "/controller", "/locks/Semaphore/leases"];
const ELECTION: &str = "/locks/Election";
const WRITTEN: &[&str] = &["/service/a", "/service/a/x", "/service/a/x/y", "/service/a-b", "/service/a/z"];

/// Data by path, for the nodes that an observer covers.
type Picture = BTreeMap<String, Vec<u8>>;

#[derive(Debug, Clone, Copy)]
enum Observer {
    Data,
    Children,
    Tree,
    /// These three have paths of their own.
    Participants,
    Leader,
    Brokers,
}

#[derive(Default)]
pub(super) struct Service {
    /// What each observer has last seen.
    seen: RefCell<Vec<(Observer, &'static str, Option<Picture>)>>,
    /// The latest data of each presence that should be there. It begins with that presence's number.
    presences: RefCell<BTreeMap<usize, String>>,
    /// Tasks that may still change something.
    active: Cell<usize>,
    ended: Notify,
}

impl Service {
    pub(super) fn start(run: &Rc<Run>) {
        for index in 0..run.plan.service_tasks {
            let (client, run) = (fastrand::usize(..run.clients.len() - 1), run.clone());
            run.service.active.update(|active| active + 1);
            machine::spawn(run.clients[client].process, async move {
                let locker = &run.clients[client].locker;
                let work = async {
                    match index % 4 {
                        0 => run.be_present(locker, index).await,
                        1 => run.write(locker).await,
                        _ => run.follow(locker).await,
                    }
                };
                tokio::select! {
                    biased;
                    () = run.service.ended.notified() => {}
                    () = work => {}
                }
            });
        }
    }
}

impl Run {
    async fn rest(&self) {
        self.service.active.update(|active| active - 1);
        std::future::pending().await
    }

    fn expect<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        match outcome {
            Err(
                Error::UnknownOutcome { .. }
                | Error::Unreachable { .. }
                | Error::NoNode { .. }
                | Error::NodeExists { .. },
            ) => {}
            Err(Error::PermissionDenied { .. }) if self.plan.has(super::Fault::ChangeAcl) => {}
            Err(ref error) => self.judge.flaw(format!("a service's call failed: {error}")),
            Ok(_) => {}
        }
        outcome.ok()
    }

    async fn be_present(&self, locker: &Locker, index: usize) {
        let (mut presence, mut edition, sequential) = (None, 0, fastrand::bool());
        while self.think().await {
            edition += 1;
            let data = format!("{index}:{edition}");
            let limit = part(pick(&[self.plan.ensemble.latency * 4, self.plan.timeout * 4]), 0.0, 1.0);
            // An operator's delete races with what follows.
            if self.plan.has(super::Fault::DeleteNode) && !self.healed.get() && fastrand::u8(..8) == 0 {
                let path = presence.as_ref().map(|presence: &Presence| CHROOT.to_owned() + &presence.path());
                path.inspect(|path| operate_on(path, Effect::Delete(path.clone())));
            }
            match &presence {
                None if sequential => {
                    presence = timeout(limit, locker.presence_sequential("/service/members/s-", &*data))
                        .await
                        .and_then(|made| self.expect(made));
                }
                None => {
                    let path = format!("/service/members/{index}");
                    presence = timeout(limit, locker.presence(&path, &*data)).await.and_then(|made| self.expect(made));
                }
                Some(_) if fastrand::u8(..4) == 0 => presence = None,
                Some(presence) => drop(timeout(limit, presence.set(&*data)).await.map(|set| self.expect(set))),
            }
            let mut presences = self.service.presences.borrow_mut();
            presences.remove(&index);
            presences.extend(presence.is_some().then_some((index, data)));
        }
        self.rest().await;
    }

    async fn write(&self, locker: &Locker) {
        while self.think().await {
            let (path, data) = (pick(WRITTEN), fastrand::u32(..).to_string());
            self.expect(match fastrand::u8(..5) {
                0 | 1 => locker.create(path, data).await,
                2 | 3 => locker.set(path, data).await.map(drop),
                _ => locker.delete_recursive(path).await,
            });
        }
        self.rest().await;
    }

    /// Starts one observer after the other, and keeps the last.
    async fn follow(&self, locker: &Locker) {
        let slot = self.service.seen.borrow().len();
        self.service.seen.borrow_mut().push((Observer::Data, "/", None));
        loop {
            let of_nodes = (pick(&[Observer::Data, Observer::Children, Observer::Tree]), pick(OBSERVED));
            let of_locks =
                [(Observer::Participants, ELECTION), (Observer::Leader, ELECTION), (Observer::Brokers, "/brokers/ids")];
            let (observer, path) = if fastrand::u8(..4) == 0 { pick(&of_locks) } else { of_nodes };
            self.service.seen.borrow_mut()[slot] = (observer, path, None);
            let follow = async {
                match observer {
                    Observer::Data => {
                        let picture =
                            |node: Option<(_, _)>| node.map(|(data, _)| (path.into(), data)).into_iter().collect();
                        self.record(slot, locker.observe_data(path).expect("valid"), picture).await;
                    }
                    Observer::Children => {
                        let picture =
                            |names: Vec<_>| names.iter().map(|name| (format!("{path}/{name}"), Vec::new())).collect();
                        self.record(slot, locker.observe_children(path).expect("valid"), picture).await;
                    }
                    Observer::Participants => {
                        self.record(slot, locker.observe_participants(path).expect("valid"), nodes_of).await
                    }
                    Observer::Leader => {
                        self.record(slot, locker.election(path).expect("valid").observe(), nodes_of).await
                    }
                    Observer::Brokers => {
                        let picture = |all: Vec<BrokerInfo>| {
                            all.into_iter().map(|one| (format!("{path}/{}", one.id), one.data)).collect()
                        };
                        self.record(slot, locker.cluster("/").expect("valid").observe_brokers(), picture).await;
                    }
                    Observer::Tree => {
                        let mut last = None;
                        self.record(slot, locker.observe_tree(path).expect("valid"), |tree| {
                            check_tree(&mut last, tree, path, self.judge.rewinds() > 0)
                        })
                        .await;
                    }
                }
            };
            let a_while = async {
                for _ in 0..pick(&[1, 10, 1000]) {
                    if !self.think().await {
                        self.rest().await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = a_while => {}
                () = follow => panic!("a stream ended"),
            }
        }
    }

    async fn record<T>(
        &self,
        slot: usize,
        mut stream: impl Stream<Item = Result<T, Error>> + Unpin,
        mut picture: impl FnMut(T) -> Picture,
    ) {
        while let Some(item) = stream.next().await {
            // Each change that an observer follows may cost a few requests.
            self.attempts.update(|attempts| attempts + 1);
            self.service.seen.borrow_mut()[slot].2 = self.expect(item).map(&mut picture);
            sleep(part(self.plan.timeout, 0.0, pick(&[0.0, 0.0, 0.0, 0.3]))).await;
        }
    }

    /// Call it once the locks are at rest. It ends the service's tasks.
    pub(super) async fn check_service(&self) {
        // A stray may still be on its way, and is looked for every half timeout.
        if !self.within(20, || self.service.active.get() == 0 && self.disagreement().is_none()).await {
            self.judge.flaw(self.disagreement().unwrap_or("a service's call never ended".into()));
        }
        self.service.ended.notify_waiters();
    }

    pub(super) fn disagreement(&self) -> Option<String> {
        let all: Picture = model::with(|model| {
            let nodes = model.servers[0].tree.nodes.iter();
            nodes.filter_map(|(path, node)| Some((path.strip_prefix(CHROOT)?.into(), node.data.clone()))).collect()
        });
        let members = all.iter().filter(|(path, _)| path.starts_with("/service/members/"));
        let mut present = Vec::from_iter(members.map(|(_, data)| String::from_utf8_lossy(data).into_owned()));
        let mut wanted = Vec::from_iter(self.service.presences.borrow().values().cloned());
        present.sort();
        wanted.sort();
        if present != wanted {
            return Some(format!("the presences are {present:?}, and should be {wanted:?}"));
        }
        self.service.seen.borrow().iter().find_map(|(observer, root, seen)| {
            let covered = |(path, data): (&String, &Vec<u8>)| match (observer, path.strip_prefix(root)?) {
                (Observer::Data | Observer::Tree, "") => Some((path.clone(), data.clone())),
                (Observer::Tree, rest) if rest.starts_with('/') => Some((path.clone(), data.clone())),
                (Observer::Brokers, rest) if rest.starts_with('/') => Some((path.clone(), data.clone())),
                (Observer::Children | Observer::Participants | Observer::Leader, rest)
                    if rest.rfind('/') == Some(0) =>
                {
                    Some((path.clone(), Vec::new()))
                }
                _ => None,
            };
            let mut truth: Picture = all.iter().filter_map(covered).collect();
            if matches!(observer, Observer::Leader) {
                truth =
                    truth.into_iter().min_by_key(|(path, _)| path[path.len() - 10..].to_owned()).into_iter().collect();
            }
            (seen.as_ref() != Some(&truth))
                .then(|| format!("an observer of {observer:?} at {root} sees {seen:?}, and not {truth:?}"))
        })
    }
}

fn nodes_of(participants: impl IntoIterator<Item = Participant>) -> Picture {
    participants.into_iter().map(|one| (one.node_path, Vec::new())).collect()
}

/// A tree has each node's parent, and differs from the last by just its changes. It goes back only if the servers have been `rewound`.
fn check_tree(last: &mut Option<Tree>, tree: Tree, root: &str, rewound: bool) -> Picture {
    let before = last.replace(tree.clone());
    let old = |path| before.as_ref().and_then(|before| before.stat(path));
    let mut changes =
        BTreeMap::from_iter(before.iter().flat_map(Tree::iter).map(|(path, _)| (path, TreeChange::Deleted)));
    for (path, _) in tree.iter() {
        assert!(path == root || tree.get(model::split(path).0).is_some(), "{path} has no parent");
        match (old(path), tree.stat(path).expect("it is listed")) {
            (None, _) => changes.insert(path, TreeChange::Created),
            // A reader that skips states can miss that a node has changed, and has been restored since.
            (Some(old), new) if rewound && old == new && tree.changes().any(|(changed, _)| changed == path) => {
                changes.insert(path, TreeChange::Updated)
            }
            (Some(old), new) if old == new && before.as_ref().and_then(|before| before.get(path)) == tree.get(path) => {
                changes.remove(path)
            }
            (Some(old), new) => {
                assert!(rewound || old.mzxid < new.mzxid, "{path} went back");
                changes.insert(path, TreeChange::Updated)
            }
        };
    }
    assert_eq!(BTreeMap::from_iter(tree.changes()), changes);
    tree.iter().map(|(path, data)| (path.into(), data.into())).collect()
}
