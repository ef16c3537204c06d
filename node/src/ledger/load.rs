//! Builds the state from the database: saved pages first, then the batches that came later.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use rayon::prelude::*;
use surety_proto::{
    batch::Batch,
    ids::OrgId,
    record::{FeedId, Topic},
    time::Moment,
};

use super::{
    shelves::Book,
    store::{SETUP, Store},
};
use crate::{
    error::{Doing, Error, Result, shown},
    feeds::{Feeds, Known, Slot},
    inventory::{Files, FolderId, Setup},
    views::{Arrival, Coverage, OrgView, Views},
};

/// This many batches are checked side by side, and then applied.
const OPENED_AT_ONCE: usize = 8;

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

/// Makes a new view current, but for its counts. Pages that are damaged or out of date only make that slower.
pub fn fill(org: &mut OrgView, store: &Store, feeds: &Feeds, now: Moment) -> Result<()> {
    let id = org.id;
    if let Err(why) =
        org.load(&store.shelf(Book::Org(id))?, |saved| *saved == coverage(feeds, id, saved.before))
    {
        tracing::debug!("replaying the feeds of {}, as its saved registry will not do: {why}", org.slug());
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

    Ok(())
}

pub fn views(store: &Store, feeds: &mut Feeds, setup: &Setup, now: Moment) -> Result<Views> {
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
    orgs.par_iter_mut().try_for_each(|(_, org)| fill(org, store, feeds, now))?;
    Ok(Views { orgs })
}

/// One thread counts all of an org, so the largest must not be left for last.
pub fn count(views: &mut Views, now: Moment) {
    let largest_first = views.orgs.values_mut().sorted_by_key(|org| Reverse(org.blobs.len()));
    largest_first.par_bridge().for_each(|org| org.settle(now));
}

/// A folder whose entries are damaged starts with none, and so is read again.
pub fn files(store: &Store, setup: &Setup) -> Result<BTreeMap<FolderId, Files>> {
    let files = setup.folders.par_iter().map(|(&id, folder)| {
        let files = Files::load(&store.shelf(Book::Folder(id))?).unwrap_or_else(|why| {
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

pub fn setup(store: &Store) -> Result<Setup> {
    Ok(store.value(SETUP)?.unwrap_or_default())
}
