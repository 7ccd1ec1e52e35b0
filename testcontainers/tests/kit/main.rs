//! Tests of the kit, on whichever backend the environment selects.

mod backup;
mod disk;
mod ensemble;
mod process;
mod proxy;
mod refusals;
mod server;
mod support;
