//! PostgreSQL when a session or a server goes with no word to the holder, and when a role lacks a right.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use pollster::block_on;
use zklock::Error;
use zklock::store::Store;

use crate::chaos::fleet::{Fault, sql};
use crate::chaos::scene::{Scene, assert_explains, job, succeed, take};
use crate::daemon::Daemon;
use crate::site::{Kind, postgres_url};
use crate::support::relay::Relay;
use crate::support::{DEADLINE, NORMAL, QUIET, SHORT};

/// Tries as a cron job would, each time with a new store. Returns the errors that came before the grant.
fn try_until_granted(open: impl Fn() -> Store, before: impl Fn()) -> Vec<Error> {
    let (start, mut errors) = (Instant::now(), Vec::new());
    while let Err(error) = block_on(job(&open()).try_lock()).map(|_guard| before()) {
        assert!(start.elapsed() < DEADLINE, "{error}");
        errors.push(error);
        std::thread::sleep(Duration::from_millis(250));
    }
    errors
}

#[test]
fn a_session_that_ends_unheard_is_waited_out_for_its_own_ttl_across_tries() {
    let server = Daemon::postgres();
    let relay = Relay::to(&[server.addr]);
    let holder = Kind::Postgres.open(&relay.addrs, Store::builder().ttl(SHORT));
    // The last of them goes by the shared connection.
    let guards = ["job", "b", "c", "d"].map(|path| take(&holder.mutex(path).unwrap()));
    relay.sever();
    relay.silence();
    let hasty = || Kind::Postgres.open(&[server.addr], Store::builder().ttl(Duration::from_secs(1)));
    std::thread::scope(|scope| {
        scope.spawn(|| succeed(&guards[3], &hasty()));
        let errors = try_until_granted(hasty, || assert!(guards[0].check().is_err(), "two holders"));
        assert!(errors.iter().all(|error| matches!(error, Error::Busy { .. })), "{errors:?}");
        assert_explains(errors.last().unwrap(), "without a release");
    });
}

#[test]
fn a_restart_or_a_promotion_gives_no_second_holder_and_no_old_token() {
    let mut scene = Scene::new(Kind::Postgres);
    for fault in [Fault::PowerCut, Fault::LaggingPromotion] {
        if fault == Fault::LaggingPromotion {
            scene.fleet.lag();
        }
        (0..5).for_each(|_| block_on(take(&job(&scene.holder)).unlock()).unwrap());
        let guard = take(&job(&scene.holder));
        scene.inflict(fault);
        if fault == Fault::LaggingPromotion {
            let fresh = Kind::Postgres.open(&[scene.fleet.servers[0].addr], Store::builder());
            assert_explains(&block_on(fresh.mutex("never used").unwrap().try_lock()).unwrap_err(), "promoted");
        }
        block_on(succeed(&guard, &scene.rival).unlock()).unwrap();
    }
}

#[test]
fn a_server_that_shows_no_timeline_waits_after_each_start_and_an_unlogged_table_is_refused() {
    let mut server = Daemon::postgres();
    let (addr, ttl) = (server.addr, Duration::from_secs(1));
    let open = || Kind::Postgres.open(&[addr], Store::builder().ttl(ttl));
    sql(addr, "ALTER FUNCTION pg_walfile_name RENAME TO hidden");
    for _ in 0..2 {
        assert!(try_until_granted(open, || ()).iter().any(|error| error.to_string().contains("promoted")));
        block_on(take(&job(&open())).unlock()).unwrap();
        server.stop("INT");
        server.resume();
    }
    sql(addr, "ALTER TABLE zklock_tokens SET UNLOGGED");
    assert_err!(block_on(job(&open()).lock()), Error::Other { cause, .. } if cause.contains("SET LOGGED"));
}

fn as_app(addr: SocketAddr) -> Store {
    Store::builder().ttl(QUIET).credentials("app", "app").postgres(&postgres_url(addr, "postgres")).unwrap()
}

