//! The nodes and sessions that a server stores, and what each read and write does with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::session::{Acl, Contents, Fault, Mode, Op, Permissions, Stat};

#[derive(Clone)]
pub struct Tree {
    pub nodes: BTreeMap<String, Znode>,
    /// Each with its timeout.
    pub sessions: BTreeMap<i64, Duration>,
    /// The last transaction in it.
    pub zxid: i64,
    /// The time of the transaction that is being applied, in milliseconds since 1970.
    pub(super) time: i64,
    /// The owner and the path of each ephemeral node.
    owned: BTreeSet<(i64, String)>,
}

/// A node as it was before an effect, or `None` if there was none, and its parent's `Stat` and counter.
pub(super) struct Undo(String, Option<Znode>, (Stat, i32));

#[derive(Clone)]
pub struct Znode {
    pub data: Vec<u8>,
    pub stat: Stat,
    pub children: BTreeSet<String>,
    /// Everyone has the same.
    rights: Permissions,
    pub(super) container: bool,
    /// The next sequence number.
    pub counter: i32,
}

/// One effect of a transaction. It is checked once, by the leader, and then applied by every server.
#[derive(Debug, Clone)]
pub enum Effect {
    Create { path: String, data: Vec<u8>, rights: Permissions, owner: i64, container: bool },
    Delete(String),
    SetData(String, Vec<u8>),
    SetRights(String, Permissions),
    SetCounter(String, i32),
    OpenSession(i64, Duration),
    CloseSession(i64),
}

pub fn split(path: &str) -> (&str, &str) {
    let (parent, name) = path.rsplit_once('/').expect("paths are absolute");
    (if parent.is_empty() { "/" } else { parent }, name)
}

impl Znode {
    fn new(data: Vec<u8>, rights: Permissions, owner: i64, container: bool, (zxid, time): (i64, i64)) -> Self {
        let ((ctime, mtime), (version, cversion, aversion, num_children)) = ((time, time), Default::default());
        let (czxid, mzxid, pzxid, data_length) = (zxid, zxid, zxid, data.len() as i32);
        let stat = Stat {
            czxid,
            mzxid,
            pzxid,
            ctime,
            mtime,
            version,
            cversion,
            aversion,
            ephemeral_owner: owner,
            data_length,
            num_children,
        };
        Self { data, stat, children: BTreeSet::new(), rights, container, counter: 0 }
    }

    fn allow(&self, right: Permissions) -> Result<&Self, Fault> {
        if self.rights | right == self.rights { Ok(self) } else { Err(Fault::NoAuth) }
    }

    fn at(&self, version: Option<i32>) -> Result<&Self, Fault> {
        if version.is_none_or(|version| version == self.stat.version) { Ok(self) } else { Err(Fault::BadVersion) }
    }

    fn children_changed(&mut self, zxid: i64) {
        (self.stat.pzxid, self.stat.num_children) = (zxid, self.children.len() as i32);
        self.stat.cversion = self.counter.wrapping_mul(2).wrapping_sub(self.stat.num_children);
    }
}

/// What an ACL allows, if it is one entry for anyone. The model has no others.
pub(crate) fn rights(acl: &[Acl]) -> Option<Permissions> {
    use Permissions as P;
    let choices = [P::READ, P::WRITE, P::CREATE, P::DELETE, P::ADMIN];
    let combine = |bits: u8| (0..5).filter(|bit| bits >> bit & 1 == 1).map(|bit| choices[bit]).reduce(|a, b| a | b);
    static KNOWN: std::sync::OnceLock<Vec<(Acl, Permissions)>> = std::sync::OnceLock::new();
    let known =
        KNOWN.get_or_init(|| (1..32).rev().filter_map(combine).map(|rights| (Acl::anyone(rights), rights)).collect());
    known.iter().find(|(entry, _)| std::slice::from_ref(entry) == acl).map(|(_, rights)| *rights)
}

impl Default for Tree {
    fn default() -> Self {
        let own_node = |path: &str, children: &[&str]| {
            let mut node = Znode::new(Vec::new(), Permissions::ALL, 0, false, (0, 0));
            node.children.extend(children.iter().map(|name| name.to_string()));
            node.children_changed(0);
            (path.to_owned(), node)
        };
        let nodes = [
            own_node("/", &["zookeeper"]),
            own_node("/zookeeper", &["config", "quota"]),
            own_node("/zookeeper/config", &[]),
            own_node("/zookeeper/quota", &[]),
        ];
        Self { nodes: nodes.into(), sessions: BTreeMap::new(), zxid: 0, time: 0, owned: BTreeSet::new() }
    }
}

impl Tree {
    fn node(&self, path: &str) -> Result<&Znode, Fault> {
        self.nodes.get(path).ok_or(Fault::NoNode)
    }

    pub(super) fn readable(&self, path: &str) -> Result<&Znode, Fault> {
        self.node(path)?.allow(Permissions::READ)
    }

    pub(super) fn contents(&self, path: &str) -> Result<Contents, Fault> {
        self.readable(path).map(|node| (node.data.clone(), node.stat))
    }

    pub(super) fn acl(&self, path: &str) -> Result<(Vec<Acl>, Stat), Fault> {
        let node = self.node(path)?;
        node.allow(Permissions::READ)
            .or(node.allow(Permissions::ADMIN))
            .map(|node| (vec![Acl::anyone(node.rights)], node.stat))
    }

    pub fn ephemerals(&self) -> impl Iterator<Item = (&String, i64)> {
        self.owned.iter().map(|(owner, path)| (path, *owner))
    }

