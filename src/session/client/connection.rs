//! One zookeeper-client `Client`, as a [`Connection`].

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use zookeeper_client as zk;

use super::codes::{fault, write_fault};
use super::task::SocketTask;
use super::watches::{Removal, Shared, Standing};
use crate::session::connection::{Connection, Contents, Depth, Events, Reply, SessionKey, Watch};
use crate::session::{Acl, Fault, Mode, Op, Stat, Written, path};

pub(super) struct ClientConnection {
    /// Taken to close the session, which the client does when its last handle goes.
    client: RefCell<Option<Rc<zk::Client>>>,
    states: zk::StateWatcher,
    key: SessionKey,
    shared: Rc<Shared>,
}

impl ClientConnection {
    /// `unseen` bounds the numbered requests of the handshake.
    pub(super) fn new(client: zk::Client, task: SocketTask, unseen: u32) -> Self {
        let secret = Rc::new(client.session().clone());
        Self {
            key: SessionKey { id: client.session_id().0, timeout: client.session_timeout(), secret },
            states: client.state_watcher(),
            client: RefCell::new(Some(Rc::new(client))),
            shared: Rc::new(Shared::new(task, unseen)),
        }
    }

    fn send<T, F>(&self, request: impl FnOnce(Rc<zk::Client>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T, Fault>> + 'static,
    {
        let (reply, shared) = (self.client.borrow().clone().map(request), self.shared.clone());
        Box::pin(async move {
            // The client panics on some replies that are too short.
            let mut reply = pin!(AssertUnwindSafe(reply.ok_or(Fault::Unknown)?).catch_unwind());
            // What is ready at once was never sent.
            let outcome = if let Some(outcome) = reply.as_mut().now_or_never() {
                outcome
            } else {
                shared.sent.set(shared.sent.get().wrapping_add(1));
                reply.await
            };
            match outcome.unwrap_or(Err(Fault::Unknown)) {
                // The client makes up an error for each request that is left when its task ends.
                Err(Fault::Other(_)) if !shared.task.is_running() => Err(Fault::Unknown),
                Err(Fault::Unknown) => {
                    shared.task.abort();
                    Err(Fault::Unknown)
                }
                outcome => outcome,
            }
        })
    }

    /// A multi-read with one step for each of `paths`. `unpack` gives `None` for a result of the wrong kind.
    fn read_each<T: 'static>(
        &self,
        paths: &[String],
        add: fn(&mut zk::MultiReader<'_>, &str) -> Result<(), zk::Error>,
        unpack: fn(zk::MultiReadResult) -> Option<T>,
    ) -> Reply<Vec<Result<T, Fault>>> {
        let paths = paths.to_vec();
        self.send(|client| async move {
            let mut reads = client.new_multi_reader();
            paths.iter().try_for_each(|path| add(&mut reads, path)).map_err(fault)?;
            let answer = |result| match result {
                zk::MultiReadResult::Error { err } => Some(Err(fault(err))),
                result => unpack(result).map(Ok),
            };
            let results: Vec<_> = reads.commit().await.map_err(fault)?.into_iter().map_while(answer).collect();
            if results.len() == paths.len() { Ok(results) } else { Err(Fault::Other("the reply is incomplete".into())) }
        })
    }
}

impl Connection for ClientConnection {
    fn session(&self) -> SessionKey {
        self.key.clone()
    }

    fn next_xid(&self) -> RangeInclusive<u32> {
        let least = self.shared.sent.get() % i32::MAX as u32 + 1;
        least..=least.saturating_add(self.shared.unseen.get())
    }

    fn is_open(&self) -> bool {
        self.shared.task.is_running()
    }

    fn ended(&self) -> LocalBoxFuture<'_, ()> {
        self.shared.task.ended().boxed_local()
    }

    fn hang_up(&self) {
        self.shared.task.abort();
    }

    /// The client ends as `Closed` only if all its requests were answered, and a server hangs up right after it has
    /// confirmed a close. So a confirmation goes unseen if the client has sent more behind the close: a ping because
    /// the answer was late, or the removal of a watch whose event was already on the way.
    ///
    /// It ends as `Expired` if the server has answered one of those by saying that the session is over. The only
    /// other way there is a silence of 7T/5, after which the dialer too counts a session as over.
    fn close_session(&self) -> LocalBoxFuture<'_, bool> {
        self.client.take();
        let is_over = |()| matches!(self.states.peek_state(), zk::SessionState::Closed | zk::SessionState::Expired);
        self.ended().map(is_over).boxed_local()
    }

    fn stat(&self, path: &str) -> Reply<Option<Stat>> {
        let path = path.to_owned();
        self.send(|client| async move { client.check_stat(&path).await.map_err(fault) })
    }

    fn data(&self, path: &str) -> Reply<Contents> {
        let path = path.to_owned();
        self.send(|client| async move { client.get_data(&path).await.map_err(fault) })
    }

    fn data_of_each(&self, paths: &[String]) -> Reply<Vec<Result<Contents, Fault>>> {
        self.read_each(
            paths,
            |reads, path| reads.add_get_data(path),
            |result| match result {
                zk::MultiReadResult::Data { data, stat } => Some((data, stat)),
                _ => None,
            },
        )
    }

    fn children(&self, path: &str) -> Reply<(Vec<String>, Stat)> {
        let path = path.to_owned();
        self.send(|client| async move { client.get_children(&path).await.map_err(fault) })
    }

    fn children_of_each(&self, paths: &[String]) -> Reply<Vec<Result<Vec<String>, Fault>>> {
        self.read_each(
            paths,
            |reads, path| reads.add_get_children(path),
            |result| match result {
                zk::MultiReadResult::Children { children } => Some(children),
                _ => None,
            },
        )
    }

