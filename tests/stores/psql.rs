//! A connection string, the environment and the files in `HOME` mean to the command what they mean to `psql`.
//!
//! The servers' logs tell who logged in where and how, and whether a password arrived at all.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};
use zklock::store::Store;

use crate::daemon::{Daemon, Port, program};
use crate::harness::{Outcome, ZKLOCK, start};
use crate::support::pki::{file, tool};
use crate::support::until_some;

/// Each row has a connection string, a script that prepares `HOME` and the environment, and the outcome.
///
/// - `= login`: both log in so.
/// - `! text`: both fail, zklock with this text.
/// - `> text`: `psql` logs in, and zklock refuses with this text.
/// - After a `?`, the row is about zklock alone, since not every `psql` knows its settings.
///
/// The server `a` offers TLS, with a certificate for 127.0.0.1, and `b` does not. A line without bars changes the
/// certificate. No row may leave out the port, or the host, where that would lead to somebody else's server.
const ROWS: &str = r"
server.pem
$A                                              |                                           | = a ann/db TLSv1.3
$B                                              |                                           | = b ann/db
$A?host=localhost&port=$b                       |                                           | = b ann/db
$A?user=bob&dbname=ann&password=hunter2%3A%5C   |                                           | = a bob/ann TLSv1.3
$A?user=me@corp                                 |                                           | = a me@corp/db TLSv1.3
$U@127.0.0.1:$closed,[::ffff:127.0.0.1]:$b      |                                           | = b ann/ann
$U@/db?host=127.0.0.1,127.0.0.1&port=$closed,$b |                                           | = b ann/db
$U@127.0.0.1/db                                 | PGPORT=$b                                 | = b ann/db
postgres://                                     | $ENVIRONMENT                              | = b ann/db
$A                                              | $ENVIRONMENT PGUSER=bob PGDATABASE=ann    | = a ann/db TLSv1.3
$W port=$a port = '$b' dbname=d\b               |                                           | = b ann/db
$W port='$b                                     |                                           | ! host=..
$W port=$b user= password=hunter2               |                                           | ! runs into the password
$B?port=$b,$a                                   |                                           | ! one for each host
$B?host=                                        | PGHOSTADDR=127.0.0.1                      | = b ann/db
$A?host=$DIR&sslmode=verify-full                |                                           | = a ann/db
$A?host=$DIR                                    | PGREQUIREPEER=stranger                    | ! PGREQUIREPEER
$B?keepalives_count=3&client_encoding=UTF8      | PGREQUIREPEER=stranger                    | = b ann/db
$B?target_session_attrs=primary                 |                                           | = b ann/db
$B?target_session_attrs=standby                 |                                           | ! target_session_attrs
$B                                              | PGOPTIONS='-c nonsense=1'                 | ! nonsense
$B?pgbouncer=true                               |                                           | ! pgbouncer
$B?application_name=x?sslmode=require           |                                           | ! percent-encoded
$B?password=hunter2%                            |                                           | ! percent-encoded
$B?connect_timeout=soon                         |                                           | ! connect_timeout
postgres://?service=one                         | $ENVIRONMENT PGPORT=$a; service ''        | = b ann/ann
$A                                              | service sslmode=disable; PGSERVICE=one    | = a ann/db
$B                                              | service sslmode=require; PGSERVICE=one    | ! TLS
$B                                              | service 'password hunter2'; PGSERVICE=one | ! line 7
$B                                              | service ''; PGSERVICE=three               | ! PGSERVICE

$N                                              |                                           | ! password missing
$N                                              | PGPASSWORD=hunter2; pass '*:*:*:*:no'     | = b ann/db
$N                                          | pass '*:1:*:*:no' 127.0.0.1:$b:db:ann:hunter2 | = b ann/db
$N?user=bob                                     | pass '#' '*:*:*:b\ob:hunter2\:\\:rest'    | = b bob/db
$N?host=::ffff:127.0.0.1                        | pass '::ffff:127.0.0.1:*:*:*:hunter2'     | = b ann/db
$N                                              | pass 'localhost:*:*:*:hunter2'            | ! has none
$N                                              | pass '*:*:*:*:hunter2'; chmod 640 .pgpass | ! chmod 600
$N                                     | pass '*:*:*:*:hunter2'; mv .pgpass p; PGPASSFILE=p | = b ann/db
$B?password=hunter2x&sslmode=allow              | pass '*:*:*:*:hunter2'                    | ! authentication failed

