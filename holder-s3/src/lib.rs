//! The bucket manager: a node whose storage is an S3 bucket.
//!
//! The ledger, scrubber, replicator and removal routine are the node's. This crate gives them a
//! bucket to read and write. Each module uses only those listed before it.

mod location;

mod options;

mod fault;

mod health;

mod credentials;

mod client;

mod objects;

mod seal;

mod layout;

mod marker;

mod notes;

mod tenure;

mod janitor;

mod checksums;

mod store;

mod source;

mod upload;

mod stock;

mod packs;

mod bucket;

mod open;

mod manager;

#[cfg(test)]
mod fuzz;

pub use self::{
    bucket::Bucket,
    manager::{restore, run},
    options::{BucketOptions, ManagerOptions},
};
