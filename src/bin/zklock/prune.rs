//! `prune`: deleting the locker nodes that nobody uses any more.

use nix::unistd::getpgrp;
use zklock::Locker;

use crate::console::{confirm, draw, print};
use crate::failure::{Failure, report_skipped};
use crate::text::{escape, say};

/// How many paths the question shows.
const SHOWN: usize = 10;

/// Deletes only the nodes that it had found before it asked.
pub(crate) async fn prune(
    locker: &Locker,
    root: &str,
    unmarked: bool,
    dry_run: bool,
    confirmed: bool,
) -> Result<(), Failure> {
    let show = |line: &str| draw(getpgrp(), line);
    let seen = |seen| show(&format!("zklock: looked at {seen} nodes"));
    let found = if unmarked { locker.find_emptied(root, seen).await } else { locker.find_unused(root, seen).await };
    show("");
    let mut unused = found?;
    if let [first, ..] = &unused.with_own_acl[..] {
        let count = nodes(unused.with_own_acl.len());
        say(format!("skipping {count} whose ACL differs from the parent's, such as {first:?}"));
    }
    let total = unused.paths().len();
    let lines = |limit| String::from_iter(unused.paths().take(limit).map(|path| escape(path) + "\n"));
    if unused.protected > 0 {
        let count = nodes(unused.protected);
        say(format!(
            "warning: an ACL protects {count}; a client other than zklock would make such a node again with its own ACL"
        ));
    }
    if unmarked && total > 0 {
        say("warning: to --unmarked, any directory that has been emptied looks like an unused locker node");
    }
    if total == 0 {
        let more = match locker.exists(root).await {
            Ok(None) => ", which does not exist",
            _ if unmarked => "",
            _ => "; the locker nodes of other clients and earlier releases need --unmarked",
        };
        say(format!("nothing to prune below {root:?}{more}"));
    } else if dry_run {
        print(&lines(total))?;
        say(format!("would delete {}", nodes(total)));
    } else {
        if !confirmed {
            let more = if total > SHOWN { "...\n" } else { "" };
            let question = format!("{}{more}Delete {}?", lines(SHOWN), nodes(total));
            confirm(&question, &format!("delete {}", nodes(total)), "nothing was deleted")?;
        }
        let deleted = locker.prune(&mut unused, |deleted| show(&format!("zklock: deleted {deleted} of {total}"))).await;
        show("");
        say(format!("deleted {} of {}", deleted?, nodes(total)));
    }
    report_skipped(unused.skipped)
}

fn nodes(count: usize) -> String {
    format!("{count} node{}", if count == 1 { "" } else { "s" })
}