$A?sslmode=disable                              | PGSSLMODE=require                         | = a ann/db
$A?sslmode=allow                                |                                           | = a ann/db
$A?sslmode=allow&user=secure                    |                                           | = a secure/db TLSv1.3
$A?user=plain                                   |                                           | > pg_hba.conf
$B?ssl=true                                     |                                           | ! TLS
$B?sslmode=disable&requiressl=1                 |                                           | ! TLS
$B?application_name=sslmode%3D                  | PGSSLMODE=require                         | ! TLS
$B                                              | PGSSLMODE=Require                         | ! PGSSLMODE
$B                                              | PGREQUIRESSL=1                            | ! TLS
$B                                              | PGREQUIRESSL=1 PGSSLMODE=prefer           | = b ann/db
$A                                              | PGGSSENCMODE=require                      | ! PGGSSENCMODE
$A                                              | PGCHANNELBINDING=require                  | ! channel binding
$A?user=scram                                   | PGCHANNELBINDING=require                  | = a scram/db TLSv1.3
$A                                              | PGSSLMAXPROTOCOLVERSION=TLSv1.2           | = a ann/db TLSv1.2
$A?ssl_min_protocol_version=TLSv1.3             | PGSSLMAXPROTOCOLVERSION=TLSv1.2           | ! ssl_min_protocol_version
$A                                              | PGREQUIREAUTH=scram-sha-256               | ? ! PGREQUIREAUTH
$A?sslnegotiation=direct                        |                                           | ? ! sslmode

