//! Checks a round's chunks against their Merkle leaves, and has others replace those that fail.
//!
//! It is a step of its own so that rounds can pass it in order, in one pass with the blob's SHA-256.

use bytes::Bytes;
use itertools::Itertools;
use surety_proto::{
    digest::{Running, leaves_of_each},
    ids::{HolderId, MerkleHash},
};

use super::{Fetcher, Job, Store, fetch::blame, trust::Conduct};
use crate::{error::Result, evidence::Piece};

/// A chunk as it came.
#[derive(Clone)]
pub(super) struct Arrival {
    data: Bytes,
    /// None for this node's own, which was checked as it was read.
    from: Option<HolderId>,
}

impl Arrival {
    pub fn own(data: Bytes) -> Self {
        Self { data, from: None }
    }

    pub fn sent_by(peer: HolderId, data: Bytes) -> Self {
        Self { data, from: Some(peer) }
    }
}

/// The chunks of one call. Only [`Fetcher::vet`] gives their bytes out.
pub(super) struct Round {
    pub pieces: Vec<Piece>,
    /// Spreads rounds over the peers.
    pub turn: usize,
    pub got: Vec<Result<Arrival>>,
    /// Peers that have sent other bytes for it.
    pub shunned: Vec<HolderId>,
}

impl Round {
    /// The places of the pieces that have not come, and those pieces.
    pub fn missing(&self) -> (Vec<usize>, Vec<Piece>) {
        self.got.iter().positions(Result::is_err).map(|place| (place, self.pieces[place])).unzip()
    }

    pub fn is_whole(&self) -> bool {
        self.got.iter().all(Result::is_ok)
    }

    fn unchecked(&self) -> impl Iterator<Item = (usize, HolderId, &Bytes)> {
        self.got.iter().enumerate().filter_map(|(place, arrival)| {
            let Arrival { data, from } = arrival.as_ref().ok()?;
            Some((place, (*from)?, data))
        })
    }

    /// The leaf of each of [`Round::unchecked`]. All chunks are added to `whole`.
    fn leaves(&self, whole: Option<&mut Running>) -> Vec<MerkleHash> {
        let Some(whole) = whole else { return leaves_of_each(self.unchecked().map(|(.., data)| &data[..])) };
        let mut leaves = Vec::new();
        for Arrival { data, from } in self.got.iter().flatten() {
            match from {
                Some(_) => leaves.push(whole.add_with_leaf(data)),
                None => whole.add(data),
            }
        }
        leaves
    }

    /// Drops the chunks with other bytes than their leaves say, shuns their senders, and gives their number.
    fn reject_bad(&mut self, whole: Option<&mut Running>, store: &Store) -> u64 {
        let leaves = self.unchecked().zip(self.leaves(whole));
        let bad = leaves.filter(|&((place, ..), leaf)| leaf != self.pieces[place].leaf);
        let bad = bad.map(|((place, peer, data), _)| (place, peer, data.clone())).collect_vec();
        for &(place, peer, ref data) in &bad {
            let piece = &self.pieces[place];
            if !self.shunned.contains(&peer) {
                store.quarantine(peer, piece, data);
                self.shunned.push(peer);
            }
            self.got[place] = Err(blame(peer, format_args!("it sent other bytes for chunk {}", piece.chunk)));
        }
        bad.len() as u64
    }
}

impl Fetcher {
    /// An answer for each piece. `whole` is the blob's SHA-256 up to the round, and goes on to its end.
    pub(super) async fn vet(
        &self,
        job: &Job,
        mut round: Round,
        whole: Option<&mut Running>,
    ) -> Vec<Result<Bytes>> {
        // Each further pass shuns one more peer.
        while whole.is_some() || round.unchecked().next().is_some() {
            let (mut after, store, shunned) =
                (whole.as_deref().cloned(), self.store.clone(), round.shunned.len());
            let check = move || (round.reject_bad(after.as_mut(), &store), round, after);
            let (bad, checked, after) = self.tasks.blocking(check).await;
            round = checked;
            if bad == 0 {
                if let Some((whole, after)) = whole.zip(after) {
                    *whole = after;
                }
                break;
            }
            self.activity.bad_chunks.add(bad);
            for &peer in &round.shunned[shunned..] {
                self.trust.lock().note(peer, Conduct::SentBadBytes);
                job.liars.lock().insert(peer);
            }
            self.fill(job, &mut round).await;
        }
        round.got.into_iter().map_ok(|arrival| arrival.data).collect()
    }
}
