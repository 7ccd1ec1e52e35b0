//! `status` and `watch`: who holds, since when, and who waits.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::time::SystemTime;

use futures_util::StreamExt;
use serde_json::json;
use tabwriter::TabWriter;
use zklock::{Blocker, Deadlock, Locker, Participant, ParticipantKind, SessionEvent, Survey};

use crate::console::print;
use crate::failure::{Failure, report_skipped};
use crate::group;
use crate::text::{self, escape, json_text, say};
use crate::vacancy::Vacancy;

pub(crate) async fn one(locker: &Locker, path: &str, json: bool) -> Result<(), Failure> {
    let participants = locker.participants(path).await?;
    if participants.is_empty() {
        let vacancy = Vacancy::at(locker, path).await?;
        if let Vacancy::Group(report) = &vacancy {
            return print(&group::render(path, report, json)?);
        }
        let line = || json_text(&json!({ "path": path, "participants": [], "vacancy": vacancy.json() }));
        return print(&if json { line() } else { format!("{}: {vacancy}\n", escape(path)) });
    }
    let deadlocks = locker.deadlocks(&participants).await?;
    print(&render(path, &participants, &Vec::from_iter(&deadlocks), json)?)?;
    if json { Ok(()) } else { list(&deadlocks) }
}

/// Goes on past what it may not read, and fails at the end.
pub(crate) async fn tree(locker: &Locker, root: &str, json: bool) -> Result<(), Failure> {
    let Survey { mut locks, mut skipped, .. } = locker.survey(root).await?;
    let deadlocks = locker.deadlocks(&Vec::from_iter(locks.values().flatten().cloned())).await?;
    let mut by_lock = HashMap::<_, Vec<_>>::new();
    for deadlock in &deadlocks {
        let paths = HashSet::<_>::from_iter(deadlock.cycle.iter().map(|blocker| &blocker.path));
        paths.into_iter().for_each(|path| by_lock.entry(path).or_default().push(deadlock));
    }
    let block = |(path, participants): (&String, &Vec<_>)| {
        render(path, participants, by_lock.get(path).map_or(&[], Vec::as_slice), json)
    };
    let mut blocks = BTreeMap::new();
    // Each member stands for planner. A group's one block takes the place of those of its locks.
    let parents = locks.keys().filter_map(|path| path.strip_suffix("/planner")).filter(|path| path.len() >= root.len());
    for path in Vec::from_iter(parents.map(String::from)) {
        match locker.shard_report(&path).await {
            Ok(Some(report)) => {
                let (planner, shards) = (format!("{path}/planner"), format!("{path}/shards/"));
                locks.retain(|lock, _| *lock != planner && !lock.starts_with(&shards));
                blocks.insert((path.clone(), "group"), group::render(&path, &report, json)?);
            }
            Ok(None) => {}
            Err(error) => skipped.push(error),
        }
    }
    for lock in &locks {
        blocks.insert((lock.0.clone(), "lock"), block(lock)?);
    }
    print(&Vec::from_iter(blocks.values().map(String::as_str)).join(if json { "" } else { "\n" }))?;
    if !json {
        list(&deadlocks)?;
    }
    if blocks.is_empty() && !json && skipped.is_empty() {
        let what = match locker.exists(root).await? {
            Some(stat) if stat.ephemeral_owner.is_none() => "no lock in use at or under it".into(),
            _ => Vacancy::at(locker, root).await?.to_string(),
        };
        print(&format!("{}: {what}\n", escape(root)))?;
    }
    report_skipped(skipped)
}

fn list(deadlocks: &[Deadlock]) -> Result<(), Failure> {
    deadlocks.iter().try_for_each(|deadlock| print(&format!("\n{deadlock}\n")))
}

