//! Answers a challenge with bytes that are read now, and checked before they leave (P4).

use std::sync::Arc;

use itertools::Itertools;
use surety_proto::{
    ids::{BlobHash, MerkleHash, ObjectId, OrgId},
    merkle,
};

use super::{
    Errand,
    attest::representative,
    index::Indexer,
    pool::{Desk, Readers},
    reader::{Reader, Subject, Unread},
    scrub::Scrubber,
};
use crate::{
    env::{Tasks, disk::ReadFrom},
    error::{Error, Result},
    inventory::{Entry, Health, Held, Local},
    ledger::{Caller, Ledger, State},
    storage::Place,
    views::{BlobIdx, OrgView},
};

/// Of many files with one blob, this many are tried.
pub(super) const CANDIDATES: usize = 3;
/// Scrubs that bad answers have started, and that may run at once.
const FOLLOW_UPS: usize = 4;

pub struct Proof {
    pub data: Vec<u8>,
    pub path: Vec<MerkleHash>,
    pub size: u64,
    pub object: ObjectId,
}

pub struct Prover {
    pub(super) ledger: Arc<Ledger>,
    pub(super) readers: Readers,
    pub(super) indexer: Arc<Indexer>,
    scrubber: Arc<Scrubber>,
    tasks: Tasks,
    follow_ups: Arc<tokio::sync::Semaphore>,
}

fn unclaimed() -> Error {
    Error::NotFound("this holder claims no copy of that blob".to_owned())
}

/// This node's files with a blob, if the caller may have its bytes (P6).
pub fn readable(
    state: &State,
    caller: Caller,
    org: OrgId,
    hash: BlobHash,
) -> Result<(&OrgView, BlobIdx, Vec<Held<'_>>)> {
    let view = caller.org(state, org).ok_or_else(unclaimed)?;
    let files = state.inventory.with_blob(org, hash).collect_vec();
    // A mirror's file that no root names is none of the org's business.
    let blob =
        files.first().and_then(|held| view.blobs.find_named(held.entry.content()?)).ok_or_else(unclaimed)?;
    // A writer can name any hash in its own root, so that alone gives it no right to the bytes.
    let is_in_callers_root = |folder| {
        state
            .inventory
            .folder(folder)
            .and_then(|(setup, _)| setup.root)
            .is_some_and(|root| caller.has_root(view, root))
    };
    let has_every_root = view.blobs.named_in(blob).all(|(root, _)| caller.has_root(view, view.root(root).id));
    let was_given = || {
        let mut own =
            view.blobs.files_with(blob).filter(|file| caller.has_root(view, view.root(file.root).id));
        own.any(|file| {
            view.shown_as(file).is_some_and(|(_, version)| view.has_every_root_of(version.stamp.author, blob))
        })
    };
    if !has_every_root && !files.iter().any(|held| is_in_callers_root(held.folder)) && !was_given() {
        return Err(unclaimed());
    }
    Ok((view, blob, files))
}

/// A file that may have a blob, with all that it takes to read it.
pub(super) type Candidate = (Local, Entry, Arc<Place>);

pub(super) fn placed<'a>(state: &State, files: impl Iterator<Item = Held<'a>>) -> Vec<Candidate> {
    let place = |held: Held<'_>| {
        Some((held.local(), held.entry.clone(), state.inventory.place(held.folder)?.clone()))
    };
    files.filter_map(place).collect()
}

/// The files that could answer, the attested one first.
fn candidates(state: &State, caller: Caller, org: OrgId, hash: BlobHash) -> Result<Vec<Candidate>> {
    let (view, blob, mut files) = readable(state, caller, org, hash)?;
    files.retain(|held| !held.entry.is_evicting);

    let Some(attested) = representative(&files, view.window_of(blob)) else {
        let is_damaged = files.iter().any(|held| held.entry.health == Health::Damaged);
        return Err(if is_damaged {
            Error::Lost("the holder knows its copy to be damaged".to_owned())
        } else {
            unclaimed()
        });
    };
    let good = files.into_iter().filter(|held| held.entry.health == Health::Good);
    Ok(placed(state, good.k_smallest_by_key(CANDIDATES, |held| held.entry.object != attested.object)))
}

