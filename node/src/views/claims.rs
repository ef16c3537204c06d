//! What each holder has claimed and proved of each blob.
//!
//! Every statement keeps the number of its batch. Of one holder's statements the highest
//! number wins, and a checkpoint voids those below its base, so neither depends on the
//! order in which the pieces of a ledger arrive.

use std::{collections::BTreeMap, num::NonZero};

use serde::{Deserialize, Serialize};
use surety_proto::{
    checkpoint::Checkpoint,
    confidence::{Evidence, Failure},
    ids::ObjectId,
    record::{CopyState, HolderKind},
    time::Moment,
};

use super::{BlobIdx, HolderIdx, doubts::Doubt};
use crate::tables::{Column, Page, Part, Shelf};

/// A row of a column, counted from one so that none takes no room.
type Row = Option<NonZero<u32>>;

/// One holder's latest attestation of a blob.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Claim {
    pub holder: HolderIdx,
    pub state: CopyState,
    pub damaged: bool,
    pub object: ObjectId,
    /// The number of the batch with the attestation; zero if there is none.
    pub number: u32,
    scrubbed_at: Option<NonZero<i64>>,
    sample: Row,
    /// The next holder's claim on the same blob.
    next: Row,
}

/// The latest passed challenge of a copy.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub at: Moment,
    pub by: HolderIdx,
    pub chunk: u32,
    /// The number of its batch in the verifier's ledger; zero once that was retired.
    pub number: u32,
}

impl Claim {
    /// Whether the holder has, or should have, the blob.
    pub fn stands(&self) -> bool {
        self.state != CopyState::Withdrawn || self.damaged
    }

    pub fn scrubbed_at(&self) -> Option<Moment> {
        self.scrubbed_at.map(|millis| Moment(millis.get()))
    }

    pub(super) fn set_scrubbed_at(&mut self, date: Option<Moment>) {
        self.scrubbed_at = date.and_then(|date| NonZero::new(date.0));
    }

