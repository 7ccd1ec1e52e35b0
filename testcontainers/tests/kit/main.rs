//! Tests of the kit, on whichever backend the environment selects.

mod proxy;
mod server;
mod support;