    fn acl(&self, path: &str) -> Reply<(Vec<Acl>, Stat)> {
        let path = path.to_owned();
        self.send(|client| async move {
            let (entries, stat) = client.get_acl(&path).await.map_err(fault)?;
            Ok((entries.into_iter().map(Acl).collect(), stat))
        })
    }

    fn ephemerals(&self, prefix: &str) -> Reply<Vec<String>> {
        let prefix = prefix.to_owned();
        self.send(|client| async move { client.list_ephemerals(&prefix).await.map_err(fault) })
    }

    fn watch_node(&self, path: &str) -> Reply<(Option<Stat>, Watch)> {
        let (path, removal) = (path.to_owned(), Removal::new(&self.shared));
        self.send(|client| async move {
            let (stat, watcher) = client.check_and_watch_stat(&path).await.map_err(fault)?;
            Ok((stat, removal.into_watch(watcher)))
        })
    }

    fn watch_data(&self, path: &str) -> Reply<(Stat, Watch)> {
        let (path, removal) = (path.to_owned(), Removal::new(&self.shared));
        self.send(|client| async move {
            let (_, stat, watcher) = client.get_and_watch_data(&path).await.map_err(fault)?;
            Ok((stat, removal.into_watch(watcher)))
        })
    }

    fn watch_children(&self, path: &str) -> Reply<(Stat, Watch)> {
        let (path, removal) = (path.to_owned(), Removal::new(&self.shared));
        self.send(|client| async move {
            let (_, stat, watcher) = client.get_and_watch_children(&path).await.map_err(fault)?;
            Ok((stat, removal.into_watch(watcher)))
        })
    }

    fn watch_standing(&self, path: &str, depth: Depth) -> Reply<Box<dyn Events>> {
        let (path, shared) = (path.to_owned(), self.shared.clone());
        let mode = match depth {
            Depth::Node => zk::AddWatchMode::Persistent,
            Depth::Tree => zk::AddWatchMode::PersistentRecursive,
        };
        self.send(|client| async move {
            let watcher = client.watch(&path, mode).await.map_err(fault)?;
            Ok(Box::new(Standing::new(watcher, shared)) as Box<dyn Events>)
        })
    }

    fn sync(&self) -> Reply<()> {
        self.send(|client| async move { client.sync("/").await.map_err(fault) })
    }

    fn create(&self, path: &str, data: &[u8], mode: Mode, acl: &[Acl]) -> Reply<(i64, i64)> {
        let (path, data, acl) = (path.to_owned(), data.to_vec(), entries(acl));
        self.send(|client| async move {
            let (stat, sequence) = client.create(&path, &data, &options(mode, &acl)).await.map_err(write_fault)?;
            Ok((stat.czxid, sequence.into_i64()))
        })
    }

    fn delete(&self, path: &str) -> Reply<()> {
        let path = path.to_owned();
        self.send(|client| async move { client.delete(&path, None).map_err(write_fault).await })
    }

    fn multi(&self, ops: Vec<Op>) -> Reply<Result<Written, (usize, Fault)>> {
        self.send(|client| async move {
            let (mut multi, steps) = (client.new_multi_writer(), ops.len());
            for op in ops {
                match op {
                    Op::Check { path, version } => multi.add_check_version(&path, version.unwrap_or(-1)),
                    Op::Create { path, data, mode, acl } => {
                        multi.add_create(&path, &data, &options(mode, &entries(&acl)))
                    }
                    Op::SetData { path, data, version } => multi.add_set_data(&path, &data, version),
                    Op::Delete { path, version } => multi.add_delete(&path, version),
                }
                .map_err(fault)?;
            }
            match multi.commit().await {
                Ok(results) if results.len() == steps => Ok(Ok(written(results))),
                Ok(_) => Err(Fault::Unknown),
                Err(zk::MultiWriteError::RequestFailed { source }) => Err(write_fault(source)),
                Err(zk::MultiWriteError::OperationFailed {
                    index,
                    source: zk::Error::SessionExpired | zk::Error::UnexpectedErrorCode(-12),
                }) => Ok(Err((index, Fault::Unknown))),
                Err(zk::MultiWriteError::OperationFailed { index, source }) => match write_fault(source) {
                    whole @ (Fault::Unknown | Fault::Throttled) => Err(whole),
                    fault => Ok(Err((index, fault))),
                },
            }
        })
    }
}

impl Drop for ClientConnection {
    /// Before the client goes, since a task that saw that would close the session.
    fn drop(&mut self) {
        self.hang_up();
    }
}

fn written(results: Vec<zk::MultiWriteResult>) -> Written {
    let mut written = Written::default();
    for result in results {
        match result {
            zk::MultiWriteResult::SetData { stat } => written.stats.push(stat),
            zk::MultiWriteResult::Create { path, .. } => written.names.push(path::name(&path).into()),
            _ => {}
        }
    }
    written
}

fn entries(acl: &[Acl]) -> Vec<zk::Acl> {
    acl.iter().map(|entry| entry.0.clone()).collect()
}

fn options(mode: Mode, acl: &[zk::Acl]) -> zk::CreateOptions<'_> {
    match mode {
        Mode::Persistent => zk::CreateMode::Persistent,
        Mode::PersistentSequential => zk::CreateMode::PersistentSequential,
        Mode::Container => zk::CreateMode::Container,
        Mode::Ephemeral => zk::CreateMode::Ephemeral,
        Mode::EphemeralSequential => zk::CreateMode::EphemeralSequential,
    }
    .with_acls(zk::Acls::new(acl))
}
