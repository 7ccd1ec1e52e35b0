//! Each fence against a ZooKeeper holder that is paused past its session and then writes.

use redis::{AsyncCommands, Cmd};
use rustix::process::Signal;
use tokio_postgres::error::SqlState;
use zklock::fence::Gate;
use zklock::fence::postgres::{SCHEMA, Versioned, check};
use zklock::fence::redis::run;
use zklock::{Error, FencingToken, Guard, Locker};

use crate::postgres::database;
use crate::site::{Kind, Site};
use crate::support::child::{self, Child};
use crate::support::sources::source;
use crate::support::{SHORT, World, lock, soon, until};

const ACCOUNTS: &str = "CREATE TABLE accounts (id int PRIMARY KEY, owner text, version int);
    INSERT INTO accounts VALUES (42, 'nobody', 0)";

/// In the child: takes the lock, and is paused just after a check that passed. Returns its guard
/// and the address of the resource.
async fn wake_up_late() -> Option<(Guard, String)> {
    let input = child::rerun_input()?;
    let (servers, resource) = input.split_once(' ').unwrap();
    let guard = lock(&Locker::builder().session_timeout(SHORT).connect(servers).await.unwrap(), "/a").await;
    guard.check().unwrap();
    child::report_and_wait(guard.token().get());
    Some((guard, resource.into()))
}

/// In the parent: pauses the holder, and takes the lock from it.
async fn overtake(resource: &str) -> (Guard, Child) {
    let world = World::new().await;
    let mut holder = Child::of_this_test(&format!("{} {resource}", world.connect_string()));
    holder.report();
    holder.signal(Signal::STOP);
    (lock(&world.locker().await, "/a").await, holder)
}

fn report_refusal<T: std::fmt::Debug>(outcome: Result<T, Error>) {
    let Err(Error::StaleToken { highest, .. }) = outcome else { panic!("not refused: {outcome:?}") };
    child::report_and_wait(highest);
}

#[tokio::test]
async fn a_gate_refuses_a_paused_holders_late_write() {
    if let Some((guard, _)) = wake_up_late().await {
        return child::report_and_wait(guard.token().get());
    }
    let gate = Gate::new("ledger", Vec::new());
    let (guard, mut late) = overtake("-").await;
    gate.enter(guard.token()).await.unwrap().push("first");
    late.resume();
    let outcome = gate.enter(FencingToken::new(late.report())).await.map(|mut ledger| ledger.push("late"));
    assert_err!(outcome, Error::StaleToken { highest, .. } if *highest == guard.token().get());
    gate.enter_blocking(guard.token()).unwrap().push("second");
    assert_eq!(gate.into_inner(), ["first", "second"]);
}

#[tokio::test]
async fn a_gate_admits_one_at_a_time_and_resumes() {
    let [old, new] = [1, 2].map(FencingToken::new);
    let gate = Gate::resume("ledger", (), old);
    assert_err!(gate.enter(FencingToken::new(0)).await, Error::StaleToken { .. });
    let inside = gate.enter(old).await.unwrap();
    assert!(futures_util::future::poll_immediate(gate.enter(new)).await.is_none());
    drop(inside);
    assert_eq!(gate.enter(old).await.unwrap().token(), old);
}

#[tokio::test]
async fn redis_refuses_a_paused_holders_late_write() {
    if let Some((guard, addr)) = wake_up_late().await {
        let mut redis = crate::redis::raw(addr.parse().unwrap()).await;
        return report_refusal(run::<()>(&mut redis, "fence", guard.token(), &Cmd::set("owner", "late")).await);
    }
    let addr = Site::new(Kind::Redis).await.addrs[0];
    let mut redis = crate::redis::raw(addr).await;
    let (guard, mut late) = overtake(&addr.to_string()).await;
    run::<()>(&mut redis, "fence", guard.token(), &Cmd::set("owner", "new")).await.unwrap();
    late.resume();
    assert_eq!(late.report(), guard.token().get());
    assert_eq!(redis.get::<_, String>("owner").await.unwrap(), "new");
}

