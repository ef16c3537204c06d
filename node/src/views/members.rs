//! The holders of an org.

use std::collections::BTreeMap;

use surety_proto::{
    ids::HolderId,
    record::{BucketClaim, HolderKind, Profile},
    roster::Roster,
    time::Moment,
};

/// A holder, in few bytes. It has meaning within one org on one node.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct HolderIdx(pub(super) u16);

#[derive(Debug)]
pub struct Member {
    pub id: HolderId,
    pub profile: Option<Profile>,
    profile_clock: u64,
    /// False for a revoked member, and for one that a check named before its admission arrived.
    pub(super) admitted: bool,
    /// Its ledger has two histories, so neither can be believed.
    pub forked: bool,
    /// Another manager has taken its bucket over, and may since have deleted what this one attests.
    pub superseded: bool,
    pub last_signed_at: Option<Moment>,
    /// Rises whenever it gains a copy, or more of one.
    pub gains: u64,
}

impl Member {
    pub fn name(&self) -> String {
        self.profile.as_ref().map_or_else(|| self.id.short(), |profile| (*profile.name).to_owned())
    }

    pub fn site(&self) -> Option<&str> {
        self.profile.as_ref().map(|profile| &*profile.site)
    }

    pub fn kind(&self) -> HolderKind {
        self.profile.as_ref().map(|profile| profile.kind).unwrap_or_default()
    }

    /// Whether its attestations can count. One whose site is not known yet could
    /// pass for a site that it is not at.
    pub fn is_believed(&self) -> bool {
        self.admitted && !self.forked && !self.superseded && self.profile.is_some()
    }

    /// Copies in one bucket count once, whatever their managers say of the objects.
    pub fn shares_bucket_with(&self, other: &Self) -> bool {
        self.bucket().zip(other.bucket()).is_some_and(|(own, other)| own.label == other.label)
    }

    pub fn bucket(&self) -> Option<&BucketClaim> {
        self.profile.as_ref()?.bucket.as_ref()
    }
}

#[derive(Default)]
pub struct Members {
    all: Vec<Member>,
    by_id: BTreeMap<HolderId, HolderIdx>,
}

impl Members {
    pub fn find(&self, id: HolderId) -> Option<HolderIdx> {
        self.by_id.get(&id).copied()
    }

    pub fn get(&self, id: HolderId) -> Option<&Member> {
        self.find(id).map(|index| &self[index]).filter(|member| member.admitted)
    }

    pub fn name_of(&self, id: HolderId) -> String {
        self.find(id).map_or_else(|| id.short(), |index| self[index].name())
    }

    /// The members, by id.
    pub fn iter(&self) -> impl Iterator<Item = (HolderIdx, &Member)> {
        self.by_id.values().map(|&index| (index, &self[index])).filter(|(_, member)| member.admitted)
    }

    /// Everyone that has an index, in their order.
    pub(super) fn all(&self) -> &[Member] {
        &self.all
    }

    /// None only if the indices have run out, far past the limit on members.
    pub(super) fn intern(&mut self, id: HolderId) -> Option<HolderIdx> {
        self.find(id).or_else(|| {
            let index = HolderIdx(self.all.len().try_into().ok()?);
            let (profile, profile_clock, admitted, forked, superseded, last_signed_at, gains) =
                Default::default();
            self.all.push(Member {
                id,
                profile,
                profile_clock,
                admitted,
                forked,
                superseded,
                last_signed_at,
                gains,
            });
            self.by_id.insert(id, index);
            Some(index)
        })
    }

    pub(super) fn edit(&mut self, index: HolderIdx) -> &mut Member {
        &mut self.all[usize::from(index.0)]
    }

    pub(super) fn describe(&mut self, index: HolderIdx, clock: u64, profile: Profile) {
        let member = self.edit(index);
        if (clock, Some(&profile)) > (member.profile_clock, member.profile.as_ref()) {
            (member.profile_clock, member.profile) = (clock, Some(profile));
        }
        let rank = |member: &Member| {
            member.bucket().and_then(|bucket| Some((bucket.id?, (bucket.epoch, member.id))))
        };
        // A revoked manager stays in this, since its deletions do.
        let managers: Vec<_> = self.all.iter().filter_map(rank).collect();
        for member in &mut self.all {
            member.superseded = rank(member)
                .is_some_and(|(id, own)| managers.iter().any(|&(other, rank)| other == id && rank > own));
        }
    }

    pub(super) fn admit(&mut self, roster: &Roster) {
        roster.members.keys().for_each(|&id| _ = self.intern(id));
        self.all.iter_mut().for_each(|member| member.admitted = roster.grant(member.id).is_some());
    }
}

impl std::ops::Index<HolderIdx> for Members {
    type Output = Member;

    fn index(&self, index: HolderIdx) -> &Member {
        &self.all[index.0 as usize]
    }
}
