//! One copy that is to go, and the others that might stand in for it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use itertools::Itertools;
use smallvec::SmallVec;
use surety_proto::{
    confidence::Confidence,
    ids::{Content, HolderId, ObjectId, OrgId},
    name::Name,
    policy::Count,
    removal::{Assurance, Removal, Step},
    time::Moment,
};

use super::Terms;
use crate::{
    inventory::Local,
    ledger::State,
    peers::Presence,
    views::{BlobIdx, Claim, OrgView},
};

/// This node's files with one blob, in one org, that are to go together.
#[derive(Debug, Clone)]
pub struct Target {
    pub org: OrgId,
    pub content: Content,
    pub locals: SmallVec<Local, 1>,
}

impl Target {
    pub fn group(files: impl IntoIterator<Item = (OrgId, Content, Local)>) -> Vec<Self> {
        let files = files.into_iter().sorted().dedup().chunk_by(|&(org, content, _)| (org, content));
        files
            .into_iter()
            .map(|((org, content), files)| Self {
                org,
                content,
                locals: files.map(|(.., local)| local).collect(),
            })
            .collect()
    }

    /// The store's copies of some blobs.
    pub fn stored(state: &State, blobs: impl IntoIterator<Item = (OrgId, Content)>) -> Vec<Self> {
        Self::group(blobs.into_iter().flat_map(|(org, content)| {
            state.inventory.stored(org, content).map(move |held| (org, content, held.local()))
        }))
    }

    fn others_claims<'a>(
        &self,
        state: &'a State,
    ) -> impl Iterator<Item = (&'a OrgView, BlobIdx, &'a Claim)> + use<'a> {
        let found = state.views.org(self.org).and_then(|org| Some((org, org.blobs.find(&self.content)?)));
        found.into_iter().flat_map(|(org, blob)| {
            let others = org.claims.standing(blob).filter(|claim| {
                org.members[claim.holder].id != state.me
                    && !org.roster.is_revoked(org.members[claim.holder].id)
            });
            others.map(move |claim| (org, blob, claim))
        })
    }

    /// The copy that this node would attest in the place of these.
    fn other_own_copy(&self, state: &State) -> Option<ObjectId> {
        let others = state
            .inventory
            .with_blob(self.org, self.content.hash)
            .filter(|held| held.entry.is_sound() && !self.locals.contains(&held.local()));
        others.map(|held| (!held.is_stored, held.entry.object)).min().map(|(_, object)| object)
    }

    /// Whether this node has another copy, which is no other holder's.
    pub fn has_spare(&self, state: &State) -> bool {
        self.other_own_copy(state)
            .is_some_and(|object| self.others_claims(state).all(|(.., claim)| claim.object != object))
    }

    /// What this node knows the blob to need.
    pub(super) fn need(&self, state: &State, keeps_history: bool) -> Count {
        let need = || {
            let org = state.views.org(self.org)?;
            let blob = org
                .blobs
                .find(&self.content)
                .filter(|&blob| keeps_history || org.counts.group_of(blob).is_some())?;
            Some(org.need_of(blob))
        };
        need().unwrap_or_default()
    }
}

#[derive(Debug, Clone)]
pub struct Refusal {
    pub org: OrgId,
    pub content: Content,
    /// The copies that could be relied on.
    pub left: Count,
    pub need: Count,
    pub reason: String,
}

/// A holder whose copy the ledger shows as verified. It may be this node, with another copy.
pub(super) struct Grantor {
    pub id: HolderId,
    pub name: Name,
    pub site: Name,
    pub object: ObjectId,
    pub answers: bool,
    pub is_self: bool,
}

/// What holds for all copies of one removal.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rules {
    pub trusts_offline: bool,
    pub keeps_history: bool,
    /// The user will delete the files, and so take them from any other holder that reaches them.
    pub leaves_to_user: bool,
}

pub(super) struct Case {
    pub target: Target,
    pub removal: Removal<Name>,
    rules: Rules,
    going: Vec<ObjectId>,
    /// The objects that other holders attest.
    claimed: Vec<ObjectId>,
    /// Those that answer come first.
    grantors: VecDeque<Grantor>,
    /// Why each that was asked gave no lease.
    pub reasons: Vec<String>,
    /// No number of leases would do.
    is_barred: bool,
}

