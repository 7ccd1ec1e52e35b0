//! Bad input, absent servers, credentials and help.

use zklock_testcontainers::Cut;

use crate::harness::{Site, WORK, start};
use crate::support::lock;

#[tokio::test]
async fn bad_input_is_2_and_names_the_cause() {
    let site = Site::new().await;
    let _guard = lock(&site.locker().await, "/mutex").await;
    for (words, cause) in [
        ("run /a", "<CMD>"),
        ("run /a touch ran", "-- <CMD>"),
        ("run a -- touch ran", "invalid path \"a\""),
        ("run / -- touch ran", "a node of its own"),
        ("run --try --wait 1s /a -- touch ran", "cannot be used with"),
        ("run --read --permits 2 /a -- touch ran", "cannot be used with"),
        ("run --permits 2 --dialect kazoo /a -- touch ran", "cannot be used with"),
        ("run --permits 0 /a -- touch ran", "zero"),
        ("run --wait soon /a -- touch ran", "30s"),
        ("run --grace 5001ms /a -- touch ran", "allows 5s; shorten it, or raise --session-timeout"),
        ("run --session-timeout 1h --grace 3m /a -- touch ran", "the session timeout in force is 600s"),
        ("run --session-timeout 1h --grace 3m /a -- touch ran", "raise the servers' maxSessionTimeout"),
        ("run --session-timeout 0 /a -- touch ran", "session timeout"),
        ("run --permits 2 /mutex -- touch ran", "use a mutex"),
        ("run --acl creator /a -- touch ran", "needs credentials"),
        ("controller --broker-id=-1 -- touch ran", "not in 0.."),
        ("status --connect 127.0.0.1:0 /a", "port"),
        ("status --tls-ca missing.pem /a", "\"missing.pem\""),
        ("status --tls-cert me.pem /a", "--tls-ca"),
        ("status --tls-key-store me.p12 /a", "--tls-trust-store"),
        ("status --tls-ca ca.pem --tls-trust-store trust.p12 /a", "either --tls-ca"),
        ("status --tls-ca ca.pem --tls-cert me.pem --tls-key-store me.p12 /a", "either --tls-key-store"),
        ("run --cooldown 30M /a -- touch ran", "m for minutes"),
        ("run --cooldown soon /a -- touch ran", "30s"),
        ("run --bookkeeping notes /a -- touch ran", "invalid bookkeeping path \"notes\""),
        ("break --token first /a", "--token"),
        ("watch a", "invalid path"),
        ("stats /a", "status"),
    ] {
        assert_eq!(site.call(words).await.is(2, cause), "", "{words}");
    }
    assert!(!site.has("ran"));
}

#[tokio::test]
async fn an_empty_variable_is_named_and_turns_no_protection_off() {
    let site = Site::new().await;
    for name in ["TLS_CA", "TLS_CERT", "TLS_KEY", "TLS_TRUST_STORE", "TLS_KEY_STORE", "ACL"] {
        let name = format!("ZKLOCK_{name}");
        start(site.job("run /a", "touch ran").env(&name, "")).end().await.is(2, &format!("{name} is set but empty"));
    }
    assert!(!site.has("ran"));
}

#[tokio::test]
async fn a_session_that_the_server_cuts_short_is_warned_of_unless_nothing_runs() {
    let site = Site::new().await;
    let warning = "warning: the servers' maxSessionTimeout has cut --session-timeout from 3600s to 600s";
    site.call("run --session-timeout 1h /a -- true").await.is(0, warning);
    site.call("run --session-timeout 10m /a -- true").await.is(0, "");
    let _guard = lock(&site.locker().await, "/a").await;
    site.call("run --session-timeout 1h --try /a -- true").await.is(75, "");
}

#[tokio::test]
async fn acl_anyone_makes_open_nodes_under_a_protected_parent() {
    let site = Site::new().await;
    for words in ["--acl creator run /private", "--acl anyone run /private/open"] {
        start(site.job(words, "true").env("ZKLOCK_DIGEST", "ann:pw")).end().await.is(0, "");
    }
    site.call("run /private -- true").await.is(77, "no permission");
    site.call("run /private/open -- true").await.is(0, "");
}

