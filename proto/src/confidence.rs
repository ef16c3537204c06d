//! How far one copy can be trusted. It may trust too little, never too much (P1).

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    ids::{FailureId, HolderId},
    record::{CopyState, HolderKind},
    time::Moment,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Confidence {
    Unknown,
    Failed,
    Stale,
    Verified,
}

/// All that is known of one copy, dated on the judging node's time line.
#[derive(Debug, Clone, Copy)]
pub struct Evidence {
    pub kind: HolderKind,
    pub state: CopyState,
    /// The holder says that a file which should have these bytes is damaged.
    pub damaged: bool,
    /// The latest full read that found the bytes right.
    pub scrubbed_at: Option<Moment>,
    /// The latest passed challenge.
    pub sampled_at: Option<Moment>,
    /// A challenge failed, and nothing has cleared it.
    pub has_open_failure: bool,
}

impl Evidence {
    /// The date from which the window runs. A disk must be read in full within two
    /// windows, so a sample can move its date at most one window past the scrub.
    #[inline]
    pub fn counts_from(&self, window: Duration) -> Option<Moment> {
        if !self.state.can_count() {
            return None;
        }
        let newest = self.scrubbed_at.max(self.sampled_at);
        match self.kind {
            HolderKind::Bucket => newest,
            HolderKind::Node | HolderKind::Device => newest.min(self.scrubbed_at.map(|at| at + window)),
        }
    }

    #[inline]
    pub fn confidence(&self, now: Moment, window: Duration) -> Confidence {
        if self.damaged && self.state == CopyState::Withdrawn {
            return Confidence::Failed;
        }
        match self.counts_from(window) {
            None => Confidence::Unknown,
            Some(_) if self.has_open_failure => Confidence::Failed,
            Some(from) if now < from + window => Confidence::Verified,
            Some(_) => Confidence::Stale,
        }
    }

    /// Whether the copy was read in full within the window.
    #[inline]
    pub fn is_freshly_scrubbed(&self, now: Moment, window: Duration) -> bool {
        self.scrubbed_at.is_some_and(|at| now < at + window)
    }
}

/// The failed challenges of one copy, and what has cleared them.
///
/// A failure is cleared only by a record that names it, which its author can only
/// have written afterwards. No two clocks are compared, and the records may arrive
/// in any order.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Failures {
    failed: BTreeMap<FailureId, Failure>,
    /// With the chunk that passed, or none for a full scrub.
    cleared: BTreeSet<(FailureId, Option<u64>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Failure {
    pub id: FailureId,
    pub chunk: u64,
    pub verifier: HolderId,
}

impl Failures {
    pub fn fail(&mut self, failure: Failure) {
        self.failed.insert(failure.id, failure);
    }

    pub fn clear_by_scrub(&mut self, id: FailureId) {
        self.cleared.insert((id, None));
    }

    pub fn clear_by_pass(&mut self, id: FailureId, chunk: u64) {
        self.cleared.insert((id, Some(chunk)));
    }

    pub fn open(&self) -> impl Iterator<Item = &Failure> {
        self.failed.values().filter(|failure| {
            [None, Some(failure.chunk)].iter().all(|&by| !self.cleared.contains(&(failure.id, by)))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    const WINDOW: Duration = Duration::from_millis(30);

    fn evidence() -> impl Strategy<Value = Evidence> {
        use {CopyState::*, HolderKind::*};
        let time = || option::of((0..100i64).prop_map(Moment));
        let kind = prop::sample::select(vec![Node, Device, Bucket]);
        let state = prop::sample::select(vec![Full, Full, Cached, Partial, Evicting, Withdrawn]);
        (kind, state, any::<bool>(), time(), time(), prop::bool::weighted(0.2)).prop_map(
            |(kind, state, damaged, scrubbed_at, sampled_at, has_open_failure)| Evidence {
                kind,
                state,
                damaged,
                scrubbed_at,
                sampled_at,
                has_open_failure,
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn a_copy_is_verified_exactly_when_the_rule_says_so(evidence in evidence(), now in 100..170i64) {
            let within = |time: Option<Moment>, span| time.is_some_and(|time| now - time.0 < span);
            let expected = matches!(evidence.state, CopyState::Full | CopyState::Cached)
                && !evidence.has_open_failure
                && (within(evidence.scrubbed_at, 30) || within(evidence.sampled_at, 30))
                && (evidence.kind == HolderKind::Bucket || within(evidence.scrubbed_at, 60));
            prop_assert_eq!(evidence.confidence(Moment(now), WINDOW) == Confidence::Verified, expected);
        }

        #[test]
        fn time_alone_never_raises_confidence(evidence in evidence(), now in 0..200i64, later in 0..99i64) {
            let at = |time| evidence.confidence(Moment(time), WINDOW);
            prop_assert!(at(now + later) <= at(now));
        }

        #[test]
        fn a_failure_stays_until_a_scrub_or_its_own_chunk_clears_it(
            events in vec((0..3u8, 0..3u64, 0..2u64), 0..10),
        ) {
            let chunk_of = |id| id % 2;
            let mut failures = Failures::default();
            for &(event, id, chunk) in &events {
                let failure = Failure { id: FailureId(id), chunk: chunk_of(id), verifier: HolderId([0; 32]) };
                match event {
                    0 => failures.fail(failure),
                    1 => failures.clear_by_scrub(failure.id),
                    _ => failures.clear_by_pass(failure.id, chunk),
                }
            }
            for id in 0..3 {
                let happened = |kind| events.iter().any(|&(event, of, _)| (event, of) == (kind, id));
                let expected = happened(0) && !happened(1) && !events.contains(&(2, id, chunk_of(id)));
                prop_assert_eq!(failures.open().any(|failure| failure.id.0 == id), expected);
            }
        }
    }
}
