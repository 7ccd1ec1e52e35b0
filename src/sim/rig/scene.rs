//! Tests with a fixed plot, in which only the timing comes from the seed.
//!
//! Waiting costs nothing here, so these suit a test that something does *not* happen.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use tokio::sync::oneshot;

use super::timeout;
use crate::builder::Builder;
use crate::locker::Locker;
use crate::session::Permissions;
use crate::sim::machine::{self, WORLD, sleep};
use crate::sim::model::{self, Effect, Model, Settings, Trap, Tree};

const SEEDS: u64 = 20;
const MOST_CLIENTS: usize = 16;
/// The default session timeout.
const T: Duration = Duration::from_secs(20);

/// Plays `plot` on an ensemble of three, once for each of a few seeds.
///
/// # Panics
///
/// With the seed and the end of its trace, if the plot or a locker panics, or the plot does not end.
pub fn play(plot: impl AsyncFn(&Scene) + Copy + 'static) {
    for seed in 0..SEEDS {
        let play = async move {
            model::start(Settings { guarded_exists: seed % 4 >= 2, ..Settings::plain(T) }, MOST_CLIENTS);
            machine::set_lag(Duration::from_millis(seed % 2));
            timeout(T * 100, plot(&Scene { clients: Cell::new(0) })).await.expect("the plot never ended");
        };
        let machine::Ending { panics, trace, .. } = machine::run(seed, true, play);
        let lines = Vec::from_iter(trace.lines());
        let end = lines[lines.len().saturating_sub(40)..].join("\n");
        assert!(panics.is_empty(), "{end}\nseed {seed}: {}", panics.join("\n"));
    }
}

/// The servers, as an operator sees them.
pub struct Scene {
    clients: Cell<usize>,
}

fn tree<T>(look: impl FnOnce(&Tree) -> T) -> T {
    model::with(|model| look(&model.servers[model.leader().expect("a leader")].tree))
}

fn operate(effects: impl FnOnce(&Tree) -> Vec<Effect>) {
    assert!(model::with(|model| model.operate(effects)), "nothing was changed");
}

impl Scene {
    /// A connected locker in a process of its own.
    pub async fn client(&self) -> Client {
        self.client_with(Locker::builder()).await
    }

    /// The same with other settings.
    pub async fn client_with(&self, builder: Builder) -> Client {
        self.client_at(&[1, 2, 3], builder).await
    }

    /// The same with other ports in its connect string. The members have 1 to 3, and any other is a load balancer's.
    pub async fn client_at(&self, ports: &[u16], builder: Builder) -> Client {
        let index = self.clients.replace(self.clients.get() + 1);
        let servers = Vec::from_iter(ports.iter().map(|port| format!("{}:{port}", super::host(index))));
        let start = || builder.connect_lazy(&servers.join(","));
        let process = machine::add_process(1.0);
        let locker = machine::inside(process, start).expect("the settings are valid");
        self.settle().await;
        Client { locker, index, process }
    }

    /// Waits for as long as hundreds of round trips take.
    pub async fn settle(&self) {
        self.wait(1).await;
    }

    /// Lets this many seconds pass.
    pub async fn wait(&self, seconds: u64) {
        sleep(Duration::from_secs(seconds)).await;
    }

    /// Runs `work` in a task, until it has got as far as it can.
    pub async fn start<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> Task<T> {
        let (mut done, output) = oneshot::channel();
        machine::spawn(WORLD, async move {
            tokio::select! {
                biased;
                () = done.closed() => {}
                output = work => drop(done.send(output)),
            }
        });
        self.settle().await;
        Task(output)
    }

    /// The paths of a node's children, ordered by their last ten characters.
    pub fn queue(&self, path: &str) -> Vec<String> {
        let mut names =
            tree(|tree| Vec::from_iter(tree.nodes.get(path).into_iter().flat_map(|node| node.children.clone())));
        names.sort_by_key(|name| name[name.len().saturating_sub(10)..].to_owned());
        names.iter().map(|name| format!("{path}/{name}")).collect()
    }

    /// Starts to delete these nodes, in this order and in one transaction.
    pub fn delete(&self, paths: &[&str]) {
        operate(|_| paths.iter().map(|path| Effect::Delete(path.to_string())).collect());
    }

