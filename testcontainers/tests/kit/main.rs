//! Tests of the kit, on whichever backend the environment selects.

mod ensemble;
mod process;
mod proxy;
mod server;
mod support;
