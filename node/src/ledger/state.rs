//! Everything that the database holds, as it is kept in memory.

use std::{collections::BTreeSet, time::Duration};

use surety_proto::{
    batch::Batch,
    ids::{HolderId, OrgId},
    record::{FeedId, Record, Topic},
    roster::InForce,
    time::Moment,
};

use super::load::{self, Loaded, Stores};
use crate::{
    error::Result,
    feeds::{Feeds, Outline},
    inventory::Inventory,
    views::{Arrival, Views},
};

/// An age is passed on without the time that it spends on the wire.
const TRANSIT: Duration = Duration::from_secs(2);

pub struct State {
    pub me: HolderId,
    pub feeds: Feeds,
    pub views: Views,
    pub inventory: Inventory,
    /// Rises whenever any of this node's attestations may be wrong: when some come back
    /// from a peer, as after a restore from backup, and when the views are rebuilt.
    pub disturbances: u64,
    /// The date of the latest batch that another running node signed with this one's key.
    pub twin_signed_at: Option<Moment>,
    /// Orgs whose views hold batches that are no longer in force, or lack some that are.
    pub(super) outdated: BTreeSet<OrgId>,
    loaded_at: Moment,
}

impl State {
    pub(super) fn load(
        Stores { store, registry }: &mut Stores,
        Loaded { inventory, saved }: Loaded,
        me: HolderId,
        now: Moment,
    ) -> Result<Self> {
        let mut feeds = store.feeds()?;
        let views = load::views(saved, store, &mut feeds, inventory.setup(), now)?;
        if let Err(error) = registry.keep_only(|org| views.org(org).is_some()) {
            tracing::warn!("{error}");
        }
        let (disturbances, twin_signed_at, outdated) = Default::default();
        Ok(Self { me, feeds, views, inventory, disturbances, twin_signed_at, outdated, loaded_at: now })
    }

    /// Who tells others of a feed's news at once: its author, or this node if it is about membership.
    pub fn herald(&self, feed: &FeedId) -> HolderId {
        if feed.topic == Topic::Members { self.me } else { feed.author }
    }

    /// The orgs that list this node as a member.
    pub fn joined_orgs(&self) -> impl Iterator<Item = OrgId> {
        self.views.orgs().filter(|org| org.members.get(self.me).is_some()).map(|org| org.id)
    }

    pub(super) fn apply(&mut self, batch: Batch, dated_at: Moment, now: Moment) {
        let feed = batch.feed;
        self.stir_pins(&batch);
        self.feeds.add(Outline::of(&batch), self.feeds.next_slot);
        self.views.apply(batch, Arrival { dated_at, now, is_forked: self.feeds.chain(&feed).is_forked() });
        if let Some(org) = self.views.org(feed.org)
            && (feed.topic == Topic::Members || org.roster.in_force(&feed) != InForce::All)
            && self.feeds.judge(feed.org, &org.roster)
        {
            self.outdated.insert(feed.org);
        }
    }

    fn stir_pins(&self, batch: &Batch) {
        let stirred = &self.inventory.stirred;
        let root = match batch.feed.topic {
            Topic::Manifest(root) => root,
            // Conflicts are named after members, and a grant says whether a pin may write.
            Topic::Members | Topic::Profile => return stirred.note_everything(),
            _ => return,
        };
        for (folder, setup, _) in self.inventory.folders().filter(|(_, setup, _)| setup.root == Some(root)) {
            let Some(pinned) = &setup.pin else { continue };
            for record in &batch.records {
                match record {
                    Record::Version { path, .. } => stirred.note_in_root(folder, pinned, path.as_bytes()),
                    Record::Claim { .. } => stirred.note(folder, b""),
                    _ => {}
                }
            }
        }
    }

    /// Notes what a batch from a peer means for this node's own attestations.
    pub(super) fn note_news(&mut self, batch: &Batch, dated_at: Moment) {
        let org = batch.feed.org;
        if batch.feed.author == self.me {
            self.disturbances += u64::from(batch.feed.topic == Topic::Ledger);
            self.twin_signed_at =
                self.twin_signed_at.max(Some(dated_at).filter(|&at| at > self.loaded_at + TRANSIT));
        }
        for record in &batch.records {
            if let Record::Version { version, .. } = record
                && let Some(&content) = version.body.content()
                && self.inventory.with_blob(org, content.hash).next().is_some()
            {
                self.inventory.unattested.insert((org, content));
            }
        }
    }
}
