//! Surety's storage node.
//!
//! Data flows one way: storage → evidence → signed feeds → views → reports. Each
//! module uses only those listed before it.

pub mod error;

pub mod activity;

pub mod backoff;

pub mod env;

pub mod home;

pub mod storage;

mod tables;

mod inventory;

mod feeds;

mod views;

mod ledger;

mod peers;

mod evidence;

mod transfer;

mod removal;

mod upkeep;

mod shards;

pub mod ops;

pub mod rebuild;

mod api;

pub mod assemble;

mod chores;

pub mod daemon;

pub mod rescue;

pub use ledger::Caller;

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}
