//! Keeps the signed feeds beside the blobs, so that a bucket alone restores every file by name.
//!
//! An org's batches are written in their order of arrival, as a chain of packs. What is in the
//! bucket is learnt from its listing, so a pack that is lost is simply written again. Ledgers
//! are left out: a new manager makes its own evidence.

#[cfg(test)]
mod fuzz;

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use itertools::Itertools;
use prost::Message;
use surety_proto::{
    batch::{Batch, Signed},
    ids::{BatchHash, OrgId},
    peer,
    record::{Topic, to_millis},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    activity::Activity,
    env::Tasks,
    error::{Error, Result},
    feeds::Slot,
    inventory::Inviter,
    ledger::{Ledger, State},
    storage::{Pack, PackName, Packs, Remote},
};

const WORKER: &str = "names";
/// A pack ends with the batch that takes it past this.
const PACK_BYTES: usize = 4 << 20;
/// Once this many packs at the end would fit in one, they become one.
const MERGED_PACKS: usize = 32;
/// News is written after the first of these. While it keeps coming, the wait doubles up to the second.
const SHORTEST_REST: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(60);
const LIST_EVERY: Duration = Duration::from_hours(1);
const READ_EVERY: Duration = Duration::from_hours(14 * 24);
const READ_AT_ONCE: usize = 4;

pub struct Packer {
    ledger: Arc<Ledger>,
    remote: Arc<dyn Remote>,
    tasks: Tasks,
    /// For each org that has been listed, the packs that cover its batches from the first on.
    chains: tokio::sync::Mutex<BTreeMap<OrgId, Vec<Pack>>>,
}

fn batches_from(state: &State, org: OrgId, first: u64) -> impl Iterator<Item = (u64, BatchHash)> {
    let wanted = state
        .feeds
        .arrivals(Slot(first))
        .filter(move |known| known.outline.feed.org == org && known.outline.feed.topic != Topic::Ledger);
    wanted.map(|known| (known.slot.0, known.outline.link.hash))
}

fn digest(hashes: impl Iterator<Item = BatchHash>) -> u64 {
    let mut hasher = blake3::Hasher::new();
    hashes.for_each(|hash| _ = hasher.update(&hash.0));
    u64::from_le_bytes(std::array::from_fn(|index| hasher.finalize().as_bytes()[index]))
}

/// Whether the database has all that the pack has, in the same places.
fn is_known(state: &State, org: OrgId, PackName { slots, digest: named }: &PackName) -> bool {
    let batches = batches_from(state, org, slots.start).take_while(|(slot, _)| *slot < slots.end);
    slots.end <= state.feeds.next_slot.0 && digest(batches.map(|(_, hash)| hash)) == *named
}

fn end_of(chain: &[Pack]) -> u64 {
    chain.last().map_or(0, |pack| pack.name.slots.end)
}

/// The longest packs that follow one another from the start, and the rest.
fn chain_of(packs: Vec<Pack>) -> (Vec<Pack>, Vec<Pack>) {
    let (mut chain, mut rest) = (Vec::new(), Vec::new());
    for pack in packs.into_iter().sorted_by_key(|pack| (pack.name.slots.start, !pack.name.slots.end)) {
        if pack.name.slots.start == end_of(&chain) { &mut chain } else { &mut rest }.push(pack);
    }
    (chain, rest)
}

/// None if any part of it is not what its author signed.
fn unpack(bytes: Bytes, name: &PackName) -> Option<Vec<(Batch, Duration)>> {
    let open = |sent: peer::Relayed| {
        Some((
            Signed { bytes: sent.batch, signature: sent.signature }.open().ok()?,
            Duration::from_millis(sent.age_ms),
        ))
    };
    let batches =
        peer::Batches::decode(bytes).ok()?.batches.into_iter().map(open).collect::<Option<Vec<_>>>()?;
    (digest(batches.iter().map(|(batch, _)| batch.link.hash)) == name.digest).then_some(batches)
}

async fn read(packs: &dyn Packs, tasks: &Tasks, pack: &Pack) -> Result<Option<Vec<(Batch, Duration)>>> {
    let (bytes, name) = (packs.read(pack).await?, pack.name.clone());
    Ok(tasks.blocking(move || unpack(bytes?, &name)).await)
}

