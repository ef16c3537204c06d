//! Keeps this node's ledger feeds as short as what they say, and mends their forks.
//!
//! Both are one act: restate what is still true in the batches below some base, and sign a
//! checkpoint that retires them. After a round of scrubs the old batches hold nothing that
//! is still true, so the checkpoint alone is enough.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use itertools::Itertools;
use surety_proto::{
    checkpoint::Checkpoint,
    ids::OrgId,
    record::{Check, FeedId, Outcome, Record, Topic},
};
use tokio::time::{Instant, sleep, timeout};

use super::attest::{for_each_blob, restate_blob};
use crate::{
    activity::Activity,
    backoff::Backoff,
    env::Tasks,
    error::Result,
    feeds::Chain,
    ledger::{Draft, Ledger, State},
    views::{BlobIdx, OrgView, Word},
};

/// A batch's signature, header and outline take about as much room as this many records.
const BATCH_WEIGHT: u64 = 4;
/// Shedding less than this is not worth a checkpoint.
const SLACK: u64 = 256;
/// Lets a burst of commits, or the rest of a forked chain, arrive first.
const PAUSE: Duration = Duration::from_secs(1);
/// Two live nodes with one key would otherwise mend each other's forks without end.
const MENDING_GAPS: Backoff = Backoff::new(PAUSE, Duration::from_hours(1));
const LOOK_EVERY: Duration = Duration::from_secs(60);

/// Given each batch's number, weight and records that are still true, the base that sheds the
/// most beyond what it must restate, if that is worth it. A feed thus stays under two and a
/// half times what it says.
fn best_base(batches: impl IntoIterator<Item = (u32, u64, u64)>) -> Option<u32> {
    let (mut dead, mut live, mut best) = (0, 0, None);
    for (number, weight, upheld) in batches {
        (dead, live) = (dead + weight.saturating_sub(upheld), live + upheld);
        best = best.max(dead.checked_sub(live).map(|gain| (gain, dead, number + 1)));
    }
    best.filter(|&(_, shed, _)| shed >= SLACK.max(live / 2)).map(|(.., base)| base)
}

fn own_chain(state: &State, org: OrgId) -> &Chain {
    state.feeds.chain(&FeedId { org, topic: Topic::Ledger, author: state.me })
}

fn weights(chain: &Chain) -> impl Iterator<Item = (u32, u64)> {
    chain.batches().map(|known| (known.outline.link.number, u64::from(known.outline.records) + BATCH_WEIGHT))
}

/// Neither branch of a fork can be believed, so all of both is restated.
fn plan(state: &State, org: &OrgView) -> Option<u32> {
    let chain = own_chain(state, org.id);
    if chain.is_forked() {
        return chain.last()?.number.checked_add(1);
    }
    let mut upheld = BTreeMap::<u32, u64>::new();
    for (count, number) in org.claims.upheld_by(org.members.find(state.me)?).dedup_with_count() {
        *upheld.entry(number).or_default() += count as u64;
    }
    best_base(
        weights(chain).map(|(number, weight)| (number, weight, upheld.get(&number).copied().unwrap_or(0))),
    )
}

/// Says again what this node's challenges of a blob showed in batches below `base`.
fn restate_checks(draft: &mut Draft<'_>, org: &OrgView, blob: BlobIdx, base: u32) {
    let (Some(me), now) = (org.members.find(draft.me), draft.now) else { return };
    for claim in org.claims.on(blob) {
        let sample =
            org.claims.sample(blob, claim.holder).filter(|sample| sample.by == me && sample.number < base);
        let pass = sample.map(|sample| {
            (sample.chunk.into(), Some(now.wall_at(sample.at)), Outcome::Passed { clears: Vec::new() })
        });
        let words = org.claims.doubt(claim.holder, blob).into_iter().flat_map(|doubt| doubt.upheld_by(me));
        let words = words.filter(|&(_, number)| number < base).unique_by(|&(word, _)| word).filter_map(
            |(word, _)| match word {
                Word::Failed(failure) => Some((failure.chunk, None, Outcome::Failed(failure.id))),
                Word::ClearedByPass { id, chunk } => {
                    Some((chunk, None, Outcome::Passed { clears: vec![id] }))
                }
                Word::ClearedByScrub(_) => None,
            },
        );
        for (chunk, at, outcome) in pass.into_iter().chain(words) {
            let (holder, content) = (org.members[claim.holder].id, org.blobs[blob].content);
            draft.write(
                org.id,
                Topic::Ledger,
                Record::Check(Check { holder, content, chunk, at, outcome, is_restated: true }),
            );
        }
    }
}