    /// Has each sync of every server's log take this long from now on.
    pub fn slow_disks(&self, sync: Duration) {
        model::with(|model| model.servers.iter_mut().for_each(|server| server.slow_disk = vec![sync]));
    }

    /// Cuts every server off from the others, for good. Each goes on serving its clients for a while.
    pub fn split_servers(&self) {
        model::with(|model| {
            let size = model.servers.len();
            let links = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
            model.stalls.extend(links.filter(|(from, to)| from != to).map(|link| (link, 1)));
        });
    }

    /// The index of a member that does not lead.
    pub fn a_follower(&self) -> usize {
        model::with(|model| (model.leader().expect("a leader") + 1) % model.servers.len())
    }

    /// Freezes a member for good. It takes connections, and says nothing.
    pub fn freeze(&self, member: usize) {
        model::with(|model| model.set_paused(member, true));
    }

    /// Has all but one member turn their clients away for `span`, and then elect a leader.
    pub async fn stop_others_for(&self, member: usize, span: Duration) {
        let others = Vec::from_iter((0..model::with(|model| model.servers.len())).filter(|other| *other != member));
        model::with(|model| others.iter().for_each(|other| model.kill(*other)));
        sleep(span).await;
        model::with(|model| {
            others.iter().for_each(|other| model.servers[*other].kills -= 1);
            model.elect();
        });
    }

    /// Copies the servers' data. The result restarts them all on that copy.
    pub fn back_up(&self) -> impl FnOnce() + use<> {
        let copy = model::with(|model| model.copy());
        move || {
            model::with(|model| {
                (0..model.servers.len()).for_each(|member| model.kill(member));
                model.rewind(&copy);
                model.servers.iter_mut().for_each(|server| server.kills -= 1);
                model.elect();
            })
        }
    }

    /// Starts to give everyone just these rights on a node.
    pub fn allow(&self, path: &str, rights: Permissions) {
        operate(|_| vec![Effect::SetRights(path.into(), rights)]);
    }

    /// Starts to give a node's children their numbers from `next` on.
    pub fn set_counter(&self, path: &str, next: i32) {
        operate(|_| vec![Effect::SetCounter(path.into(), next)]);
    }
}

/// A locker, and its links to the servers.
pub struct Client {
    locker: Locker,
    index: usize,
    process: machine::Process,
}

impl Deref for Client {
    type Target = Locker;

    fn deref(&self) -> &Locker {
        &self.locker
    }
}

impl Client {
    /// Starts to end its session from outside.
    pub fn expire(&self) {
        operate(|tree| tree.end_of(self.session_id().expect("a session")));
    }

    /// Whether the servers' replies and events wait on their way to it.
    pub fn hold_replies(&self, held: bool) {
        model::with(|model| model.uplinks[self.index].held_replies = held.into());
        model::with(Model::catch_up);
    }

    /// Ends its connection, and while `cut`, refuses it another.
    pub fn cut(&self, cut: bool) {
        model::with(|model| model.uplinks[self.index].refusals = cut.into());
        if cut {
            model::with(|model| model.break_links(self.index, true));
        }
    }

    /// Stops its session thread for `span`. The plot's own tasks go on.
    pub async fn pause(&self, span: Duration) {
        machine::pause(self.process, span).await;
    }

    /// Has the servers throttle this share of its requests from now on.
    pub fn throttle(&self, share: f64) {
        model::with(|model| model.uplinks[self.index].throttles = vec![share]);
    }

    /// Whether its server is the ensemble's leader.
    pub fn is_on_leader(&self) -> bool {
        model::with(|model| model.leader() == Some(model.server_of(self.index)))
    }

    /// Ends its connection just after its next change has gone out.
    pub fn lose_next_reply(&self) {
        model::with(|model| model.uplinks[self.index].trap = Some(Trap::LoseReply));
    }
}

/// See [`Scene::start`]. Dropping it cancels its work.
pub struct Task<T>(oneshot::Receiver<T>);

impl<T> Task<T> {
    /// Whether it has not finished.
    pub fn waits(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for it to finish.
    pub async fn output(self) -> T {
        self.0.await.expect("it is not cancelled")
    }
}
