//! Earlier versions. The views keep only what is current, so these are read from the
//! manifest feeds when they are asked for. All of this blocks.

use std::collections::HashMap;

use itertools::Itertools;
use surety_proto::{
    batch::Batch,
    ids::{Content, OrgId, RootId, VersionId},
    manifest::Version,
    path::RelPath,
    record::{Record, Topic},
    time::{BatchDates, Moment, WallTime},
};

use super::Ledger;
use crate::{
    error::Result,
    views::{Arrival, OrgView},
};

/// When a version was published.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Publication {
    /// By its author's clock.
    pub signed_at: WallTime,
    /// When some node first had it, which no author's clock can move.
    pub seen_at: Moment,
}

#[derive(Debug, Clone)]
pub struct PastVersion {
    pub version: Version<Content>,
    pub published: Publication,
    /// That of the latest version to replace it.
    pub replaced: Option<Publication>,
}

impl Ledger {
    /// A batch whose bytes lack `mentioned` is passed over.
    fn each_batch(
        &self,
        org: OrgId,
        is_wanted: impl Fn(Topic) -> bool,
        mentioned: &[u8],
        mut each: impl FnMut(Batch, BatchDates),
    ) -> Result<()> {
        let slots = self.read_blocking(|state, _| {
            let batches = state
                .feeds
                .of_org(org)
                .filter(|(feed, _)| is_wanted(feed.topic))
                .flat_map(|(_, chain)| chain.batches());
            batches.filter(|known| !known.is_void).map(|known| known.slot).sorted().collect_vec()
        });
        for slot in slots {
            if let Some((batch, dates)) = self.opened(slot, mentioned)? {
                each(batch, dates);
            }
        }
        Ok(())
    }

    /// The wanted versions of a root, in their order of arrival. Every wanted path contains `mentioned`.
    pub fn versions(
        &self,
        org: OrgId,
        root: RootId,
        mentioned: &[u8],
        is_wanted: impl Fn(&RelPath, &Version<Content>) -> bool,
    ) -> Result<Vec<PastVersion>> {
        let (mut found, mut replacements) = (Vec::new(), HashMap::<(RelPath, VersionId), Publication>::new());
        self.each_batch(
            org,
            |topic| topic == Topic::Manifest(root),
            mentioned,
            |batch, dates| {
                let published = Publication { signed_at: batch.signed_at, seen_at: dates.first_seen_at };
                for record in batch.records {
                    let Record::Version { path, version, replaces } = record else { continue };
                    for id in replaces {
                        replacements
                            .entry((path.clone(), id))
                            .and_modify(|known| *known = published.max(*known))
                            .or_insert(published);
                    }
                    if is_wanted(&path, &version) {
                        found.push((path, PastVersion { version, published, replaced: None }));
                    }
                }
            },
        )?;
        let replaced = |(path, past): (RelPath, PastVersion)| PastVersion {
            replaced: replacements.get(&(path, past.version.id)).copied(),
            ..past
        };
        Ok(found.into_iter().map(replaced).collect())
    }

    /// An org's names, in one root or all, as they had been published by a time.
    pub fn names_at(&self, org: OrgId, root: Option<RootId>, time: WallTime) -> Result<Option<OrgView>> {
        let membership =
            self.read_blocking(|state, _| state.views.org(org).map(|org| org.membership.clone()));
        let Some(mut then) = membership.and_then(OrgView::new) else { return Ok(None) };
        let is_wanted = |topic| {
            topic == Topic::Profile
                || matches!(topic, Topic::Manifest(id) if root.is_none_or(|root| root == id))
        };
        self.each_batch(org, is_wanted, b"", |batch, BatchDates { dated_at, .. }| {
            if batch.signed_at <= time {
                then.apply(batch, Arrival { dated_at, now: dated_at, is_forked: false });
            }
        })?;
        Ok(Some(then))
    }
}
