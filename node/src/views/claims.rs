//! What each holder has claimed and proved of each blob.
//!
//! Every statement keeps the number of its batch. Of one holder's statements the highest
//! number wins, and a checkpoint voids those below its base, so neither depends on the
//! order in which the pieces of a ledger arrive.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use surety_proto::{
    checkpoint::Checkpoint,
    confidence::{Evidence, Failure},
    ids::ObjectId,
    record::{CopyState, HolderKind},
    time::Moment,
};

use super::{
    BlobIdx, HolderIdx,
    by_holder::{ByHolder, Linked, Row},
    doubts::Doubt,
};
use crate::tables::{Page, Part, Shelf};

/// One holder's latest attestation of a blob.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Claim {
    pub holder: HolderIdx,
    /// A signed number: 44 bits of the scrub's date, or zero, then 3 of the state, and 1 for damage.
    condition: [u8; 6],
    #[serde(with = "Wide")]
    pub object: ObjectId,
    /// The number of the batch with the attestation; zero if there is none.
    pub number: u32,
    next: Row,
}

/// A random number is shorter and quicker to read at its full width.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ObjectId")]
struct Wide(#[serde(with = "postcard::fixint::le")] u64);

/// 278 years to each side of 1970. A later date is taken for older than it is.
const LAST_DATE: i64 = (1 << 43) - 1;

/// The latest passed challenge of a copy.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    holder: HolderIdx,
    pub at: Moment,
    pub by: HolderIdx,
    pub chunk: u32,
    /// The number of its batch in the verifier's ledger; zero once that was retired.
    pub number: u32,
    next: Row,
}

macro_rules! linked {
    ($row:ident, $firsts:ident, $rows:ident, $($field:ident: $blank:expr),*) => {
        impl Linked for $row {
            const PARTS: [Part; 2] = [Part::$firsts, Part::$rows];

            fn blank(holder: HolderIdx, next: Row) -> Self {
                Self { holder, next, number: 0, $($field: $blank),* }
            }

            fn holder(&self) -> HolderIdx {
                self.holder
            }

            fn next(&self) -> Row {
                self.next
            }

            fn next_mut(&mut self) -> &mut Row {
                &mut self.next
            }
        }
    };
}

linked!(Claim, FirstClaims, Claims, condition: [0; 6], object: ObjectId(0));
linked!(Sample, FirstSamples, Samples, at: Moment(0), by: HolderIdx(0), chunk: 0);

impl Claim {
    fn condition(&self) -> i64 {
        let [a, b, c, d, e, f] = self.condition;
        i64::from_le_bytes([0, 0, a, b, c, d, e, f]) >> 16
    }