impl Case {
    pub fn open(
        state: &State,
        target: Target,
        rules: Rules,
        presences: &BTreeMap<HolderId, Presence>,
        now: Moment,
    ) -> Self {
        let going = target
            .locals
            .iter()
            .filter_map(|local| state.inventory.entry(local))
            .map(|entry| entry.object)
            .collect_vec();
        let claims = target.others_claims(state).collect_vec();
        let verified = claims
            .iter()
            .filter(|(org, blob, claim)| org.confidence_of(*blob, claim.holder, now) == Confidence::Verified);
        let own = state
            .views
            .org(target.org)
            .and_then(|org| org.members.get(state.me))
            .zip(target.other_own_copy(state));
        let grantors = own
            .into_iter()
            .chain(verified.map(|(org, _, claim)| (&org.members[claim.holder], claim.object)))
            .sorted_by_key(|(member, _)| !presences.get(&member.id).is_none_or(Presence::is_worth_calling))
            // Two managers of one bucket vouch for one copy.
            .unique_by(|(member, _)| member.bucket().map(|bucket| &bucket.label).ok_or(member.id))
            .filter_map(|(member, object)| {
                let (profile, answers) = (
                    member.profile.as_ref()?,
                    presences.get(&member.id).is_none_or(Presence::is_worth_calling),
                );
                Some(Grantor {
                    id: member.id,
                    name: profile.name.clone(),
                    site: profile.site.clone(),
                    object,
                    answers,
                    is_self: member.id == state.me,
                })
            });
        let (grantors, claimed) =
            (grantors.collect(), claims.iter().map(|(.., claim)| claim.object).collect());
        let removal = Removal::new(target.need(state, rules.keeps_history), going.clone());
        let mut case =
            Self { target, removal, rules, going, claimed, grantors, reasons: Vec::new(), is_barred: false };
        let Target { org, content, locals } = &case.target;
        let is_stored = state.inventory.stored(*org, *content).any(|held| locals.contains(&held.local()));
        if is_stored && state.inventory.setup().sets_of(*org).any(|set| set.locked.contains(&content.hash)) {
            case.is_barred = true;
            case.reasons.push("it is locked; `surety shards unlock` frees it".to_owned());
        }
        claims.iter().for_each(|(org, _, claim)| {
            case.bar_if_shared(&org.members[claim.holder].name(), &[claim.object])
        });
        case
    }

    fn bar_if_shared(&mut self, holder: &str, objects: &[ObjectId]) {
        if self.rules.leaves_to_user
            && !self.is_barred
            && objects.iter().any(|object| self.going.contains(object))
        {
            self.is_barred = true;
            self.reasons
                .push(format!("{holder} counts this very file as its copy; release its folder there first"));
        }
    }

    pub fn step(&self) -> Step {
        if self.is_barred { Step::PutBack } else { self.removal.next() }
    }

    /// Who is to be asked next, if anyone. An attestation names one object only, so it takes asking
    /// every holder to know that none has the user's file as well.
    pub fn next_grantor(&mut self) -> Option<Grantor> {
        let (asks_all, asks_another) =
            (self.rules.leaves_to_user && !self.is_barred, self.step() == Step::AskAnother);
        let mut grantors = std::iter::from_fn(|| self.grantors.pop_front());
        grantors.find(|grantor| {
            (asks_all && grantor.answers)
                || (asks_another && (grantor.is_self || self.removal.has_use_for(&grantor.site)))
        })
    }

    /// The grantor's object is the one that it proved.
    pub fn hear_lease(
        &mut self,
        Grantor { name, site, object, is_self, .. }: Grantor,
        terms: Terms,
        asked_at: Duration,
    ) {
        if !is_self {
            self.bar_if_shared(&name, &terms.objects);
        }
        // An own copy that is also another holder's adds nothing to the count.
        let keeps_the_count = is_self && (self.going.contains(&object) || !self.claimed.contains(&object));
        self.removal.hear(if keeps_the_count {
            Assurance::OwnCopy { asked_at }
        } else {
            Assurance::Lease { object, site, need: terms.need, asked_at }
        });
    }

    pub fn hear_silence(&mut self, grantor: Grantor) {
        self.reasons.push(format!("{} does not answer", grantor.name));
        if self.rules.trusts_offline {
            self.removal.hear(Assurance::Offline { object: grantor.object, site: grantor.site });
        }
    }

    /// Plays the removal through as if every holder that answers kept its word.
    pub fn foresee(&mut self) {
        while let Some(grantor) = self.next_grantor() {
            if grantor.answers {
                self.hear_lease(
                    grantor,
                    Terms { need: Count::default(), objects: Vec::new() },
                    Duration::ZERO,
                )
            } else {
                self.hear_silence(grantor)
            }
        }
    }

    pub fn refusal(self) -> Refusal {
        let Target { org, content, .. } = self.target;
        // No holder was asked for a barred copy, so nothing is known of what would be left.
        let (left, need) =
            if self.is_barred { Default::default() } else { (self.removal.left(), self.removal.need()) };
        Refusal { org, content, left, need, reason: self.reasons.join("; ") }
    }
}
