//! Kerberos, with a real KDC. The ticket cache is named in the environment, so this drives the command.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use zklock::{Error, Locker};

use crate::rig::tool;
use crate::support::{server_builder, until};

#[tokio::test]
async fn a_ticket_opens_a_private_lock_in_every_session_and_its_absence_is_named() {
    let dir = TempDir::new().unwrap();
    let (home, kdc) = (dir.path().display(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let config = format!(
        "[libdefaults]\n default_realm = TEST\n udp_preference_limit = 1\n rdns = false\n\
         dns_lookup_kdc = false\n dns_lookup_realm = false\n dns_canonicalize_hostname = false\n qualify_shortname = \"\"\n\
         [realms]\n TEST = {{\n kdc = {kdc}\n kdc_listen = {kdc}\n kdc_tcp_listen = {kdc}\n\
         database_name = {home}/db\n key_stash_file = {home}/stash\n }}\n"
    );
    std::fs::write(dir.path().join("krb5.conf"), &config).unwrap();
    let command = |line: &str| {
        let mut words = line.split(' ').map(|word| word.replace("ZKLOCK", env!("CARGO_BIN_EXE_zklock")));
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&dir).env_clear().env("PATH", "/usr/sbin:/usr/bin:/bin");
        command.envs(["KRB5_CONFIG", "KRB5_KDC_PROFILE"].map(|name| (name, format!("{home}/krb5.conf"))));
        command.env("KRB5CCNAME", format!("FILE:{home}/tickets")).stdin(Stdio::null());
        command
    };
    tool(&mut command("kdb5_util create -s -P master"), "krb5-kdc");
    for principal in ["ann", "zookeeper/zk"] {
        tool(&mut command(&format!("kadmin.local addprinc -randkey {principal}")), "krb5-admin-server");
        tool(&mut command(&format!("kadmin.local ktadd -k keytab {principal}")), "krb5-admin-server");
    }
    let _kdc = scopeguard::guard(command("krb5kdc -n").stderr(Stdio::null()).spawn().unwrap(), |mut kdc| {
        let _ = kdc.kill().and_then(|()| kdc.wait());
    });

    // As a mere acceptor the server never calls the KDC. Its keytab's path is known only to the kit.
    let jaas = r#"Server { com.sun.security.auth.module.Krb5LoginModule required
        useKeyTab=true keyTab="${keytab}" storeKey=true isInitiator=false principal="zookeeper/zk@TEST"; };"#;
    let server = server_builder()
        .file("krb5.conf", config)
        .file("keytab", std::fs::read(dir.path().join("keytab")).unwrap())
        .file("jaas.conf", jaas)
        .property("keytab", "{files}/keytab")
        .property("java.security.krb5.conf", "{files}/krb5.conf")
        .property("java.security.auth.login.config", "{files}/jaas.conf")
        .config("authProvider.1", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
        .start()
        .unwrap();
    let proxy = server.proxy().unwrap();
    let zklock = |service: &str, rest: &str| {
        let servers = proxy.connect_string();
        command(&format!("ZKLOCK --connect {servers} --connect-timeout 60s --kerberos {service} --acl creator {rest}"))
    };
    let refused = |service| {
        let output = zklock(service, "run /a -- true").output().unwrap();
        assert!(
            output.status.code() == Some(77) && String::from_utf8_lossy(&output.stderr).contains("kinit"),
            "{output:?}"
        );
    };

    refused("zookeeper/zk");
    let kinit = || command("kinit -k -t keytab ann").output().expect("`make test` installs krb5-user");
    until("a ticket", async || kinit().status.success()).await;
    refused("zookeeper/unknown");
    tool(&mut zklock("zookeeper/zk", "run /a -- true"), "zklock");
    let stranger = Locker::connect(&server.connect_string()).await.unwrap();
    assert_err!(stranger.participants("/a").await, Error::PermissionDenied { .. });

    let log = dir.path().join("log");
    let watch = zklock("zookeeper/zk", "watch /a").stdout(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    let _watch = scopeguard::guard(watch, |mut watch| drop(watch.kill().and_then(|()| watch.wait())));
    let shown = async |text| until(text, async || std::fs::read_to_string(&log).unwrap().contains(text)).await;
    shown("free").await;
    proxy.expire_sessions().unwrap();
    let mut holder = zklock("zookeeper/zk", "run --id later /a -- cat").stdin(Stdio::piped()).spawn().unwrap();
    shown("later").await;
    assert!(holder.wait().unwrap().success());
}

#[test]
fn a_principal_with_a_realm_is_refused() {
    for service in ["", "zookeeper/", "zookeeper/zk@TEST", "a/b/c"] {
        assert_err!(Locker::builder().kerberos(service).connect_lazy("127.0.0.1:1"), Error::InvalidInput { .. });
    }
}
