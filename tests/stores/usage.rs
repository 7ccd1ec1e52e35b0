//! What the command refuses on a store other than ZooKeeper, and how it logs in to one.

use redis::AsyncCommands;

use crate::daemon::{Daemon, Port};
use crate::harness::{Site, WORK, start};
use crate::support::pki::file;

#[tokio::test]
async fn what_only_zookeeper_has_is_bad_usage() {
    let (site, closed) = (Site::new().await, Port::reserve());
    let call = async |words: &str| site.call(&format!("--connect redis://:hunter2@{} {words}", closed.addr)).await;
    let flags = [
        "--read",
        "--write",
        "--permits 2",
        "--cooldown 1h",
        "--detect-deadlocks",
        "--container-parents",
        "--dialect kazoo",
        "--acl creator",
        "--bookkeeping /b",
        "--id me",
    ];
    for flag in flags {
        call(&format!("run {flag} /a -- true")).await.is(2, flag.split(' ').next().unwrap());
    }
    call("--acl creator elect /a -- true").await.is(2, "--acl does not work on redis");
    call("elect --selector /a -- true").await.is(2, "--selector");
    for command in ["status /a", "watch /a", "revoke /a", "break /a", "prune /a", "controller --broker-id 1 -- true"] {
        call(command).await.is(2, "needs ZooKeeper");
    }
    for url in ["mysql://me:hunter2@127.0.0.1", "etcd://me:hunter2@127.0.0.1", "redis://:hunter2@127.0.0.1?ssl=true"] {
        let outcome = site.call(&format!("--connect {url} run /a -- true")).await;
        assert!(outcome.code == Some(2) && !outcome.err.contains("hunter2"), "{outcome:?}");
    }
}

#[tokio::test]
async fn the_tls_flags_apply_and_inherited_variables_do_no_harm() {
    let (site, server) = (Site::new().await, Daemon::secure_redis());
    let run = |ca| {
        let mut command =
            site.job(&format!("--connect rediss://{} --session-timeout 2 run /a", server.addr), "echo $ZKLOCK_HELD");
        command.envs([
            ("ZKLOCK_TLS_CA", file(ca)),
            ("ZKLOCK_TLS_CERT", file("ann.pem")),
            ("ZKLOCK_TLS_KEY", file("ann.key")),
        ]);
        start(command.envs([("ZKLOCK_DETECT_DEADLOCKS", "1"), ("ZKLOCK_HELD", "[\"/outer\"]")]))
    };
    assert_eq!(run("ca.pem").end().await.is(0, ""), "[\"/outer\"]\n");
    run("rogue.pem").end().await.is(77, "certificate");
}

#[tokio::test]
async fn a_loss_that_only_the_release_finds_is_reported() {
    let (site, server) = (Site::new().await, crate::site::Site::new(crate::site::Kind::Redis).await);
    let running = site.holding(&format!("--connect redis://{} run /removed", server.addrs[0]), WORK).await;
    crate::redis::raw(server.addrs[0]).await.del::<_, ()>("zklock:/removed").await.unwrap();
    let try_again = format!("--connect redis://{} run --try /removed -- true", server.addrs[0]);
    site.call(&try_again).await.is(75, "the holder's --session-timeout sets that wait");
    site.write("finish", "");
    running.end().await.is(76, "was lost");
}

#[tokio::test]
async fn the_wait_after_a_start_of_redis_names_the_flag() {
    let (site, server) = (Site::new().await, Daemon::redis(""));
    let run = format!("--connect redis://{} --session-timeout 10m run --wait 2 /a -- true", server.addr);
    site.call(&run).await.is(69, "still in use; --session-timeout sets that wait");
}

#[tokio::test]
async fn tls_that_the_environment_asks_of_psql_is_required() {
    let (home, site) = (Site::new().await, crate::site::Site::new(crate::site::Kind::Postgres).await);
    let mut command = crate::command::job(&home, &site, &site.addrs, "run", "true");
    start(command.env("PGSSLMODE", "require")).end().await.is(77, "TLS");
}