#[tokio::test]
async fn redis_compares_all_64_bits_and_passes_replies_on() {
    let mut redis = crate::redis::raw(Site::new(Kind::Redis).await.addrs[0]).await;
    let mut fenced =
        async |token, command: Cmd| run::<Option<i64>>(&mut redis, "wide", FencingToken::new(token), &command).await;
    assert_eq!(fenced(9, Cmd::get("count")).await, Ok(None));
    assert_eq!(fenced(10, Cmd::incr("count", 1)).await, Ok(Some(1)));
    assert_err!(fenced(9, Cmd::incr("count", 1)).await, Error::StaleToken { .. });
    assert_eq!(fenced(i64::MAX, Cmd::incr("count", 1)).await, Ok(Some(2)));
    assert_err!(fenced(i64::MAX - 1, Cmd::get("count")).await, Error::StaleToken { highest: i64::MAX, .. });
    assert_eq!(fenced(i64::MAX, Cmd::rpush("list", vec![0; 6998])).await, Ok(Some(6998)));
    assert_err!(fenced(i64::MAX, Cmd::rpush("list", vec![0; 6999])).await, Error::InvalidInput { .. });
    let mistyped = fenced(i64::MAX, Cmd::get("list")).await;
    assert_err!(mistyped, Error::Other { cause, .. } if cause.contains("WRONGTYPE"));
    assert_eq!(source::<redis::RedisError>(&mistyped).code(), Some("WRONGTYPE"));
    assert_eq!(fenced(i64::MAX, Cmd::incr("count", 1_i64 << 53 | 1)).await, Ok(Some(1 << 53 | 3)));
    assert_eq!(fenced(i64::MAX, Cmd::hincr("hash", "field", i64::MAX)).await, Ok(Some(i64::MAX)));
    let wide = redis::cmd("BITFIELD").arg(&["bits", "INCRBY", "i64", "0", "9007199254740993"]).clone();
    assert_err!(fenced(i64::MAX, wide).await, Error::Other { cause, .. } if cause.contains("the command ran"));
    assert_err!(fenced(-1, Cmd::get("count")).await, Error::InvalidInput { .. });
}

#[tokio::test]
async fn a_redis_that_could_evict_the_fence_or_does_not_say_is_refused() {
    let server = crate::daemon::Daemon::redis("--maxmemory 1gb --maxmemory-policy allkeys-lru");
    let mut redis = crate::redis::raw(server.addr).await;
    for (change, named) in [("PING", "maxmemory-policy allkeys-lru"), ("ACL SETUSER default -info", "+info")] {
        crate::chaos::fleet::redis(server.addr, change);
        let outcome = run::<()>(&mut redis, "fence", FencingToken::new(8), &Cmd::set("owner", "late")).await;
        assert_err!(outcome, Error::Other { cause, .. } if cause.contains(named));
    }
    assert!(!redis.exists::<_, bool>("owner").await.unwrap());
}

/// A new database, and clients of its superuser and of two roles that each have a schema.
async fn two_roles(name: &str) -> [tokio_postgres::Client; 3] {
    let url = database(name).await;
    let clients = futures_util::future::join_all([(); 3].map(|()| crate::postgres::raw(&url))).await;
    for (client, role) in clients[1..].iter().zip([format!("{name}_ann"), format!("{name}_bob")]) {
        client
            .batch_execute(&format!("CREATE ROLE {role}; CREATE SCHEMA AUTHORIZATION {role}; SET ROLE {role}"))
            .await
            .unwrap();
    }
    clients.try_into().unwrap()
}

async fn pass(db: &mut tokio_postgres::Client, resource: &str, token: i64) -> Result<(), Error> {
    let transaction = db.transaction().await.unwrap();
    let verdict = check(&transaction, resource, FencingToken::new(token)).await;
    transaction.commit().await.unwrap();
    verdict
}

#[tokio::test]
async fn two_roles_that_each_run_the_schema_share_one_fence() {
    for (name, rights) in [("own", ""), ("open", "GRANT CREATE ON SCHEMA public TO PUBLIC")] {
        let [admin, mut ann, mut bob] = two_roles(name).await;
        admin.batch_execute(rights).await.unwrap();
        ann.execute(SCHEMA, &[]).await.unwrap();
        let refusal = bob.batch_execute(SCHEMA).await.unwrap_err();
        admin.batch_execute(SCHEMA).await.unwrap();
        admin.batch_execute(refusal.as_db_error().unwrap().message().split_once("run: ").unwrap().1).await.unwrap();
        for role in [&bob, &ann, &bob] {
            role.batch_execute(SCHEMA).await.unwrap();
        }
        pass(&mut ann, "a", 9).await.unwrap();
        // Neither an earlier release's statement nor the end of the first role's schema may cost a token.
        let earlier = "CREATE TABLE IF NOT EXISTS zklock_fences (resource text PRIMARY KEY, token bigint NOT NULL)";
        bob.batch_execute(earlier).await.unwrap();
        admin.batch_execute(&format!("DROP SCHEMA {name}_ann CASCADE")).await.unwrap();
        assert_err!(pass(&mut bob, "a", 8).await, Error::StaleToken { highest: 9, .. });
    }
}

