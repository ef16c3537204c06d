//! The statements that feeds carry, as checked types.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    batch::Link,
    charter::Charter,
    checkpoint::Checkpoint,
    grant::Grant,
    ids::{
        Content, FailureId, HolderId, ObjectId, OrgId, RootId, RootKey, RootName, Stamp, VersionId, VolumeId,
    },
    manifest::Version,
    name::{Address, Name},
    note::Note,
    path::RelPath,
    placement::Offer,
    policy::PolicyWrite,
    ranking::Ranking,
    time::WallTime,
};

/// What a feed is about. The order is the one in which feeds are best applied:
/// members before what they wrote, and names before their copies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Topic {
    Members,
    RootKey,
    Profile,
    Policy,
    Manifest(RootId),
    Ledger,
}

/// One author writing on one topic in one org.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FeedId {
    pub org: OrgId,
    pub topic: Topic,
    pub author: HolderId,
}

impl FeedId {
    pub fn is_ledger_of(&self, holder: HolderId) -> bool {
        (self.topic, self.author) == (Topic::Ledger, holder)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Record {
    Charter(Charter),
    Admission { holder: HolderId, grant: Grant },
    Revocation { holder: HolderId, kept: BTreeSet<(Topic, Link)> },
    RootKey(RootKey),
    Profile { clock: u64, profile: Profile },
    Policy(PolicyWrite),
    RootName(RootName),
    Claim { stamp: Stamp, tenure: Tenure },
    Pruned { before: WallTime },
    Ranking { clock: u64, ranking: Ranking },
    Version { path: RelPath, version: Version<Content>, replaces: Vec<VersionId> },
    Note { content: Content, note: Note },
    Attestation(Attestation),
    Check(Check),
    Checkpoint(Checkpoint),
}

impl Record {
    /// Whether the record may stand in `feed`. Ids that are derived must be right.
    pub fn belongs_in(&self, feed: &FeedId) -> bool {
        match self {
            Self::Charter(charter) => feed.topic == Topic::Members && charter.empowers(feed.org, feed.author),
            Self::Admission { .. } | Self::Revocation { .. } => feed.topic == Topic::Members,
            Self::RootKey(_) => feed.topic == Topic::RootKey,
            Self::Profile { .. } => feed.topic == Topic::Profile,
            Self::Policy(_) => feed.topic == Topic::Policy,
            Self::RootName(name) => feed.topic == Topic::Manifest(name.id(feed.org)),
            Self::Claim { .. }
            | Self::Version { .. }
            | Self::Note { .. }
            | Self::Pruned { .. }
            | Self::Ranking { .. } => {
                matches!(feed.topic, Topic::Manifest(_))
            }
            Self::Attestation(_) | Self::Checkpoint(_) => feed.topic == Topic::Ledger,
            // A holder's own failure is a withdrawal.
            Self::Check(check) => {
                feed.topic == Topic::Ledger
                    && (check.holder != feed.author
                        || matches!(&check.outcome, Outcome::Passed { clears } if clears.is_empty()))
            }
        }
    }

    /// The record's Lamport clock, if it has one.
    pub fn clock(&self) -> Option<u64> {
        match self {
            Self::Profile { clock, .. } | Self::Ranking { clock, .. } => Some(*clock),
            Self::Policy(PolicyWrite { stamp, .. })
            | Self::Claim { stamp, .. }
            | Self::Version { version: Version { stamp, .. }, .. } => Some(stamp.clock),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum HolderKind {
    #[default]
    Node,
    Device,
    Bucket,
}

/// How a holder describes itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Profile {
    pub name: Name,
    pub site: Name,
    pub kind: HolderKind,
    pub addresses: Vec<Address>,
    pub volumes: Vec<VolumeId>,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub offer: Option<Offer>,
    pub bucket: Option<BucketClaim>,
}

/// The bucket that a manager signs for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BucketClaim {
    pub label: String,
    /// None for a bucket that is only read.
    pub id: Option<u64>,
    /// Rises at each takeover.
    pub epoch: u32,
}

/// What a claim makes of its root.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tenure {
    Held,
    Released,
    /// Released, and left out of reports while it has no file.
    Forgotten,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CopyState {
    Full,
    Cached,
    Partial,
    Evicting,
    #[default]
    Withdrawn,
}

impl CopyState {
    pub fn can_count(self) -> bool {
        matches!(self, Self::Full | Self::Cached)
    }
}

/// A holder's claim about its copy of a blob.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attestation {
    pub content: Content,
    pub state: CopyState,
    pub bytes_held: u64,
    pub verified_at: Option<WallTime>,
    pub object: ObjectId,
    /// A file of the holder's should have these bytes, and is damaged.
    pub damaged: bool,
    /// Failures that the holder knew of before it began that read.
    pub clears: Vec<FailureId>,
    /// It repeats the claim before, whose date it cannot renew.
    pub is_restated: bool,
}

/// A verifier's record of one challenge.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check {
    pub holder: HolderId,
    pub content: Content,
    pub chunk: u64,
    /// None in one that is restated only for what it clears.
    pub at: Option<WallTime>,
    pub outcome: Outcome,
    /// It repeats the check before, whose date it cannot renew.
    pub is_restated: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// `clears` holds the failures that the verifier knew of before it asked.
    Passed {
        clears: Vec<FailureId>,
    },
    Failed(FailureId),
}

/// A duration as it is signed. The largest value stands for "for ever".
pub fn to_millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}