/// Takes in the feeds that are in the bucket, unless this node has before. Gives what is
/// wrong with them, if files may therefore be missing or out of date.
pub async fn read_packs(ledger: &Arc<Ledger>, tasks: &Tasks, packs: &dyn Packs) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    if ledger.read(|state, _| state.inventory.setup().has_read_packs).await {
        return Ok(faults);
    }
    for mut list in packs.all().await? {
        list.sort_by_key(|pack| (pack.name.slots.start, !pack.name.slots.end));
        let reads = list.into_iter().map(async |pack| (read(packs, tasks, &pack).await, pack)).collect_vec();
        let (mut reads, mut covered) = (stream::iter(reads).buffered(READ_AT_ONCE), 0);
        while let Some((batches, pack)) = reads.next().await {
            let (Range { start, end }, batches) = (pack.name.slots, batches?);
            let fault = match &batches {
                None if end > covered => Some("is damaged"),
                Some(_) if start > covered => Some("follows one that is missing"),
                _ => None,
            };
            // A later manager may never have had these names, so its own packs excuse nothing.
            faults.extend(fault.map(|fault| format!("{} {fault}", pack.key)));
            covered = covered.max(end);
            // Members come in a commit of their own, since the other feeds are checked against them.
            let (members, others) =
                batches.into_iter().flatten().partition(|(batch, _)| batch.feed.topic == Topic::Members);
            take(ledger, members).await?;
            take(ledger, others).await?;
        }
    }
    let note = ledger.commit(|draft| {
        draft.inventory.edit_setup().has_read_packs = true;
        Ok(faults)
    });
    note.await
}

async fn take(ledger: &Arc<Ledger>, batches: Vec<(Batch, Duration)>) -> Result<()> {
    let commit = ledger.commit(|draft| {
        for (batch, age) in batches {
            let (org, setup) = (batch.feed.org, draft.inventory.setup());
            if !setup.orgs.contains_key(&org) && !setup.revoked_from.contains_key(&org) {
                draft
                    .inventory
                    .edit_setup()
                    .orgs
                    .insert(org, Inviter { id: draft.me, addresses: Vec::new() });
            }
            // One that is refused is a revoked member's, or follows a pack that is reported.
            let _ = draft.receive(batch, age, &[]);
        }
        Ok(())
    });
    commit.await
}

impl Packer {
    pub fn start(
        tasks: &Tasks,
        ledger: Arc<Ledger>,
        remote: Arc<dyn Remote>,
        activity: Arc<Activity>,
    ) -> Arc<Self> {
        let packer = Arc::new(Self { ledger, remote, tasks: tasks.clone(), chains: Default::default() });
        if packer.remote.packs().is_some() {
            activity.doing(WORKER, "keeps the files' names in the bucket");
            tasks.spawn(packer.clone().keep_writing(activity));
        }
        packer
    }

    async fn keep_writing(self: Arc<Self>, activity: Arc<Activity>) {
        let (mut next_listing, mut rest) = (Instant::now(), SHORTEST_REST);
        let mut wrote_at = Instant::now();
        loop {
            let (changed, lists) = (self.ledger.changed(), Instant::now() >= next_listing);
            let wrote = activity.ended(WORKER, self.write_all(lists).await);
            if lists && wrote.is_some() {
                next_listing = Instant::now() + LIST_EVERY;
            }
            if wrote != Some(false) {
                let is_busy = std::mem::replace(&mut wrote_at, Instant::now()).elapsed() < rest * 2;
                rest = if is_busy { LONGEST_REST.min(rest * 2) } else { SHORTEST_REST };
                sleep(rest).await;
            }
            if wrote.is_some() {
                let _ = timeout(LONGEST_REST, changed).await;
                sleep(SHORTEST_REST).await;
            }
        }
    }

