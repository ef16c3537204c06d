//! Attestations for other services: listed, watched, and as they were signed.

use std::{collections::VecDeque, sync::Arc};

use futures::{Stream, StreamExt, stream};
use itertools::Itertools;
use surety_proto::{
    api,
    ids::{BlobHash, OrgId},
    record::{FeedId, Record, Topic},
    time::Now,
};

use super::{
    describe,
    select::{find_holder, find_org},
};
use crate::{
    env::Tasks,
    error::{Error, Result},
    feeds::Slot,
    ledger::Caller,
    ledger::Ledger,
    views::{BlobIdx, Claim, OrgView},
};

const DEFAULT_PAGE: u32 = 1000;
/// An attestation takes about 230 bytes, so this many stay well under a client's 4 MiB.
const LARGEST_PAGE: u32 = 10_000;

pub struct Attestations {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) tasks: Tasks,
}

fn describe_claim(org: &OrgView, blob: BlobIdx, claim: &Claim, now: Now) -> api::Attestation {
    let content = org.blobs[blob].content;
    api::Attestation {
        holder: org.members[claim.holder].id.to_string(),
        sha256: content.hash.to_string(),
        size: content.size,
        merkle_root: content.merkle_root.to_string(),
        state: describe::copy_state(claim),
        verified_at: describe::time(now, claim.scrubbed_at()),
        confidence: describe::confidence(org.confidence_of(blob, claim.holder, now.moment)),
    }
}

impl Attestations {
    pub async fn list(
        &self,
        caller: Caller,
        request: api::ListAttestationsRequest,
    ) -> Result<api::ListAttestationsResponse> {
        let hash = (!request.sha256.is_empty()).then(|| request.sha256.parse::<BlobHash>()).transpose()?;
        let first = describe::page_start(&request.page_token)?;
        let size = if request.page_size == 0 { DEFAULT_PAGE } else { request.page_size.min(LARGEST_PAGE) };
        let read = self.ledger.read(move |state, now| {
            let org = find_org(state, caller, &request.org)?;
            let only = (!request.holder.is_empty())
                .then(|| find_holder([org].into_iter(), &request.holder))
                .transpose()?;
            let end = org.blobs.len().min(u32::saturating_add(first, size));
            let blobs = hash.map_or_else(
                || (first..end).map(BlobIdx).collect_vec(),
                |hash| org.blobs.with_hash(hash).collect(),
            );
            let mut page = api::ListAttestationsResponse::default();
            for blob in blobs {
                let claims = org
                    .claims
                    .standing(blob)
                    .filter(|claim| only.is_none_or(|id| org.members[claim.holder].id == id));
                page.attestations.extend(claims.map(|claim| describe_claim(org, blob, claim, now)));
                let has_more = hash.is_none() && blob.0 + 1 < org.blobs.len();
                page.next_page_token = if has_more { (blob.0 + 1).to_string() } else { String::new() };
                if page.attestations.len() >= LARGEST_PAGE as usize {
                    break;
                }
            }
            Ok(page)
        });
        read.await
    }

