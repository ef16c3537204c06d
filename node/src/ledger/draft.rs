//! One change in the making. The views show nothing of it until it is committed.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use surety_proto::{
    Invalid,
    batch::{Batch, Link},
    ids::{Content, HolderId, OrgId, Stamp},
    limits,
    record::{FeedId, Record, Topic},
    roster::InForce,
    time::{BatchDates, Moment, Now},
};

use super::State;
use crate::{
    env::Random,
    feeds::{Feeds, Outline},
    inventory::{Entry, Health, Inventory},
    views::Views,
};

type Written = Vec<(FeedId, Vec<Record>)>;

pub struct Draft<'a> {
    pub me: HolderId,
    pub now: Now,
    pub random: &'a Random,
    pub views: &'a Views,
    pub inventory: &'a mut Inventory,
    pub feeds: &'a Feeds,
    /// As in [`State`].
    pub disturbances: u64,
    records: BTreeMap<FeedId, Vec<Record>>,
    named: HashSet<(OrgId, Content)>,
    received: Vec<(Batch, BatchDates)>,
    links: BTreeSet<(FeedId, Link)>,
    saves_time: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(state: &'a mut State, now: Now, random: &'a Random) -> Self {
        let State { me, feeds, views, inventory, disturbances, .. } = state;
        let (records, named, received, links) = Default::default();
        Self {
            me: *me,
            now,
            random,
            views,
            inventory,
            feeds,
            records,
            named,
            received,
            links,
            disturbances: *disturbances,
            saves_time: false,
        }
    }

    /// A stamp above all that this node has seen in the org.
    pub fn stamp(&self, org: OrgId) -> Stamp {
        Stamp { clock: self.views.org(org).map_or(0, |org| org.clock).saturating_add(1), author: self.me }
    }

    /// Adds a record to this node's feed on `topic`.
    pub fn write(&mut self, org: OrgId, topic: Topic, record: Record) {
        if let Record::Version { version, .. } = &record
            && let Some(&content) = version.body.content()
        {
            self.named.insert((org, content));
        }
        self.records.entry(FeedId { org, topic, author: self.me }).or_default().push(record);
    }

    pub fn has_records(&self) -> bool {
        !self.records.is_empty()
    }

    /// Whether a version in the org, or in this draft, names the blob.
    pub fn names(&self, org: OrgId, content: &Content) -> bool {
        self.named.contains(&(org, *content))
            || self.views.org(org).is_some_and(|org| org.blobs.find_named(content).is_some())
    }

    /// Takes a batch from a peer. One that is here already changes nothing, not even its date.
    /// `excuses` are signed checkpoints that came with it, to show why its chain begins late.
    pub fn receive(&mut self, batch: Batch, age: Duration, excuses: &[Outline]) -> Result<(), Invalid> {
        let (outline, chain) = (Outline::of(&batch), self.feeds.chain(&batch.feed));
        let is_here = |link: Link| chain.get(&link).is_some() || self.links.contains(&(batch.feed, link));
        let excuses = || {
            excuses
                .iter()
                .filter(|other| other.feed == batch.feed)
                .filter_map(|other| other.checkpoint.as_ref())
        };
        if is_here(batch.link)
            || chain.has_retired(&outline)
            || excuses().any(|excuse| excuse.retires(batch.link, batch.signed_at))
        {
            return Ok(());
        }
        if !self.may_take(&batch) {
            return Err(Invalid::new("a batch's author may not write its feed"));
        }
        let is_excused =
            |link| chain.excuse_for(link).is_some() || excuses().any(|excuse| excuse.excuses(link));
        // This node takes any part of its own ledger, so as to retire it.
        if !batch.feed.is_ledger_of(self.me)
            && !outline.previous.is_none_or(|link| is_here(link) || is_excused(link))
        {
            return Err(Invalid::new("a batch does not follow one that is known"));
        }
        self.links.insert((batch.feed, batch.link));
        let dates = self.now.date_batch(batch.signed_at, age);
        if batch.feed.author == self.me {
            self.heed_own_past(&batch, dates.dated_at);
        }
        self.received.push((batch, dates));
        Ok(())
    }

    fn may_take(&self, batch: &Batch) -> bool {
        let is_charter = matches!(batch.records.first(), Some(Record::Charter(_)));
        let is_membership = batch.feed.topic == Topic::Members;
        if !self.inventory.setup().orgs.contains_key(&batch.feed.org)
            || (is_membership && !is_charter && batch.previous.is_none())
        {
            return false;
        }
        let Some(org) = self.views.org(batch.feed.org) else { return is_membership };
        match org.roster.in_force(&batch.feed) {
            InForce::All => true,
            InForce::UpTo(kept) => {
                org.roster.is_outranked_by(batch)
                    || self.feeds.chain(&batch.feed).may_lead_to(&kept, batch.link)
            }
        }
    }

    /// A restored node may learn that it had given up a copy which its old inventory still
    /// vouches for. Its read of that copy then counts as long past, so the next is due at once.
    fn heed_own_past(&mut self, batch: &Batch, dated_at: Moment) {
        for record in &batch.records {
            let Record::Attestation(given_up) = record else { continue };
            let files = self
                .inventory
                .with_blob(batch.feed.org, given_up.content.hash)
                .filter(|_| !given_up.state.can_count());
            let outdated =
                files.filter(|held| held.entry.health == Health::Good && held.entry.read_at < dated_at);
            let read_at = dated_at - limits::LONGEST_WINDOW;
            // An old sample could keep a bucket's copy verified, so that one must be found anew.
            let is_on_disk =
                |folder| self.inventory.folder(folder).is_some_and(|(setup, _)| !setup.place.is_remote);
            let outdated: Vec<_> = outdated
                .map(|held| {
                    (held.local(), is_on_disk(held.folder).then(|| Entry { read_at, ..held.entry.clone() }))
                })
                .collect();
            outdated.into_iter().for_each(|(local, entry)| _ = self.inventory.put(local, entry));
        }
    }

    pub(super) fn save_time(&mut self) {
        self.saves_time = true;
    }

    pub(super) fn finish(self) -> (Written, Vec<(Batch, BatchDates)>, bool) {
        (self.records.into_iter().collect(), self.received, self.saves_time)
    }
}
