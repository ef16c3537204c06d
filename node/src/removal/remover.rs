//! Marks copies, takes leases, sets them aside, checks the leases, deletes and withdraws.
//!
//! Nothing is deleted until every copy of an order has passed, so a refusal can undo all of it.
//! A mark that outlives its removal, as after a crash, is undone in the same way.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use itertools::Itertools;
use surety_proto::{
    ids::{Content, HolderId, ObjectId, OrgId},
    limits,
    merkle::{self, CHUNK_BYTES},
    peer::{self, request, response},
    policy::Count,
    removal::Step,
};

use super::{
    Leases, Refusal, Target, Terms,
    case::{Case, Grantor, Rules},
};
use crate::{
    activity::{Activity, Meter},
    env::{Clock, Env, Random, Tasks},
    error::{Doing, Error, Result},
    evidence::{attest, groups},
    inventory::{Entry, FolderId},
    ledger::{Caller, Ledger},
    peers::{CALL_TIMEOUT, Peers, peer_text, unexpected},
    transfer::Store,
};

pub(super) const TARGETS_PER_COMMIT: usize = 10_000;
/// Long enough for a sleeping disk to spin up.
const LEASE_TIMEOUT: Duration = Duration::from_secs(30);
const RELIED_ON: &str = "another holder's removal relies on this copy; try again in a minute";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Act {
    /// Deletes stored blobs, and remembers that they are not wanted here.
    Evict,
    /// Deletes stored blobs.
    Drop,
    /// Stops counting files, which their user may then delete.
    Archive,
    /// Stops using these folders, whose files are the targets.
    Release(Vec<FolderId>),
}

#[derive(Debug, Clone)]
pub struct Order {
    pub act: Act,
    pub targets: Vec<Target>,
    pub is_dry_run: bool,
    pub trusts_offline: bool,
    /// Otherwise a blob that no live file has needs no copy.
    pub keeps_history: bool,
    /// Removes what it can, in order, until it has this many bytes. Without it, all or none.
    pub enough_bytes: Option<u64>,
}

impl Order {
    pub fn new(act: Act, targets: Vec<Target>) -> Self {
        Self {
            act,
            targets,
            is_dry_run: false,
            trusts_offline: false,
            keeps_history: true,
            enough_bytes: None,
        }
    }

    fn rules(&self) -> Rules {
        Rules {
            trusts_offline: self.trusts_offline,
            keeps_history: self.keeps_history,
            leaves_to_user: self.act == Act::Archive,
        }
    }

    fn deletes(&self) -> bool {
        matches!(self.act, Act::Evict | Act::Drop)
    }
}

#[derive(Debug, Default)]
pub struct Removed {
    pub files: u64,
    pub bytes: u64,
    pub refusals: Vec<Refusal>,
}

impl Removed {
    pub fn of(targets: &[Target], refusals: Vec<Refusal>) -> Self {
        let files = targets.iter().flat_map(|target| target.locals.iter().map(|_| target.content.size));
        Self { files: files.clone().count() as u64, bytes: files.sum(), refusals }
    }
}

pub struct Remover {
    pub(super) ledger: Arc<Ledger>,
    peers: Arc<Peers>,
    leases: Arc<Leases>,
    pub(super) store: Arc<Store>,
    pub(super) activity: Arc<Activity>,
    clock: Arc<dyn Clock>,
    random: Random,
    pub(super) tasks: Tasks,
}

/// One order that is being carried out.
struct Run {
    order: Order,
    id: u64,
    asked: BTreeSet<HolderId>,
}

type Grants = Vec<Result<(ObjectId, Terms)>>;

impl Remover {
    pub fn new(
        env: &Env,
        ledger: Arc<Ledger>,
        peers: Arc<Peers>,
        leases: Arc<Leases>,
        store: Arc<Store>,
        activity: Arc<Activity>,
    ) -> Arc<Self> {
        let Env { clock, random, tasks, .. } = env.clone();
        Arc::new(Self { ledger, peers, leases, store, activity, clock, random, tasks })
    }

    /// It runs to its end even if the caller stops waiting.
    pub async fn remove(self: &Arc<Self>, order: Order, meter: Arc<Meter>) -> Result<Removed> {
        let this = self.clone();
        let run = async move {
            let _turn = this.store.turn.write().await;
            let mut run = Run { order, id: this.random.id(), asked: BTreeSet::new() };
            let removed = this.carry_out(&mut run, &meter).await;
            let undone = this.undo_marks().await;
            join_all(run.asked.iter().map(|&grantor| this.end_leases(grantor, run.id))).await;
            undone.and(removed)
        };
        self.tasks.detached(run).await
    }

