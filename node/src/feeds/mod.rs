//! Which batches this node has, how they chain, and which are in force.

mod chain;

use std::{collections::BTreeMap, sync::LazyLock};

use serde::{Deserialize, Serialize};
use surety_proto::{
    batch::Link,
    ids::{HolderId, OrgId},
    record::{FeedId, Topic},
    roster::Roster,
};

pub use self::chain::{Chain, Known, Outline};

/// A batch's place in the order of arrival, which is also its key in the database.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot(pub u64);

#[derive(Default)]
pub struct Feeds {
    chains: BTreeMap<FeedId, Chain>,
    /// How many batches each org has had. Counting by org tells a peer nothing of the others.
    positions: BTreeMap<OrgId, u64>,
    slots: BTreeMap<Slot, (FeedId, Link)>,
    pub next_slot: Slot,
    /// Batches that are no longer here, and are still in the database.
    pub discarded: Vec<Slot>,
}

fn first_of(org: OrgId) -> FeedId {
    FeedId { org, topic: Topic::Members, author: HolderId([0; 32]) }
}

impl Feeds {
    pub fn chain(&self, feed: &FeedId) -> &Chain {
        static EMPTY: LazyLock<Chain> = LazyLock::new(Chain::default);
        self.chains.get(feed).unwrap_or(&EMPTY)
    }

    pub fn of_org(&self, org: OrgId) -> impl Iterator<Item = (&FeedId, &Chain)> {
        self.chains.range(first_of(org)..).take_while(move |(feed, _)| feed.org == org)
    }

    fn of_org_mut(
        chains: &mut BTreeMap<FeedId, Chain>,
        org: OrgId,
    ) -> impl Iterator<Item = (&FeedId, &mut Chain)> {
        chains.range_mut(first_of(org)..).take_while(move |(feed, _)| feed.org == org)
    }

    pub fn add(&mut self, outline: Outline, slot: Slot) {
        let position = self.positions.entry(outline.feed.org).or_default();
        *position += 1;
        self.next_slot = self.next_slot.max(Slot(slot.0 + 1));
        self.slots.insert(slot, (outline.feed, outline.link));
        let chain = self.chains.entry(outline.feed).or_default();
        chain.changed_at = *position;
        let retired = chain.add(outline, slot);
        self.discard(retired);
    }

    fn discard(&mut self, slots: Vec<Slot>) {
        slots.iter().for_each(|slot| _ = self.slots.remove(slot));
        self.discarded.extend(slots);
    }

    /// Removes the org's batches that are no longer wanted.
    pub fn remove(&mut self, org: OrgId, is_unwanted: impl Fn(&FeedId) -> bool) {
        let chains = Self::of_org_mut(&mut self.chains, org).filter(|(feed, _)| is_unwanted(feed));
        let removed = chains.flat_map(|(_, chain)| chain.remove(|_| true)).collect();
        self.discard(removed);
    }

    /// Marks which of the org's batches are void, and gives whether its views must be rebuilt.
    pub fn judge(&mut self, org: OrgId, roster: &Roster) -> bool {
        let (position, mut is_stale) = (self.position(org), false);
        for (feed, chain) in Self::of_org_mut(&mut self.chains, org) {
            if chain.judge(&roster.in_force(feed)) {
                chain.changed_at = position;
                is_stale |= feed.topic != Topic::Members;
            }
        }
        is_stale
    }

    /// One org's feeds, to be read at length without a lock.
    pub fn copy_of(&self, org: OrgId) -> Self {
        Self {
            chains: self.of_org(org).map(|(feed, chain)| (*feed, chain.clone())).collect(),
            ..Default::default()
        }
    }

    /// Retired batches are not counted again by a reload, and a peer would take a lower position for old news.
    pub fn go_on_from(&mut self, earlier: &Self) {
        for (&org, &passed) in &earlier.positions {
            *self.positions.entry(org).or_default() += passed;
            Self::of_org_mut(&mut self.chains, org).for_each(|(_, chain)| chain.changed_at += passed);
        }
    }

    pub fn position(&self, org: OrgId) -> u64 {
        self.positions.get(&org).copied().unwrap_or(0)
    }

    /// The heads of the org's feeds that changed after `position`. A change of membership
    /// can open any feed to a peer, so it counts as a change of all.
    ///
    /// A ledger's author is also told of heads whose checkpoint never came, since only it can retire them.
    pub fn heads_since(
        &self,
        org: OrgId,
        position: u64,
        asker: HolderId,
    ) -> impl Iterator<Item = (FeedId, Link)> {
        let mut membership = self.of_org(org).take_while(|(feed, _)| feed.topic == Topic::Members);
        let position = if membership.any(|(_, chain)| chain.changed_at > position) { 0 } else { position };
        let changed = self.of_org(org).filter(move |(_, chain)| chain.changed_at > position);
        changed.flat_map(move |(feed, chain)| {
            let is_told = move |head: &&Link| feed.is_ledger_of(asker) || chain.is_whole(head);
            chain.heads().iter().filter(is_told).map(|&head| (*feed, head))
        })
    }

    /// The batches from `first` on, in order of arrival.
    pub fn arrivals(&self, first: Slot) -> impl Iterator<Item = &Known> {
        self.slots.range(first..).filter_map(|(_, (feed, link))| self.chain(feed).get(link))
    }
}

#[cfg(test)]
mod tests {
    use surety_proto::{ids::BatchHash, time::WallTime};

    use super::*;

    const FEED: FeedId = FeedId { org: OrgId([1; 32]), topic: Topic::Policy, author: HolderId([2; 32]) };

    fn add(feeds: &mut Feeds, number: u8) -> Link {
        let (link, previous) =
            (Link { number: number.into(), hash: BatchHash([number; 32]) }, feeds.chain(&FEED).last());
        let outline = Outline {
            feed: FEED,
            link,
            previous,
            signed_at: WallTime(0),
            records: 0,
            dropped: 0,
            checkpoint: None,
        };
        feeds.add(outline, feeds.next_slot);
        link
    }

    #[test]
    fn a_peer_hears_of_a_new_batch_after_a_reload_that_found_fewer() {
        let (mut before, mut reloaded) = (Feeds::default(), Feeds::default());
        (1..=5).for_each(|number| _ = add(&mut before, number));
        add(&mut reloaded, 5);
        reloaded.go_on_from(&before);
        let new = add(&mut reloaded, 6);
        assert!(reloaded.heads_since(FEED.org, before.position(FEED.org), FEED.author).eq([(FEED, new)]));
    }
}
