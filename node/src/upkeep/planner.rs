//! Holds one org's blobs against its holders' offers: who is to fetch what, or why nobody can.
//! Replication, drains, dry runs and `policy check` all ask this.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;
use surety_proto::{
    confidence::Confidence,
    ids::HolderId,
    placement::{self, Offer, Taker},
    policy::{self, Count, Policies, Policy},
    record::CopyState,
};

use crate::{
    peers::Presence,
    transfer::Suppliers,
    views::{BlobIdx, HolderIdx, Mark, OrgView, Standing},
};

const HAS_IT: &str = "has it already";

pub struct Prospect {
    pub holder: HolderIdx,
    pub offer: Offer,
    /// Why it is not counted on to fetch anything now.
    pub excuse: Option<&'static str>,
}

pub struct Planner<'a> {
    pub org: &'a OrgView,
    pub me: HolderId,
    pub policies: Policies,
    pub prospects: Vec<Prospect>,
    /// How long each holder has been out of reach.
    pub silences: BTreeMap<HolderIdx, Duration>,
    pub presences: BTreeMap<HolderId, Presence>,
}

/// What blobs of one standing have, once the holders that are as good as gone are left out.
pub struct Shortfall<'a> {
    pub count: Count,
    pub need: Count,
    sites: Vec<Option<&'a str>>,
}

impl Shortfall<'_> {
    pub fn is_met(&self) -> bool {
        self.count.meets(self.need)
    }
}

