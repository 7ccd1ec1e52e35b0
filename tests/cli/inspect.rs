//! `status`, `watch`, `revoke` and `break`.

use serde_json::{Value, json};
use zklock::{Acl, Locker, LossReason, Permissions};
use zookeeper_client::CreateMode::{Ephemeral, EphemeralSequential, Persistent};

use crate::harness::{Running, Site, WORK, start};
use crate::support::group::Record;
use crate::support::{granted, lock, soon, until};

/// Each line as its path, followed by `kind:identity` with a star for holders.
fn summary(json: &str) -> Vec<String> {
    let line = |line| {
        let lock: Value = serde_json::from_str(line).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let entry = |p: &Value| {
            format!(" {}{}:{}", if p["holds"] == true { "*" } else { "" }, text(&p["kind"]), text(&p["identity"]))
        };
        text(&lock["path"]) + &lock["participants"].as_array().unwrap().iter().map(entry).collect::<String>()
    };
    json.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(line).collect()
}

async fn shows(watch: &Running, state: &str) {
    until(state, async || summary(&watch.out()).last().is_some_and(|last| last == state)).await;
}

#[tokio::test]
async fn status_shows_curators_kazoos_and_gos_nodes_in_order() {
    let site = Site::new().await;
    let hex = "0123456789abcdef0123456789abcdef";
    for (name, who) in [
        ("_c_0b1c2d3e-aaaa-4bbb-8ccc-012345678901-__READ__".into(), "java"),
        (format!("{hex}__rlock__"), "python"),
        (format!("_c_{hex}-lock-"), "go"),
    ] {
        site.create(&format!("/a/{name}"), who.as_bytes(), EphemeralSequential).await;
    }
    assert_eq!(summary(&site.call("status --json /a").await.is(0, "")), ["/a *read:java *read:python mutex:go"]);

    let table = site.call("status /a").await.is(0, "");
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    let go = &site.locker().await.participants("/a").await.unwrap()[2];
    assert!(table.starts_with("/a: 2 holding, 1 waiting\n"), "{table}");
    let since = humantime::format_rfc3339_seconds(go.since).to_string();
    assert_eq!(rows[4][..3], ["waits", "mutex", &since]);
    assert_eq!(rows[4][4..], [&go.token.to_string(), &format!("{:#x}", go.session_id), "go"]);
}

#[tokio::test]
async fn only_a_lock_that_nobody_holds_is_called_free() {
    let site = Site::new().await;
    let locker = site.locker().await;
    site.create("/brokers/ids/1", b"db-1:9092\x1b", Ephemeral).await;
    let session = format!("{:#x}", locker.exists("/brokers/ids/1").await.unwrap().unwrap().ephemeral_owner.unwrap());
    let _held = lock(&locker, "/jobs/nightly/backup").await;
    lock(&locker, "/jobs/idle").await.unlock().await.unwrap();
    locker.semaphore("/s", 1).unwrap().lock().await.unwrap().unlock().await.unwrap();
    site.queue_of("/s/locks", 0).await;
    let broker = format!(r"an ephemeral node of session {session}, with the data db-1:9092\u{{1b}}");
    let busy = "the parent of 2 nodes, with 1 lock in use below it; see `status --recursive`";
    for (path, text, vacancy) in [
        ("/jobs/idle", "free", json!({ "state": "free" })),
        ("/s", "free", json!({ "state": "free" })),
        ("/jbos", "no such node", json!({ "state": "missing" })),
        ("/brokers/ids/1", &broker, json!({ "state": "ephemeral", "session": session, "data": "db-1:9092\x1b" })),
        ("/brokers/ids", "the parent of 1 node", json!({ "state": "parent", "children": 1, "locks_in_use": 0 })),
        ("/jobs", busy, json!({ "state": "parent", "children": 2, "locks_in_use": 1 })),
    ] {
        assert_eq!(site.call(&format!("status {path}")).await.is(0, ""), format!("{path}: {text}\n"));
        let json: Value = serde_json::from_str(&site.call(&format!("status --json {path}")).await.is(0, "")).unwrap();
        assert_eq!(json, json!({ "path": path, "participants": [], "vacancy": vacancy }));
        site.call(&format!("break --yes {path}")).await.is(0, text);
        let watch = start(&mut site.zklock(&format!("watch {path}")));
        until("a line", async || watch.out().contains('\n')).await;
        assert!(watch.out().contains(": free") == (text == "free") && (watch.out() + &watch.err()).contains(text));
    }
    assert_eq!(site.call("status -r /jbos").await.is(0, ""), "/jbos: no such node\n");
    assert_eq!(site.call("status -r /brokers/ids/1").await.is(0, ""), format!("/brokers/ids/1: {broker}\n"));
}

