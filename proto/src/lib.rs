//! Surety's schema, and the rules that all parties must agree on.
//!
//! Everything here is a pure function of its arguments: no I/O and no clock.

pub mod batch;
pub mod budget;
pub mod charter;
pub mod checkpoint;
pub mod confidence;
pub mod digest;
pub mod door;
pub mod events;
#[cfg(test)]
mod fuzz;
pub mod grant;
pub mod ids;
pub mod json;
pub mod limits;
pub mod manifest;
pub mod merkle;
pub mod metrics;
pub mod name;
pub mod note;
pub mod path;
pub mod placement;
pub mod policy;
pub mod query;
pub mod ranking;
pub mod record;
pub mod removal;
pub mod report;
pub mod roster;
pub mod scope;
mod sha_pair;
pub mod text;
pub mod ticket;
pub mod time;
mod wire;

pub use generated::{feed::v1 as feed, peer::v1 as peer, v1 as api};

/// The encoded descriptors of the schema, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Input that breaks a rule of the schema. The text names the cause.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    pub fn new(cause: impl Into<String>) -> Self {
        Self(cause.into())
    }
}

#[allow(clippy::all)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("surety.v1");
    }
    pub mod feed {
        pub mod v1 {
            tonic::include_proto!("surety.feed.v1");
        }
    }
    pub mod peer {
        pub mod v1 {
            tonic::include_proto!("surety.peer.v1");
        }
    }
}

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x5u64),
        failure_persistence: None,
        ..Default::default()
    }
}