    pub(super) fn ephemerals_of(&self, session: i64) -> impl Iterator<Item = &String> {
        self.owned.range((session, String::new())..(session + 1, String::new())).map(|(_, path)| path)
    }

    /// The nodes on which not everyone has every right.
    pub fn restricted(&self) -> impl Iterator<Item = &String> {
        self.nodes.iter().filter(|(_, node)| node.rights != Permissions::ALL).map(|(path, _)| path)
    }

    /// The effect that `op` of `session` would have now.
    pub(super) fn check(&self, op: &Op, session: i64) -> Result<Option<Effect>, Fault> {
        Ok(Some(match op {
            Op::Check { path, version } => return self.readable(path)?.at(*version).map(|_| None),
            Op::Create { path, data, mode, acl } => {
                let parent = self.node(split(path).0)?.allow(Permissions::CREATE)?;
                let sequential = matches!(mode, Mode::EphemeralSequential | Mode::PersistentSequential);
                let path = if sequential { format!("{path}{:010}", parent.counter) } else { path.clone() };
                if self.nodes.contains_key(&path) {
                    return Err(Fault::NodeExists);
                } else if parent.stat.ephemeral_owner != 0 {
                    return Err(Fault::Other("it lies under an ephemeral node (code -108)".into()));
                }
                let owner = if matches!(mode, Mode::Ephemeral | Mode::EphemeralSequential) { session } else { 0 };
                Effect::Create {
                    path,
                    data: data.clone(),
                    rights: rights(acl)
                        .ok_or_else(|| Fault::Other("`sim::ZooKeeper` does not model its ACL".into()))?,
                    owner,
                    container: *mode == Mode::Container,
                }
            }
            Op::SetData { path, data, version } => {
                self.node(path)?.allow(Permissions::WRITE)?.at(*version)?;
                Effect::SetData(path.clone(), data.clone())
            }
            Op::Delete { path, version } => {
                self.node(split(path).0)?.allow(Permissions::DELETE)?;
                if !self.node(path)?.at(*version)?.children.is_empty() {
                    return Err(Fault::NotEmpty);
                }
                Effect::Delete(path.clone())
            }
        }))
    }

    /// What takes back the `effect` of a multi's step, once that has been applied.
    pub(super) fn undo_of(&self, effect: &Effect) -> Undo {
        let (Effect::Create { path, .. } | Effect::Delete(path) | Effect::SetData(path, _)) = effect else {
            unreachable!("no step has another effect")
        };
        // The node's children are left out, since there may be many.
        let childless = |node: &Znode| Znode { data: node.data.clone(), children: BTreeSet::new(), ..*node };
        let parent = &self.nodes[split(path).0];
        Undo(path.clone(), self.nodes.get(path).map(childless), (parent.stat, parent.counter))
    }

    pub(super) fn undo(&mut self, Undo(path, before, parent_before): Undo) {
        let ((parent, name), after) = (split(&path), self.nodes.remove(&path));
        let children = after.map(|after| {
            self.owned.remove(&(after.stat.ephemeral_owner, path.clone()));
            after.children
        });
        if let Some(parent) = self.nodes.get_mut(parent) {
            (parent.stat, parent.counter) = parent_before;
            if before.is_some() {
                parent.children.insert(name.into())
            } else {
                parent.children.remove(name)
            };
        }
        if let Some(before) = before {
            self.owned.extend(Some((before.stat.ephemeral_owner, path.clone())).filter(|(owner, _)| *owner != 0));
            self.nodes.insert(path, Znode { children: children.unwrap_or_default(), ..before });
        }
    }

    pub fn apply(&mut self, effect: &Effect, zxid: i64) {
        fn checked<T>(node: Option<T>) -> T {
            node.expect("the leader has checked the effect")
        }
        match effect {
            Effect::Create { path, data, rights, owner, container } => {
                self.nodes
                    .insert(path.clone(), Znode::new(data.clone(), *rights, *owner, *container, (zxid, self.time)));
                self.owned.extend((*owner != 0).then(|| (*owner, path.clone())));
                let parent = checked(self.nodes.get_mut(split(path).0));
                parent.children.insert(split(path).1.into());
                // A server moves the `pzxid` only together with the counter, which sticks at its limit.
                let pzxid = if parent.counter == i32::MAX { parent.stat.pzxid } else { zxid };
                parent.counter = parent.counter.saturating_add(1);
                parent.children_changed(pzxid);
            }
            Effect::Delete(path) => {
                self.owned.remove(&(checked(self.nodes.remove(path)).stat.ephemeral_owner, path.clone()));
                let parent = checked(self.nodes.get_mut(split(path).0));
                parent.children.remove(split(path).1);
                parent.children_changed(zxid);
            }
            Effect::SetData(path, data) => {
                let Znode { data: stored, stat, .. } = checked(self.nodes.get_mut(path));
                (*stored, stat.mzxid, stat.mtime, stat.version, stat.data_length) =
                    (data.clone(), zxid, self.time, stat.version + 1, data.len() as i32);
            }
            Effect::SetRights(path, rights) => {
                let node = checked(self.nodes.get_mut(path));
                (node.rights, node.stat.aversion) = (*rights, node.stat.aversion + 1);
            }
            Effect::SetCounter(path, counter) => {
                let node = checked(self.nodes.get_mut(path));
                node.counter = *counter;
                node.children_changed(node.stat.pzxid);
            }
            Effect::OpenSession(session, timeout) => drop(self.sessions.insert(*session, *timeout)),
            Effect::CloseSession(session) => drop(self.sessions.remove(session)),
        }
    }
}