#[test]
fn a_role_that_may_not_alter_the_old_table_is_told_what_to_run_and_the_tokens_stay() {
    let (server, token) = (Daemon::postgres(), 1_i64 << 62);
    let old = format!(
        "CREATE TABLE public.zklock_tokens (path text PRIMARY KEY, token bigint NOT NULL);
         INSERT INTO zklock_tokens VALUES ('job', {token});
         ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
         CREATE ROLE app LOGIN PASSWORD 'app'; GRANT SELECT, INSERT, UPDATE ON zklock_tokens TO app"
    );
    sql(server.addr, &old);
    let mutex = job(&as_app(server.addr));
    let Err(Error::Other { cause, .. }) = block_on(mutex.lock()) else { panic!("not refused") };
    sql(server.addr, cause.split_once("has run: ").unwrap().1);
    assert_eq!(take(&mutex).token().get(), token + 1);

    sql(server.addr, "REVOKE EXECUTE ON FUNCTION pg_walfile_name FROM PUBLIC");
    assert_err!(block_on(mutex.lock()), Error::Other { cause, .. } if cause.contains("pg_walfile_name"));
}

#[tokio::test]
async fn a_dump_that_keeps_the_old_table_from_being_altered_is_named() {
    let url = crate::postgres::database("dumped").await;
    let dump = crate::postgres::raw(&url).await;
    dump.batch_execute("CREATE TABLE zklock_tokens (path text PRIMARY KEY, token bigint NOT NULL)").await.unwrap();
    dump.batch_execute("BEGIN; LOCK zklock_tokens IN ACCESS SHARE MODE").await.unwrap();
    let mutex = job(&Store::builder().postgres(&url).unwrap());
    let named = async || mutex.lock_timeout(Duration::from_secs(1)).await.unwrap_err().to_string().contains("pg_dump");
    crate::support::until("the cause", named).await;
    dump.batch_execute("COMMIT").await.unwrap();
    crate::support::soon(mutex.lock()).await.unwrap().unlock().await.unwrap();
}

#[test]
fn a_mark_that_may_not_be_cleared_fails_no_release_and_warns_once() {
    let (server, warnings) = (Daemon::postgres(), || crate::warnings::count("its mark"));
    sql(server.addr, "CREATE ROLE app LOGIN PASSWORD 'app'");
    let owner = Kind::Postgres.open(&[server.addr], Store::builder().ttl(NORMAL));
    block_on(take(&job(&owner)).unlock()).unwrap();
    sql(server.addr, "GRANT SELECT, INSERT, UPDATE ON zklock_tokens TO app");
    let (store, before) = (as_app(server.addr), warnings());
    let guards = ["job", "b", "c", "d"].map(|path| take(&store.mutex(path).unwrap()));
    sql(server.addr, "REVOKE UPDATE ON zklock_tokens FROM app");
    guards.into_iter().for_each(|guard| block_on(guard.unlock()).unwrap());
    assert_eq!(warnings(), before + 1);
    assert_eq!(sql(server.addr, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), ["0"]);
    assert_explains(&block_on(job(&owner).try_lock()).unwrap_err(), "without a release");
}

#[test]
fn a_statement_that_comes_after_its_advisory_lock_has_gone_starts_no_wait() {
    let server = Daemon::postgres();
    sql(server.addr, "SELECT");
    let _guard = take(&job(&Kind::Postgres.open(&[server.addr], Store::builder())));
    let noted = |keeper: &str| {
        let call = format!("zklock_delay('job', 'late', '1 s', {keeper}, classid::bigint << 32 | objid::bigint)");
        sql(server.addr, &format!("SELECT noted FROM pg_locks, {call} WHERE locktype = 'advisory'"))
    };
    assert_eq!([noted("pg_backend_pid()"), noted("pid")], [["f"], ["t"]]);
}
