//! Brings blobs into the store. Those that are ready at one time share a sync and a commit.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use bytesize::ByteSize;
use futures::StreamExt;
use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::{
    ids::{BlobHash, Content, MerkleHash, OrgId},
    manifest::Body,
    time::Moment,
};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;

use super::{Bay, Fetcher, Job, Store, Suppliers, stage::unwritten};
use crate::{
    activity::Meter,
    env::Tasks,
    error::{Error, Result, shown},
    evidence::attest,
    inventory::{Entry, FolderId, Health, Keep, Local, NEVER_READ, Partial},
    ledger::{Draft, Ledger, State},
    storage::{Landed, Parcel, Replaces, disk_of},
};

/// A smaller blob is quicker to fetch again than to keep track of.
const RESUMABLE_BYTES: u64 = 8 << 20;
/// Other holders take this for a sign that the fetch goes on.
const PARTIAL_NEWS: Duration = Duration::from_secs(30);
const PARTIAL_KEPT: Duration = Duration::from_hours(24);
const LOTS_PER_COMMIT: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// A stored blob is damaged. It takes no more of the offered room.
    Rebuild,
    Replica,
    /// Somebody waits to read it.
    Cache,
    /// It is to be kept although no offer covers it: a pin is about to lose it, or a user wants it here.
    Keepsake,
}

/// One of [`lots`](super::lots).
#[derive(Debug, Clone)]
pub struct Lot {
    pub org: OrgId,
    pub purpose: Purpose,
    pub suppliers: Suppliers,
    pub contents: Vec<Content>,
}

/// Drafts that are whole and checked.
pub struct Staged {
    pub org: OrgId,
    pub bay: Bay,
    pub keep: Keep,
    /// When their bytes began to arrive, which is the date of the evidence.
    pub began_at: Moment,
    pub blobs: Vec<(Parcel, Content, Vec<MerkleHash>)>,
}

#[derive(Default)]
struct Claims {
    blobs: BTreeSet<(OrgId, BlobHash)>,
    bytes_by_disk: BTreeMap<PathBuf, u64>,
    replica_bytes: u64,
}

/// Keeps other fetches off some blobs, and off the room for them.
pub struct Claim<'a> {
    intake: &'a Intake,
    blobs: Vec<(OrgId, BlobHash)>,
    disk: Option<(PathBuf, u64)>,
    replica_bytes: u64,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut claims = self.intake.claims.lock();
        self.blobs.iter().for_each(|blob| _ = claims.blobs.remove(blob));
        if let Some((dir, bytes)) = self.disk.take() {
            *claims.bytes_by_disk.entry(dir).or_default() -= bytes;
        }
        claims.replica_bytes -= self.replica_bytes;
        self.intake.freed.notify_waiters();
    }
}

#[derive(Default)]
struct Missing {
    wanted: Vec<(Parcel, Content)>,
    /// A removal has marked the stored copy. It cannot be relied on, and its deletion could take a new one.
    marked: Vec<Content>,
}

type Landing = (Staged, oneshot::Sender<Vec<Result<()>>>);

pub struct Intake {
    pub(super) ledger: Arc<Ledger>,
    pub(super) store: Arc<Store>,
    fetcher: Arc<Fetcher>,
    pub(super) tasks: Tasks,
    claims: Mutex<Claims>,
    freed: Notify,
    landings: mpsc::Sender<Landing>,
}

/// The disk that has a damaged or partial copy, and how much less is to be written there.
fn begun_on(state: &State, org: OrgId, content: Content) -> Option<(PathBuf, u64)> {
    let partial = state
        .inventory
        .underway()
        .partials
        .get(&(org, content))
        .map(|partial| (partial.folder, partial.bytes));
    let (folder, bytes) =
        partial.or_else(|| Some((state.inventory.stored(org, content).next()?.folder, 0)))?;
    Some((disk_of(state.inventory.place(folder)?).to_owned(), bytes))
}

fn enter(
    draft: &mut Draft<'_>,
    lot: &Staged,
    (parcel, content, leaves): &(Parcel, Content, Vec<MerkleHash>),
    Landed { signs, object, proved_chunk, .. }: Landed,
) {
    let before = draft
        .inventory
        .stored(lot.org, *content)
        .map(|held| (held.local(), held.entry.keep, held.entry.health))
        .collect_vec();
    let keep = before.iter().map(|&(_, keep, _)| keep).fold(lot.keep, Keep::max);
    let body = Body::File { content: *content, executable: false };
    let sample = proved_chunk.filter(|_| leaves.len() > 1);
    sample.inspect(|&chunk| attest::note_sample(draft, lot.org, *content, chunk, lot.began_at));
    let read_at = if sample.is_some() { NEVER_READ } else { lot.began_at };
    let entry = Entry { keep, ..Entry::new(body, signs, object, read_at) };
    let local = Local { folder: lot.bay.folder, path: parcel.path.clone() };
    draft.inventory.put(local.clone(), Some(entry));
    for (other, ..) in
        before.into_iter().filter(|(other, _, health)| *other != local && *health != Health::Good)
    {
        draft.inventory.put(other, None);
    }
    draft.inventory.keep_leaves(content, leaves.clone());
}