#[tokio::test]
async fn no_server_is_69_and_not_busy() {
    let site = Site::new().await;
    let proxy = site.server.proxy();
    proxy.cut(Cut::Silence);
    for words in [
        "--connect-timeout 300ms run /a -- true",
        "--connect-timeout 300ms run --try /a -- true",
        "--connect-timeout 1h run --wait 300ms /a -- true",
        "--connect-timeout 300ms status /a",
    ] {
        site.call(&format!("--connect {} {words}", proxy.connect_string())).await.is(69, &proxy.connect_string());
    }
}

#[tokio::test]
async fn a_private_lock_is_77_for_strangers_and_no_message_has_the_password() {
    let site = Site::new().await;
    site.write("login", "ann:hunter2:x\n");
    let job = start(site.job("--acl creator run /a", WORK).env("ZKLOCK_DIGEST_FILE", "login"));
    site.line("started").await;
    let call = async |words, name, value| {
        let outcome = start(site.zklock(words).env(name, value)).end().await;
        assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:?}");
        outcome
    };
    for words in
        ["run /a -- true", "status /a", "watch /a", "revoke /a", "break --yes /a", "status -r /", "prune --yes /"]
    {
        let wrong = call(words, "ZKLOCK_DIGEST", "ann:hunter2").await;
        assert!(!wrong.err.contains("white space"), "{wrong:?}");
        wrong.is(77, "no permission");
        call(words, "ZKLOCK_DIGEST", "ann:hunter2:x ")
            .await
            .is(77, "in ZKLOCK_DIGEST, the password ends in white space");
    }
    call("status /a", "ZKLOCK_DIGEST", "ann:hunter2:x").await.is(0, "");
    for (text, code, message) in [
        ("ann:hunter2:x\r\n  \t\n ", 0, ""),
        ("\u{feff}\n \nann:hunter2:x", 0, ""),
        ("ann:hunter2:x \n", 77, "in ZKLOCK_DIGEST_FILE, the password ends in white space"),
        ("ann:\thunter2:x\n", 77, "the password starts with white space"),
        (" ann:hunter2:x\n", 77, "the user name starts with white space"),
        ("an n:hunter2:x\n", 77, "the user name contains white space"),
        ("ann:hunter2:x\nbob:pw\n", 2, "one line"),
    ] {
        site.write("other", text);
        call("status /a", "ZKLOCK_DIGEST_FILE", "other").await.is(code, message);
    }
    call("status /a", "ZKLOCK_SASL", "hunter2").await.is(2, "user:password");
    call("status /a", "ZKLOCK_SASL_FILE", "ann:hunter2").await.is(2, "cannot read");
    call("status /a", "ZKLOCK_SASL_FILE", "/dev/zero").await.is(2, "64 KiB");
    call("status /a", "ZKLOCK_TLS_CA", "-----BEGIN PRIVATE KEY-----\nhunter2").await.is(2, "as a file");
    call("--help", "ZKLOCK_CONNECT", "ann:hunter2@127.0.0.1").await.is(0, "");
    site.write("finish", "");
    job.end().await.is(0, "");
}

#[tokio::test]
async fn help_has_examples_and_completions_load() {
    let site = Site::new().await;
    for command in ["", "run", "elect", "controller", "status", "watch", "revoke", "break", "prune", "completions"] {
        assert!(site.call(&format!("{command} --help")).await.is(0, "").contains("Example"), "{command}");
    }
    assert_eq!(site.call("--version").await.is(0, ""), concat!("zklock ", env!("CARGO_PKG_VERSION"), "\n"));
    site.write("script", &site.call("completions bash").await.is(0, ""));
    let complete = "source ./script; COMP_WORDS=(zklock sta); COMP_CWORD=1; _zklock zklock sta zklock; echo $COMPREPLY";
    assert_eq!(start(site.program("bash").args(["-c", complete])).end().await.is(0, ""), "status\n");
}