    async fn carry_out(self: &Arc<Self>, run: &mut Run, meter: &Meter) -> Result<Removed> {
        let targets = std::mem::take(&mut run.order.targets);
        let stops_at =
            |refusals: &[Refusal], order: &Order| !refusals.is_empty() && order.enough_bytes.is_none();
        let (targets, mut refusals) = self.foresee(&run.order, targets).await;
        if stops_at(&refusals, &run.order) {
            return Ok(Removed::of(&[], refusals));
        } else if run.order.is_dry_run {
            return Ok(Removed::of(&targets, refusals));
        }

        meter.begin(
            "taking leases",
            targets.len() as u64,
            targets.iter().map(|target| target.content.size).sum(),
        );
        let targets = self.mark(targets, &mut refusals).await?;
        let proof_bytes = |target: &Target| merkle::chunk_bytes(target.content.size, 0);
        let mut cleared = Vec::new();
        for lot in groups(targets, proof_bytes, limits::PIECES, limits::PIECES_BYTES - CHUNK_BYTES as u64) {
            if stops_at(&refusals, &run.order) {
                break;
            }
            let (presences, rules) = (self.peers.presences(), run.order.rules());
            let open = self.ledger.read(move |state, now| {
                lot.into_iter()
                    .map(|target| Case::open(state, target, rules, &presences, now.moment))
                    .collect()
            });
            let cases = self.take_leases(run, open.await).await;
            for case in self.set_aside(&run.order, cases).await? {
                meter.files_done.add(1);
                meter.bytes_done.add(case.target.content.size);
                if case.step() == Step::Delete {
                    cleared.push(case.target)
                } else {
                    refusals.push(case.refusal())
                }
            }
        }
        if stops_at(&refusals, &run.order) {
            return Ok(Removed::of(&[], refusals));
        }
        let removed = Removed::of(&cleared, refusals);
        self.finish(&run.order, cleared).await.map(|()| removed)
    }

    /// The targets that the ledger says can be spared, so that a plain refusal marks nothing.
    async fn foresee(&self, order: &Order, targets: Vec<Target>) -> (Vec<Target>, Vec<Refusal>) {
        let (rules, enough_bytes, presences) = (order.rules(), order.enough_bytes, self.peers.presences());
        let look = self.ledger.read(move |state, now| {
            let (mut spare, mut refusals, mut bytes) = (Vec::new(), Vec::new(), 0);
            for target in targets {
                if enough_bytes.is_some_and(|enough| bytes >= enough) {
                    break;
                }
                let mut case = Case::open(state, target, rules, &presences, now.moment);
                case.foresee();
                if case.step() == Step::SetAside {
                    bytes += case.target.content.size;
                    spare.push(case.target);
                } else {
                    refusals.push(case.refusal());
                }
            }
            // In the order of their hashes, each commit would rewrite nearly every page of entries.
            spare.sort_by_cached_key(|target| {
                target.locals.first().and_then(|local| state.inventory.row_of(local))
            });
            (spare, refusals)
        });
        look.await
    }

    async fn mark(&self, targets: Vec<Target>, refusals: &mut Vec<Refusal>) -> Result<Vec<Target>> {
        let mut marked = Vec::new();
        for mut lot in groups(targets, |_| 0, TARGETS_PER_COMMIT, 1) {
            let leases = self.leases.clone();
            let commit = self.ledger.commit(move |draft| {
                let bound =
                    lot.extract_if(.., |target| leases.binds(target.org, target.content.hash)).collect_vec();
                lot.retain_mut(|Target { content, locals, .. }| {
                    locals.retain(|local| {
                        draft.inventory.entry(local).is_some_and(|entry| {
                            entry.is_here() && entry.fate.is_none() && entry.content() == Some(content)
                        })
                    });
                    locals.iter().for_each(|local| {
                        draft
                            .inventory
                            .amend(local.clone(), |entry| Some(Entry { is_evicting: true, ..entry }))
                    });
                    !locals.is_empty()
                });
                attest::restate(draft);
                Ok((lot, bound))
            });
            let (lot, bound) = commit.await?;
            marked.extend(lot);
            let (left, need) = Default::default();
            refusals.extend(bound.into_iter().map(|Target { org, content, .. }| Refusal {
                org,
                content,
                left,
                need,
                reason: RELIED_ON.to_owned(),
            }));
        }
        Ok(marked)
    }

