//! Hands out chunks for fetches. Each is checked before it leaves (P4), so the good
//! chunks of a damaged copy can be had too.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures::future::join_all;
use itertools::Itertools;
use surety_proto::{
    ids::{BlobHash, MerkleHash, OrgId},
    limits, merkle,
};

use super::{
    Errand, Prover,
    pool::{Desk, groups},
    prove::{CANDIDATES, Candidate, placed, readable},
    reader::{Finding, Reader, Subject, Unread},
};
use crate::{
    env::disk::ReadFrom,
    error::{Error, Result},
    inventory::{FolderId, Health},
    ledger::{Caller, State},
};

/// One chunk of a blob, and the leaf that it must have.
#[derive(Debug, Clone, Copy)]
pub struct Piece {
    pub hash: BlobHash,
    pub chunk: u64,
    pub leaf: MerkleHash,
}

/// A bucket's answers take long, so this many are asked for at once.
const BUCKET_READS: usize = 8;

/// A piece, and the files that may have it.
type Search = (Piece, Result<Vec<Candidate>>);

fn files_with(state: &State, caller: Caller, org: OrgId, hash: BlobHash) -> Result<Vec<Candidate>> {
    let files = readable(state, caller, org, hash)?.2.into_iter();
    Ok(placed(state, files.k_smallest_by_key(CANDIDATES, |held| !held.entry.is_sound())))
}

fn search(state: &State, caller: Caller, org: OrgId, pieces: Vec<Piece>) -> Vec<Search> {
    let mut bytes = 0;
    let mut find = |piece: &Piece| {
        if bytes >= limits::PIECES_BYTES {
            return Err(Error::Invalid("one call moves at most 8 MiB".to_owned()));
        }
        let files = files_with(state, caller, org, piece.hash)?;
        bytes += files.first().map_or(0, |(_, entry, _)| merkle::chunk_bytes(entry.signs.size, piece.chunk));
        Ok(files)
    };
    pieces.into_iter().map(|piece| (piece, find(&piece))).collect()
}

/// Puts neighbouring chunks of one blob together, since they take one read and are hashed in pairs.
fn runs_in(searches: Vec<Search>) -> Vec<Vec<Search>> {
    let follows = |(before, _): &Search, (piece, files): &Search| {
        files.is_ok() && piece.hash == before.hash && piece.chunk.checked_sub(1) == Some(before.chunk)
    };
    let lengths = searches.chunk_by(follows).map(<[_]>::len).collect_vec();
    let mut searches = searches.into_iter();
    lengths.into_iter().map(|length| searches.by_ref().take(length).collect()).collect()
}

/// One thread's share of a call.
struct Supply<'a> {
    prover: &'a Prover,
    desk: &'a Desk,
    readers: BTreeMap<FolderId, Reader>,
}

impl Supply<'_> {
    fn open<'a>(&mut self, (local, entry, place): &'a Candidate) -> (&mut Reader, Subject<'a>) {
        let reader = self
            .readers
            .entry(local.folder)
            .or_insert_with(|| self.desk.reader(place.clone(), Errand::Rescue));
        (reader, Subject { path: &local.path, signs: entry.signs, is_exact: false })
    }

    /// If the best file does not have all of it, each piece is looked for alone.
    fn run(&mut self, run: Vec<Search>) -> Vec<Result<Bytes>> {
        let buffers = &self.prover.readers.buffers;
        if let [(first, Ok(files)), _, ..] = &run[..]
            && let Some(best) = files.first()
            && let (reader, file) = self.open(best)
            && let Some(data) = reader.run_of_chunks(
                &file,
                first.chunk,
                &run.iter().map(|(piece, _)| piece.leaf).collect_vec(),
                buffers,
            )
        {
            return data.chunks(merkle::CHUNK_BYTES).map(|chunk| Ok(data.slice_ref(chunk))).collect();
        }
        run.into_iter().map(|search| self.piece(search)).collect()
    }

    fn piece(&mut self, (piece, files): Search) -> Result<Bytes> {
        let mut why = format!("it has no chunk {}", piece.chunk);
        for candidate @ (local, entry, _) in &files? {
            let size = entry.content().map_or(0, |content| content.size);
            if piece.chunk >= merkle::chunk_count(size) {
                continue;
            }
            let (reader, file) = self.open(candidate);
            let unread = match reader.chunk(&file, ReadFrom::Cache, piece.chunk, piece.leaf) {
                Ok(Some(data)) => return Ok(data.into()),
                Ok(None) => Unread::Failed(format!("chunk {} has other bytes", piece.chunk)),
                Err(unread) => unread,
            };
            why = unread.reason();
            match unread {
                _ if entry.health != Health::Good => {}
                Unread::Failed(_) => self.prover.scrub_soon((local.clone(), size)),
                Unread::Missing | Unread::Changed => self.prover.indexer.look_at(local),
                Unread::Unavailable(_) => {}
            }
        }
        Err(Error::Lost(why))
    }
}

impl Prover {
    /// An answer for each piece.
    pub async fn supply(
        self: &Arc<Self>,
        caller: Caller,
        org: OrgId,
        pieces: Vec<Piece>,
    ) -> Vec<Result<Bytes>> {
        let searches = self.ledger.read(move |state, _| search(state, caller, org, pieces)).await;
        let runs = runs_in(searches);
        let each = runs.len().div_ceil(if self.readers.budget.is_some() { BUCKET_READS } else { 1 });
        let reads = groups(runs, |_| 0, each, 1).map(|group| {
            let this = self.clone();
            self.readers.one(Arc::default(), move |desk| {
                let mut supply = Supply { prover: &this, desk, readers: BTreeMap::new() };
                group.into_iter().flat_map(|run| supply.run(run)).collect_vec()
            })
        });
        join_all(reads.collect_vec()).await.into_iter().flatten().collect()
    }

    /// All of a blob's leaves. If they are lost, only this node's own fetch waits for a read of the blob.
    pub async fn supply_leaves(
        self: &Arc<Self>,
        caller: Caller,
        org: OrgId,
        hash: BlobHash,
    ) -> Result<Vec<MerkleHash>> {
        let this = self.clone();
        let find = move |desk: &Desk| {
            let rebuilding = || Error::Unreachable("the blob's leaves are being rebuilt".to_owned());
            let files = this.ledger.read_blocking(|state, _| files_with(state, caller, org, hash))?;
            let (local, entry, place) = files.into_iter().next().ok_or_else(rebuilding)?;
            let (content, mut reader) =
                (*entry.content().ok_or_else(rebuilding)?, desk.reader(place, Errand::Rescue));
            if let Some(leaves) = this.ledger.leaves(&content).or_else(|| reader.stored_leaves(&content)) {
                return Ok(leaves);
            } else if caller != Caller::Operator {
                this.scrub_soon((local, content.size));
                return Err(rebuilding());
            }
            let file = Subject { path: &local.path, signs: entry.signs, is_exact: false };
            match reader.examine(&file, ReadFrom::Cache, Some(&content), false) {
                Finding::Sound { digest, .. } => Ok(digest.leaves),
                Finding::Unread(unread) => Err(Error::Unreachable(unread.reason())),
                _ => Err(Error::Lost("its only copy is damaged".to_owned())),
            }
        };
        self.readers.one(Arc::default(), find).await
    }
}