$A?sslmode=verify-full&sslrootcert=$DIR/ca.pem  | put rogue.pem root.crt                    | = a ann/db TLSv1.3
$A?sslmode=verify-full&host=localhost           | put ca.pem root.crt                       | ! not valid for name
$A?sslmode=verify-ca&host=localhost             | put ca.pem root.crt                       | = a ann/db TLSv1.3
$A?sslmode=verify-ca&host=localhost             | put rogue.pem root.crt                    | ! certificate
$A?sslmode=verify-full&host=&hostaddr=127.0.0.1 | put ca.pem root.crt                       | ! host
$A?sslmode=verify-full                          | SSL_CERT_FILE=$DIR/ca.pem                 | ? = a ann/db TLSv1.3
$A?sslmode=verify-ca&host=localhost             | SSL_CERT_FILE=$DIR/ca.pem                 | ! not valid for name
$A?sslmode=verify-full&sslrootcert=$DIR/absent  | SSL_CERT_FILE=$DIR/ca.pem                 | ! does not exist
$A?sslrootcert=system                           | SSL_CERT_FILE=$DIR/ca.pem                 | ? = a ann/db TLSv1.3
$A?sslrootcert=system&host=localhost            | SSL_CERT_FILE=$DIR/ca.pem                 | ? ! not valid for name
$A?sslrootcert=system&sslmode=require           | SSL_CERT_FILE=$DIR/ca.pem                 | ? ! verify-full
$A?sslmode=require                              | PGSSLROOTCERT=$DIR/rogue.pem              | ! certificate
$A?sslmode=require                              | PGSSLROOTCERT=missing                     | = a ann/db TLSv1.3
$A?sslmode=require                              | put expired.pem root.crt                  | ! in date
$A                                              | put rogue.pem root.crt                    | > certificate
$A                                              | put ca.key root.crt                       | > root.crt
$B                                              | put ca.key root.crt                       | = b ann/db
$V                                              | put empty.crl root.crl                    | = a ann/db TLSv1.3
$V                                              | put revoked.crl root.crl                  | ! Revoked
$V                                              | PGSSLCRL=$DIR/stale.crl                   | ! expired
$V                                              | PGSSLCRLDIR=$DIR                          | ! PGSSLCRLDIR
$V&user=known                                   | client old.pem                            | = a known/db TLSv1.3
$V&user=known                                   | client old.pem; chmod 644 .postgresql/*   | ! chmod 600
$V&user=known                                   |                                           | ! client certificate
$A?sslmode=verify-full                  | put rogue.pem root.crt; ZKLOCK_TLS_CA=$DIR/ca.pem | ? = a ann/db TLSv1.3
$A                                            | PGSSLMODE=disable ZKLOCK_TLS_CA=$DIR/ca.pem | ? = a ann/db TLSv1.3
$A                                    | PGSSLCRL=$DIR/revoked.crl ZKLOCK_TLS_CA=$DIR/ca.pem | ? ! Revoked
$A?sslmode=verify-ca&host=localhost             | ZKLOCK_TLS_CA=$DIR/ca.pem                 | ? ! not valid for name
postgres://127.0.0.1:$b/db              | PGUSER=bob PGPASSWORD=no ZKLOCK_LOGIN=ann:hunter2 | ? = b ann/db

old.pem
$A                                              |                                           | = a ann/db TLSv1.3
$A?user=scram&channel_binding=require           | PGSSLMAXPROTOCOLVERSION=TLSv1.2           | = a scram/db TLSv1.2
$A?sslmode=verify-ca                            | put ca.pem root.crt                       | > version 3
own.pem
$A?sslmode=verify-full                          | put own.pem root.crt                      | = a ann/db TLSv1.3
$A?host=localhost                               | put own.pem root.crt                      | = a ann/db TLSv1.3
$A?sslmode=verify-full&host=localhost           | put own.pem root.crt                      | ! not valid for name
$V                                              |                                           | ! certificate
below.pem
$A?sslmode=verify-full                          | put 'middle.pem ca.pem' root.crt          | = a ann/db TLSv1.3
$A?sslmode=verify-full                          | put 'middle.pem rogue.pem' root.crt       | ! certificate
";

const SHORT: [(&str, &str); 7] = [
    ("$V", "$A?sslmode=verify-full&sslrootcert=$DIR/ca.pem"),
    ("$A", "$U@127.0.0.1:$a/db"),
    ("$B", "$U@127.0.0.1:$b/db"),
    ("$U", "postgres://ann:hunter2"),
    ("$N", "postgres://ann@127.0.0.1:$b/db"),
    ("$W", "host=127.0.0.1 user=ann password=hunter2"),
    ("$ENVIRONMENT", "PGHOST=127.0.0.1 PGPORT=$b PGUSER=ann PGPASSWORD=hunter2 PGDATABASE=db"),
];

/// What the rows' scripts call. Their files have Windows line ends.
const FUNCTIONS: &str = r#"set -ae; umask 077
put() { mkdir -p .postgresql; (cd $DIR; cat $1) >.postgresql/$2; }
client() { put $1 postgresql.crt; put server.key postgresql.key; }
pass() { printf '%s\r\n' "$@" >.pgpass; }
service() { printf '%s\r\n' [two] port=$closed [one] '# Comment' ' port=$b' dbname=ann "$1" >.pg_service.conf; }"#;

/// Makes more certificates for the server's key, and revocation lists.
const PKI: &str = r#"set -e
# A newer OpenSSL makes version 1 only with this flag, which an older one lacks.
old='-CA ca.pem -CAkey ca.key -out old.pem'
openssl req -x509v1 -config /dev/null -key server.key -subj /CN=old $old ||
    openssl req -new -key server.key -subj /CN=old | openssl x509 -req $old
new() { openssl req -x509 -addext subjectAltName=IP:127.0.0.1 -subj /CN=$1 -out $1.pem -key $2 $3; }
new own server.key
new middle rogue.key '-CA ca.pem -CAkey ca.key'
new below server.key '-CA middle.pem -CAkey rogue.key -addext basicConstraints=CA:FALSE'
printf '%s\n' [ca] default_ca=it [it] database=index crlnumber=number serial=number default_md=sha256 policy=any \
    new_certs_dir=. x509_extensions=root [any] commonName=supplied [root] basicConstraints=CA:TRUE >ca.conf
touch index; echo 01 >number
ca() { openssl ca -batch -config ca.conf -cert ca.pem -keyfile ca.key "$@"; }
openssl req -new -key ca.key -subj /CN=ca -out ca.csr
ca -selfsign -in ca.csr -startdate 20000101000000Z -enddate 20010101000000Z -out expired.pem
ca -gencrl -crldays 1 -out empty.crl
ca -gencrl -crl_lastupdate 20000101000000Z -crl_nextupdate 20010101000000Z -out stale.crl
ca -revoke server.pem
ca -gencrl -crldays 1 -out revoked.crl
chmod 644 *.pem"#;

const ACCESS: &str = "host all postgres all trust\nhostnossl all secure all reject\nhostssl all plain all reject
host all scram all scram-sha-256\nhostssl all known all password clientcert=verify-ca
host all all all password\nlocal all all password";

struct Server {
    name: &'static str,
    daemon: Daemon,
    admin: Client,
    /// How many bytes of its log have been read.
    read: Cell<usize>,
}

impl Server {
    async fn start(name: &'static str, options: &str) -> Self {
        let logging = "-c log_connections=on -c logging_collector=on -c log_filename=all -c lc_messages=C";
        let daemon = Daemon::postgres_with(ACCESS, &format!("{logging} {options}"));
        let url = format!("postgres://postgres@{}", daemon.addr);
        let (admin, driver) = until_some("the server", async || tokio_postgres::connect(&url, NoTls).await.ok()).await;
        tokio::spawn(driver);
        let role = |role| format!("CREATE USER \"{role}\" SUPERUSER PASSWORD 'hunter2'");
        let others = [r"CREATE USER bob SUPERUSER PASSWORD 'hunter2:\'", "CREATE DATABASE db", "CREATE DATABASE ann"];
        let roles = ["ann", "me@corp", "secure", "plain", "scram", "known"].map(role);
        for statement in roles.iter().map(String::as_str).chain(others) {
            admin.batch_execute(statement).await.unwrap();
        }
        Self { name, daemon, admin, read: Cell::new(0) }
    }

    async fn ask(&self, query: &str) -> String {
        self.admin.query_typed_one(query, &[]).await.unwrap().get(0)
    }

    async fn present(&self, certificate: &Path) {
        let path = certificate.display().to_string();
        self.admin.batch_execute(&format!("ALTER SYSTEM SET ssl_cert_file = '{path}'")).await.unwrap();
        self.admin.batch_execute("SELECT pg_reload_conf()").await.unwrap();
        until_some("the reload", async || (self.ask("SHOW ssl_cert_file").await == path).then_some(())).await;
    }

    /// Each login since the last call, as a row has it, and each wrong password.
    async fn logins(&self) -> Vec<String> {
        // The log is written in order, so it is complete once it has a mark that is new.
        let (mark, before) = (uuid::Uuid::new_v4(), self.read.get());
        self.admin.batch_execute(&format!("DO $$ BEGIN RAISE LOG 'mark %', '{mark}'; END $$")).await.unwrap();
        let log = async || self.ask(&format!("SELECT pg_read_file('log/all', {before}, 1000000)")).await;
        let log =
            until_some("the log", async || Some(log().await.split_once(&format!("mark {mark}"))?.0.to_owned())).await;
        self.read.set(before + log.len());
        let login = |line: &str| {
            let value = |key| line.split_once(key).and_then(|(_, rest)| rest.split([' ', ',']).next());
            if line.contains("password authentication failed") {
                return Some(format!("{} got a wrong password", self.name));
            }
            let (user, database) = (value("connection authorized: user=")?, value("database=")?);
            let login = format!("{} {user}/{database} {}", self.name, value("protocol=").unwrap_or_default());
            (user != "postgres").then(|| login.trim_end().to_owned())
        };
        log.lines().filter_map(login).collect()
    }
}

/// Runs `program` in a new `HOME` that `script` has prepared.
async fn run(script: &str, program: &[&str]) -> Outcome {
    let (home, mut shell) = (TempDir::new().unwrap(), Command::new("sh"));
    shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home.path());
    shell.current_dir(&home).stdin(Stdio::null()).args(["-c", &format!("{script}\nexec \"$@\""), "sh"]);
    start(shell.args(program)).end().await
}

/// The command takes only URLs, so a string of keywords goes to the library.
async fn in_the_library(keywords: &str) -> Outcome {
    let lock = async { Store::builder().postgres(keywords)?.mutex("/keywords")?.try_lock().await?.unlock().await };
    let error = lock.await.err().map(|error| error.to_string());
    Outcome { code: Some(error.is_some().into()), out: String::new(), err: error.unwrap_or_default() }
}

#[tokio::test]
async fn settings_mean_what_they_do_to_psql_or_are_refused_by_name() {
    // The server may run as another user, and reads its certificates and makes its socket here.
    let dir = TempDir::new_in("/tmp").unwrap();
    set_permissions(&dir, Permissions::from_mode(0o1777)).unwrap();
    for name in ["ca.pem", "ca.key", "rogue.pem", "rogue.key", "server.pem", "server.key"] {
        std::fs::copy(file(name), dir.path().join(name)).unwrap();
    }
    tool(Command::new("sh").args(["-c", PKI]).current_dir(&dir), "openssl");
    let path = dir.path().display().to_string();
    let tls = format!("-c ssl_ca_file=ca.pem -c unix_socket_directories={path}");
    let (servers, closed) = ([Server::start("a", &tls).await, Server::start("b", "").await], Port::reserve());
    servers[0].admin.batch_execute("ALTER SYSTEM SET ssl = on").await.unwrap();
    let [a, b, closed] = [servers[0].daemon.addr, servers[1].daemon.addr, closed.addr].map(|it| it.port().to_string());
    let values = [("$a", &*a), ("$b", &b), ("$closed", &closed), ("$DIR", &path)];
    let expand =
        |text: &str| SHORT.iter().chain(&values).fold(text.to_owned(), |text, (name, it)| text.replace(name, it));
    // The `psql` on the `PATH` may be Debian's wrapper, which adds settings of its own.
    let psql = program("initdb").canonicalize().unwrap().with_file_name("psql").display().to_string();

    let logins = async || {
        let (a, b) = tokio::join!(servers[0].logins(), servers[1].logins());
        BTreeSet::from_iter(a.into_iter().chain(b))
    };

    let mut wrong = Vec::new();
    for (number, row) in ROWS.lines().enumerate().filter(|(_, row)| !row.is_empty()) {
        let [url, script, expected] = Vec::from_iter(row.split('|').map(str::trim))[..] else {
            servers[0].present(&dir.path().join(row)).await;
            continue;
        };
        let (url, script) = (expand(url), expand(&format!("{FUNCTIONS}\n{script}")));
        let words = [ZKLOCK, "--connect", &url, "run", "--try", &format!("/{number}"), "--", "true"];
        let ours = if url.contains("://") { run(&script, &words).await } else { in_the_library(&url).await };
        let we_sent = logins().await;
        let (sign, text) = expected.trim_start_matches("? ").split_once(' ').unwrap();
        let mut right = !ours.err.contains("hunter2") && !ours.err.contains(&url);
        right &= match sign {
            "=" => ours.code == Some(0) && we_sent == [text.to_owned()].into(),
            _ => ours.code != Some(0) && ours.err.contains(text),
        };
        let mut theirs = None;
        if expected.starts_with('?') {
            right &= sign == "=" || we_sent.is_empty();
        } else {
            let (outcome, sent) = theirs.insert((run(&script, &[&psql, "-Xwc", "", "-d", &url]).await, logins().await));
            right &= match sign {
                "=" => outcome.code == Some(0) && we_sent == *sent,
                "!" => outcome.code == Some(2) && we_sent.is_subset(sent),
                _ => outcome.code == Some(0) && we_sent.is_empty(),
            };
        }
        wrong.extend((!right).then(|| format!("{row}\n  zklock: {ours:?} {we_sent:?}\n  psql: {theirs:?}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
