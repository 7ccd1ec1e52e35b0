//! Lockers that remove their locker nodes, and writers whose data and sequence numbers have to survive that.
//!
//! Each such locker first takes a lock that other tasks and the Curator-style contender use. So the checker sees
//! whether they still exclude each other, and whether tokens grow, while its node comes and goes.

use std::time::Duration;

use futures_util::future::join_all;
use zklock::Error;
use zklock::sim::machine::sleep;
use zklock::sim::model::{self, Effect, Tree};

use super::judge::CHROOT;
use super::plan::{part, pick};
use super::work::{Task, Work};

/// The nodes that writers use. The last is only a lock's parent.
const WRITTEN: [&str; 3] = ["/keys/a", "/keys/b/lock", "/keys/c"];
const LOCKED: [&str; 3] = ["/keys/a", "/keys/b/lock", "/keys/c/lock"];
/// How many locker nodes a locker leaves.
pub(super) const KEPT: usize = 16;

pub(super) async fn use_and_close(task: &Task, limit: Option<Duration>) -> Result<(), Error> {
    let work = pick(&[Work::Mutex, Work::Mutex, Work::Semaphore, Work::Write]);
    let own = Task { locker: super::connect(&task.run.plan, task.client), ..Task::new(&task.run, task.client, work) };
    own.attempt(limit).await?;
    let cycle = async |path: String| {
        task.run.attempts.update(|attempts| attempts + 1);
        own.locker.mutex(&path)?.lock().await?.unlock().await
    };
    join_all(LOCKED.map(String::from).map(cycle)).await.into_iter().collect::<Result<(), _>>()?;
    join_all((0..KEPT).map(|key| cycle(format!("/spare/{key}")))).await.into_iter().collect::<Result<(), _>>()?;
    task.run.unless_frozen().await;
    own.locker.close().await;
    Ok(())
}

/// Uses one key's node, and then has it deleted, so that a lock can make it anew.
pub(super) async fn write(task: &Task) -> Result<(), Error> {
    let (run, key) = (&task.run, pick(&WRITTEN));
    // The server takes a container's data and numbers with it.
    if run.plan.containers || run.written.borrow().contains(&key) {
        sleep(run.plan.timeout / 8).await;
        return Ok(());
    }
    run.written.borrow_mut().push(key);
    let _done = scopeguard::guard((), |()| run.written.borrow_mut().retain(|other| *other != key));
    let pause = async || {
        sleep(part(run.plan.timeout, 0.0, pick(&[0.0, 0.1, 1.0]))).await;
        run.unless_frozen().await;
    };
    let outcome = async {
        if fastrand::bool() {
            task.locker.update(key, |_| b"data".into()).await?;
            pause().await;
            return Ok(());
        }
        let (rewinds, prefix) = (run.judge.rewinds(), format!("{key}/item-"));
        let first = task.locker.create_sequential(&prefix, "").await?;
        task.locker.delete(&first).await?;
        pause().await;
        let second = task.locker.create_sequential(&prefix, "").await?;
        if second <= first && rewinds == run.judge.rewinds() {
            run.judge.flaw(format!("{second} was numbered after {first}"));
        }
        Ok(())
    };
    let outcome = outcome.await;
    model::with(|model| model.operate(|tree| clear(&format!("{CHROOT}{key}"), tree)));
    pause().await;
    match outcome {
        Err(Error::UnknownOutcome { .. } | Error::NoNode { .. }) if !run.plan.is_only_slow() => Ok(()),
        outcome => outcome,
    }
}

/// Deletes the node at `path` and its items, unless a lock is using it.
fn clear(path: &str, tree: &Tree) -> Vec<Effect> {
    let node = tree.nodes.get(path).filter(|node| node.children.iter().all(|name| name.starts_with("item-")));
    let items = node.iter().flat_map(|node| &node.children).map(|name| format!("{path}/{name}"));
    items.chain(node.map(|_| path.to_owned())).map(Effect::Delete).collect()
}

/// What is wrong with `effect`, if it takes a writer's data away. `tree` is still without it.
pub(super) fn lost_data(effect: &Effect, tree: &Tree) -> Option<String> {
    let path = match effect {
        Effect::Delete(path) => path,
        Effect::SetData(path, data) if data.is_empty() => path,
        _ => return None,
    };
    let node = tree.nodes.get(path).filter(|_| WRITTEN.iter().any(|key| path.strip_prefix(CHROOT) == Some(key)))?;
    (!node.data.is_empty()).then(|| format!("{path} lost its data at version {}", node.stat.version))
}
