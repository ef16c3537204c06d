//! The one fetch pipeline, and the places that it fills: the blob store and users' folders.
//!
//! Bytes are checked as they arrive, written as a draft, made durable and named, and only
//! then attested (P4).

mod bucket;
mod fetch;
mod intake;
mod packs;
mod plant;
mod receive;
mod stage;
mod store;
mod suppliers;
mod trust;
mod vet;

pub use self::{
    bucket::BucketStore,
    fetch::{Fetcher, Job},
    intake::{Intake, Lot, Purpose, Staged},
    packs::{Packer, read_packs},
    plant::{Planted, Planter, Seed, Sprout, refusal},
    receive::Received,
    stage::lots,
    store::{Bay, Store},
    suppliers::Suppliers,
};
