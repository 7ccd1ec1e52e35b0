//! Turning the [outbox](super::outbox) into as few requests as any server takes.
//!
//! One failing step fails a whole multi. So after a refusal, each member of a batch is sent again by
//! itself, and gets the answer that is its own. It may then take its place behind a caller that came a moment later.
//!
//! After a lost reply, each line looks for its own node, as after a single create.
//!
//! All nodes of one multi have its zxid as their `czxid`, which is their token. So two creates in one queue never
//! travel together, and the create of a guess or a permit goes alone.

use std::collections::HashMap;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot::Sender;

use super::Link;
use super::books::Voucher;
use super::directories::Guessed;
use super::outbox::Unsent;
use super::requests::{LONGEST_BATCH, lengths};
use crate::session::connection::STEP_BYTES;
use crate::session::{Acl, Fault, Mode, MultiFault, Op, Stat, Written, path};

/// Fewer creates than this are not worth the three steps of a [probe].
const FEWEST_CREATES: usize = 4;
/// Bytes of path, with the chroot. A longer create goes alone, which bounds the size of a probe.
const LONGEST_STEM: usize = 512;
const PROBE_BYTES: usize = 4 * LONGEST_STEM;

/// A node's children, or `None` if it is missing.
pub(crate) type Listed = Option<(Vec<String>, Option<Stat>)>;

pub(super) struct Create {
    pub(super) stem: String,
    pub(super) data: Vec<u8>,
    pub(super) acl: Rc<[Acl]>,
    pub(super) voucher: Voucher,
    pub(super) alone: bool,
    pub(super) reply: Sender<Result<(i64, i64), Fault>>,
}

pub(super) struct Delete {
    pub(super) path: String,
    pub(super) reply: Sender<Result<(), Fault>>,
}

pub(super) struct List {
    pub(super) path: String,
    pub(super) alone: bool,
    pub(super) reply: Sender<Result<Listed, Fault>>,
}

impl Create {
    fn parent(&self) -> &str {
        path::parent_or_root(&self.stem)
    }
}

impl Link {
    /// One future for each request. It sends that when it is first polled, and answers its members.
    pub(super) fn flights(self: Rc<Self>, unsent: Unsent) -> Vec<LocalBoxFuture<'static, ()>> {
        let Unsent { deletes, parents, creates, lists } = unsent;
        let (link, step) = (|| self.clone(), self.chroot.len() + STEP_BYTES);
        let mut flights = Vec::new();

        let deletes = split(deletes, LONGEST_BATCH, |delete| step + delete.path.len());
        flights.extend(deletes.map(|batch| link().delete_all(batch).boxed_local()));
        let limit = if parents.len() > 1 && self.parents.may_batch_guesses() { LONGEST_BATCH } else { 0 };
        let size = |node: &Guessed| 2 * (step + node.path.len()) + self.config.stored_size(&self.config.parent_acl);
        flights.extend(split(parents, limit, size).map(|batch| link().make_guessed(batch).boxed_local()));

        let (together, alone) = self.sort_out(creates);
        let size = |Create { stem, data, acl, .. }: &Create| {
            step + stem.len() + Mode::EphemeralSequential.digits() + data.len() + self.config.stored_size(acl)
        };
        let creates = split(together, LONGEST_BATCH - PROBE_BYTES, size);
        flights.extend(creates.map(|batch| link().create_all(batch).boxed_local()));
        flights.extend(alone.into_iter().map(|create| link().create_one(create).boxed_local()));

