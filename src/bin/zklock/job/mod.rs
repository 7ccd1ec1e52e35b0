//! `run`, `elect` and `controller`: a command under a lock.
//!
//! That takes two processes, so that each can stop the command if the other is killed, and so that
//! Ctrl-Z does not stop the session.
//!
//! - The *front* is the one that the user started. It is the command's parent, and passes on
//!   signals, the terminal and the exit code.
//! - The *agent* is a second copy of this program, in a process group of its own and with signals blocked.
//!   It holds the lock, and stops the command's processes before the lock can move on. On Linux, it has the
//!   kernel kill them if it dies, or falls silent until the lease has ended.
//!
//! They talk over a socket, which is the agent's stdin:
//!
//! 1. When it has the lock, the agent sends the command's variables as a line of JSON.
//! 2. The command's process, before its `exec`, sends its id.
//! 3. If the lock still stands, the agent answers with one byte, and the `exec` goes ahead.
//! 4. If the `exec` fails, the front sends one byte.
//!
//! At any point the front may hang up, or die. Then the agent stops what is left of the command,
//! closes its session and exits. Its exit code is 0, or the one that the front is to use.

mod agent;
mod failsafe;
mod family;
mod front;
mod grace;
mod group;
mod nesting;
mod on_store;
mod on_zookeeper;
mod os;
mod program;
mod refund;
mod terminal;
mod waiting;
mod warnings;

pub(crate) use agent::{is_agent, serve};
pub(crate) use front::run;
