//! The threads on which sessions and stores run, and the callers that they cannot serve.

use std::cell::Cell;
use std::io;

use tokio::sync::oneshot;

use crate::clock::Clock;
use crate::error::{Cause, DeadlockKind, Error};
use crate::platform;
pub(crate) use crate::platform::is_forked;

thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Caller) };
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Caller,
    /// A caller's, in a blocking call.
    CallerAndBlocked,
    Ours,
    /// One of ours, in a blocking call that a subscriber, a waker or a destructor has made.
    OursAndBlocked,
}

/// Runs the future that `work` makes on a thread of its own. `tokio_io` says whether it uses tokio's
/// sockets, and `servers` is for the error.
pub(crate) fn start<F: Future + 'static>(
    clock: Clock,
    name: &str,
    tokio_io: bool,
    servers: &str,
    work: impl FnOnce() -> F + Send + 'static,
) -> Result<(), Error> {
    check_caller(clock, servers)?;
    #[cfg(feature = "sim")]
    if let Clock::Virtual(clock) = clock {
        clock.start_locker(work);
        return Ok(());
    }
    let started = platform::start_thread(name, tokio_io, || {
        ROLE.set(Role::Ours);
        work()
    });
    started.map_err(|error| Error::failed(servers, "start a thread for", Cause::of(error)))
}

/// Runs a call that may block, such as a name lookup, on a thread of its own.
pub(crate) async fn unblock<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (reply, output) = oneshot::channel();
    std::thread::Builder::new().name("zklock-lookup".into()).spawn(move || drop(reply.send(call())))?;
    output.await.map_err(io::Error::other)
}

/// Refuses a caller that would wait in vain for one of our threads, which runs on `clock`. `path` is for the error.
#[cfg_attr(not(feature = "sim"), allow(unused_variables))]
pub(crate) fn check_caller(clock: Clock, path: &str) -> Result<(), Error> {
    #[cfg(feature = "sim")]
    if let Clock::Virtual(clock) = clock {
        clock.admit_caller().map_err(|cause| Error::other(path, "use", cause))?;
    }
    if ROLE.get() == Role::OursAndBlocked {
        Err(Error::deadlock(path, DeadlockKind::LibraryThread))
    } else if is_forked() {
        let cause = "this process was forked from one that had connected, and lacks its threads; \
                     connect only after forking";
        Err(Error::other(path, "use", cause))
    } else {
        Ok(())
    }
}

/// Whether this thread is inside [`blocking`].
pub(crate) fn is_parked() -> bool {
    matches!(ROLE.get(), Role::CallerAndBlocked | Role::OursAndBlocked)
}

/// Runs `call`, which parks this thread.
pub(crate) fn blocking<T>(call: impl FnOnce() -> T) -> T {
    let ours = matches!(ROLE.get(), Role::Ours | Role::OursAndBlocked);
    let before = ROLE.replace(if ours { Role::OursAndBlocked } else { Role::CallerAndBlocked });
    scopeguard::defer!(ROLE.set(before));
    call()
}
