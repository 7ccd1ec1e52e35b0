//! The `zklock` command: flock across machines, and an operator's view. docs/cli.md is its manual.

#![deny(unsafe_code)]

#[cfg(not(unix))]
compile_error!("the zklock command needs Unix; build without the feature `cli`");

mod args;
mod connect;
mod console;
mod failure;
mod group;
mod job;
mod operate;
mod prune;
mod status;
mod store;
mod text;
mod vacancy;

use std::process::ExitCode;

use args::{Action, Cli, Inspect};
use clap::{CommandFactory, FromArgMatches};
use failure::Failure;

fn main() -> ExitCode {
    let matches = Cli::command().try_get_matches().unwrap_or_else(|error| args::naming_empty_variable(error).exit());
    let Cli { connection, action } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let Err(failure) = connection.check_support(&matches) {
        return failure.report().into();
    }
    let outcome = match action {
        Action::Job(job) if job::is_agent() => block_on(job::serve(&connection, &job)).map(|()| 0),
        Action::Job(job) => job::run(&job.common().command),
        Action::Inspect(inspect) => block_on(inspect_with(&connection, inspect)).map(|()| 0),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "zklock", &mut script);
            console::print(&String::from_utf8_lossy(&script)).map(|()| 0)
        }
    };
    outcome.unwrap_or_else(Failure::report).into()
}

async fn inspect_with(connection: &args::Connection, inspect: Inspect) -> Result<(), Failure> {
    let locker = connection.builder()?.create_chroot(false).connect(&connection.connect).await?;
    if connection.connect.contains('/') && locker.exists("/").await == Ok(None) {
        text::say(format!("warning: the chroot of {:?} does not exist; check its spelling", connection.connect));
    }
    let outcome = match inspect {
        Inspect::Status { json, recursive: false, path } => status::one(&locker, &path, json).await,
        Inspect::Status { json, recursive: true, path } => status::tree(&locker, &path, json).await,
        Inspect::Watch { json, path } => status::watch(&locker, &path, json).await,
        Inspect::Revoke { token, path } => operate::revoke(&locker, &path, token).await,
        Inspect::Break { yes, token, path } => operate::break_lock(&locker, &path, token, yes).await,
        Inspect::Prune { dry_run, yes, unmarked, path } => prune::prune(&locker, &path, unmarked, dry_run, yes).await,
    };
    connect::close(&locker, connect::SHORT_CLOSE_TIMEOUT).await;
    outcome
}

fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(work)
}
