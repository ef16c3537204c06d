//! The use cases. Each is authorised against its [`Caller`](crate::Caller), and
//! answers in the API's own types. Each group is handed only the parts that it needs.

mod attestations;
mod blobs;
mod checks;
mod describe;
mod drain;
mod folders;
mod history;
mod locate;
mod members;
mod monitor;
mod orgs;
mod peer_calls;
mod pinning;
mod policy;
mod put;
mod release;
mod removals;
mod report;
mod search;
mod select;
mod shard_ranking;
mod shard_uploads;
mod shards;
mod status;
mod tokens;
mod trees;

use std::sync::Arc;

pub use self::{
    attestations::Attestations, blobs::Blobs, checks::Checks, drain::Drains, folders::Folders,
    history::History, members::Members, monitor::Monitor, orgs::Orgs, peer_calls::PeerCalls,
    policy::Policies, put::Puts, removals::Removals, report::Reports, search::Search, shards::Shards,
    status::Status, tokens::Tokens, trees::Trees,
};

#[derive(Clone)]
pub struct Ops {
    pub attestations: Arc<Attestations>,
    pub blobs: Arc<Blobs>,
    pub checks: Arc<Checks>,
    pub drains: Arc<Drains>,
    pub folders: Arc<Folders>,
    pub history: Arc<History>,
    pub members: Arc<Members>,
    pub monitor: Arc<Monitor>,
    pub orgs: Arc<Orgs>,
    pub policies: Arc<Policies>,
    pub puts: Arc<Puts>,
    pub removals: Arc<Removals>,
    pub reports: Arc<Reports>,
    pub search: Arc<Search>,
    pub shards: Arc<Shards>,
    pub status: Arc<Status>,
    pub tokens: Arc<Tokens>,
    pub trees: Arc<Trees>,
}