#[tokio::test]
async fn node_data_cannot_drive_the_terminal() {
    let site = Site::new().await;
    let data = "a\x1b[2J\n\t\x7f\u{9b}\u{202e}\"é";
    site.create("/a/lock-", data.as_bytes(), EphemeralSequential).await;
    site.create("/a/lock-", &[0xff; 5000], EphemeralSequential).await;
    let table = site.call("status /a").await.is(0, "");
    assert!(table.contains(r#"a\u{1b}[2J\n\t\u{7f}\u{9b}\u{202e}"é"#) && table.len() < 2000, "{table}");
    let json = site.call("status --json /a").await.is(0, "");
    assert!(!json.trim_end().contains(char::is_control) && summary(&json)[0].contains(data));
}

#[tokio::test]
async fn a_recursive_status_lists_each_lock_once_and_goes_on_past_a_private_one() {
    let site = Site::new().await;
    let locker = site.locker_with(Locker::builder().identity("me")).await;
    site.create("/idle/x", b"", Persistent).await;
    let _held = (lock(&locker, "/a").await, lock(&locker, "/a/b/c").await);
    let _permit = locker.semaphore("/s", 2).unwrap().lock().await.unwrap();
    let _lead = locker.election("/e").unwrap().campaign().await.unwrap();
    site.queue_of("/s/locks", 0).await;
    let all = ["/a *mutex:me", "/a/b/c *mutex:me", "/e *latch:me", "/s *permit:me"];
    assert_eq!(summary(&site.call("status --json --recursive /").await.is(0, "")), all);
    assert!(site.call("status -r /idle").await.is(0, "").contains("no lock in use"));

    let owner = site.locker_with(Locker::builder().digest("ann", "pw").acl([Acl::creator(Permissions::ALL)])).await;
    let _private = lock(&owner, "/b").await;
    assert_eq!(summary(&site.call("status --json -r /").await.is(77, "\"/b\"")), all);
}

#[tokio::test]
async fn watch_follows_a_path_from_before_it_exists_and_across_sessions() {
    let site = Site::new().await;
    let (locker, proxy) = (site.locker_with(Locker::builder().identity("me")).await, site.server.proxy());
    let watch = start(&mut site.zklock(&format!("watch --json /a --connect {}{}", proxy.connect_string(), site.root)));
    shows(&watch, "/a").await;
    let guard = lock(&locker, "/a").await;
    shows(&watch, "/a *mutex:me").await;
    proxy.expire_sessions().unwrap();
    let waiter = site.waiter(&locker, "/a").await;
    shows(&watch, "/a *mutex:me mutex:me").await;
    site.call("revoke /a").await.is(0, "me was asked to let go");
    until("the revocation", async || watch.out().contains("\"revoked\":true")).await;
    shows(&watch, "/a *mutex:me mutex:me").await;
    drop(guard);
    drop(granted(waiter).await);
    shows(&watch, "/a").await;
}

#[tokio::test]
async fn watch_follows_a_semaphore() {
    let site = Site::new().await;
    let semaphore = site.locker_with(Locker::builder().identity("me")).await.semaphore("/s", 1).unwrap();
    let watch = start(&mut site.zklock("watch --json /s"));
    shows(&watch, "/s").await;
    let permit = semaphore.lock().await.unwrap();
    shows(&watch, "/s *permit:me").await;
    let waiter = tokio::spawn(async move { semaphore.lock().await });
    shows(&watch, "/s *permit:me permit:me").await;
    drop(permit);
    let _permit = granted(waiter).await;
    shows(&watch, "/s *permit:me").await;
}

#[tokio::test]
async fn a_revoked_job_gets_term_and_keeps_the_lock_until_it_ends() {
    let site = Site::new().await;
    let job = site
        .holding("run --grace 0 --id nightly /a", &format!("exec 2>/dev/null; trap 'echo >heard' TERM; {WORK}"))
        .await;
    site.call("revoke /a").await.is(0, "nightly was asked to let go");
    site.line("heard").await;
    site.call("run --try /a -- true").await.is(75, "");
    site.write("finish", "");
    job.end().await.is(0, "asked to let go");
    site.call("revoke /a").await.is(0, "nobody holds");
}

#[tokio::test]
async fn break_needs_consent_and_deletes_only_the_holder() {
    let site = Site::new().await;
    let locker = site.locker().await;
    let (guard, waiter) = (lock(&locker, "/a").await, site.waiter(&locker, "/a").await);
    let queue = site.queue("/a").await;
    site.call("break /a").await.is(2, "--yes");
    assert_eq!(site.queue("/a").await, queue);
    site.call("break --yes /a").await.is(0, "no longer holds");
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    assert_eq!(granted(waiter).await.node_path(), queue[1]);
}

#[tokio::test]
async fn a_leader_and_a_controller_are_shown_and_can_be_broken_but_not_revoked() {
    for (words, path, shown) in
        [("elect --id me /e", "/e", "*latch:me"), ("controller --broker-id 4", "/controller", "*controller:broker 4")]
    {
        let site = Site::new().await;
        let watch = start(&mut site.zklock(&format!("watch --json {path}")));
        shows(&watch, path).await;
        let job = site.holding(words, &format!("exec 2>/dev/null; {WORK}")).await;
        shows(&watch, &format!("{path} {shown}")).await;
        assert_eq!(summary(&site.call("status --json -r /").await.is(0, "")), [format!("{path} {shown}")]);
        site.call(&format!("revoke {path}")).await.is(2, "zklock break");
        site.call(&format!("break --yes {path}")).await.is(0, "no longer holds");
        job.end().await.is(76, "its node was deleted");
        shows(&watch, path).await;
    }
}

#[tokio::test]
async fn evicting_a_former_controller_spares_its_successor() {
    let locker = Site::new().await.locker().await;
    let first = locker.controller(1).unwrap().campaign().await.unwrap();
    let former = locker.participants("/controller").await.unwrap().remove(0);
    first.resign().await.unwrap();
    let _second = locker.controller(2).unwrap().campaign().await.unwrap();
    assert!(!locker.evict(&former).await.unwrap());
    assert_err!(locker.revoke(&former).await, zklock::Error::InvalidInput { .. });
    assert_eq!(locker.participants("/controller").await.unwrap()[0].identity, "broker 2");
}

#[tokio::test]
async fn locks_named_like_a_semaphores_children_are_not_their_parents_holders() {
    let site = Site::new().await;
    let locker = site.locker_with(Locker::builder().identity("me")).await;
    let _held = (lock(&locker, "/app/locks").await, lock(&locker, "/app/leases").await);
    assert_eq!(
        site.call("status /app").await.is(0, ""),
        "/app: the parent of 2 nodes, with 2 locks in use below it; see `status --recursive`\n"
    );
    site.call("revoke /app").await.is(0, "nobody holds");
    site.call("break --yes /app").await.is(0, "nobody holds");
    let all = summary(&site.call("status --json -r /").await.is(0, ""));
    assert_eq!(all, ["/app/leases *mutex:me", "/app/locks *mutex:me"]);
}

#[tokio::test]
async fn a_token_names_one_holder_and_never_its_successor() {
    let site = Site::new().await;
    let locker = site.locker().await;
    let first = lock(&locker, "/a").await;
    let (token, waiter) = (first.token(), site.waiter(&locker, "/a").await);
    let next = locker.participants("/a").await.unwrap()[1].token;
    site.call(&format!("break --yes --token {next} /a")).await.is(0, "only waits");
    drop(first);
    let second = granted(waiter).await;
    for command in ["break --yes", "revoke"] {
        site.call(&format!("{command} --token {token} /a")).await.is(0, "nothing was changed");
    }
    assert_eq!(site.raw.check_stat(second.node_path()).await.unwrap().unwrap().version, 0);

    let read = async || locker.rwlock("/r").unwrap().read().lock(&zklock::Owner::new()).await.unwrap();
    let (spared, revoked, broken) = (read().await, read().await, read().await);
    site.call(&format!("revoke --token {} /r", revoked.token())).await.is(0, "asked to let go");
    site.call(&format!("break --yes --token {} /r", broken.token())).await.is(0, "no longer holds");
    soon(async { tokio::join!(revoked.revoked(), broken.lost()) }).await;
    assert!(!spared.is_revoked() && spared.check().is_ok() && revoked.check().is_ok());
}

#[tokio::test]
async fn a_revoked_holder_of_ours_keeps_its_name_and_any_other_gets_exactly_the_request() {
    let site = Site::new().await;
    let _ours = lock(&site.locker_with(Locker::builder().identity("db-1")).await, "/a").await;
    for said in ["db-1 was asked to let go", "was asked again"] {
        site.call("revoke /a").await.is(0, said);
        until("its name", async || site.call("status /a").await.is(0, "").ends_with(" db-1 (asked to let go)\n")).await;
    }
    let json = site.call("status --json /a").await.is(0, "");
    assert!(summary(&json) == ["/a *mutex:db-1"] && json.contains("\"revoked\":true"), "{json}");
    let seen = site.locker().await.participants("/a").await.unwrap().remove(0);
    assert_eq!((&*seen.identity, &*seen.data), ("__REVOKE__", &b"db-1"[..]));

    let theirs = site.create("/b/lock-", b"java", EphemeralSequential).await;
    site.call("revoke /b").await.is(0, "java was asked to let go");
    assert_eq!(site.raw.get_data(&theirs).await.unwrap().0, b"__REVOKE__");
    assert!(site.call("status /b").await.is(0, "").ends_with("  (asked to let go)\n"));
}

#[tokio::test]
async fn looking_under_a_mistyped_chroot_warns_and_makes_nothing() {
    let site = Site::new().await;
    let call = async |words| site.call(&format!("--connect {}/typo {words}", site.connect_string())).await;
    assert_eq!(call("status /a").await.is(0, "/typo\" does not exist"), "/a: no such node\n");
    for words in ["status -r /", "revoke /a", "break --yes /a", "prune --yes /"] {
        call(words).await.is(0, "/typo\" does not exist");
    }
    let watch = start(&mut site.zklock(&format!("--connect {}/typo watch --json /a", site.connect_string())));
    shows(&watch, "/a").await;
    assert_eq!(site.raw.check_stat("/").await.unwrap().unwrap().cversion, 0);
    let _job = site.holding(&format!("--connect {}/typo run --id me /a", site.connect_string()), WORK).await;
    shows(&watch, "/a *mutex:me").await;
}

#[tokio::test]
async fn status_shows_a_groups_members_their_shares_and_what_is_moving_or_has_no_owner() {
    let (site, record) = (Site::new().await, Record::default());
    let group = async |who: &str| site.locker().await.shards("/app/g", 6).unwrap().with_data(who).unwrap();
    // Shard 0 is never served, and 5 is never handed over.
    let in_the_way = lock(&site.locker().await, "/app/g/shards/0").await;
    let first = group("a\x1b").await.with_grace(std::time::Duration::MAX);
    let first = record.join_with(&first, 0, |shard, hold| async move {
        if shard == 5 { std::future::pending().await } else { hold.revoked().await }
    });
    soon(record.until(|turns| turns.total == 5)).await;
    let second = record.join(&group("b").await, 1);
    soon(record.until(|turns| turns.total == 7)).await;
    site.queue_of("/app/g/shards/5", 2).await;

    let table = site.call("status /app/g").await.is(0, "");
    let words = |line: &str| Vec::from_iter(line.split_whitespace().filter(|word| !word.starts_with("0x"))).join(" ");
    let lines = Vec::from_iter(table.lines().map(words));
    assert_eq!(lines[0], "/app/g: 6 shards on 2 members, 2 moving, 0 with no owner");
    assert_eq!(lines[2..4], [r"plans 3 3 a\u{1b} 1-2,5", "serves 2 3 b 3-4"]);
    assert!(lines[4].starts_with("leaves 1 0 ") && lines[5..] == ["moving: 0,5"], "{table}");
    let watch = start(&mut site.zklock("watch /app/g"));
    until("a hint", async || watch.err().contains("a group of shards, which `status` shows")).await;
    let _other = lock(&site.locker().await, "/app/other").await;
    let all = site.call("status --recursive /").await.is(0, "");
    assert!(all.starts_with(&format!("{table}\n/app/other: 1 holding")) && !all.contains("/shards/"), "{all}");

    first.task.abort();
    drop(in_the_way);
    soon(record.until_even(6, &[1])).await;
    let line: Value = serde_json::from_str(&site.call("status --json /app/g").await.is(0, "")).unwrap();
    let (member, all) = (&line["group"]["members"][0], json!([0, 1, 2, 3, 4, 5]));
    assert_eq!([&member["held"], &member["planned"], &member["plans"]], [&all, &all, &json!(true)]);
    second.leave().await;
    let stopped = "/app/g: 6 shards on 0 members, 0 moving, 6 with no owner\n  no owner: 0-5\n";
    assert_eq!(site.call("status /app/g").await.is(0, ""), stopped);
}
