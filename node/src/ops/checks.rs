//! Scrubs and challenges on request, and proofs for API clients.

use std::{collections::BTreeMap, sync::Arc};

use futures::StreamExt;
use itertools::Itertools;
use surety_proto::{api, scope::Scope};

use super::{
    describe,
    select::{find_holder, org_id, scope_of, select},
};
use crate::{
    activity::Meter,
    error::{Error, Result},
    evidence::{
        Answer, Challenger, Compactor, Errand, IndexRequest, Indexer, Prover, Scrubber, Suspect, due_files,
    },
    inventory::{FolderId, Health, Local},
    ledger::Caller,
    ledger::{Ledger, State},
    peers::Peers,
    storage::Focus,
};

const LIST_BYTES: usize = 1 << 20;
/// More than fit in a list.
const FAILURES_KEPT: usize = 10_000;

pub struct Checks {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) indexer: Arc<Indexer>,
    pub(crate) scrubber: Arc<Scrubber>,
    pub(crate) challenger: Arc<Challenger>,
    pub(crate) prover: Arc<Prover>,
    pub(crate) compactor: Arc<Compactor>,
}

/// This node's files that have the bytes of those in the scope, each with its size.
fn own_copies(state: &State, caller: Caller, scope: &Scope) -> Result<Vec<(Local, u64)>> {
    let mut files = Vec::new();
    for selection in select(state, caller, scope)? {
        let org = selection.org;
        let own = selection
            .blobs()
            .into_iter()
            .flat_map(|blob| state.inventory.with_blob(org.id, org.blobs[blob].content.hash));
        files.extend(
            own.filter(|held| held.entry.health != Health::Changing)
                .map(|held| (held.local(), held.entry.signs.size)),
        );
    }
    files.sort();
    files.dedup();
    Ok(files)
}

fn suspects(state: &State, caller: Caller, scope: &Scope, holder: &str) -> Result<Vec<Suspect>> {
    let selections = select(state, caller, scope)?;
    let orgs = selections.iter().map(|selection| selection.org);
    let only = (!holder.is_empty()).then(|| find_holder(orgs, holder)).transpose()?;
    if only == Some(state.me) {
        return Err(Error::Invalid(
            "a node does not challenge itself; `surety scrub` reads its own copies".to_owned(),
        ));
    }
    let suspects = selections.iter().flat_map(|selection| {
        let org = selection.org;
        let claims = selection.blobs().into_iter().flat_map(move |blob| {
            let claims = org.claims.on(blob).filter(|claim| {
                (claim.state().can_count() || claim.is_damaged()) && !org.members[claim.holder].superseded
            });
            claims.map(move |claim| Suspect::new(org, claim.holder, blob))
        });
        claims.filter(|suspect| suspect.holder != state.me && only.is_none_or(|only| only == suspect.holder))
    });
    Ok(suspects.collect())
}

fn describe_answer(
    state: &State,
    caller: Caller,
    Answer { suspect, fault, .. }: Answer,
) -> Option<api::ChallengedCopy> {
    let (org, (chunk, error)) = caller.org(state, suspect.org).zip(fault)?;
    let file = org.blobs.find(&suspect.content).and_then(|blob| org.blobs.files_with(blob).next());
    Some(api::ChallengedCopy {
        holder: suspect.holder.to_string(),
        name: org.members.name_of(suspect.holder),
        sha256: suspect.content.hash.to_string(),
        file: file.map(|file| describe::file_name(caller.label(state, org), org, file)),
        chunk,
        reason: error.to_string(),
    })
}

impl Checks {
    pub async fn scrub(
        &self,
        caller: Caller,
        request: api::ScrubRequest,
        meter: Arc<Meter>,
    ) -> Result<api::ScrubResult> {
        caller.require_writer()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        let find = self.ledger.read(move |state, now| {
            own_copies(state, caller, &scope)
                .map(|files| if request.due { due_files(state, files, now.moment) } else { files })
        });
        let report = self.scrubber.scrub(find.await?, Errand::Verify, meter).await?;
        // What turned out changed or missing must be off the counts when this returns.
        let mut unread = BTreeMap::<FolderId, Focus>::new();
        report
            .unread
            .iter()
            .for_each(|(local, _)| unread.entry(local.folder).or_default().add(local.path.as_bytes()));
        let requests = unread
            .into_iter()
            .map(|(folder, focus)| (folder, IndexRequest { focus: Some(focus), ..Default::default() }));
        self.indexer.index(requests.collect(), &Meter::default()).await?;
        // Rounds that follow one another faster than the background looks must not pile up.
        self.compactor.tidy(false).await?;

        let read = self.ledger.read(move |state, _| {
            let list = |files: Vec<(Local, String)>| {
                let count = files.len() as u64;
                let problems = files.into_iter().sorted().filter_map(|(local, why)| {
                    describe::problem(state, caller, local.folder, local.path.as_bytes(), why)
                });
                (count, describe::first(problems, LIST_BYTES))
            };
            let (files, bytes, unavailable_files) = (report.files, report.bytes, report.unavailable);
            let [(damaged_files, damaged), (unread_files, unread), (flaky_files, flaky)] =
                [report.damaged, report.unread, report.flaky].map(list);
            api::ScrubResult {
                files,
                bytes,
                damaged_files,
                damaged,
                unread_files,
                unread,
                flaky_files,
                flaky,
                unavailable_files,
            }
        });
        Ok(read.await)
    }

    pub async fn challenge(
        &self,
        caller: Caller,
        request: api::ChallengeRequest,
        meter: Arc<Meter>,
    ) -> Result<api::ChallengeResult> {
        caller.require_writer()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        self.peers.refresh().await;
        let suspects =
            self.ledger.read(move |state, _| suspects(state, caller, &scope, &request.holder)).await?;
        let (mut result, mut failures, mut silences) =
            (api::ChallengeResult::default(), Vec::new(), BTreeMap::new());
        let mut lots = self.challenger.clone().challenge(suspects, request.all_chunks, meter);
        while let Some(answers) = lots.next().await {
            for answer in answers? {
                if answer.has_failed() {
                    result.failed += 1;
                    failures.extend((failures.len() < FAILURES_KEPT).then_some(answer));
                } else if answer.fault.is_some() {
                    result.unanswered += 1;
                    silences.entry(answer.suspect.holder).or_insert(answer);
                } else {
                    result.passed += 1;
                }
            }
        }
        self.compactor.tidy(false).await?;
        let read = self.ledger.read(move |state, _| {
            let list = |answers: Vec<Answer>| {
                describe::first(
                    answers.into_iter().filter_map(|one| describe_answer(state, caller, one)),
                    LIST_BYTES,
                )
            };
            api::ChallengeResult {
                failures: list(failures),
                silences: list(silences.into_values().collect()),
                ..result
            }
        });
        Ok(read.await)
    }

    pub async fn prove(&self, caller: Caller, request: api::ProveRequest) -> Result<api::ProveResponse> {
        let hash = request.sha256.parse()?;
        let org = org_id(&self.ledger, caller, request.org).await?;
        let proof = self.prover.prove(caller, org, hash, request.chunk, Errand::Verify).await?;
        let path = proof.path.iter().map(ToString::to_string).collect();
        Ok(api::ProveResponse { data: proof.data.into(), path, size: proof.size })
    }
}
