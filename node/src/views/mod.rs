//! What the feeds add up to: members, names, copies and counts.
//!
//! Views are a function of the batches in force and their dates alone, whatever the order
//! in which different feeds arrived, so they can always be rebuilt.

mod blobs;
mod by_holder;
mod claims;
mod counts;
mod doubts;
mod files;
mod members;
mod names;
mod org;
mod saved;
mod search;
mod verdict;

use std::collections::BTreeMap;

use surety_proto::{batch::Batch, ids::OrgId, record::Topic, time::Moment};

pub use self::{
    blobs::BlobIdx,
    claims::Claim,
    counts::{Group, Mark, Standing, Tally},
    doubts::Word,
    files::{FileRef, Root, RootIdx},
    members::{HolderIdx, Member},
    org::{Arrival, OrgView},
    saved::{Coverage, SavedView},
    search::{Hit, Tier},
};

#[derive(Default)]
pub struct Views {
    pub orgs: BTreeMap<OrgId, OrgView>,
}

impl Views {
    pub fn org(&self, id: OrgId) -> Option<&OrgView> {
        self.orgs.get(&id)
    }

    pub fn orgs(&self) -> impl Iterator<Item = &OrgView> {
        self.orgs.values()
    }

    /// Counts are not current again until [`Views::settle`].
    pub fn apply(&mut self, batch: Batch, arrival: Arrival) {
        let id = batch.feed.org;
        match self.orgs.get_mut(&id) {
            Some(org) => org.apply(batch, arrival),
            None if batch.feed.topic == Topic::Members => {
                self.orgs.extend(OrgView::new(vec![batch]).map(|org| (id, org)))
            }
            None => {}
        }
    }

    /// Whether some evidence has run out since the counts were last settled.
    pub fn is_behind(&self, now: Moment) -> bool {
        self.orgs().any(|org| org.counts.is_behind(now))
    }

    pub fn settle(&mut self, now: Moment) {
        self.orgs.values_mut().for_each(|org| org.settle(now));
    }
}

#[cfg(test)]
mod fixture;
#[cfg(test)]
mod tests;
