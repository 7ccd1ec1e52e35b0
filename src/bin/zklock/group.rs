//! A group of shards, as `status` shows it: its members, their shares, and what is moving or has no owner.

use std::io::Write;

use serde_json::json;
use tabwriter::TabWriter;
use zklock::{ShardMember, ShardReport};

use crate::failure::Failure;
use crate::text::{escape, excerpt, json_text};

/// How many runs of shards a line names. JSON has them all.
const MOST_RUNS: usize = 12;

pub(crate) fn render(path: &str, report: &ShardReport, json: bool) -> Result<String, Failure> {
    if json { Ok(json_line(path, report)) } else { table(path, report) }
}

fn table(path: &str, ShardReport { count, members, moving, unowned, .. }: &ShardReport) -> Result<String, Failure> {
    let staying = members.iter().filter(|member| !member.leaving).count();
    let mut text = format!("{}: {} on {}", escape(path), counted(*count as usize, "shard"), counted(staying, "member"));
    text += &format!(", {} moving, {} with no owner\n", moving.len(), unowned.len());
    let mut table = TabWriter::new(text.into_bytes());
    if !members.is_empty() {
        writeln!(table, "  STATE\tHELD\tPLANNED\tSESSION\tWHO\tSHARDS")?;
    }
    for member @ ShardMember { identity, session_id, planned, held, .. } in members {
        let (state, who, shards) = (state(member), excerpt(identity), runs(held));
        writeln!(table, "  {state}\t{}\t{}\t{session_id:#x}\t{who}\t{shards}", held.len(), planned.len())?;
    }
    for (what, shards) in [("moving", moving), ("no owner", unowned)].into_iter().filter(|(_, all)| !all.is_empty()) {
        writeln!(table, "  {what}: {}", runs(shards))?;
    }
    Ok(String::from_utf8_lossy(&table.into_inner().map_err(|error| std::io::Error::other(error.to_string()))?).into())
}

fn state(member: &ShardMember) -> &'static str {
    match member {
        ShardMember { leaving: true, .. } => "leaves",
        ShardMember { plans: true, .. } => "plans",
        _ => "serves",
    }
}

fn counted(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

/// Such as `0-63,70`.
fn runs(shards: &[u32]) -> String {
    let name = |(index, run): (usize, &[u32])| match run {
        _ if index == MOST_RUNS => "...".into(),
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    Vec::from_iter(shards.chunk_by(|a, b| a + 1 == *b).take(MOST_RUNS + 1).enumerate().map(name)).join(",")
}

fn json_line(path: &str, ShardReport { count, members, moving, unowned, .. }: &ShardReport) -> String {
    let entry = |ShardMember { identity, session_id, plans, leaving, planned, held, .. }: &_| {
        let session = format!("{session_id:#x}");
        json!({ "held": held, "identity": identity, "leaving": leaving, "planned": planned, "plans": plans, "session": session })
    };
    let members = Vec::from_iter(members.iter().map(entry));
    let group = json!({ "count": count, "members": members, "moving": moving, "unowned": unowned });
    json_text(&json!({ "path": path, "participants": [], "group": group }))
}