impl<'a> Planner<'a> {
    pub fn shortfall(&self, standing: &Standing) -> Shortfall<'a> {
        let org = self.org;
        let policy = standing
            .roots
            .iter()
            .map(|&root| self.policies.of(Some(org.root(root).id)))
            .reduce(Policy::strictest);
        let replace_after = policy.unwrap_or_else(|| self.policies.of(None)).replace_after;
        // A copy that is being evicted either comes back, or could be spared.
        let stands = |mark: &&Mark| {
            let is_there = org.confidence(standing, mark) == Confidence::Verified
                || (mark.state == CopyState::Evicting && org.members[mark.holder].is_believed());
            is_there && self.silences.get(&mark.holder).is_none_or(|&silence| silence < replace_after)
        };
        let copies =
            standing.marks.iter().filter(stands).map(|mark| (mark.object, org.members[mark.holder].site()));
        Shortfall {
            count: policy::count(copies.clone()),
            need: policy.map_or(Count::ONE, |policy| policy.need()),
            sites: copies.map(|(_, site)| site).collect(),
        }
    }

    /// Plans for this node's leaving. Only a holder that answers can give a lease, so no other counts.
    pub fn leave(&mut self, failed: &BTreeSet<HolderId>) {
        let Self { org, me, presences, .. } = self;
        let is_silent =
            |id: HolderId| presences.get(&id).is_some_and(|presence| !presence.is_worth_calling());
        self.prospects.retain(|prospect| org.members[prospect.holder].id != *me);
        for Prospect { holder, excuse, .. } in &mut self.prospects {
            let id = org.members[*holder].id;
            *excuse = if is_silent(id) {
                Some("does not answer")
            } else {
                failed.contains(&id).then_some("could not fetch it")
            };
        }
        let gone = org.members.iter().filter(|(_, member)| member.id == *me || is_silent(member.id));
        self.silences.extend(gone.map(|(holder, _)| (holder, Duration::MAX)));
    }

    pub fn suppliers(&self, standing: &Standing) -> Suppliers {
        Suppliers::of(self.me, self.org, standing, &self.presences)
    }

    /// Whether a holder may see the blob, and has it in its scopes.
    pub fn covers(&self, Prospect { holder, offer, .. }: &Prospect, blob: BlobIdx) -> bool {
        let org = self.org;
        let sees = |root| {
            org.roster.grant(org.members[*holder].id).is_some_and(|grant| grant.role_in(Some(root)).is_some())
        };
        let mut files = org.blobs.files_with(blob).map(|file| (org.root(file.root), file.path)).peekable();
        if files.peek().is_none() {
            return org
                .blobs
                .named_in(blob)
                .map(|(root, _)| org.root(root).id)
                .any(|root| sees(root) && offer.may_cover(root));
        }
        files.any(|(root, path)| {
            sees(root.id)
                && offer
                    .covers(root.id, &root.salt, || org.names.paths.path(root.top, path).as_bytes().to_vec())
        })
    }

    fn obstacle(&self, prospect: &Prospect, blob: BlobIdx) -> Option<&'static str> {
        match self.org.claims.get(blob, prospect.holder).map(|claim| claim.state()) {
            Some(CopyState::Full | CopyState::Cached | CopyState::Evicting) => Some(HAS_IT),
            _ if !self.covers(prospect, blob) => Some("does not take it"),
            Some(CopyState::Partial) => prospect.excuse,
            _ if prospect.offer.room_bytes < self.org.blobs[blob].content.size.max(1) => {
                Some("has no room for it")
            }
            _ => prospect.excuse,
        }
    }

    /// The holders that are to fetch the blob, and whether it will then have what it needs.
    pub fn choose(&self, blob: BlobIdx, shortfall: &Shortfall<'a>) -> (Vec<HolderId>, bool) {
        let takers = self.prospects.iter().filter(|prospect| self.obstacle(prospect, blob).is_none()).map(
            |Prospect { holder, offer, .. }| {
                let (member, has_begun) = (
                    &self.org.members[*holder],
                    self.org.claims.get(blob, *holder).is_some_and(|claim| claim.stands()),
                );
                Taker {
                    id: member.id,
                    site: member.site(),
                    capacity_bytes: offer.capacity_bytes,
                    is_bound: offer.is_backup || has_begun,
                }
            },
        );
        let Shortfall { count, need, sites } = shortfall;
        let (chosen, count) = placement::choose(
            self.org.blobs[blob].content.hash,
            *need,
            *count,
            sites.clone(),
            takers.collect(),
        );
        (chosen, count.meets(*need))
    }

    /// Like [`Planner::choose`], and takes the blob off the chosen holders' room.
    pub fn assign(&mut self, blob: BlobIdx, shortfall: &Shortfall<'a>) -> (Vec<HolderId>, bool) {
        let (org, (chosen, is_met)) = (self.org, self.choose(blob, shortfall));
        for Prospect { offer, .. } in
            self.prospects.iter_mut().filter(|prospect| chosen.contains(&org.members[prospect.holder].id))
        {
            offer.room_bytes = offer.room_bytes.saturating_sub(org.blobs[blob].content.size);
        }
        (chosen, is_met)
    }

    /// Who is to fetch a blob that is under policy, or why nobody can.
    pub fn outlook(&self, blob: BlobIdx, standing: &Standing) -> String {
        let (suppliers, (chosen, is_met)) =
            (self.suppliers(standing), self.choose(blob, &self.shortfall(standing)));
        if !suppliers.has_own && !suppliers.has_peers() {
            return "no holder that answers has a copy to fetch".to_owned();
        } else if self.prospects.is_empty() {
            return "no holder offers room; start one with --replicate SIZE".to_owned();
        }
        if self.prospects.iter().all(|prospect| self.obstacle(prospect, blob) == Some(HAS_IT)) && !is_met {
            return "each holder with room has it already; add one with --replicate SIZE".to_owned();
        }
        let remarks = self.prospects.iter().filter_map(|prospect| {
            let member = &self.org.members[prospect.holder];
            let remark = match self.obstacle(prospect, blob) {
                _ if chosen.contains(&member.id) => "is to fetch it",
                _ if is_met => return None,
                obstacle => obstacle.unwrap_or("would add no site"),
            };
            Some(format!("{} {remark}", member.name()))
        });
        Some(remarks.sorted().join("; "))
            .filter(|remarks| !remarks.is_empty())
            .unwrap_or_else(|| "a copy is being evicted".to_owned())
    }
}
