//! The command line. The doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;
use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};

pub(crate) const DETECT_VARIABLE: &str = "ZKLOCK_DETECT_DEADLOCKS";
const BOOKKEEPING: &str = "/zklock";

const EXAMPLES: &str = "\
Examples:
  export ZKLOCK_CONNECT=zk1:2181,zk2:2181,zk3:2181
  # Wait for the lock, run, release.
  zklock run /jobs/migrate -- ./migrate --all
  # For an hourly cron job on several hosts.
  # With --try alone, a short job would run on each in turn.
  zklock run --try --cooldown 30m /jobs/backup -- ./backup
  # At most three at a time.
  zklock run --permits 3 /jobs/export -- ./export
  # One runs, and the others stand by.
  zklock elect /scheduler -- ./scheduler
  # Who holds and who waits.
  zklock status --recursive /jobs

Other stores, for run and elect, if they are compiled in:
  etcd://HOST:PORT,HOST:PORT    redis://HOST:PORT    postgres://HOST/DB
  consul://HOST:PORT            kubernetes://NAMESPACE

Credentials, as user:password in the variable or in the file that it names:
  ZKLOCK_DIGEST, ZKLOCK_DIGEST_FILE    ZooKeeper's digest scheme
  ZKLOCK_SASL, ZKLOCK_SASL_FILE        SASL DIGEST-MD5
  ZKLOCK_LOGIN, ZKLOCK_LOGIN_FILE      etcd, Redis and PostgreSQL
The variables of each store's own client apply too, such as PGPASSWORD or CONSUL_HTTP_TOKEN.

Passwords of PKCS #12 stores, in the variable or in the file that it names:
  ZKLOCK_TLS_TRUST_STORE_PASSWORD, ZKLOCK_TLS_TRUST_STORE_PASSWORD_FILE
  ZKLOCK_TLS_KEY_STORE_PASSWORD, ZKLOCK_TLS_KEY_STORE_PASSWORD_FILE";

const JOB_HELP: &str = "\
CMD starts without a shell, and gets ZKLOCK_TOKEN, ZKLOCK_PATH, ZKLOCK_HELD and, as a controller, ZKLOCK_EPOCH. \
If the lock is about to be lost, CMD and its processes get TERM and then KILL.

Exit code: CMD's own (128+n for signal n, 126 cannot run, 127 not found), or \
2 bad usage, 69 servers unreachable, 70 other failure, 75 busy or cooling down, 76 lock lost, \
77 permission denied, 78 deadlock";

const PRUNE_HELP: &str = "\
Example:
  zklock prune --dry-run /locks

It deletes only what zklock has made. To --unmarked, an emptied work queue looks like a locker node too, \
so give it a path that has only locks below it, and none of kazoo's.";

const DETAILS: &str = "\
A TIME is 500ms, 30s, 1h30m, or a bare number of seconds. The server may clamp the session timeout, and a job warns \
if that cuts the time that you gave. Once a waiter is in the queue, it rides out any outage. run, elect and \
controller make a missing chroot, and the other commands only warn of it. A file of credentials has one line, and \
any blank ones. --kerberos needs a build with --features cli,kerberos.

On other stores, the flags for TLS apply, and so do --try, --wait and --grace. --id works on Kubernetes and Consul. \
Any other flag or command exits with 2. Variables that are only for ZooKeeper are ignored, so that runs on different \
stores can be nested. ZKLOCK_LOGIN wins over the variables of the store's own client. But a URL that has a password, \
a service or another user is used as it is, and ZKLOCK_LOGIN is not sent there.

After a crash, a restart or a promotion, a store may withhold a lock for one TTL. A run that gives up meanwhile says \
so, even with --try. On Kubernetes each run has to watch an abandoned Lease for that long itself: --try does, but a \
shorter --wait never gets the lock. If the release finds that the lock had been removed, the exit code is 76, \
whatever CMD's was.";

const JOB_DETAILS: &str = "\
Input and output:
CMD gets stdin, stdout and stderr as they are, and zklock's own messages go to stderr. An interactive CMD gets the \
terminal from the start if stdin and stdout are both the terminal, and otherwise when it first uses it. While zklock \
waits in the foreground of a terminal, it shows its place in the queue. With --try, a lock that is busy or cooling \
down prints nothing unless stderr is a terminal.