    async fn take_leases(&self, run: &mut Run, mut cases: Vec<Case>) -> Vec<Case> {
        loop {
            let mut calls = BTreeMap::<_, Vec<_>>::new();
            for (place, case) in cases.iter_mut().enumerate() {
                if let Some(grantor) = case.next_grantor() {
                    calls.entry((case.target.org, grantor.id)).or_default().push((place, grantor));
                }
            }
            if calls.is_empty() {
                return cases;
            }
            run.asked.extend(calls.keys().map(|&(_, grantor)| grantor));
            let asked_at = self.clock.uptime();
            let asks = calls.iter().map(|(&(org, grantor), asked)| {
                self.ask(
                    run.id,
                    org,
                    grantor,
                    asked.iter().map(|&(place, _)| cases[place].target.content).collect(),
                )
            });
            let answers = join_all(asks.collect_vec()).await;
            for (asked, answer) in calls.into_values().zip(answers) {
                let grants = answer.unwrap_or_else(|error| vec![Err(error); asked.len()]);
                for ((place, grantor), grant) in asked.into_iter().zip(grants) {
                    let (case, grantor): (_, Grantor) = (&mut cases[place], grantor);
                    match grant {
                        Ok((object, terms)) => {
                            case.hear_lease(Grantor { object, ..grantor }, terms, asked_at)
                        }
                        Err(Error::Unreachable(_)) if !grantor.is_self => case.hear_silence(grantor),
                        Err(error) => case.reasons.push(format!("{}: {error}", grantor.name)),
                    }
                }
            }
        }
    }

    /// Only silence is [`Error::Unreachable`].
    async fn ask(&self, id: u64, org: OrgId, grantor: HolderId, contents: Vec<Content>) -> Result<Grants> {
        let asked = contents
            .iter()
            .map(|content| (content.hash, self.random.below(merkle::chunk_count(content.size))))
            .collect_vec();
        if grantor == self.ledger.me() {
            let grants = self.leases.grant(Caller::Operator, (grantor, id), org, asked).await?;
            return Ok(grants.into_iter().map_ok(|(proof, terms)| (proof.object, terms)).collect());
        } else if !self.peers.presence(grantor).is_worth_calling() {
            return Err(unexpected());
        }

        let pieces = asked
            .iter()
            .map(|&(hash, chunk)| peer::Piece { sha256: hash.to_bytes(), chunk, ..Default::default() })
            .collect();
        let request = request::Kind::Lease(peer::Lease { org: org.to_bytes(), removal: id, pieces });
        let grants = match self.peers.call(grantor, request, LEASE_TIMEOUT).await? {
            response::Kind::Leases(answer) if answer.leases.len() == asked.len() => answer.leases,
            _ => return Err(Error::Failed(unexpected().to_string())),
        };
        let check = move || {
            let checked = itertools::izip!(contents, asked, grants).map(|(content, (_, chunk), grant)| {
                let proof = grant.proof.ok_or_else(|| Error::Denied(peer_text(&grant.refusal)))?;
                let holds = merkle::verify_packed(&content, chunk, &proof.data, &proof.path);
                let need = Count { verified: grant.min_verified, sites: grant.min_sites };
                holds
                    .then(|| {
                        (
                            ObjectId(grant.object),
                            Terms { need, objects: grant.objects.into_iter().map(ObjectId).collect() },
                        )
                    })
                    .ok_or_else(|| Error::Lost("its proof is wrong".to_owned()))
            });
            checked.collect()
        };
        Ok(self.tasks.blocking(check).await)
    }

    /// A lease that is not ended runs out by itself.
    async fn end_leases(&self, grantor: HolderId, removal: u64) {
        if grantor == self.ledger.me() {
            let _ = self.leases.end((grantor, removal)).await;
        } else if self.peers.presence(grantor).is_worth_calling() {
            let _ = self
                .peers
                .call(grantor, request::Kind::EndLeases(peer::EndLeases { removal }), CALL_TIMEOUT)
                .await;
        }
    }

    async fn set_aside(self: &Arc<Self>, order: &Order, mut cases: Vec<Case>) -> Result<Vec<Case>> {
        let (this, deletes, keeps_history) = (self.clone(), order.deletes(), order.keeps_history);
        let work = move || {
            let mut covered = cases.iter_mut().filter(|case| case.step() == Step::SetAside).collect_vec();
            let locals =
                covered.iter().flat_map(|case| &case.target.locals).filter(|_| deletes).collect_vec();
            let folders = locals.iter().map(|local| local.folder).unique();
            let bays: BTreeMap<_, _> =
                folders.map(|folder| this.store.bay(folder).map(|bay| (folder, bay))).try_collect()?;
            locals
                .iter()
                .try_for_each(|local| bays[&local.folder].stock.set_aside(&local.path))
                .doing("set a blob aside")?;
            // The clock is read only now, so that a suspension before this cannot go unseen.
            let now = this.clock.uptime();
            this.ledger.read_blocking(|state, _| {
                for case in &mut covered {
                    case.removal.was_set_aside(now, case.target.need(state, keeps_history));
                    case.reasons.extend(
                        (case.step() == Step::PutBack)
                            .then(|| "its leases ran out, or its policy changed; try again".to_owned()),
                    );
                }
            });
            Ok(cases)
        };
        self.tasks.blocking(work).await
    }
}