    pub async fn batch(
        &self,
        caller: Caller,
        request: api::GetBatchRequest,
    ) -> Result<api::GetBatchResponse> {
        let (ledger, hash) = (self.ledger.clone(), request.sha256.parse()?);
        let find = move || {
            let unattested = || Error::NotFound("that holder has not attested that blob".to_owned());
            let (author, slots) = ledger.read_blocking(|state, _| {
                let org = find_org(state, caller, &request.org)?;
                let author = find_holder([org].into_iter(), &request.holder)?;
                let claims = org
                    .blobs
                    .with_hash(hash)
                    .filter_map(|blob| org.claims.get(blob, org.members.find(author)?));
                let chain = state.feeds.chain(&FeedId { org: org.id, topic: Topic::Ledger, author });
                let batches = chain.numbered(claims.map(|claim| claim.number).max().unwrap_or(0));
                Ok::<_, Error>((author, batches.map(|known| known.slot).collect_vec()))
            })?;
            // In a fork, several batches have one number.
            let attests =
                |record: &Record| matches!(record, Record::Attestation(claim) if claim.content.hash == hash);
            let batches: Vec<_> = slots
                .into_iter()
                .map(|slot| ledger.opened(slot, b""))
                .flatten_ok()
                .map_ok(|(batch, _)| batch)
                .try_collect()?;
            let signed = batches
                .into_iter()
                .find(|batch| batch.records.iter().any(attests))
                .ok_or_else(unattested)?
                .signed;
            Ok(api::GetBatchResponse {
                batch: signed.bytes,
                signature: signed.signature,
                author: author.to_string(),
            })
        };
        self.tasks.blocking(find).await
    }

    /// Follows the stored batches at the reader's own pace, so a slow reader costs no memory.
    pub async fn watch(
        self: Arc<Self>,
        caller: Caller,
        request: api::WatchAttestationsRequest,
    ) -> Result<impl Stream<Item = Result<api::WatchAttestationsResponse>>> {
        let start = self.ledger.read(move |state, _| {
            find_org(state, caller, &request.org).map(|org| (org.id, state.feeds.next_slot))
        });
        let (org, next) = start.await?;
        let changes = stream::try_unfold(
            (self, next, VecDeque::new()),
            move |(this, mut next, mut pages)| async move {
                while pages.is_empty() {
                    let slot = this.next_ledger_batch(caller, org, next).await?;
                    pages = this.pages_of(caller, org, slot).await?;
                    next = Slot(slot.0 + 1);
                }
                Ok(pages.pop_front().map(|attestations| {
                    (api::WatchAttestationsResponse { attestations }, (this, next, pages))
                }))
            },
        );
        Ok(stream::iter([Ok(api::WatchAttestationsResponse::default())]).chain(changes))
    }

    async fn next_ledger_batch(&self, caller: Caller, org: OrgId, mut from: Slot) -> Result<Slot> {
        loop {
            let changed = self.ledger.changed();
            let found = self.ledger.read(move |state, _| {
                let ended =
                    || Error::Denied("the token was revoked, or this node has left the org".to_owned());
                caller.org(state, org).ok_or_else(ended)?;
                let is_wanted = |feed: &FeedId| feed.org == org && feed.topic == Topic::Ledger;
                let found =
                    state.feeds.arrivals(from).find(|known| is_wanted(&known.outline.feed) && !known.is_void);
                Ok::<_, Error>(found.map(|known| known.slot).ok_or(state.feeds.next_slot))
            });
            match found.await? {
                Ok(slot) => return Ok(slot),
                Err(end) => from = end,
            }
            changed.await;
        }
    }

    async fn pages_of(
        &self,
        caller: Caller,
        org: OrgId,
        slot: Slot,
    ) -> Result<VecDeque<Vec<api::Attestation>>> {
        let ledger = self.ledger.clone();
        let describe = move || {
            let Some((batch, _)) = ledger.opened(slot, b"")? else { return Ok(VecDeque::new()) };
            let copies = batch.records.iter().filter_map(|record| match record {
                Record::Attestation(attestation) => Some((batch.feed.author, attestation.content)),
                Record::Check(check) => Some((check.holder, check.content)),
                _ => None,
            });
            Ok(ledger.read_blocking(|state, now| {
                let current = copies.dedup().filter_map(|(holder, content)| {
                    let org = caller.org(state, org)?;
                    let blob = org.blobs.find(&content)?;
                    Some(describe_claim(org, blob, org.claims.get(blob, org.members.find(holder)?)?, now))
                });
                current.chunks(DEFAULT_PAGE as usize).into_iter().map(Iterator::collect).collect()
            }))
        };
        self.tasks.blocking(describe).await
    }
}
