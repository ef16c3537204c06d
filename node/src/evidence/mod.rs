//! Turns reads into evidence: indexing, scrubs and challenges.
//!
//! Indexing and scrubs change only the inventory and the manifests. Attestations
//! are always derived from the inventory, in [`attest`], so they cannot drift from it.

pub mod attest;
mod budget;
mod challenge;
mod compact;
mod compare;
mod index;
mod pass;
mod pinned;
mod pool;
mod prove;
mod publish;
mod ration;
mod reader;
mod schedule;
mod scrub;
mod stagger;
mod supply;

pub use self::{
    budget::{Budget, Errand},
    challenge::{Answer, Challenger, Suspect},
    compact::Compactor,
    index::{IndexRequest, Indexer, Outlook},
    pinned::{Pinned, name_in_root, pinned_root},
    pool::{Readers, groups},
    prove::{Proof, Prover, readable},
    publish::{Publisher, published_root},
    ration::describe_budget,
    schedule::due_files,
    scrub::Scrubber,
    supply::Piece,
};

/// A walk of the store and a removal each take it alone, and fetches share it while they land.
/// A walk thus never takes a blob that is coming for lost, or one that is going for new.
pub type StoreTurn = std::sync::Arc<tokio::sync::RwLock<()>>;
