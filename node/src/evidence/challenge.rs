//! Challenges other holders' copies, and records what that shows.
//!
//! A proof is checked against the Merkle root that the file's author signed. Only a
//! wrong proof or an admitted loss is a failure; silence and refusals record nothing.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use itertools::Itertools;
use surety_proto::{
    confidence::Failure,
    ids::{Content, FailureId, HolderId, OrgId},
    merkle,
    peer::{self, request, response},
    record::{Check, HolderKind, Outcome, Record, Topic},
    time::{Moment, Now},
};

use crate::{
    activity::{Activity, Meter},
    env::{Env, Random, Tasks},
    error::{Error, Result},
    ledger::{Ledger, State},
    peers::{Peers, peer_text, unexpected},
    views::{BlobIdx, HolderIdx, OrgView},
};

/// Long enough for a sleeping disk to spin up.
const PROOF_TIMEOUT: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 16;
const CHUNKS_AT_ONCE: usize = 2;
/// The background challenge picks among this many of a peer's stalest copies.
const STALEST: usize = 64;
/// Background passes are signed this many at a time. One that is lost with the process costs nothing.
const PASSES_PER_BATCH: usize = 10;
const WORKER: &str = "challenge";

/// A copy to challenge.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Suspect {
    pub org: OrgId,
    pub holder: HolderId,
    pub content: Content,
    /// Its open failures, as they were known before the challenge.
    failures: Vec<Failure>,
}

impl Suspect {
    pub fn new(org: &OrgView, holder: HolderIdx, blob: BlobIdx) -> Self {
        let failures = org.claims.open_failures(holder, blob).to_vec();
        Self { org: org.id, holder: org.members[holder].id, content: org.blobs[blob].content, failures }
    }
}

pub struct Answer {
    pub suspect: Suspect,
    /// The chunks that passed and are worth a record, each with when it was asked for.
    passed: Vec<(u64, Moment)>,
    /// The first chunk that did not pass. [`Error::Lost`] is a failure.
    pub fault: Option<(u64, Error)>,
}

impl Answer {
    pub fn has_failed(&self) -> bool {
        matches!(self.fault, Some((_, Error::Lost(_))))
    }

    fn checks(&self, now: Now, random: &Random) -> Vec<Check> {
        let Suspect { holder, content, ref failures, .. } = self.suspect;
        let passes = self.passed.iter().map(|&(chunk, at)| {
            let clears =
                failures.iter().filter(|failure| failure.chunk == chunk).map(|failure| failure.id).collect();
            Check {
                holder,
                content,
                chunk,
                at: Some(now.wall_at(at)),
                outcome: Outcome::Passed { clears },
                is_restated: false,
            }
        });
        let failure = self.fault.as_ref().filter(|_| self.has_failed()).map(|&(chunk, _)| Check {
            holder,
            content,
            chunk,
            at: Some(now.wall),
            is_restated: false,
            outcome: Outcome::Failed(FailureId(random.id())),
        });
        passes.chain(failure).collect()
    }
}

pub struct Challenger {
    ledger: Arc<Ledger>,
    peers: Arc<Peers>,
    activity: Arc<Activity>,
    tasks: Tasks,
    random: Random,
}

impl Challenger {
    pub fn start(
        env: &Env,
        ledger: Arc<Ledger>,
        peers: Arc<Peers>,
        activity: Arc<Activity>,
        interval: Duration,
    ) -> Arc<Self> {
        let challenger =
            Arc::new(Self { ledger, peers, activity, tasks: env.tasks.clone(), random: env.random.clone() });
        env.tasks.spawn(challenger.clone().keep_sampling(interval));
        challenger
    }

    /// Challenges each copy. Its answers come in lots, each of which is recorded by then.
    pub fn challenge(
        self: Arc<Self>,
        suspects: Vec<Suspect>,
        all_chunks: bool,
        meter: Arc<Meter>,
    ) -> impl Stream<Item = Result<Vec<Answer>>> + Unpin {
        let asked = |suspect: &Suspect| {
            suspect.content.size.min(if all_chunks { u64::MAX } else { merkle::CHUNK_BYTES as u64 })
        };
        meter.begin("challenging", suspects.len() as u64, suspects.iter().map(asked).sum());
        let this = self.clone();
        let answers = stream::iter(suspects).map(move |suspect| {
            let (this, meter) = (this.clone(), meter.clone());
            async move { this.ask(suspect, all_chunks, &meter).await }
        });
        let lots = tokio_stream::StreamExt::chunks_timeout(
            answers.buffer_unordered(AT_ONCE),
            8192,
            Duration::from_millis(500),
        );
        lots.then(move |lot| self.clone().record(lot)).boxed()
    }

