//! Makes this node's ledger feeds say what its inventory says.

use std::{sync::Arc, time::Duration};

use surety_proto::{
    ids::{Content, OrgId},
    record::{Attestation, Check, CopyState, Outcome, Record, Topic},
    time::Moment,
};
use tokio::time::{Instant, timeout};

use crate::{
    activity::Activity,
    backoff::Backoff,
    error::Result,
    inventory::{Entry, Health, Held, Keep, NEVER_READ},
    ledger::{Draft, Ledger},
    views::{BlobIdx, OrgView, Word},
};

/// Bounds how long one commit keeps readers waiting.
const BLOBS_PER_COMMIT: u32 = 20_000;
/// A commit that has nothing to write after this many blobs costs nothing to end, and lets readers in.
const BLOBS_PER_LOOK: u32 = 1000;
/// Two live nodes with one key would otherwise correct each other without end.
const SWEEP_GAPS: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_hours(1));
const RETRY: Duration = Duration::from_secs(5);

/// Of several files with one blob, the one that the attestation is about.
///
/// A stored one, which no other holder reaches; or else the lowest object id, so that two holders of
/// one folder pick the same. A file whose scrubs have lapsed, as on a disk in a drawer, gives way.
pub fn representative<'a>(files: &[Held<'a>], window: Duration) -> Option<&'a Entry> {
    let good = || files.iter().filter(|held| held.entry.health == Health::Good);
    let newest = good().map(|held| held.entry.read_at).max()?;
    let kept_up = good().filter(|held| held.entry.read_at >= newest - window / 2);
    kept_up
        .min_by_key(|held| (!held.is_stored, held.entry.object, std::cmp::Reverse(held.entry.read_at)))
        .map(|held| held.entry)
}

/// Attests the blob if the inventory says something new, or if the last word on it is in a
/// batch below `base`.
pub(super) fn restate_blob(draft: &mut Draft<'_>, org_id: OrgId, content: Content, base: u32) {
    let Some(org) = draft.views.org(org_id).filter(|org| org.members.get(draft.me).is_some()) else { return };
    let blob = org.blobs.find(&content);
    let copy = org.members.find(draft.me).zip(blob);
    let claim = copy.and_then(|(me, blob)| org.claims.get(blob, me)).copied().unwrap_or_default();
    let files = draft.inventory.with_blob(org_id, content.hash);
    let is_named = draft.names(org_id, &content);
    let files: smallvec::SmallVec<_, 2> =
        files.filter(|held| is_named && held.entry.content() == Some(&content)).collect();
    let window = blob.map_or_else(|| org.policies.of(None).window, |blob| org.window_of(blob));
    let staying: smallvec::SmallVec<_, 2> =
        files.iter().copied().filter(|held| held.entry.is_sound()).collect();
    let good = representative(&staying, window).or_else(|| representative(&files, window));
    let damaged = files.iter().map(|held| held.entry).find(|entry| entry.health == Health::Damaged);
    let partial = draft.inventory.underway().partials.get(&(org_id, content));
    let (state, bytes_held) = match (good, staying.iter().map(|held| held.entry.keep).max(), partial) {
        (_, Some(Keep::Full), _) => (CopyState::Full, content.size),
        (_, Some(_), _) => (CopyState::Cached, content.size),
        (Some(_), ..) => (CopyState::Evicting, content.size),
        (None, _, Some(partial)) if damaged.is_none() => (CopyState::Partial, partial.bytes),
        _ => (CopyState::Withdrawn, 0),
    };
    let object = good.or(damaged).map(|entry| entry.object).unwrap_or_default();
    let read_at = good.map(|entry| entry.read_at).filter(|&at| at != NEVER_READ);

    let mut clears = Vec::new();
    if let Some((me, doubt)) = copy.and_then(|(me, blob)| Some((me, org.claims.doubt(me, blob)?))) {
        clears.extend(doubt.open.iter().filter(|_| Some(doubt.heard_at) < read_at).map(|failure| failure.id));
        clears.extend(doubt.upheld_by(me).filter_map(|said| match said {
            (Word::ClearedByScrub(id), number) if number < base => Some(id),
            _ => None,
        }));
    }
    let said = (claim.state(), claim.is_damaged(), claim.object, claim.scrubbed_at());
    // How much of a partial copy was said is not kept, and saying it again shows that the fetch goes on.
    let is_restated = (said == (state, damaged.is_some(), object, read_at) && state != CopyState::Partial)
        || (!claim.stands() && state == CopyState::Withdrawn && damaged.is_none());
    if !is_restated || !clears.is_empty() || (claim.stands() && claim.number < base) {
        let attestation = Attestation {
            content,
            state,
            bytes_held,
            verified_at: read_at.map(|moment| draft.now.wall_at(moment)),
            object,
            damaged: damaged.is_some(),
            clears,
            is_restated,
        };
        drop((files, staying));
        draft.write(org_id, Topic::Ledger, Record::Attestation(attestation));
    }
}