    pub(super) fn withdraw(&mut self, number: u32) {
        (self.state, self.damaged, self.scrubbed_at, self.number) =
            (CopyState::Withdrawn, false, None, number);
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Claims {
    /// For each blob, the claim of its holder with the lowest index.
    firsts: Column<Row>,
    rows: Column<Claim>,
    samples: Column<Sample>,
    /// Few copies ever fail, so these are kept apart.
    doubts: BTreeMap<(HolderIdx, BlobIdx), Doubt>,
}

impl Claims {
    fn rows_of(&self, blob: BlobIdx) -> impl Iterator<Item = (u32, &Claim)> + Clone {
        let row = |row: Row| row.map(|row| (row.get() - 1, &self.rows[row.get() - 1]));
        let first = if blob.0 < self.firsts.len() { self.firsts[blob.0] } else { None };
        std::iter::successors(row(first), move |(_, claim)| row(claim.next))
    }

    /// A blob's claims, withdrawn ones included, in the order of their holders.
    pub fn on(&self, blob: BlobIdx) -> impl Iterator<Item = &Claim> + Clone {
        self.rows_of(blob).map(|(_, claim)| claim)
    }

    pub fn standing(&self, blob: BlobIdx) -> impl Iterator<Item = &Claim> + Clone {
        self.on(blob).filter(|claim| claim.stands())
    }

    pub fn get(&self, blob: BlobIdx, holder: HolderIdx) -> Option<&Claim> {
        self.on(blob).find(|claim| claim.holder == holder)
    }

    pub fn sample(&self, claim: &Claim) -> Option<&Sample> {
        claim.sample.map(|row| &self.samples[row.get() - 1]).filter(|sample| sample.number > 0)
    }

    pub fn doubt(&self, holder: HolderIdx, blob: BlobIdx) -> Option<&Doubt> {
        self.doubts.get(&(holder, blob))
    }

    pub fn open_failures(&self, holder: HolderIdx, blob: BlobIdx) -> &[Failure] {
        self.doubt(holder, blob).map_or(&[], |doubt| &doubt.open)
    }

    /// The copies that a holder still claims although a challenge of them failed.
    pub fn doubted(&self, holder: HolderIdx) -> impl Iterator<Item = (BlobIdx, &Doubt)> {
        let doubts = self.doubts.range((holder, BlobIdx(0))..=(holder, BlobIdx(u32::MAX)));
        doubts.map(|(&(_, blob), doubt)| (blob, doubt)).filter(move |&(blob, doubt)| {
            !doubt.open.is_empty() && self.get(blob, holder).is_some_and(|claim| claim.state.can_count())
        })
    }

    pub fn evidence(&self, blob: BlobIdx, claim: &Claim, kind: HolderKind) -> Evidence {
        Evidence {
            kind,
            state: claim.state,
            damaged: claim.damaged,
            scrubbed_at: claim.scrubbed_at(),
            sampled_at: self
                .sample(claim)
                .filter(|sample| sample.by != claim.holder || kind == HolderKind::Bucket)
                .map(|sample| sample.at),
            has_open_failure: !self.open_failures(claim.holder, blob).is_empty(),
        }
    }

    /// The batch number of each of a holder's statements that still matters.
    pub fn upheld_by(&self, holder: HolderIdx) -> impl Iterator<Item = u32> {
        let claims = self.rows.iter().filter(move |(_, claim)| claim.holder == holder && claim.stands());
        let samples = self.samples.iter().filter(move |(_, sample)| sample.by == holder && sample.number > 0);
        let words =
            self.doubts.values().flat_map(move |doubt| doubt.upheld_by(holder)).map(|(_, number)| number);
        claims.map(|(_, claim)| claim.number).chain(samples.map(|(_, sample)| sample.number)).chain(words)
    }

    pub(super) fn edit(&mut self, blob: BlobIdx, holder: HolderIdx) -> &mut Claim {
        while self.firsts.len() <= blob.0 {
            self.firsts.push(None);
        }
        let before = self.rows_of(blob).take_while(|(_, claim)| claim.holder <= holder).last();
        let row = match before.map(|(row, claim)| (row, claim.holder)) {
            Some((row, found)) if found == holder => row,
            before => {
                let new = NonZero::new(self.rows.len() + 1);
                let link = match before {
                    Some((row, _)) => &mut self.rows[row].next,
                    None => &mut self.firsts[blob.0],
                };
                let next = std::mem::replace(link, new);
                self.rows.push(Claim { holder, next, ..Default::default() })
            }
        };
        &mut self.rows[row]
    }

    pub(super) fn set_sample(&mut self, blob: BlobIdx, holder: HolderIdx, sample: Sample) {
        match self.edit(blob, holder).sample {
            Some(row) => self.samples[row.get() - 1] = sample,
            None => self.edit(blob, holder).sample = NonZero::new(self.samples.push(sample) + 1),
        }
    }

    pub(super) fn doubt_mut(&mut self, holder: HolderIdx, blob: BlobIdx) -> &mut Doubt {
        self.edit(blob, holder);
        self.doubts.entry((holder, blob)).or_default()
    }

    /// Voids what a holder said before a checkpoint, and tells of each blob that this may change.
    pub(super) fn retire(
        &mut self,
        holder: HolderIdx,
        checkpoint: &Checkpoint,
        mut changed: impl FnMut(BlobIdx),
    ) {
        let is_retired = |by, number| by == holder && (1..checkpoint.base).contains(&number);
        for blob in (0..self.firsts.len()).map(BlobIdx) {
            let mut next = self.firsts[blob.0];
            while let Some(row) = next.map(|row| row.get() - 1) {
                let claim = self.rows[row];
                if is_retired(claim.holder, claim.number) {
                    self.rows[row].withdraw(0);
                    changed(blob);
                }
                if let Some(row) = claim.sample.map(|row| row.get() - 1)
                    && is_retired(self.samples[row].by, self.samples[row].number)
                {
                    self.samples[row].number = 0;
                    changed(blob);
                }
                next = claim.next;
            }
        }
        self.doubts.retain(|&(_, blob), doubt| {
            changed(blob);
            doubt.retire(holder, checkpoint)
        });
    }

    pub(super) fn take_changed(&self, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.firsts.take_changed(Part::FirstClaims, into)?;
        self.rows.take_changed(Part::Claims, into)?;
        self.samples.take_changed(Part::Samples, into)
    }

    pub(super) fn load(&mut self, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.firsts.load(Part::FirstClaims, shelf)?;
        self.rows.load(Part::Claims, shelf)?;
        self.samples.load(Part::Samples, shelf)
    }
}
