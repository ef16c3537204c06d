//! What follows from commits: rebuilt views, deleted batches, forgotten orgs, saved pages.
//!
//! Each step can be worked out again from the batches, so a crash between two loses nothing.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use surety_proto::{ids::OrgId, record::Topic};
use tokio::time::{sleep, timeout};

use super::{
    Ledger, State,
    load::{self, Stores},
    registry::Edition,
    store::{Change, EDITIONS},
};
use crate::{
    activity::Activity,
    error::{Doing, Result},
    tables::Part,
    views::OrgView,
};

/// Pages are saved once commits have paused this long, or have gone on for the second.
const QUIET: Duration = Duration::from_secs(2);
const LONGEST_BURST: Duration = Duration::from_secs(120);
/// A start replays this many of an org's records in a few hundredths of a second.
const UNSAVED_RECORDS: u32 = 20_000;
const RETRY: Duration = Duration::from_secs(60);

fn is_worth_saving(org: &OrgView) -> bool {
    org.saved.is_none() || org.unsaved_records > (org.blobs.len() / 8).min(UNSAVED_RECORDS).into()
}

fn revoking_org(state: &State) -> Option<OrgId> {
    state.views.orgs().find(|org| org.roster.is_revoked(state.me)).map(|org| org.id)
}

impl Ledger {
    pub(super) fn follow_up(&self) -> Result<()> {
        while let Some(org) = { revoking_org(&self.state.read()) } {
            self.forget(org)?;
        }
        while let Some(org) = { self.state.read().outdated.first().copied() } {
            self.rebuild(org)?;
        }
        if self.state.read().feeds.discarded.is_empty() {
            return Ok(());
        }
        let mut change = Change::default();
        change.discarded = std::mem::take(&mut self.state.write().feeds.discarded);
        self.write(change)
    }

    /// Drops all that this node knows of an org. The user's files stay as they are.
    fn forget(&self, id: OrgId) -> Result<()> {
        let mut editions = self.with_store(|store| store.editions())?;
        let (mut state, mut change) = (self.state.write(), Change::default());
        let Some(org) = state.views.orgs.remove(&id) else { return Ok(()) };
        let folders = state.inventory.folders().filter(|(_, setup, _)| setup.org == id);
        folders
            .map(|(folder, ..)| folder)
            .collect_vec()
            .into_iter()
            .for_each(|folder| state.inventory.drop_folder(folder));
        let setup = state.inventory.edit_setup();
        setup.orgs.remove(&id);
        setup.invitations.retain(|_, invitation| invitation.org != id);
        setup.revoked_from.insert(id, org.slug().clone());
        state.outdated.remove(&id);
        state.feeds.remove(id, |_| true);
        change.add_inventory(&mut state.inventory)?;
        change.discarded = std::mem::take(&mut state.feeds.discarded);
        editions.remove(&id);
        change.set(EDITIONS, &editions)?;
        drop(state);
        tracing::warn!("{} has revoked this node, which now forgets it; no file is touched", org.slug());
        self.write(change)?;
        self.changed.notify_waiters();
        self.announce_reshaping();
        let shrunk = self.stores.write().as_mut().map_or(Ok(()), |stores| stores.store.shrink());
        self.tidy_registry().and(shrunk)
    }

    fn tidy_registry(&self) -> Result<()> {
        let orgs = self.state.read().views.orgs.keys().copied().collect_vec();
        self.stores
            .write()
            .as_mut()
            .map_or(Ok(()), |stores| stores.registry.keep_only(|org| orgs.contains(&org)))
    }

    /// The old views go on answering meanwhile. They already refuse a revoked member.
    fn rebuild(&self, id: OrgId) -> Result<()> {
        let state = self.state.read();
        let mut rebuilt = state.views.org(id).and_then(|old| OrgView::new(old.membership.clone()));
        let feeds = state.feeds.copy_of(id);
        drop(state);
        if let Some(org) = &mut rebuilt {
            self.with_stores(|Stores { store, registry }| {
                load::fill(org, |fits| registry.load(id, fits), store, &feeds, self.now().moment)
            })?;
        }
        let mut state = self.state.write();
        state.outdated.remove(&id);
        state.disturbances += 1;
        state.inventory.stirred.note_everything();
        let _old = rebuilt.map(|org| state.views.orgs.insert(id, org));
        drop(state);
        self.changed.notify_waiters();
        self.announce_reshaping();
        Ok(())
    }

    fn save(&self, id: OrgId) -> Result<()> {
        self.tidy_registry()?;
        let mut change = Change::default();
        let is_whole = {
            // These views hold nothing of a revoked member's ledger, so it goes with the old pages.
            let State { views, feeds, .. } = &mut *self.state.write();
            let Some(org) = views.org(id) else { return Ok(()) };
            feeds.remove(id, |feed| feed.topic == Topic::Ledger && org.roster.is_revoked(feed.author));
            change.discarded = std::mem::take(&mut feeds.discarded);
            org.saved.is_none()
        };
        let state = self.state.read();
        let coverage = load::coverage(&state.feeds, id, state.feeds.next_slot);
        let pages = state.views.org(id).map(|org| org.take_changed(&coverage)).transpose();
        drop(state);
        let (pages, edition) =
            (pages.doing("encode the registry")?.unwrap_or_default(), Edition(self.random.id()));
        self.write_with(|Stores { store, registry }| {
            let (mut editions, before) = (store.editions()?, registry.edition(id)?.filter(|_| !is_whole));
            editions.insert(id, before.into_iter().chain([edition]).collect());
            change.set(EDITIONS, &editions)?;
            store.write(change)?;
            registry.save(id, edition, pages, is_whole)
        })?;
        if let Some(org) = self.state.write().views.orgs.get_mut(&id) {
            (org.saved, org.unsaved_records) = (Some(coverage), 0);
        }
        Ok(())
    }

    /// Saves the changed pages of each org that a start would otherwise be slow to replay.
    pub async fn save_registry(self: &Arc<Self>) -> Result<()> {
        let due = self.read(|state, _| {
            state.views.orgs().filter(|org| is_worth_saving(org)).map(|org| org.id).collect_vec()
        });
        for org in due.await {
            self.in_turn(move |ledger| ledger.follow_up().and_then(|()| ledger.save(org))).await?;
        }
        Ok(())
    }

    /// The stored size of an org's registry, and of the evidence beside it. This blocks.
    pub fn saved_bytes(&self, org: OrgId) -> Result<(u64, u64)> {
        self.with_stores(|stores| {
            let shelf = stores.registry.shelf(org)?;
            let bytes = |first, last| shelf.bytes(first, last).doing("read registry.redb");
            Ok((bytes(Part::Summary, Part::Blobs)?, bytes(Part::FirstClaims, Part::FirstSamples)?))
        })
    }
}

pub async fn keep_saving(ledger: Arc<Ledger>, activity: Arc<Activity>) {
    loop {
        let burst = async { while timeout(QUIET, ledger.changed()).await.is_ok() {} };
        let _ = timeout(LONGEST_BURST, burst).await;
        let changed = ledger.changed();
        match activity.ended("registry", ledger.save_registry().await) {
            Some(()) => changed.await,
            None => sleep(RETRY).await,
        }
    }
}
