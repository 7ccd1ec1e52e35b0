//! What a plain client does to a real server, done to the tree of a `sim::ZooKeeper`.

use std::time::Duration;

use zklock::Permissions;
use zklock::sim::model::{Effect, Tree, Znode, split};
use zklock::sim::{self, ZooKeeper};
use zklock_testcontainers::Cut;
use zookeeper_client::{self as zk, CreateMode};

/// The owner of the operator's ephemeral nodes.
const SESSION: i64 = 1 << 40;

pub fn cut(how: Cut) -> sim::Cut {
    match how {
        Cut::Close => sim::Cut::Close,
        Cut::Reset => sim::Cut::Reset,
        Cut::Silence => sim::Cut::Silence,
    }
}

pub struct Operator {
    server: ZooKeeper,
    root: String,
}

impl Operator {
    /// Makes the node `root`, which is its chroot.
    pub fn new(server: &ZooKeeper, root: &str) -> Self {
        let session = Effect::OpenSession(SESSION, Duration::from_secs(3600));
        server.operate(|_| vec![session, creation(root, b"", CreateMode::Persistent)]).unwrap();
        Self { server: server.clone(), root: root.into() }
    }

    fn whole(&self, path: &str) -> String {
        self.root.clone() + if path == "/" { "" } else { path }
    }

    fn read<T>(&self, path: &str, look: impl FnOnce(&Znode) -> T) -> Result<T, zk::Error> {
        let found = self.server.with_model(|model| model.servers[0].tree.nodes.get(&self.whole(path)).map(look));
        found.ok_or(zk::Error::NoNode)
    }

    /// Commits what `choose` makes of a node's whole path and the tree.
    fn write(
        &self,
        path: &str,
        choose: impl FnOnce(String, &Tree) -> Result<Vec<Effect>, zk::Error>,
    ) -> Result<(), zk::Error> {
        let mut outcome = Ok(());
        let effects = |tree: &Tree| choose(self.whole(path), tree).map_err(|error| outcome = Err(error));
        self.server.operate(|tree| effects(tree).unwrap_or_default()).unwrap();
        outcome
    }

    fn change(&self, path: &str, effect: impl FnOnce(String) -> Effect) -> Result<(), zk::Error> {
        self.write(path, |path, tree| tree.nodes.get(&path).map(|_| vec![effect(path)]).ok_or(zk::Error::NoNode))
    }

    pub fn get(&self, path: &str) -> Result<(Vec<u8>, zk::Stat), zk::Error> {
        macro_rules! copy {
            ($stat:expr, $($field:ident)*) => { zk::Stat { $($field: $stat.$field),* } };
        }
        self.read(path, |Znode { data, stat, .. }| {
            let stat =
                copy!(stat, czxid mzxid pzxid ctime mtime version cversion aversion ephemeral_owner data_length num_children);
            (data.clone(), stat)
        })
    }

    pub fn children(&self, path: &str) -> Result<Vec<String>, zk::Error> {
        self.read(path, |node| node.children.iter().cloned().collect())
    }

    pub fn create_all(&self, path: &str, data: &[u8], mode: CreateMode) -> String {
        let mut number = String::new();
        let outcome = self.write(path, |path, tree| {
            if matches!(mode, CreateMode::EphemeralSequential | CreateMode::PersistentSequential) {
                number = format!("{:010}", tree.nodes.get(split(&path).0).map_or(0, |parent| parent.counter));
            } else if tree.nodes.contains_key(&path) {
                return Err(zk::Error::NodeExists);
            }
            let parents = path.match_indices('/').skip(1).map(|(end, _)| &path[..end]);
            let missing = parents.filter(|parent| !tree.nodes.contains_key(*parent));
            let parents = missing.map(|parent| creation(parent, b"", CreateMode::Persistent));
            Ok(parents.chain([creation(&format!("{path}{number}"), data, mode)]).collect())
        });
        outcome.map(|()| format!("{path}{number}")).unwrap()
    }

    pub fn overwrite(&self, path: &str, data: &[u8]) -> Result<zk::Stat, zk::Error> {
        self.change(path, |path| Effect::SetData(path, data.into()))?;
        Ok(self.get(path)?.1)
    }

    pub fn allow(&self, path: &str, rights: zk::Permission) -> Result<(), zk::Error> {
        use Permissions as Ours;
        use zk::Permission as Theirs;
        let theirs = [Theirs::READ, Theirs::WRITE, Theirs::CREATE, Theirs::DELETE, Theirs::ADMIN];
        let pairs = theirs.into_iter().zip([Ours::READ, Ours::WRITE, Ours::CREATE, Ours::DELETE, Ours::ADMIN]);
        let ours = pairs.filter(|(right, _)| rights.has(*right)).map(|(_, right)| right).reduce(|a, b| a | b);
        self.change(path, |path| Effect::SetRights(path, ours.unwrap()))
    }

    pub fn remove(&self, path: &str) -> Result<(), zk::Error> {
        self.write(path, |path, tree| match tree.nodes.get(&path) {
            None => Err(zk::Error::NoNode),
            Some(node) if node.children.is_empty() => Ok(vec![Effect::Delete(path)]),
            Some(_) => Err(zk::Error::NotEmpty),
        })
    }
}

fn creation(path: &str, data: &[u8], mode: CreateMode) -> Effect {
    let owner = if matches!(mode, CreateMode::Ephemeral | CreateMode::EphemeralSequential) { SESSION } else { 0 };
    let container = mode == CreateMode::Container;
    Effect::Create { path: path.into(), data: data.into(), rights: Permissions::ALL, owner, container }
}