/// Says that one chunk of this node's own copy, in a bucket, was read and was right.
pub fn note_sample(draft: &mut Draft<'_>, org: OrgId, content: Content, chunk: u64, began_at: Moment) {
    let (at, outcome) = (Some(draft.now.wall_at(began_at)), Outcome::Passed { clears: Vec::new() });
    draft.write(
        org,
        Topic::Ledger,
        Record::Check(Check { holder: draft.me, content, chunk, at, outcome, is_restated: false }),
    );
}

/// Restates blobs that the inventory has marked. Call it last in a draft, and once.
pub fn restate(draft: &mut Draft<'_>) {
    for _ in 0..BLOBS_PER_COMMIT {
        let Some((org, content)) = draft.inventory.unattested.pop_first() else { break };
        restate_blob(draft, org, content, 0);
    }
}

/// Returns when no marked blob is left.
pub async fn settle(ledger: &Arc<Ledger>) -> Result<()> {
    // Going through a commit also waits for one that has taken the last marks.
    let round = |draft: &mut Draft<'_>| {
        restate(draft);
        Ok(draft.inventory.unattested.is_empty())
    };
    while !ledger.commit(round).await? {}
    Ok(())
}

/// Drafts something for each of an org's blobs, in commits that keep no reader waiting long.
pub(super) async fn for_each_blob(
    ledger: &Arc<Ledger>,
    org: OrgId,
    each: impl Fn(&mut Draft<'_>, &OrgView, BlobIdx) + Copy + Send + 'static,
) -> Result<()> {
    let mut next = Some(0);
    while let Some(first) = next {
        let round = move |draft: &mut Draft<'_>| {
            let Some(view) = draft.views.org(org) else { return Ok(None) };
            for blob in first..view.blobs.len() {
                if blob - first >= if draft.has_records() { BLOBS_PER_COMMIT } else { BLOBS_PER_LOOK } {
                    return Ok(Some(blob));
                }
                each(draft, view, BlobIdx(blob));
            }
            Ok(None)
        };
        next = ledger.commit(round).await?;
    }
    Ok(())
}

/// Checks every attestation, since the marks do not outlive the process.
async fn sweep(ledger: &Arc<Ledger>) -> Result<()> {
    for org in ledger.read(|state, _| state.views.orgs.keys().copied().collect::<Vec<_>>()).await {
        for_each_blob(ledger, org, |draft, org, blob| {
            restate_blob(draft, org.id, org.blobs[blob].content, 0)
        })
        .await?;
    }
    Ok(())
}

pub async fn keep_attesting(ledger: Arc<Ledger>, activity: Arc<Activity>) {
    let (mut swept, mut next_sweep, mut gaps) = (None, Instant::now(), SWEEP_GAPS);
    loop {
        let changed = ledger.changed();
        let look = ledger.read(|state, _| (state.disturbances, !state.inventory.unattested.is_empty()));
        let (disturbances, has_marks) = look.await;
        let mut round = if has_marks { settle(&ledger).await } else { Ok(()) };
        if swept != Some(disturbances) && Instant::now() >= next_sweep {
            round = round.and(sweep(&ledger).await);
            swept = round.is_ok().then_some(disturbances);
            next_sweep = Instant::now() + gaps.step();
        }
        match activity.ended("attest", round) {
            Some(()) if swept == Some(disturbances) => changed.await,
            _ => _ = timeout(RETRY.min(gaps.peek()), changed).await,
        }
    }
}
