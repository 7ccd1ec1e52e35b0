//! `make demo`.

extern crate zklock_demo as zklock_testcontainers;

#[path = "../examples/bank.rs"]
mod bank;

use bank::main;