    pub fn state(&self) -> CopyState {
        match self.condition() >> 1 & 0b111 {
            1 => CopyState::Full,
            2 => CopyState::Cached,
            3 => CopyState::Partial,
            4 => CopyState::Evicting,
            _ => CopyState::Withdrawn,
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.condition() & 1 == 1
    }

    pub fn scrubbed_at(&self) -> Option<Moment> {
        Some(Moment(self.condition() >> 4)).filter(|date| date.0 != 0)
    }

    /// Whether the holder has, or should have, the blob.
    pub fn stands(&self) -> bool {
        self.state() != CopyState::Withdrawn || self.is_damaged()
    }

    pub(super) fn set_condition(&mut self, state: CopyState, is_damaged: bool, scrubbed_at: Option<Moment>) {
        let state = match state {
            CopyState::Withdrawn => 0,
            CopyState::Full => 1,
            CopyState::Cached => 2,
            CopyState::Partial => 3,
            CopyState::Evicting => 4,
        };
        let date = scrubbed_at.map_or(0, |date| date.0.clamp(-LAST_DATE, LAST_DATE));
        let [condition @ .., _, _] = (date << 4 | state << 1 | i64::from(is_damaged)).to_le_bytes();
        self.condition = condition;
    }

    pub(super) fn withdraw(&mut self, number: u32) {
        self.set_condition(CopyState::Withdrawn, false, None);
        self.number = number;
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Claims {
    rows: ByHolder<Claim>,
    samples: ByHolder<Sample>,
    /// Few copies ever fail, so these are kept apart.
    doubts: BTreeMap<(HolderIdx, BlobIdx), Doubt>,
}

impl Claims {
    /// A blob's claims, withdrawn ones included, in the order of their holders.
    pub fn on(&self, blob: BlobIdx) -> impl Iterator<Item = &Claim> + Clone {
        self.rows.on(blob)
    }

    pub fn standing(&self, blob: BlobIdx) -> impl Iterator<Item = &Claim> + Clone {
        self.on(blob).filter(|claim| claim.stands())
    }

    pub fn get(&self, blob: BlobIdx, holder: HolderIdx) -> Option<&Claim> {
        self.rows.get(blob, holder)
    }

    pub fn sample(&self, blob: BlobIdx, holder: HolderIdx) -> Option<&Sample> {
        self.samples.get(blob, holder).filter(|sample| sample.number > 0)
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
            !doubt.open.is_empty() && self.get(blob, holder).is_some_and(|claim| claim.state().can_count())
        })
    }

    #[inline]
    pub fn evidence(&self, blob: BlobIdx, claim: &Claim, kind: HolderKind) -> Evidence {
        Evidence {
            kind,
            state: claim.state(),
            damaged: claim.is_damaged(),
            scrubbed_at: claim.scrubbed_at(),
            sampled_at: self
                .sample(blob, claim.holder)
                .filter(|sample| sample.by != claim.holder || kind == HolderKind::Bucket)
                .map(|sample| sample.at),
            has_open_failure: !self.open_failures(claim.holder, blob).is_empty(),
        }
    }

    /// The batch number of each of a holder's statements that still matters.
    pub fn upheld_by(&self, holder: HolderIdx) -> impl Iterator<Item = u32> {
        let claims = self.rows.iter().filter(move |claim| claim.holder == holder && claim.stands());
        let samples = self.samples.iter().filter(move |sample| sample.by == holder && sample.number > 0);
        let words =
            self.doubts.values().flat_map(move |doubt| doubt.upheld_by(holder)).map(|(_, number)| number);
        claims.map(|claim| claim.number).chain(samples.map(|sample| sample.number)).chain(words)
    }

    pub(super) fn edit(&mut self, blob: BlobIdx, holder: HolderIdx) -> &mut Claim {
        self.rows.edit(blob, holder)
    }

    pub(super) fn edit_sample(&mut self, blob: BlobIdx, holder: HolderIdx) -> &mut Sample {
        self.edit(blob, holder);
        self.samples.edit(blob, holder)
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
        self.rows.edit_each(
            |claim| is_retired(claim.holder, claim.number),
            |blob, claim| {
                claim.withdraw(0);
                changed(blob);
            },
        );
        self.samples.edit_each(
            |sample| is_retired(sample.by, sample.number),
            |blob, sample| {
                sample.number = 0;
                changed(blob);
            },
        );
        self.doubts.retain(|&(_, blob), doubt| {
            changed(blob);
            doubt.retire(holder, checkpoint)
        });
    }

    pub(super) fn take_changed(&self, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.rows.take_changed(into)?;
        self.samples.take_changed(into)
    }

    pub(super) fn load(&mut self, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.rows.load(shelf)?;
        self.samples.load(shelf)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_claim_gives_back_what_was_said_and_never_a_later_date(
            state in select(&[CopyState::Full, CopyState::Cached, CopyState::Partial, CopyState::Evicting, CopyState::Withdrawn]),
            is_damaged: bool,
            date in prop::option::of(prop_oneof![-LAST_DATE..0, 1..=LAST_DATE, LAST_DATE..]),
        ) {
            let mut claim = Claim::default();
            prop_assert!(!claim.stands());
            claim.set_condition(state, is_damaged, date.map(Moment));
            let kept = date.map(|date| Moment(date.min(LAST_DATE)));
            prop_assert_eq!((claim.state(), claim.is_damaged(), claim.scrubbed_at()), (state, is_damaged, kept));
        }
    }
}