        let (alone, together): (Vec<_>, Vec<_>) = lists.into_iter().partition(|list| list.alone);
        let lists = split(together, LONGEST_BATCH, |list| step + list.path.len());
        flights.extend(lists.map(|batch| link().list_all(batch).boxed_local()));
        flights.extend(alone.into_iter().map(|list| link().list_one(list).boxed_local()));
        flights
    }

    /// The creates that may share a multi, and the others. Those in one queue keep their order.
    fn sort_out(&self, creates: Vec<Create>) -> (Vec<Create>, Vec<Create>) {
        if creates.len() < FEWEST_CREATES {
            return (Vec::new(), creates);
        }
        let mut per_parent = HashMap::<String, usize>::new();
        creates.iter().for_each(|create| *per_parent.entry(create.parent().into()).or_default() += 1);
        creates.into_iter().partition(|create| {
            !create.alone && per_parent[create.parent()] == 1 && self.chroot.len() + create.stem.len() <= LONGEST_STEM
        })
    }

    async fn create_all(self: Rc<Self>, batch: Vec<Create>) {
        if batch.len() >= FEWEST_CREATES {
            let op = |Create { stem, data, acl, .. }: &Create| Op::Create {
                path: stem.clone(),
                data: data.clone(),
                mode: Mode::EphemeralSequential,
                acl: acl.to_vec(),
            };
            let ops = Vec::from_iter(batch.iter().map(op).chain(probe(&batch[0].stem)));
            match self.multi_if(&ops, || batch.iter().all(|create| create.voucher.is_wanted())).await {
                Ok(written) => {
                    for (index, create) in batch.into_iter().enumerate() {
                        let created = created(&written, index, &create.stem);
                        if created.is_none() {
                            // The next connection's listing shows what was made.
                            self.connections.latest().connection.hang_up();
                        }
                        self.parents.note_use(create.parent());
                        let _ = create.reply.send(created.ok_or(Fault::Unknown));
                    }
                    return;
                }
                // Each queue finds out by itself whether its node is there.
                Err(MultiFault { fault: Fault::Unknown, .. }) => {
                    mark!("a batch of creates loses its reply");
                    return batch.into_iter().for_each(|create| _ = create.reply.send(Err(Fault::Unknown)));
                }
                Err(MultiFault { fault: Fault::Unwanted, .. }) => {}
                Err(_) => self.parents.note_refused_creates(),
            }
        }
        mark!("a batch of creates is taken apart", batch.len() >= FEWEST_CREATES);
        each(batch, |create| self.clone().create_one(create)).await;
    }

    async fn create_one(self: Rc<Self>, create: Create) {
        let outcome =
            self.create(&create.stem, &create.data, Mode::EphemeralSequential, &create.acl, &create.voucher).await;
        if outcome.is_ok() {
            self.parents.note_use(create.parent());
        }
        let _ = create.reply.send(outcome);
    }

    async fn delete_all(self: Rc<Self>, batch: Vec<Delete>) {
        let op = |delete: &Delete| Op::Delete { path: delete.path.clone(), version: None };
        if batch.len() > 1 && self.multi(&Vec::from_iter(batch.iter().map(op))).await.is_ok() {
            return batch.into_iter().for_each(|delete| _ = delete.reply.send(Ok(())));
        }
        mark!("a batch of deletes is taken apart", batch.len() > 1);
        each(batch, async |delete: Delete| _ = delete.reply.send(self.delete(&delete.path).await)).await;
    }

    async fn list_all(self: Rc<Self>, batch: Vec<List>) {
        if batch.len() > 1
            && let Ok(answers) =
                self.children_of_each(&Vec::from_iter(batch.iter().map(|list| list.path.clone()))).await
        {
            for (list, answer) in batch.into_iter().zip(answers) {
                let _ = list.reply.send(answer.map(|names| names.map(|names| (names, None))));
            }
            return;
        }
        each(batch, |list| self.clone().list_one(list)).await;
    }

    async fn list_one(self: Rc<Self>, list: List) {
        let answer = self.children(&list.path).await;
        let _ = list.reply.send(answer.map(|node| node.map(|(names, stat)| (names, Some(stat)))));
    }
}

/// Steps that reveal the zxid of their multi, and leave nothing that any reader could see.
///
/// That zxid is the `czxid` of every node of the multi. Before 3.9 a server reports no `Stat` for a create
/// inside one, and to read it afterwards would take a second round trip. But it does for a write of data.
fn probe(stem: &str) -> [Op; 3] {
    let path = format!("{stem}probe");
    let acl = vec![Acl::open()];
    [
        Op::Create { path: path.clone(), data: Vec::new(), mode: Mode::Ephemeral, acl },
        Op::SetData { path: path.clone(), data: Vec::new(), version: None },
        Op::Delete { path, version: None },
    ]
}

/// The `czxid` and the number of the node that step `index` has created. `None` if the reply makes no sense.
fn created(written: &Written, index: usize, stem: &str) -> Option<(i64, i64)> {
    let number = written.names.get(index)?.strip_prefix(path::name(stem))?.parse().ok()?;
    Some((written.stats.first()?.mzxid, number))
}

fn split<T>(items: Vec<T>, limit: usize, size: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let lengths = Vec::from_iter(lengths(&items, limit, size));
    let mut items = items.into_iter();
    lengths.into_iter().map(move |length| items.by_ref().take(length).collect())
}

/// Runs `send` for all of `batch` at once. The requests go out in order.
async fn each<T, F: Future<Output = ()>>(batch: Vec<T>, send: impl Fn(T) -> F) {
    FuturesUnordered::from_iter(batch.into_iter().map(send)).collect().await
}
