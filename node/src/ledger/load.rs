//! Builds the state from the databases: saved pages first, then the batches that came later.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use rayon::prelude::*;
use surety_proto::{
    batch::Batch,
    ids::{HolderId, OrgId},
    record::{FeedId, Topic},
    time::Moment,
};

use super::{
    registry::{Edition, Fits, Registry},
    store::{SETUP, Store, UNDERWAY},
};
use crate::{
    env::{Databases, Tasks},
    error::{Doing, Error, Result, shown},
    feeds::{Feeds, Known, Slot},
    inventory::{Files, FolderId, Inventory, Setup},
    views::{Arrival, Coverage, OrgView, SavedView, Views},
};

/// This many batches are checked side by side, and then applied.
const OPENED_AT_ONCE: usize = 8;

pub struct Stores {
    pub store: Store,
    pub registry: Registry,
}

/// What the pages of both databases hold.
pub struct Loaded {
    pub inventory: Inventory,
    pub saved: BTreeMap<OrgId, (Edition, SavedView)>,
}

/// One thread checks all of a file, so the two are opened and loaded side by side.
pub fn pages(databases: &Databases, tasks: &Tasks, me: HolderId) -> Result<(Stores, Loaded)> {
    let (own, (saved, registry)) = tasks.side_by_side(
        || Store::open(&databases.main, me).and_then(|store| Ok((inventory(&store)?, store))),
        || {
            let registry = Registry::open(&databases.registry);
            (saved_views(&registry), registry)
        },
    );
    let (inventory, store) = own?;
    Ok((Stores { store, registry }, Loaded { inventory, saved }))
}

fn saved_views(registry: &Registry) -> BTreeMap<OrgId, (Edition, SavedView)> {
    let orgs = registry.editions().unwrap_or_default().into_par_iter();
    orgs.filter_map(|(org, _)| Some((org, registry.load(org, &|_, _| true)?))).collect()
}

fn inventory(store: &Store) -> Result<Inventory> {
    let (setup, underway) =
        (store.value(SETUP)?.unwrap_or_default(), store.value(UNDERWAY)?.unwrap_or_default());
    files(store, &setup).map(|files| Inventory::load(setup, underway, files))
}

fn is_in_pages(topic: Topic) -> bool {
    matches!(topic, Topic::Manifest(_) | Topic::Ledger)
}

/// The signature is checked again, so that rot in the database cannot become a count.
fn open(store: &Store, slot: Slot) -> Result<(Batch, Moment)> {
    let missing = || Error::Failed(format!("cannot read db.redb: batch {} is missing", slot.0));
    let (signed, dates) = store.batch(slot)?.ok_or_else(missing)?;
    Ok((signed.open().doing("read db.redb")?, dates.dated_at))
}

fn batches_of(feeds: &Feeds, org: OrgId) -> impl Iterator<Item = &Known> {
    feeds.of_org(org).flat_map(|(_, chain)| chain.batches()).sorted_by_key(|known| known.slot)
}

/// What an org's views reflect once they have all its batches before `before`.
pub fn coverage(feeds: &Feeds, org: OrgId, before: Slot) -> Coverage {
    let void = batches_of(feeds, org).filter(|known| known.is_void && is_in_pages(known.outline.feed.topic));
    Coverage { before, void: void.map(|known| known.slot).filter(|&slot| slot < before).collect() }
}

/// Makes a new view current. Pages that are damaged or out of date only make that slower.
pub fn fill(
    org: &mut OrgView,
    saved: impl FnOnce(&Fits<'_>) -> Option<(Edition, SavedView)>,
    store: &Store,
    feeds: &Feeds,
    now: Moment,
) -> Result<()> {
    let id = org.id;
    let editions = store.editions()?.remove(&id).unwrap_or_default();
    match saved(&|edition, saved| editions.contains(&edition) && *saved == coverage(feeds, id, saved.before))
    {
        Some((_, view)) => org.resume(view),
        None => tracing::debug!("replaying the feeds of {}, as no saved registry goes with them", org.slug()),
    }
    let saved_before = org.saved.as_ref().map_or(Slot(0), |saved| saved.before);
    let wanted = batches_of(feeds, id).filter(|known| match known.outline.feed.topic {
        Topic::Members => false,
        topic => !known.is_void && (known.slot >= saved_before || !is_in_pages(topic)),
    });
    for lot in wanted.collect_vec().chunks(OPENED_AT_ONCE) {
        for (batch, dated_at) in
            lot.par_iter().map(|known| open(store, known.slot)).collect::<Result<Vec<_>>>()?
        {
            // A chain that began after the pages were saved may not be the one that they reflect.
            let chain = feeds.chain(&batch.feed);
            let is_forked =
                chain.is_forked() || chain.batches().next().is_some_and(|first| first.slot >= saved_before);
            org.apply(batch, Arrival { dated_at, now, is_forked });
        }
    }
    org.set_forked(|author| feeds.chain(&FeedId { org: id, topic: Topic::Ledger, author }).is_forked());
    org.settle(now);
    Ok(())
}

pub fn views(
    mut saved: BTreeMap<OrgId, (Edition, SavedView)>,
    store: &Store,
    feeds: &mut Feeds,
    setup: &Setup,
    now: Moment,
) -> Result<Views> {
    let mut orgs = BTreeMap::new();
    for &id in setup.orgs.keys() {
        let membership = batches_of(feeds, id).filter(|known| known.outline.feed.topic == Topic::Members);
        if let Some(org) =
            OrgView::new(membership.map(|known| Ok(open(store, known.slot)?.0)).collect::<Result<_>>()?)
        {
            feeds.judge(id, &org.roster);
            orgs.insert(id, org);
        }
    }
    // One thread counts all of an org, so the largest must not be left for last.
    let each = orgs.iter_mut().map(|(id, org)| (org, saved.remove(id)));
    let largest_first = each
        .sorted_by_key(|(_, saved)| Reverse(saved.as_ref().map_or(u32::MAX, |(_, view)| view.blob_count())));
    largest_first.par_bridge().try_for_each(|(org, saved)| {
        fill(org, |fits| saved.filter(|(edition, view)| fits(*edition, &view.coverage)), store, feeds, now)
    })?;
    Ok(Views { orgs })
}

/// A folder whose entries are damaged starts with none, and so is read again.
fn files(store: &Store, setup: &Setup) -> Result<BTreeMap<FolderId, Files>> {
    let files = setup.folders.par_iter().map(|(&id, folder)| {
        let files = Files::load(&store.shelf(id)?).unwrap_or_else(|why| {
            tracing::warn!(
                "reading {} again, as db.redb has lost its entries: {why}",
                shown(&folder.place.path)
            );
            Files::default()
        });
        Ok((id, files))
    });
    files.collect()
}