Stopping CMD:
CMD leads a process group of its own, and signals go to the whole group. On Linux, TERM and KILL also reach the \
groups that its descendants make, such as those of timeout, of a shell's jobs and of nested runs. When CMD ends, \
what is left of its group gets 250 ms before the TERM.

Below, T is the session timeout that the server granted. If no server confirms the lease, TERM comes when only the \
grace period is left of it, and KILL when it ends. So CMD survives an outage of about T/3 minus the grace period. To \
have enough lease when servers turn slow, zklock sends a sync and a read every T/32. If connecting took over T/16, \
CMD starts only after the first renewal. While the last renewal has left under 7T/16, the default grace period \
shrinks to T/20. A --grace that you give is never shortened.

Signals to zklock:
While it waits, INT, TERM, HUP, QUIT, USR1 and USR2 make it leave the queue and exit with 128+n. While it holds, it \
passes them on, and holds until CMD ends. A signal that was ignored at the start, as under nohup, stays ignored. \
zklock reaps CMD's orphans, so it can be a container's first process.

On TSTP (Ctrl-Z) a waiter leaves the queue and suspends. On resuming it queues again, and --wait starts over. A \
holder suspends with CMD, and THE LOCK STAYS HELD. A CONT undoes an earlier TSTP, unless it falls into the few \
microseconds in which zklock suspends itself. Another CONT then helps.

If zklock itself is killed or stopped:
A job is two processes: zklock, which is CMD's parent, and zklock-agent, which holds the lock. If zklock is killed, \
the agent stops CMD and releases the lock, or leaves the queue. If zklock is stopped, the agent carries on. If the \
agent is killed, the kernel kills CMD's processes at once. If the agent is stopped or starved until its lease ends, \
the kernel kills it and them T/16 later, which is before anyone else can have the lock. Both give exit code 76. CMD \
starts only once it is guarded in this way.

Only Linux does that. On other systems zklock kills CMD's group if the agent dies, and nothing does if both die or \
the agent is stopped.

A descendant that makes a new process group can escape in two cases. One is that it does so while the agent is \
stopped, or within the second before the agent is stopped or killed. The other is that it loses its parent within a \
second, and zklock was started by an exec in a script that has other children.

Cooldowns, for run:
A run counts once CMD has started, even if CMD then fails. A CMD that is missing, is not executable or lacks its \
interpreter leaves the period to the next host, and with --try it does not even take the lock. The period is \
recorded just before the start, so a crash or a lost lock at that moment uses it up.

Nested runs:
ZKLOCK_HELD is a JSON list of the nodes that this run and the runs around it hold, and a nested run counts as \
holding those that are still held. Unset it for a run that a script starts in the background and does not wait for. \
A nested reader joins its outer reader unless a writer waits between them. A nested --permits run waits while others \
have a permit to give back. A run with --try or --wait never exits with 78, since it ends by itself. A run that \
lacks the rights for --detect-deadlocks prints a warning, and waits.";

const STATUS_HELP: &str = "\
Examples:
  zklock status /jobs/backup
  zklock status --json --recursive /";

const STATUS_DETAILS: &str = "\
WHO is the node's data, escaped and cut at 200 characters. --recursive goes on past nodes that it may not read, and \
then exits with 77. Where nobody holds or waits, status says what is at the path, and exits with 0.

In a group of shards, a line that says leaves is for a holder that is not a member. The lock of shard 7 is at \
PATH/shards/7.

The last lines show each cycle of waits through the locks that are listed. A deadlock is proven by callers that \
detect deadlocks. A possible deadlock shows only that sessions wait for each other, which is all that can be known \
of Curator's. It takes --recursive over all its locks to find one. A cycle within one session does not show that \
way, nor does one of nested runs, which have a session each.

In JSON, a lock has the keys path and participants. Each participant has holds, identity, kind, node, revoked, \
session, since and token, which is a 64-bit integer. The kind is mutex, read, write, permit, latch, controller or \
unknown. Later versions may add keys and kinds. These keys appear where they apply:

vacancy says what is at a path where nobody holds or waits. It is one of:
  {\"state\": \"free\"}
  {\"state\": \"missing\"}
  {\"state\": \"ephemeral\", \"session\": \"0x1f\", \"data\": \"...\"}
  {\"state\": \"parent\", \"children\": 3, \"locks_in_use\": 2}

group is for shards. It has count, moving, unowned and members. Each member has identity, session, plans, leaving, \
held and planned.

deadlocks lists the cycles that the lock is in:
  [{\"cycle\": [{\"holder\": \"db-1:4711\", \"node\": \"/a/...\", \"path\": \"/a\"}, ...], \"proven\": false}]";

const WATCH_HELP: &str = "\
Example:
  zklock watch --json /scheduler

It follows only holders and waiters, and changes in quick succession may show as one. If it finds anything but an \
idle lock at the start, it says so once on stderr.";

const REVOKE_HELP: &str = "\
Example:
  zklock revoke /jobs/backup

This is Curator's revocation, a request that the holder may ignore. It goes to every holder of a shared lock. If no \
holder has the --token, the command says so and exits with 0. A latch's leader and a controller cannot be revoked, \
which is exit code 2.";

const BREAK_HELP: &str = "\
Example:
  zklock break --token 8214 /jobs/backup

It shows the status, asks, and deletes the nodes of all the holders that it showed. A Curator or kazoo holder never \
notices. Without a terminal it needs --yes, and after a no it exits with 1. If no holder has the --token, it says so \
and exits with 0.";

const PRUNE_DETAILS: &str = "\
It shows the first few nodes and asks, unless you pass --yes. It leaves a node that has changed or is in use again, \
so it is safe while others contend. It goes on past what it may not read or delete, and then exits with 77.

It skips a node that has an ACL of its own, since that ACL would be lost. It warns if some nodes were not open to \
everyone, since a client other than zklock would make those again with the ACL of its own settings. A cooldown stamp \
without a period_ms stays until its job's next run has rewritten it.

--unmarked takes every node that has had children, and now has neither children nor data. A parent that it empties \
goes in the next run.";

/// Run commands under a ZooKeeper lock, and see who holds and who waits.
#[derive(Debug, Parser)]
#[command(name = "zklock", version, after_help = EXAMPLES, after_long_help = format!("{EXAMPLES}\n\n{DETAILS}"))]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) action: Action,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

/// Clap blames a flag that nobody typed if that flag's variable is empty, as a template can leave it. To take it
/// for unset would drop TLS or an ACL without a word.
pub(crate) fn naming_empty_variable(mut error: clap::Error) -> clap::Error {
    let mut cli = Cli::command();
    cli.build();
    let blamed = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let variable = cli.get_arguments().find(|flag| Some(flag.to_string()) == blamed).and_then(|flag| flag.get_env());
    if let Some(name) = variable.filter(|name| std::env::var_os(name).is_some_and(|value| value.is_empty())) {
        let tip = format!("{} is set but empty; unset it, or give it a value", name.display());
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// ZooKeeper as host:port,host:port/chroot, or another store's URL
    #[arg(long, global = true, value_name = "HOSTS", default_value = "localhost:2181")]
    #[arg(env = "ZKLOCK_CONNECT", hide_env_values = true)]
    pub(crate) connect: String,
    /// How long the lock of a crashed machine stays taken; on other stores, the TTL [default: 20s]
    #[arg(long, global = true, value_name = "TIME", value_parser = duration)]
    pub(crate) session_timeout: Option<Duration>,
    /// How long to wait for a server before exiting with 69
    #[arg(long, global = true, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub(crate) connect_timeout: Duration,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "ZKLOCK_TLS_CA", hide_env_values = true)]
    pub(crate) tls_ca: Option<PathBuf>,
    /// The client certificate, in PEM
    #[arg(long, global = true, value_name = "FILE", env = "ZKLOCK_TLS_CERT", hide_env_values = true)]
    pub(crate) tls_cert: Option<PathBuf>,
    /// Its key, unless that is in the same file
    #[arg(long, global = true, value_name = "FILE", env = "ZKLOCK_TLS_KEY", hide_env_values = true)]
    pub(crate) tls_key: Option<PathBuf>,
    /// Use TLS, and trust this PKCS #12 store, in place of --tls-ca
    #[arg(long, global = true, value_name = "FILE", env = "ZKLOCK_TLS_TRUST_STORE", hide_env_values = true)]
    pub(crate) tls_trust_store: Option<PathBuf>,
    /// The client's key and certificate in a PKCS #12 store, in place of --tls-cert
    #[arg(long, global = true, value_name = "FILE", env = "ZKLOCK_TLS_KEY_STORE", hide_env_values = true)]
    pub(crate) tls_key_store: Option<PathBuf>,
    /// Use the Kerberos ticket cache, with servers of this service name (usually zookeeper)
    #[arg(long, global = true, value_name = "SERVICE", env = "ZKLOCK_KERBEROS", hide = !cfg!(feature = "kerberos"))]
    pub(crate) kerberos: Option<String>,
    /// Who may use the nodes that this makes; creator-read lets anyone look [default: whoever may use their parent]
    #[arg(long, global = true, value_name = "WHO", env = "ZKLOCK_ACL")]
    pub(crate) acl: Option<Access>,
    /// Make locker nodes that neither a locker nor prune removes, as kazoo's locks need
    #[arg(long, global = true, env = "ZKLOCK_KEEP_LOCKER_NODES", value_parser = FalseyValueParser::new())]
    pub(crate) keep_locker_nodes: bool,
    /// Where deadlock detection and cooldowns keep their nodes
    #[arg(long, global = true, value_name = "PATH", env = "ZKLOCK_BOOKKEEPING", default_value = BOOKKEEPING)]
    bookkeeping: String,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Access {
    Anyone,
    Creator,
    CreatorRead,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    #[command(flatten)]
    Job(Job),
    #[command(flatten)]
    Inspect(Inspect),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(zklock completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Debug, Subcommand)]
pub(crate) enum Job {
    /// Wait for a lock, run a command, and release the lock
    #[command(after_help = job_help("run --wait 30s /jobs/migrate -- ./migrate --all"))]
    #[command(after_long_help = long_job_help("run --wait 30s /jobs/migrate -- ./migrate --all"))]
    Run {
        /// Take the read side of a read/write lock
        #[arg(long, group = "recipe")]
        read: bool,
        /// Take the write side of a read/write lock
        #[arg(long, group = "recipe")]
        write: bool,
        /// Take one of a semaphore's N permits; everyone must give the same N
        #[arg(long, group = "recipe", value_name = "N", conflicts_with = "dialect")]
        permits: Option<NonZeroUsize>,
        /// Whose node names to use, so as to share the lock with that client
        #[arg(long, default_value = "curator")]
        dialect: Dialect,
        /// Exit with 75 if a run with --cooldown began on this path, on any host, less than this long ago
        #[arg(long, value_name = "TIME", value_parser = cooldown)]
        cooldown: Option<Duration>,
        /// Exit with 78 instead of waiting for ever in a cycle with other jobs' nested runs; the runs inside CMD inherit this
        #[arg(long, env = DETECT_VARIABLE, value_parser = FalseyValueParser::new())]
        detect_deadlocks: bool,
        /// Make missing nodes of the path as containers, which the server deletes once they are empty
        #[arg(long)]
        container_parents: bool,
        /// The lock's node, such as /jobs/backup
        path: String,
        #[command(flatten)]
        common: Common,
    },
    /// Stand for leader, and run a command once elected
    #[command(after_help = job_help("elect /scheduler -- ./scheduler"))]
    #[command(after_long_help = long_job_help("elect /scheduler -- ./scheduler"))]
    Elect {
        /// Share the path with Curator's LeaderSelector, not its LeaderLatch
        #[arg(long)]
        selector: bool,
        /// Whose node names to use, so as to share the election with that client
        #[arg(long, default_value = "curator")]
        dialect: Dialect,
        /// The election's node, such as /scheduler
        path: String,
        #[command(flatten)]
        common: Common,
    },
    /// Stand for controller as a Kafka broker does, and run a command once elected
    #[command(after_help = job_help("--connect zk1/cluster controller --broker-id 1 -- ./control"))]
    #[command(after_long_help = long_job_help("--connect zk1/cluster controller --broker-id 1 -- ./control"))]
    #[command(mut_arg("id", |id| id.hide(true).conflicts_with("broker_id")))]
    Controller {
        /// The id to write into /controller
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
        broker_id: i32,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Common {
    /// Exit with 75 instead of waiting
    #[arg(long = "try", conflicts_with = "wait")]
    at_once: bool,
    /// Exit with 75 after waiting this long, such as 30s or 2h
    #[arg(long, value_name = "TIME", value_parser = duration)]
    wait: Option<Duration>,
    /// The time from TERM to KILL, at most 1/4 of the session timeout [default: 1/8 of it]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) grace: Option<Duration>,
    /// What others see as the holder or waiter [default: host:pid]
    #[arg(long, value_name = "TEXT")]
    pub(crate) id: Option<String>,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(crate) command: Vec<OsString>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Dialect {
    Curator,
    Kazoo,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Inspect {
    /// Show who holds a lock, since when, who is waiting, and any deadlock
    #[command(after_help = STATUS_HELP, after_long_help = format!("{STATUS_HELP}\n\n{STATUS_DETAILS}"))]
    Status {
        /// Print one JSON object per lock, each on its own line
        #[arg(long)]
        json: bool,
        /// Show every lock in use at or under PATH
        #[arg(long, short)]
        recursive: bool,
        /// The lock's node
        path: String,
    },
    /// Show the status, and again whenever it changes
    #[command(after_help = WATCH_HELP)]
    Watch {
        /// Print one JSON object per change, each on its own line
        #[arg(long)]
        json: bool,
        /// The lock's node
        path: String,
    },
    /// Ask the holders to let go; `zklock run` passes that on as TERM
    #[command(after_help = REVOKE_HELP)]
    Revoke {
        /// Only the holder with this token, as `status` shows it
        #[arg(long, value_name = "N")]
        token: Option<i64>,
        /// The lock's node
        path: String,
    },
    /// Delete the holders' nodes; the next in line starts whether or not they have stopped
    #[command(after_help = BREAK_HELP)]
    Break {
        /// Do not ask for confirmation
        #[arg(long, short)]
        yes: bool,
        /// Only the holder with this token, as `status` shows it
        #[arg(long, value_name = "N")]
        token: Option<i64>,
        /// The lock's node
        path: String,
    },
    /// Delete the unused locker nodes below PATH, and their cooldown stamps that have run out
    #[command(after_help = PRUNE_HELP, after_long_help = format!("{PRUNE_HELP}\n\n{PRUNE_DETAILS}"))]
    Prune {
        /// Print the nodes, and delete nothing
        #[arg(long)]
        dry_run: bool,
        /// Do not ask for confirmation
        #[arg(long, short)]
        yes: bool,
        /// Also delete every other directory that has been emptied, such as the locker nodes of other clients
        #[arg(long)]
        unmarked: bool,
        /// The node under which the locks are
        path: String,
    },
}

impl Connection {
    pub(crate) fn session_timeout(&self) -> Duration {
        self.session_timeout.unwrap_or(Duration::from_secs(20))
    }

    pub(crate) fn bookkeeping(&self) -> &str {
        if self.bookkeeping.is_empty() { BOOKKEEPING } else { &self.bookkeeping }
    }
}

impl Job {
    pub(crate) fn common(&self) -> &Common {
        let (Self::Run { common, .. } | Self::Elect { common, .. } | Self::Controller { common, .. }) = self;
        common
    }

    pub(crate) fn path(&self) -> &str {
        match self {
            Self::Run { path, .. } | Self::Elect { path, .. } => path,
            Self::Controller { .. } => "/controller",
        }
    }

    pub(crate) fn detects_deadlocks(&self) -> bool {
        matches!(self, Self::Run { detect_deadlocks: true, .. })
    }

    pub(crate) fn cooldown(&self) -> Option<Duration> {
        if let Self::Run { cooldown, .. } = self { *cooldown } else { None }
    }

    pub(crate) fn dialect(&self) -> zklock::Dialect {
        match self {
            Self::Run { dialect: Dialect::Kazoo, .. } | Self::Elect { dialect: Dialect::Kazoo, .. } => {
                zklock::Dialect::Kazoo
            }
            _ => zklock::Dialect::Curator,
        }
    }
}

impl Common {
    /// Zero for a try, and `Duration::MAX` for no limit.
    pub(crate) fn wait_limit(&self) -> Duration {
        if self.at_once { Duration::ZERO } else { self.wait.unwrap_or(Duration::MAX) }
    }
}

fn job_help(example: &str) -> String {
    format!("Example:\n  zklock {example}\n\n{JOB_HELP}")
}

fn long_job_help(example: &str) -> String {
    format!("{}\n\n{JOB_DETAILS}", job_help(example))
}

/// To humantime `30M` is months, and under cron such a slip would stop a job without a word.
fn cooldown(text: &str) -> Result<Duration, String> {
    if text.contains('M') { Err("write m for minutes, or d for days".into()) } else { duration(text) }
}

/// A bare number is seconds, as for `flock` and `sleep`.
fn duration(text: &str) -> Result<Duration, String> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    humantime::parse_duration(&format!("{text}{unit}")).map_err(|error| format!("{error}; write 500ms, 30s or 1h30m"))
}
