//! The copy report, added up from the kept counts.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use surety_proto::{api, confidence::Confidence, ids::HolderId, text::printable, time::Now};

use super::{
    describe::{self, Presences},
    select::{Lot, Selection, at_site, find_holder, scope_of, select},
};
use crate::{
    error::{Error, Result},
    ledger::Caller,
    ledger::{Ledger, State},
    peers::Peers,
    views::HolderIdx,
};

pub struct Reports {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
}

fn add_to_holders(holders: &mut BTreeMap<HolderIdx, api::Holder>, selection: &Selection<'_>, lot: &Lot<'_>) {
    for mark in &lot.standing.marks {
        let Some(holder) = holders.get_mut(&mark.holder) else { continue };
        holder.held_bytes += lot.tally.blob_bytes;
        *match selection.org.confidence(lot.standing, mark) {
            Confidence::Verified => &mut holder.verified_bytes,
            Confidence::Stale => &mut holder.stale_bytes,
            Confidence::Failed => &mut holder.failed_bytes,
            Confidence::Unknown => &mut holder.unknown_bytes,
        } += lot.tally.blob_bytes;
    }
}

/// Adds one org's part to a report, without its totals.
fn add_org(
    report: &mut api::ReportResponse,
    state: &State,
    selection: &Selection<'_>,
    lost: &[HolderIdx],
    presences: &Presences,
    now: Now,
) {
    let org = selection.org;
    let holders = org.members.iter().map(|(index, member)| {
        let oldest = org.counts.oldest_evidence(index);
        let holder = describe::holder(state.me, org, member, presences, now);
        (index, api::Holder { oldest_evidence_at: describe::time(now, oldest), ..holder })
    });
    let mut holders: BTreeMap<_, _> = holders.collect();
    let mut places = BTreeMap::new();
    for root in selection.roots() {
        let policy = org.policy_of([root.index]);
        places.insert(root.index, report.roots.len());
        let (min_verified, min_sites) = (policy.min_verified, policy.min_sites);
        report.roots.push(api::RootReport {
            org: selection.label.clone(),
            root: root.name(),
            min_verified,
            min_sites,
            ..Default::default()
        });
    }
    for lot in selection.lots() {
        add_to_holders(&mut holders, selection, &lot);
        let verdict = org.judge(lot.standing, lost);
        for (root, &(files, bytes)) in
            lot.standing.roots.iter().zip(&lot.tally.by_root).filter(|(_, totals)| totals.0 > 0)
        {
            let Some(&place) = places.get(root) else { continue };
            let root = &mut report.roots[place];
            root.files += files;
            root.bytes += bytes;
            *root.files_by_copies.entry(verdict.count.verified).or_default() += files;
            *root.bytes_by_copies.entry(verdict.count.verified).or_default() += bytes;
            if verdict.is_under_policy() {
                root.under_policy_files += files;
                root.under_policy_bytes += bytes;
            }
            root.damaged_files += if verdict.has_damage { files } else { 0 };
            root.sampled_only_bytes += if verdict.is_sampled_only { bytes } else { 0 };
        }
    }
    report.holders.extend(holders.into_values());
}

/// The holders that `--without` names. A name that fits none is an error, since the
/// answer to a mistyped question would look reassuring.
fn lost_holders(selections: &[Selection<'_>], without: &[String]) -> Result<Vec<HolderId>> {
    let orgs = || selections.iter().map(|selection| selection.org);
    let named = |name: &String| match name.strip_prefix("site:") {
        None => find_holder(orgs(), name).map(|holder| vec![holder]).map_err(|why| match why {
            Error::NotFound(_) if orgs().any(|org| at_site(org, name).next().is_some()) => {
                Error::NotFound(format!("{name} is a site, not a holder; write site:{name}"))
            }
            why => why,
        }),
        Some(site) => {
            match orgs().flat_map(|org| at_site(org, site).map(|holder| org.members[holder].id)).collect_vec()
            {
                none if none.is_empty() => Err(Error::NotFound(format!(
                    "no holder is at the site \"{}\"; `surety holders` lists the sites",
                    printable(site)
                ))),
                holders => Ok(holders),
            }
        }
    };
    without.iter().map(named).flatten_ok().collect()
}

pub(super) fn report(
    state: &State,
    selections: &[Selection<'_>],
    lost: &[HolderId],
    presences: &Presences,
    now: Now,
) -> api::ReportResponse {
    let mut report = api::ReportResponse::default();
    for selection in selections {
        let lost = lost.iter().filter_map(|&id| selection.org.members.find(id)).collect_vec();
        add_org(&mut report, state, selection, &lost, presences, now);
    }
    api::ReportResponse {
        as_of: Some(now.wall.into()),
        ..surety_proto::report::total(report.roots, report.holders)
    }
}

impl Reports {
    pub async fn report(&self, caller: Caller, request: api::ReportRequest) -> Result<api::ReportResponse> {
        let (scope, presences) = (scope_of(&request.scope, &request.scope_raw)?, self.peers.presences());
        let read = self.ledger.read(move |state, now| {
            let selections = select(state, caller, &scope)?;
            Ok(report(state, &selections, &lost_holders(&selections, &request.without)?, &presences, now))
        });
        read.await
    }

    pub async fn holders(
        &self,
        caller: Caller,
        request: api::ListHoldersRequest,
    ) -> Result<api::ListHoldersResponse> {
        let report =
            self.report(caller, api::ReportRequest { scope: request.org, ..Default::default() }).await?;
        Ok(api::ListHoldersResponse { holders: report.holders })
    }

    pub async fn locate(&self, caller: Caller, request: api::LocateRequest) -> Result<api::LocateResponse> {
        let (scope, presences) = (scope_of(&request.file, &request.file_raw)?, self.peers.presences());
        self.ledger
            .read(move |state, now| {
                super::locate::locate(state, &select(state, caller, &scope)?, &presences, now)
            })
            .await
    }
}