    /// Gives whether anything was written. With `lists`, it first looks at what is there.
    pub async fn write_all(&self, lists: bool) -> Result<bool> {
        let Some(packs) = self.remote.packs() else { return Ok(false) };
        let look = self.ledger.read(|state, now| {
            (
                state.joined_orgs().collect_vec(),
                state.inventory.underway().packs_read_at + READ_EVERY < now.moment,
            )
        });
        let ((orgs, is_due), mut chains, mut wrote) = (look.await, self.chains.lock().await, false);
        for &org in &orgs {
            wrote |= self.write(&*packs, &mut chains, org, lists, lists && is_due).await?;
        }
        if lists && is_due && !orgs.is_empty() {
            let note = self.ledger.commit(|draft| {
                let now = draft.now.moment;
                draft.inventory.edit_underway(|underway| underway.packs_read_at = now);
                Ok(())
            });
            note.await?;
        }
        Ok(wrote)
    }

    pub(super) async fn write_news(&self, org: OrgId) -> Result<()> {
        let Some(packs) = self.remote.packs() else { return Ok(()) };
        self.write(&*packs, &mut *self.chains.lock().await, org, false, false).await.map(drop)
    }

    async fn write(
        &self,
        packs: &dyn Packs,
        chains: &mut BTreeMap<OrgId, Vec<Pack>>,
        org: OrgId,
        lists: bool,
        reads_all: bool,
    ) -> Result<bool> {
        let (mut chain, mut spare) = match chains.get(&org) {
            Some(chain) if !lists => (chain.clone(), Vec::new()),
            before => self.survey(packs, org, before.map(Vec::as_slice), reads_all).await?,
        };
        let sizes = chain.iter().rev().scan(0, |sum, pack| {
            *sum += pack.size;
            Some(*sum)
        });
        let small = sizes.take_while(|&sum| sum < PACK_BYTES as u64 / 2).count();
        if small >= MERGED_PACKS {
            spare.extend(chain.drain(chain.len() - small..));
        }
        let mut wrote = false;
        while let Some((name, bytes)) = self.pack_from(org, end_of(&chain)).await? {
            chain.push(packs.write(org, name, bytes).await?);
            chains.insert(org, chain.clone());
            wrote = true;
        }
        spare.retain(|old| chain.iter().all(|pack| pack.key != old.key));
        chains.insert(org, chain);
        // They do no harm where deleting is not allowed.
        for old in spare {
            if packs.delete(&old).await.is_err() {
                break;
            }
        }
        Ok(wrote)
    }

    /// The chain that is there, and the packs that can go once it is whole. One with batches
    /// that this node lacks is in neither.
    async fn survey(
        &self,
        packs: &dyn Packs,
        org: OrgId,
        before: Option<&[Pack]>,
        reads_all: bool,
    ) -> Result<(Vec<Pack>, Vec<Pack>)> {
        let mut listed = packs.own(org).await?;
        let known = self.ledger.read(move |state, _| {
            listed.retain(|pack| is_known(state, org, &pack.name));
            listed
        });
        let (mut chain, mut spare) = chain_of(known.await);
        for place in 0..chain.len() {
            let is_doubted = reads_all || before.is_some_and(|before| !before.contains(&chain[place]));
            if is_doubted && read(packs, &self.tasks, &chain[place]).await?.is_none() {
                tracing::warn!("{} is damaged, and is written again", chain[place].key);
                spare.extend(chain.drain(place..));
                break;
            }
        }
        Ok((chain, spare))
    }

    async fn pack_from(&self, org: OrgId, first: u64) -> Result<Option<(PackName, Bytes)>> {
        let ledger = self.ledger.clone();
        let pack = move || {
            let wanted = ledger.read_blocking(|state, _| batches_from(state, org, first).collect_vec());
            let (mut pack, mut size) = (peer::Batches::default(), 0);
            for &(slot, _) in &wanted {
                let left = || Error::Conflict("this node has left the org".to_owned());
                let (signed, dates) = ledger.batch(Slot(slot))?.ok_or_else(left)?;
                size += signed.bytes.len();
                let age_ms = to_millis(ledger.now().moment.since(dates.first_seen_at));
                pack.batches.push(peer::Relayed { batch: signed.bytes, signature: signed.signature, age_ms });
                if size > PACK_BYTES {
                    break;
                }
            }
            let taken = &wanted[..pack.batches.len()];
            let name = |&(last, _): &(u64, _)| PackName {
                slots: first..last + 1,
                digest: digest(taken.iter().map(|&(_, hash)| hash)),
            };
            Ok(taken.last().map(|last| (name(last), pack.encode_to_vec().into())))
        };
        self.tasks.blocking(pack).await
    }
}