    async fn ask(&self, suspect: Suspect, all_chunks: bool, meter: &Meter) -> Answer {
        let count = merkle::chunk_count(suspect.content.size);
        let failed = || suspect.failures.iter().map(|failure| failure.chunk);
        let chunks = match (all_chunks, failed().sorted().dedup().collect_vec()) {
            (true, _) => (0..count).collect(),
            (false, failed) if failed.is_empty() => vec![self.random.below(count)],
            (false, failed) => failed,
        };
        let (mut passed, mut latest, mut fault) = (Vec::new(), None, None);
        let mut proofs = stream::iter(chunks)
            .map(|chunk| self.ask_chunk(&suspect, chunk, meter))
            .buffered(CHUNKS_AT_ONCE)
            .boxed();
        while fault.is_none()
            && let Some((chunk, proof)) = proofs.next().await
        {
            match proof {
                Ok(at) if failed().contains(&chunk) => passed.push((chunk, at)),
                Ok(at) => latest = Some((chunk, at)),
                Err(error) => fault = Some((chunk, error)),
            }
        }
        drop(proofs);
        passed.extend(latest);
        meter.files_done.add(1);
        let answer = Answer { suspect, passed, fault };
        match &answer.fault {
            None => self.activity.challenges_passed.add(1),
            Some(_) if answer.has_failed() => self.activity.challenges_failed.add(1),
            Some(_) => self.activity.challenges_unanswered.add(1),
        }
        answer
    }

    /// Gives when the chunk was asked for, if it was proved.
    async fn ask_chunk(&self, suspect: &Suspect, chunk: u64, meter: &Meter) -> (u64, Result<Moment>) {
        let (asked_at, content, presence) =
            (self.ledger.now().moment, suspect.content, self.peers.presence(suspect.holder));
        if let Some(why) = presence.unreachable(asked_at).filter(|_| !presence.is_worth_calling()) {
            return (chunk, Err(Error::Unreachable(why)));
        }
        let prove = peer::Prove { org: suspect.org.to_bytes(), sha256: content.hash.to_bytes(), chunk };
        let outcome = match self.peers.call(suspect.holder, request::Kind::Prove(prove), PROOF_TIMEOUT).await
        {
            Ok(response::Kind::Proof(proof)) => {
                meter.bytes_done.add(proof.data.len() as u64);
                let holds = move || merkle::verify_packed(&content, chunk, &proof.data, &proof.path);
                if self.tasks.blocking(holds).await {
                    Ok(asked_at)
                } else {
                    Err(Error::Lost("its proof is wrong".to_owned()))
                }
            }
            Ok(response::Kind::NoProof(peer::NoProof { lost: true, reason })) => {
                Err(Error::Lost(peer_text(&reason)))
            }
            Ok(response::Kind::NoProof(peer::NoProof { reason, .. })) => {
                Err(Error::Unreachable(peer_text(&reason)))
            }
            other => Err(other.err().unwrap_or_else(unexpected)),
        };
        (chunk, outcome)
    }

    async fn record(self: Arc<Self>, answers: Vec<Answer>) -> Result<Vec<Answer>> {
        let commit = self.ledger.commit(|draft| {
            for answer in &answers {
                for check in answer.checks(draft.now, draft.random) {
                    draft.write(answer.suspect.org, Topic::Ledger, Record::Check(check));
                }
            }
            Ok(answers)
        });
        commit.await
    }

    async fn keep_sampling(self: Arc<Self>, interval: Duration) {
        self.activity
            .doing(WORKER, format!("samples one copy every {}", humantime::format_duration(interval)));
        let (mut unrecorded, mut retried) = (Vec::<Answer>::new(), false);
        for round in 1..=usize::MAX {
            tokio::time::sleep(interval).await;
            let (this, may_retry) = (self.clone(), !retried);
            let suspect = self.ledger.read(move |state, now| this.pick(state, now.moment, may_retry)).await;
            retried = suspect.as_ref().is_some_and(|suspect| !suspect.failures.is_empty());
            if let Some(suspect) = suspect {
                unrecorded.push(self.ask(suspect, false, &Meter::default()).await);
            }
            let changes_a_count = retried || unrecorded.iter().any(Answer::has_failed);
            if changes_a_count || round.is_multiple_of(PASSES_PER_BATCH) {
                self.activity.ended(WORKER, self.clone().record(std::mem::take(&mut unrecorded)).await);
            }
        }
    }

    /// A copy that failed before, or else one of a peer's stalest. Retries take every
    /// other turn at most, so that one holder which never answers starves no other.
    fn pick(&self, state: &State, now: Moment, may_retry: bool) -> Option<Suspect> {
        let holders = state.views.orgs().flat_map(|org| {
            let members =
                org.members.iter().filter(|(_, member)| member.id != state.me && !member.superseded);
            members
                .filter(|(_, member)| self.peers.presence(member.id).unreachable(now).is_none())
                .map(move |(holder, _)| (org, holder))
        });
        let holders = holders.collect_vec();
        let doubted = holders.iter().filter(|_| may_retry).flat_map(|&(org, holder)| {
            org.claims
                .doubted(holder)
                .filter(|&(blob, _)| org.blobs[blob].is_named())
                .map(move |(blob, _)| (org, holder, blob))
        });
        let stalest = || {
            let with_copies =
                holders.iter().filter(|(org, holder)| org.counts.oldest_evidence(*holder).is_some());
            let &(org, holder) = self.random.pick(with_copies)?;
            let dated = org
                .counts
                .around_stalest(holder, STALEST)
                .filter_map(|blob| Some((org.counts_from(blob, holder)?, blob)));
            // A bucket's reads cost, and its manager keeps its copies fresh. Only stragglers are worth one.
            let is_free = org.members[holder].kind() != HolderKind::Bucket;
            let dated = dated.filter(|&(at, blob)| is_free || at + org.window_of(blob) / 3 < now);
            Some((org, holder, self.random.pick(dated.k_smallest(STALEST))?.1))
        };
        self.random.pick(doubted).or_else(stalest).map(|(org, holder, blob)| Suspect::new(org, holder, blob))
    }
}
