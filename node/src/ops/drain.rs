//! Empties the store: has other holders take what needs it, and then removes all that can go.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use itertools::Itertools;
use surety_proto::{
    api,
    ids::{Content, HolderId, OrgId},
    limits,
    peer::{self, request},
    scope::Scope,
    time::Moment,
};

use super::{
    describe,
    describe::describe_removal,
    removals::stored_copies,
    select::{Extent, scope_of, select},
};
use crate::{
    activity::Meter,
    error::Result,
    evidence::groups,
    inventory::Local,
    ledger::{Caller, Ledger, State},
    peers::Peers,
    removal::{Act, Order, Removed, Remover, Target},
    upkeep::Replicator,
};

const BYTES_PER_CALL: u64 = 256 << 20;
/// One blob may be a terabyte. A holder that dies fails the call at once.
const KEEP_TIMEOUT: Duration = Duration::from_hours(7 * 24);

pub struct Drains {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) replicator: Arc<Replicator>,
    pub(crate) remover: Arc<Remover>,
}

#[derive(Default)]
struct Handover {
    targets: Vec<Target>,
    asks: BTreeMap<(OrgId, HolderId), Vec<Content>>,
    /// The blobs that will have what they need once those are fetched.
    placed: BTreeSet<(OrgId, Content)>,
    /// Why each of the others has nowhere to go.
    stranded: BTreeMap<(OrgId, Content), String>,
}

/// For an org or a root, its earlier versions are included.
fn all_stored(state: &State, scope: &Scope) -> Result<Vec<Target>> {
    let selections = select(state, Caller::Operator, scope)?;
    let (wide, narrow): (Vec<_>, Vec<_>) = selections
        .into_iter()
        .partition(|selection| matches!(selection.extent, Extent::Org | Extent::Root(_)));
    let stored = wide.iter().flat_map(|selection| {
        let org = selection.org;
        let is_in_scope = move |content: &&Content| {
            org.blobs.find(content).is_some_and(|blob| {
                org.blobs
                    .named_in(blob)
                    .any(|(root, _)| !matches!(selection.extent, Extent::Root(only) if only != root))
            })
        };
        state.inventory.stores().filter(|(_, setup, _)| setup.org == org.id).flat_map(
            move |(folder, _, files)| {
                let here = files.iter().filter(|(_, entry)| entry.is_here());
                here.filter_map(move |(row, entry)| {
                    Some((
                        org.id,
                        *entry.content().filter(is_in_scope)?,
                        Local { folder, path: files.path(row) },
                    ))
                })
            },
        )
    });
    Ok([Target::group(stored), stored_copies(state, &narrow)].concat())
}

impl Drains {
    fn plan(
        &self,
        state: &State,
        scope: &Scope,
        failed: &BTreeSet<HolderId>,
        now: Moment,
    ) -> Result<Handover> {
        let mut handover = Handover { targets: all_stored(state, scope)?, ..Default::default() };
        for (org, targets) in &handover.targets.iter().chunk_by(|target| target.org) {
            let Some(org) = state.views.org(org) else { continue };
            let mut planner = self.replicator.planner(state, org, now);
            planner.leave(failed);
            for target in targets {
                let Some(blob) = org.blobs.find(&target.content).filter(|_| !target.has_spare(state)) else {
                    continue;
                };
                let standing = org.standing_of(blob, now);
                let shortfall = planner.shortfall(&standing);
                if shortfall.is_met() {
                    continue;
                }
                match planner.choose(blob, &shortfall) {
                    (_, false) => {
                        _ = handover
                            .stranded
                            .insert((org.id, target.content), planner.outlook(blob, &standing))
                    }
                    (_, true) => {
                        handover.placed.insert((org.id, target.content));
                        planner.assign(blob, &shortfall).0.into_iter().for_each(|holder| {
                            handover.asks.entry((org.id, holder)).or_default().push(target.content)
                        });
                    }
                }
            }
        }
        Ok(handover)
    }

    /// Gives what the holder took, and whether that was all.
    async fn hand_over(
        &self,
        (org, holder): (OrgId, HolderId),
        contents: Vec<Content>,
        meter: &Meter,
    ) -> (Vec<Content>, bool) {
        let mut taken = Vec::new();
        for lot in groups(contents, |content| content.size, limits::PIECES, BYTES_PER_CALL) {
            let keep = peer::Keep {
                org: org.to_bytes(),
                sha256: lot.iter().map(|content| content.hash.to_bytes()).collect(),
            };
            if let Err(why) = self.peers.call(holder, request::Kind::Keep(keep), KEEP_TIMEOUT).await {
                tracing::warn!("holder {} did not take all that it was asked to: {why}", holder.short());
                return (taken, false);
            }
            meter.files_done.add(lot.len() as u64);
            meter.bytes_done.add(lot.iter().map(|content| content.size).sum());
            taken.extend(lot);
        }
        (taken, true)
    }

    pub async fn drain(
        self: &Arc<Self>,
        caller: Caller,
        request: api::DrainRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_operator()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        let (mut failed, mut moved) = (BTreeSet::new(), Vec::new());
        // Each round but the last finds another holder that fails, and the next plans without it.
        let Handover { targets, placed, mut stranded, .. } = loop {
            self.peers.refresh().await;
            let (this, scope, passed_over) = (self.clone(), scope.clone(), failed.clone());
            let mut handover = self
                .ledger
                .read(move |state, now| this.plan(state, &scope, &passed_over, now.moment))
                .await?;
            let asks = std::mem::take(&mut handover.asks);
            if request.dry_run {
                moved.extend(asks);
                break handover;
            }
            meter.begin(
                "handing over",
                asks.values().flatten().count() as u64,
                asks.values().flatten().map(|content| content.size).sum(),
            );
            let (holders, known) = (asks.keys().copied().collect_vec(), failed.len());
            let outcomes = join_all(
                asks.into_iter()
                    .map(|(holder, contents)| self.hand_over(holder, contents, &meter))
                    .collect_vec(),
            )
            .await;
            for (holder, (taken, is_all)) in holders.into_iter().zip(outcomes) {
                failed.extend((!is_all).then_some(holder.1));
                moved.push((holder, taken));
            }
            if failed.len() == known {
                self.peers.refresh().await;
                break handover;
            }
        };

        let (foreseen, targets): (Vec<_>, _) = targets
            .into_iter()
            .partition(|target| request.dry_run && placed.contains(&(target.org, target.content)));
        let order = Order {
            is_dry_run: request.dry_run,
            enough_bytes: Some(u64::MAX),
            ..Order::new(Act::Evict, targets)
        };
        let (mut removed, foreseen) =
            (self.remover.remove(order, meter).await?, Removed::of(&foreseen, Vec::new()));
        (removed.files, removed.bytes) = (removed.files + foreseen.files, removed.bytes + foreseen.bytes);
        for refusal in &mut removed.refusals {
            refusal.reason = stranded
                .remove(&(refusal.org, refusal.content))
                .unwrap_or(std::mem::take(&mut refusal.reason));
        }
        let moves = self.ledger.read(move |state, _| {
            describe::moves(
                state,
                moved.into_iter().flat_map(|((org, holder), contents)| {
                    contents.into_iter().map(move |content| (org, holder, content.size))
                }),
            )
        });
        Ok(api::RemovalResult {
            moves: moves.await,
            ..describe_removal(&self.ledger, caller, removed, request.dry_run).await
        })
    }
}
