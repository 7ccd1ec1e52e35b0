//! A period is used up by a command that starts, and by no other.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Site, start};
use crate::support::lock;

fn script(site: &Site, name: &str, text: &str) {
    // A child writes it: a descriptor of ours could leak into another test's fork, and keep the file busy.
    assert!(site.program("sh").args(["-c", r#"printf %s "$1" >"$0""#, name, text]).status().unwrap().success());
    fs::set_permissions(site.dir.path().join(name), Permissions::from_mode(0o755)).unwrap();
}

#[tokio::test]
async fn a_command_that_cannot_start_leaves_the_period_to_the_next_host() {
    let site = Site::new().await;
    site.write("plain", "");
    script(&site, "orphan", "#!/no/such/shell -e\n");
    script(&site, "dos", "#!/bin/sh\r\n");
    script(&site, "indirect", "#!/usr/bin/env no-such-shell\n");
    for (program, code, cause) in [
        ("no-such-program", 127, "No such file"),
        ("./plain", 126, "Permission denied"),
        ("/", 126, "Permission denied"),
        ("./orphan", 127, "its interpreter \"/no/such/shell\""),
        ("./dos", 127, r#"its interpreter "/bin/sh\r""#),
        ("./indirect", 127, "its interpreter \"no-such-shell\""),
    ] {
        site.call(&format!("run --try --cooldown 30m /a -- {program}")).await.is(code, cause);
        assert!(site.raw.check_stat("/a").await.unwrap().is_none(), "it has been in the way of other tries");
        site.call(&format!("run --cooldown 30m /b -- {program}")).await.is(code, cause);
    }
    for path in ["/a", "/b"] {
        site.call(&format!("run --try --cooldown 30m {path} -- true")).await.is(0, "");
        site.call(&format!("run --cooldown 0 {path} -- no-such-program")).await.is(127, "cannot run");
        site.call(&format!("run --try --cooldown 30m {path} -- true")).await.is(75, "");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_failure_that_only_the_start_shows_gives_the_period_back() {
    let site = Site::new().await;
    script(&site, "half-installed", "#!/bin/sh\n");
    let _writer = File::options().append(true).open(site.dir.path().join("half-installed")).unwrap();
    for words in ["/a", "--read /b", "--bookkeeping /other /c", "--bookkeeping / /d"] {
        let call = async |program| site.call(&format!("run --try --cooldown 30m {words} -- {program}")).await;
        call("./half-installed").await.is(126, "Text file busy");
        call("true").await.is(0, "");
        call("true").await.is(75, "");
    }
}

#[tokio::test]
async fn a_command_that_starts_uses_the_period_up_whatever_its_exit_code() {
    let site = Site::new().await;
    for (name, head) in
        [("a", "#! /bin/sh -e"), ("b", "#!/usr/bin/env sh"), ("c", "#!/usr/bin/env -S sh -e"), ("d", "")]
    {
        script(&site, name, &format!("{head}\nexit 127\n"));
        for code in [127, 75] {
            let mut job = site.zklock(&format!("run --try --cooldown 30m /{name} -- {name}"));
            start(job.env("PATH", "/no/such/directory::/usr/bin:/bin")).end().await.is(code, "");
        }
    }
}

#[tokio::test]
async fn a_waiter_runs_a_command_that_is_installed_meanwhile() {
    let site = Site::new().await;
    let guard = lock(&site.locker().await, "/a").await;
    let job = start(&mut site.zklock("run --cooldown 30m /a -- ./late"));
    site.queue_of("/a", 2).await;
    script(&site, "late", "#!/bin/sh\nexit 3\n");
    drop(guard);
    job.end().await.is(3, "");
}