impl Intake {
    pub fn start(tasks: Tasks, ledger: Arc<Ledger>, store: Arc<Store>, fetcher: Arc<Fetcher>) -> Arc<Self> {
        let ((landings, waiting), (claims, freed)) =
            (mpsc::channel::<Landing>(LOTS_PER_COMMIT), Default::default());
        let intake = Arc::new(Self { ledger, store, fetcher, tasks: tasks.clone(), claims, freed, landings });
        let (this, mut waiting) =
            (intake.clone(), ReceiverStream::new(waiting).ready_chunks(LOTS_PER_COMMIT));
        tasks.spawn(async move {
            while let Some(landings) = waiting.next().await {
                let ((lots, senders), _turn): ((_, Vec<_>), _) =
                    (landings.into_iter().unzip(), this.store.turn.read().await);
                senders
                    .into_iter()
                    .zip(this.land(lots).await)
                    .for_each(|(sender, outcomes)| _ = sender.send(outcomes));
            }
        });
        intake
    }

    pub fn is_taking(&self, org: OrgId, hash: BlobHash) -> bool {
        self.claims.lock().blobs.contains(&(org, hash))
    }

    /// Waits until no other fetch has any of the blobs.
    pub async fn claim(&self, org: OrgId, contents: &[Content]) -> Claim<'_> {
        let blobs = contents.iter().map(|content| (org, content.hash)).collect_vec();
        loop {
            let freed = self.freed.notified();
            {
                let taken = &mut self.claims.lock().blobs;
                if !blobs.iter().any(|blob| taken.contains(blob)) {
                    taken.extend(&blobs);
                    return Claim { intake: self, blobs, disk: None, replica_bytes: 0 };
                }
            }
            freed.await;
        }
    }

    /// Claims room on the disk where the blob was begun, or else on the one with the most.
    pub(super) async fn find_room(
        &self,
        claim: &mut Claim<'_>,
        org: OrgId,
        bytes: u64,
        begun: Option<(PathBuf, u64)>,
    ) -> Result<Bay> {
        let store = self.store.clone();
        let rooms = self.tasks.blocking(move || store.rooms()).await?;
        let dir = {
            let claimed = &mut self.claims.lock().bytes_by_disk;
            let rooms = rooms
                .into_iter()
                .map(|(dir, free)| (free.saturating_sub(claimed.get(&dir).copied().unwrap_or(0)), dir))
                .collect_vec();
            let fits = |(dir, bytes): &(PathBuf, u64)| {
                rooms.iter().any(|(free, other)| other == dir && *free >= (*bytes).max(1))
            };
            let (free, largest) = rooms.iter().max().cloned().unwrap_or_default();
            let begun = begun.map(|(dir, written)| (dir, bytes.saturating_sub(written)));
            let (dir, bytes) =
                begun.into_iter().chain([(largest.clone(), bytes)]).find(fits).ok_or_else(|| {
                    let (bytes, free) = (ByteSize(bytes).display().si(), ByteSize(free).display().si());
                    Error::Failed(format!(
                        "the store has no room for {bytes}: {} has {free} above its reserve",
                        shown(&largest)
                    ))
                })?;
            *claimed.entry(dir.clone()).or_default() += bytes;
            claim.disk = Some((dir.clone(), bytes));
            dir
        };
        self.store.bay_on(dir, org).await
    }

    /// An outcome for each blob of the lot. By then it is durable and attested.
    pub async fn take(&self, lot: Lot, meter: Arc<Meter>) -> Vec<Result<()>> {
        let mut claim = self.claim(lot.org, &lot.contents).await;
        let outcomes = self.take_claimed(&mut claim, &lot, meter.clone()).await;
        meter.files_done.add(lot.contents.len() as u64);
        let outcome =
            |content| outcomes.as_ref().map_err(Error::clone)?.get(content).cloned().unwrap_or(Ok(()));
        lot.contents.iter().map(outcome).collect()
    }

    async fn take_claimed(
        &self,
        claim: &mut Claim<'_>,
        lot: &Lot,
        meter: Arc<Meter>,
    ) -> Result<BTreeMap<Content, Result<()>>> {
        let (org, keep) = (
            lot.org,
            if matches!(lot.purpose, Purpose::Replica | Purpose::Keepsake) {
                Keep::Full
            } else {
                Keep::Cached
            },
        );
        let in_bucket = match &self.store.bucket {
            Some(bucket) if !lot.contents.is_empty() => Some(bucket.ready_for(org).await?),
            _ => None,
        };
        let is_paced = matches!(lot.purpose, Purpose::Rebuild | Purpose::Replica);
        let mut missing = self.not_here(org, lot.contents.clone(), keep).await?;
        if keep == Keep::Full && !missing.marked.is_empty() {
            // A removal that is under way ends by taking the copy, or else the mark.
            drop(self.store.turn.read().await);
            missing = self.not_here(org, lot.contents.clone(), keep).await?;
        }
        let Missing { mut wanted, marked } = missing;
        let going = Err(Error::Conflict("its copy here is still being removed".to_owned()));
        let mut outcomes: BTreeMap<_, _> =
            marked.into_iter().map(|content| (content, going.clone())).collect();
        wanted.iter_mut().for_each(|(parcel, _)| parcel.is_read_soon = !is_paced);
        let Some(&(_, first)) = wanted.first() else { return Ok(outcomes) };
        let bytes = wanted.iter().map(|(_, content)| content.size).sum();
        let (begun, (stored, _)) =
            self.ledger.read(move |state, _| (begun_on(state, org, first), Store::used_bytes(state))).await;
        if lot.purpose == Purpose::Replica {
            let claimed = &mut self.claims.lock().replica_bytes;
            if stored.saturating_add(*claimed).saturating_add(bytes) > self.store.settings.offered_bytes {
                return Err(Error::Failed("the room that this node offers is used up".to_owned()));
            }
            *claimed += bytes;
            claim.replica_bytes = bytes;
        }
        let bay = match in_bucket {
            Some(bay) => bay,
            None => self.find_room(claim, org, bytes, begun).await?,
        };

        let (job, began_at) =
            (Job::new(org, lot.suppliers.clone(), is_paced, meter), self.ledger.now().moment);
        let stage = self.fetcher.stage(&job, bay.stock.clone(), wanted.clone());
        let is_resumable = first.size >= RESUMABLE_BYTES;
        let note = async || self.note_partial(org, first, Some((bay.folder, job.written_bytes.get()))).await;
        let staged = if is_resumable {
            note().await?;
            let keep_noting = async {
                loop {
                    sleep(PARTIAL_NEWS).await;
                    let _ = note().await;
                }
            };
            tokio::select! { biased; staged = stage => staged, never = keep_noting => never }
        } else {
            stage.await
        };

        let (mut blobs, mut failed) = (Vec::new(), Vec::new());
        for ((parcel, content), leaves) in wanted.into_iter().zip(staged) {
            match leaves {
                Ok(leaves) => blobs.push((parcel, content, leaves)),
                // After a failed write, the room is worth more than the draft.
                Err(silence @ Error::Unreachable(_))
                    if is_resumable && self.store.bucket.is_none() && job.written_bytes.get() > 0 =>
                {
                    note().await?;
                    outcomes.insert(content, Err(silence));
                }
                Err(error) => {
                    outcomes.insert(content, Err(error));
                    failed.push(parcel);
                }
            }
        }
        if !failed.is_empty() {
            let stock = bay.stock.clone();
            self.tasks.blocking(move || failed.iter().for_each(|parcel| stock.abort(parcel))).await;
            if is_resumable {
                self.note_partial(org, first, None).await?;
            }
        }
        if !blobs.is_empty() {
            let (contents, (sender, landed)) =
                (blobs.iter().map(|&(_, content, _)| content).collect_vec(), oneshot::channel());
            let _ =
                self.landings.send((Staged { org, bay: bay.clone(), keep, began_at, blobs }, sender)).await;
            outcomes.extend(
                contents
                    .into_iter()
                    .zip(landed.await.map_err(|_| Error::Failed("the node is stopping".to_owned()))?),
            );
        }
        Ok(outcomes)
    }

    /// A blob that is cached and is now to be kept needs only a word.
    async fn not_here(&self, org: OrgId, contents: Vec<Content>, keep: Keep) -> Result<Missing> {
        let sort = self.ledger.read(move |state, _| {
            let (mut missing, mut cached) = (Missing::default(), Vec::new());
            for content in contents.into_iter().unique() {
                match state
                    .inventory
                    .stored(org, content)
                    .max_by_key(|held| (held.entry.health == Health::Good, held.entry.keep))
                {
                    Some(held)
                        if held.entry.fate.is_some()
                            || (held.entry.is_evicting && held.entry.health == Health::Good) =>
                    {
                        missing.marked.push(content)
                    }
                    Some(held) if held.entry.health == Health::Good => {
                        cached.extend((held.entry.keep < keep).then(|| held.local()))
                    }

                    damaged => missing.wanted.push((
                        Parcel::of_blob(
                            content,
                            damaged.map_or(Replaces::Anything, |_| Replaces::Damaged(None)),
                        ),
                        content,
                    )),
                }
            }
            (missing, cached)
        });
        let (missing, cached) = sort.await;
        if !cached.is_empty() {
            let _turn = self.store.turn.read().await;
            let promote = self.ledger.commit(move |draft| {
                let promoted = |entry: Entry| {
                    Some(Entry { keep: if entry.is_here() { keep } else { entry.keep }, ..entry })
                };
                cached.into_iter().for_each(|local| draft.inventory.amend(local, promoted));
                attest::restate(draft);
                Ok(())
            });
            promote.await?;
        }
        Ok(missing)
    }

    async fn note_partial(
        &self,
        org: OrgId,
        content: Content,
        written: Option<(FolderId, u64)>,
    ) -> Result<()> {
        let commit = self.ledger.commit(move |draft| {
            let partial =
                written.map(|(folder, bytes)| Partial { folder, bytes, touched_at: draft.now.moment });
            draft.inventory.set_partial((org, content), partial);
            attest::restate(draft);
            Ok(())
        });
        commit.await
    }

    /// Throws away the drafts that nobody has come back for.
    pub async fn drop_old_partials(&self) -> Result<()> {
        let old = self.ledger.read(|state, now| {
            let partials = state.inventory.underway().partials.iter();
            partials
                .filter(|(_, partial)| partial.touched_at + PARTIAL_KEPT < now.moment)
                .map(|(&blob, partial)| (blob, partial.folder))
                .collect_vec()
        });
        for ((org, content), folder) in
            old.await.into_iter().filter(|((org, content), _)| !self.is_taking(*org, content.hash))
        {
            let (_claim, store) = (self.claim(org, &[content]).await, self.store.clone());
            let parcel = Parcel::of_blob(content, Replaces::Nothing);
            self.tasks.blocking(move || store.bay(folder).map(|bay| bay.stock.abort(&parcel)).ok()).await;
            self.note_partial(org, content, None).await?;
        }
        Ok(())
    }

    /// Names the drafts, and then attests them. The caller shares the store's turn.
    pub async fn land(&self, lots: Vec<Staged>) -> Vec<Vec<Result<()>>> {
        let sizes = lots.iter().map(|lot| lot.blobs.len()).collect_vec();
        let name = move || {
            let mut named = BTreeMap::new();
            for lot in lots.iter().unique_by(|lot| lot.bay.folder) {
                let blobs =
                    lots.iter().filter(|other| other.bay.folder == lot.bay.folder).flat_map(|lot| &lot.blobs);
                let parcels = blobs.map(|(parcel, ..)| parcel.clone()).collect_vec();
                let stats = lot.bay.stock.commit(&parcels);
                parcels
                    .iter()
                    .zip(&stats)
                    .filter(|(_, stat)| stat.is_err())
                    .for_each(|(parcel, _)| lot.bay.stock.abort(parcel));
                named.insert(lot.bay.folder, stats.into_iter());
            }
            (lots, named)
        };
        let (lots, mut named) = self.tasks.blocking(name).await;
        let commit = self.ledger.commit(move |draft| {
            let mut land = |lot: &Staged| {
                let stats = named.get_mut(&lot.bay.folder).into_iter().flatten();
                lot.blobs
                    .iter()
                    .zip(stats)
                    .map(|(blob, stat)| stat.map(|stat| enter(draft, lot, blob, stat)).map_err(unwritten))
                    .collect()
            };
            let outcomes: Vec<Vec<_>> = lots.iter().map(&mut land).collect();
            // Named or thrown away, they leave nothing to resume.
            lots.iter()
                .flat_map(|lot| lot.blobs.iter().map(|blob| (lot.org, blob.1)))
                .for_each(|blob| draft.inventory.set_partial(blob, None));
            attest::restate(draft);
            Ok(outcomes)
        });
        commit
            .await
            .unwrap_or_else(|error| sizes.into_iter().map(|size| vec![Err(error.clone()); size]).collect())
    }
}