pub struct Compactor {
    ledger: Arc<Ledger>,
    /// Each feed's weight when it was last found not worth compacting. Held while one is.
    weighed: tokio::sync::Mutex<BTreeMap<OrgId, u64>>,
}

impl Compactor {
    pub fn start(tasks: &Tasks, ledger: Arc<Ledger>, activity: Arc<Activity>) -> Arc<Self> {
        let compactor = Arc::new(Self { ledger, weighed: Default::default() });
        let worker = compactor.clone();
        tasks.spawn(async move {
            let (mut next_mending, mut gaps) = (Instant::now(), MENDING_GAPS);
            loop {
                sleep(PAUSE).await;
                let changed = worker.ledger.changed();
                if activity.ended("compact", worker.tidy(Instant::now() >= next_mending).await) == Some(true)
                {
                    next_mending = Instant::now() + gaps.step();
                }
                let _ = timeout(gaps.peek().min(LOOK_EVERY).max(PAUSE * 10), changed).await;
            }
        });
        compactor
    }

    /// Compacts each feed that is due, and gives whether one of them was forked.
    pub async fn tidy(&self, mends_forks: bool) -> Result<bool> {
        let (mut weighed, mut has_mended) = (self.weighed.lock().await, false);
        let feeds = self.ledger.read(|state, _| {
            let chains = state.views.orgs().map(|org| (org.id, own_chain(state, org.id)));
            chains
                .map(|(org, chain)| {
                    (org, weights(chain).map(|(_, weight)| weight).sum::<u64>(), chain.is_forked())
                })
                .collect_vec()
        });
        for (org, weight, is_forked) in feeds.await {
            // A plan looks at every claim, so it waits until the feed has grown.
            let has_grown = weighed.get(&org).is_none_or(|&before| weight > before + before / 8);
            if if is_forked { !mends_forks } else { !has_grown } {
                continue;
            }
            let find = self
                .ledger
                .read(move |state, _| Some((plan(state, state.views.org(org)?)?, state.disturbances)));
            if let Some((base, disturbances)) = find.await {
                weighed.remove(&org);
                self.compact(org, base, disturbances).await?;
                has_mended |= is_forked;
            } else {
                weighed.insert(org, weight);
            }
        }
        Ok(has_mended)
    }

    async fn compact(&self, org: OrgId, base: u32, disturbances: u64) -> Result<()> {
        let restate = move |draft: &mut Draft<'_>, org: &OrgView, blob| {
            restate_blob(draft, org.id, org.blobs[blob].content, base);
            restate_checks(draft, org, blob, base);
        };
        for_each_blob(&self.ledger, org, restate).await?;
        let sign = self.ledger.commit(move |draft| {
            // Otherwise the blobs may have been numbered anew meanwhile, or another branch heard of.
            if draft.disturbances == disturbances && draft.views.org(org).is_some() {
                let chain = draft.feeds.chain(&FeedId { org, topic: Topic::Ledger, author: draft.me });
                let retired =
                    chain.batches().map(|known| known.outline.link).take_while(|link| link.number < base);
                let earlier =
                    chain.checkpoints().map(|(checkpoint, known)| (checkpoint, known.outline.signed_at));
                draft.write(
                    org,
                    Topic::Ledger,
                    Record::Checkpoint(Checkpoint::new(base, retired.map(|link| link.hash), earlier)),
                );
            }
            Ok(())
        });
        sign.await
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_round_of_scrubs_is_shed_without_restating_anything() {
        assert_eq!(best_base([(1, 1004, 1000)]), None);
        assert_eq!(best_base([(1, 1004, 0), (2, 1004, 1000)]), Some(2));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_feed_that_is_left_alone_is_not_much_longer_than_what_it_says(
            batches in prop::collection::vec((0..3000u64, 0..1000u64), 0..20),
        ) {
            let (dead, live) = batches.iter().fold((0, 0), |sum, batch| (sum.0 + batch.0, sum.1 + batch.1));
            let base = best_base((1..).zip(batches).map(|(number, (dead, live))| (number, dead + live, live)));
            prop_assert!(base.is_some() || dead + live < live * 5 / 2 + SLACK);
        }
    }
}