pub(crate) async fn watch(locker: &Locker, path: &str, json: bool) -> Result<(), Failure> {
    let (mut changes, mut events) = (locker.observe_participants(path)?, locker.events());
    // Only the participants are followed, so anything else that is there is told once.
    let mut idle = "free";
    if locker.participants(path).await?.is_empty() {
        let vacancy = Vacancy::at(locker, path).await?;
        if !matches!(vacancy, Vacancy::Free) {
            say(format!("at present, {}: {vacancy}", escape(path)));
            idle = "nobody holds or waits";
        }
    }
    loop {
        tokio::select! {
            Some(participants) = changes.next() => {
                let block = match &participants?[..] {
                    [] if !json => format!("{}: {idle}\n", escape(path)),
                    participants => {
                        idle = "free";
                        render(path, participants, &[], json)?
                    }
                };
                let now = humantime::format_rfc3339_seconds(SystemTime::now());
                print(&if json { block } else { format!("{now} {block}\n") })?;
            }
            Some(event) = events.next() => match event {
                SessionEvent::Disconnected => say("disconnected; what is shown may be out of date"),
                SessionEvent::Connected { .. } | SessionEvent::Reconnected => say("connected again"),
                _ => {}
            },
            else => return Ok(()),
        }
    }
}

/// A table leaves out the `deadlocks`, so that each can be listed once.
fn render(path: &str, participants: &[Participant], deadlocks: &[&Deadlock], json: bool) -> Result<String, Failure> {
    if json { Ok(json_line(path, participants, deadlocks)) } else { table(path, participants) }
}

pub(crate) fn table(path: &str, participants: &[Participant]) -> Result<String, Failure> {
    let (path, holding) = (escape(path), participants.iter().filter(|participant| participant.holds).count());
    let mut text = format!("{path}: {holding} holding, {} waiting\n", participants.len() - holding).into_bytes();
    let mut table = TabWriter::new(&mut text);
    writeln!(table, "  STATE\tKIND\tQUEUED\tAGE\tTOKEN\tSESSION\tWHO")?;
    for participant @ Participant { holds, since, token, session_id, .. } in participants {
        let (state, kind) = (if *holds { "holds" } else { "waits" }, kind(participant));
        let (queued, age) = (timestamp(*since), text::span(since.elapsed().unwrap_or_default()));
        writeln!(table, "  {state}\t{kind}\t{queued}\t{age}\t{token}\t{session_id:#x}\t{}", text::name(participant))?;
    }
    table.flush()?;
    drop(table);
    Ok(String::from_utf8_lossy(&text).into())
}

fn json_line(path: &str, participants: &[Participant], deadlocks: &[&Deadlock]) -> String {
    let entry = |participant: &Participant| {
        json!({
            "holds": participant.holds,
            "identity": text::identity(participant),
            "kind": kind(participant),
            "node": participant.node_path,
            "revoked": text::is_revoked(participant),
            "session": format!("{:#x}", participant.session_id),
            "since": timestamp(participant.since),
            "token": participant.token.get(),
        })
    };
    let blocker =
        |Blocker { holder, node_path, path, .. }: &_| json!({ "holder": holder, "node": node_path, "path": path });
    let deadlock = |Deadlock { cycle, proven, .. }: &_| json!({ "cycle": Vec::from_iter(cycle.iter().map(blocker)), "proven": proven });
    let mut line = json!({ "path": path, "participants": Vec::from_iter(participants.iter().map(entry)) });
    if !deadlocks.is_empty() {
        line["deadlocks"] = deadlocks.iter().copied().map(deadlock).collect();
    }
    json_text(&line)
}

fn kind(participant: &Participant) -> &'static str {
    match participant.kind {
        ParticipantKind::Mutex => "mutex",
        ParticipantKind::Read => "read",
        ParticipantKind::Write => "write",
        ParticipantKind::Permit => "permit",
        ParticipantKind::Latch => "latch",
        ParticipantKind::Controller => "controller",
        _ => "unknown",
    }
}

/// Capped at the end of the year 9999, past which it cannot be formatted.
fn timestamp(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.min(last)).to_string()
}