#[tokio::test]
async fn the_tables_of_two_roles_are_refused_until_they_are_merged_and_keep_their_tokens() {
    let [admin, mut ann, mut bob] = two_roles("merged").await;
    let table =
        "CREATE TABLE zklock_fences (resource text PRIMARY KEY, token bigint NOT NULL); INSERT INTO zklock_fences";
    ann.batch_execute(&format!("{table} VALUES ('a', 9), ('b', 1); {SCHEMA}")).await.unwrap();
    assert_err!(pass(&mut ann, "a", 8).await, Error::StaleToken { highest: 9, .. });
    bob.batch_execute(&format!("{table} VALUES ('a', 2), ('b', 7), ('c', 5)")).await.unwrap();
    assert_err!(pass(&mut bob, "a", 8).await, Error::Other { cause, .. } if cause.contains("SCHEMA"));
    assert!(bob.batch_execute(SCHEMA).await.unwrap_err().as_db_error().unwrap().message().contains("superuser"));

    admin.batch_execute(SCHEMA).await.unwrap();
    for role in [&mut ann, &mut bob] {
        role.batch_execute(SCHEMA).await.unwrap();
        for (resource, token) in [("a", 9), ("b", 7), ("c", 5)] {
            assert_err!(pass(role, resource, token - 1).await, Error::StaleToken { highest, .. } if *highest == token);
        }
    }
    pass(&mut bob, "a", 10).await.unwrap();
    assert_err!(pass(&mut ann, "a", 9).await, Error::StaleToken { .. });
}

/// Commits even if the check fails, as careless code would.
async fn claim_account(url: &str, token: FencingToken, owner: &str) -> Result<(), Error> {
    let mut db = crate::postgres::raw(url).await;
    let transaction = db.transaction().await.unwrap();
    let verdict = check(&transaction, "account '42'", token).await;
    let _ = transaction.execute("UPDATE accounts SET owner = $1", &[&owner]).await;
    transaction.commit().await.unwrap();
    verdict
}

async fn accounts(name: &str) -> (String, tokio_postgres::Client) {
    let url = database(name).await;
    let db = crate::postgres::raw(&url).await;
    db.batch_execute(&format!("{SCHEMA}; {ACCOUNTS}")).await.unwrap();
    (url, db)
}

async fn owner(db: &tokio_postgres::Client) -> String {
    db.query_one("SELECT owner FROM accounts", &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn postgres_refuses_a_paused_holders_late_transaction() {
    if let Some((guard, url)) = wake_up_late().await {
        return report_refusal(claim_account(&url, guard.token(), "late").await);
    }
    let (url, db) = accounts("fenced").await;
    let (guard, mut late) = overtake(&url).await;
    for owner in ["new", "new again"] {
        claim_account(&url, guard.token(), owner).await.unwrap();
    }
    late.resume();
    assert_eq!(late.report(), guard.token().get());
    assert_eq!(owner(&db).await, "new again");
}

#[tokio::test]
async fn a_transaction_that_passed_cannot_commit_after_a_later_holders() {
    let (url, mut db) = accounts("ordered").await;
    let old = db.transaction().await.unwrap();
    check(&old, "account '42'", FencingToken::new(1)).await.unwrap();
    let onlooker = crate::postgres::raw(&url).await;
    let new = tokio::spawn(async move { claim_account(&url, FencingToken::new(2), "new").await });
    let blocked = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    until("it to wait", async || new.is_finished() || !onlooker.query(blocked, &[]).await.unwrap().is_empty()).await;
    assert!(!new.is_finished());
    old.batch_execute("UPDATE accounts SET owner = 'old'").await.unwrap();
    old.commit().await.unwrap();
    soon(new).await.unwrap().unwrap();
    assert_eq!(owner(&db).await, "new");
}

#[tokio::test]
async fn a_version_column_refuses_a_paused_holders_late_update() {
    let table = Versioned::new("public.accounts", "id", "version");
    if let Some((_guard, url)) = wake_up_late().await {
        let outcome = table.compare_and_set(&crate::postgres::raw(&url).await, &42, 0, &[("owner", &"late")]).await;
        assert_err!(outcome, Error::BadVersion { .. });
        return child::report_and_wait(0);
    }
    let (url, db) = accounts("versioned").await;
    let (_guard, mut late) = overtake(&url).await;
    assert_eq!(table.compare_and_set(&db, &42, 0, &[("owner", &"it's new")]).await, Ok(1));
    late.resume();
    late.report();
    assert_eq!(owner(&db).await, "it's new");

    assert_err!(table.compare_and_set(&db, &7, 1, &[]).await, Error::BadVersion { .. });
    let odd = table.compare_and_set(&db, &42, 1, &[("owner\" = 'x', \"id", &1)]).await;
    assert_err!(odd, Error::Other { cause, .. } if cause.contains("42703"));
    assert_eq!(source::<tokio_postgres::Error>(&odd).code(), Some(&SqlState::UNDEFINED_COLUMN));
}