impl Prover {
    pub fn new(
        tasks: Tasks,
        ledger: Arc<Ledger>,
        readers: Readers,
        indexer: Arc<Indexer>,
        scrubber: Arc<Scrubber>,
    ) -> Arc<Self> {
        let follow_ups = Arc::new(tokio::sync::Semaphore::new(FOLLOW_UPS));
        Arc::new(Self { ledger, readers, indexer, scrubber, tasks, follow_ups })
    }

    /// Only [`Error::Lost`] is a failed challenge. Any other error is no evidence.
    pub async fn prove(
        self: &Arc<Self>,
        caller: Caller,
        org: OrgId,
        hash: BlobHash,
        chunk: u64,
        errand: Errand,
    ) -> Result<Proof> {
        let mut first_error = None;
        for (local, entry, place) in
            self.ledger.read(move |state, _| candidates(state, caller, org, hash)).await?
        {
            let (this, file) = (self.clone(), (local.clone(), entry.signs.size));
            let read = move |desk: &Desk| this.read(desk.reader(place, errand), &local, &entry, chunk);
            let (error, needs_scrub) = match self.readers.one(Arc::default(), read).await {
                Ok(proof) => return Ok(proof),
                Err(failure) => failure,
            };
            // A verifier's failure will start a scrub too, but an API client leaves none.
            if needs_scrub {
                self.scrub_soon(file);
            }
            first_error.get_or_insert(error);
        }
        Err(first_error.unwrap_or_else(|| Error::NotFound("the copy was just withdrawn".to_owned())))
    }

    pub(super) fn scrub_soon(&self, file: (Local, u64)) {
        if let Ok(turn) = self.follow_ups.clone().try_acquire_owned() {
            let scrubber = self.scrubber.clone();
            self.tasks.spawn(async move {
                _ = (scrubber.scrub(vec![file], Errand::Rescue, Arc::default()).await, turn)
            });
        }
    }

    /// An error comes with whether a scrub of the file would help.
    fn read(
        &self,
        mut reader: Reader,
        local: &Local,
        entry: &Entry,
        chunk: u64,
    ) -> Result<Proof, (Error, bool)> {
        let size = entry.signs.size;
        let count = merkle::chunk_count(size);
        if chunk >= count {
            return Err((
                Error::Invalid(format!("the blob has chunks 0 to {}, and no chunk {chunk}", count - 1)),
                false,
            ));
        }
        let leaves = entry
            .content()
            .and_then(|content| self.ledger.leaves(content).or_else(|| reader.stored_leaves(content)));
        let leaves =
            leaves.ok_or((Error::Unreachable("the blob's leaves are being rebuilt".to_owned()), true))?;
        let file = Subject { path: &local.path, signs: entry.signs, is_exact: false };
        let unread = match reader.chunk(&file, ReadFrom::Medium, chunk, leaves[chunk as usize]) {
            Ok(Some(data)) => {
                return Ok(Proof {
                    data,
                    path: merkle::path(&leaves, chunk as usize),
                    size,
                    object: entry.object,
                });
            }
            Ok(None) => {
                return Err((Error::Lost(format!("chunk {chunk} of the copy has other bytes")), true));
            }
            Err(unread) => unread,
        };
        self.indexer.look_at(local);
        Err(match unread {
            Unread::Missing => (Error::Lost("the copy is missing".to_owned()), false),
            Unread::Failed(_) => (Error::Lost(unread.reason()), true),
            Unread::Changed => (Error::Unreachable("the file was just edited".to_owned()), false),
            Unread::Unavailable(why) => (Error::Unreachable(why), false),
        })
    }
}
