//! Puts holders, files and times into the API's terms.

use std::{collections::BTreeMap, os::unix::ffi::OsStrExt, sync::Arc};

use itertools::Itertools;
use prost::Message;
use prost_types::Timestamp;
use surety_proto::{
    api,
    confidence::Confidence,
    ids::{HolderId, OrgId},
    record::{CopyState, HolderKind},
    text::to_fields,
    time::{Moment, Now},
};

use crate::{
    error::{Error, Result},
    evidence::name_in_root,
    inventory::FolderId,
    ledger::{Caller, Ledger, State},
    peers::Presence,
    removal::{Refusal, Removed},
    views::{Claim, FileRef, Member, OrgView},
};

const REFUSALS_BYTES: usize = 1 << 20;

pub type Presences = BTreeMap<HolderId, Presence>;

pub fn time(now: Now, moment: Option<Moment>) -> Option<Timestamp> {
    moment.map(|moment| now.wall_at(moment).into())
}

/// Whether a sign of two nodes with one key is too new to have lost its cause.
pub fn is_recent(twin_seen_at: Option<Moment>, now: Now) -> bool {
    twin_seen_at.is_some_and(|at| now.moment < at + std::time::Duration::from_secs(600))
}

pub fn confidence(confidence: Confidence) -> i32 {
    i32::from(match confidence {
        Confidence::Unknown => api::Confidence::Unknown,
        Confidence::Failed => api::Confidence::Failed,
        Confidence::Stale => api::Confidence::Stale,
        Confidence::Verified => api::Confidence::Verified,
    })
}

pub fn copy_state(claim: &Claim) -> i32 {
    i32::from(match claim.state() {
        CopyState::Full => api::CopyState::Full,
        CopyState::Cached => api::CopyState::Cached,
        CopyState::Partial => api::CopyState::Partial,
        CopyState::Evicting => api::CopyState::Evicting,
        CopyState::Withdrawn if claim.is_damaged() => api::CopyState::Damaged,
        CopyState::Withdrawn => api::CopyState::Withdrawn,
    })
}

pub fn holder_kind(kind: HolderKind) -> i32 {
    i32::from(match kind {
        HolderKind::Node => api::HolderKind::Node,
        HolderKind::Device => api::HolderKind::Device,
        HolderKind::Bucket => api::HolderKind::S3,
    })
}

/// A holder, without the totals of its copies.
pub fn holder(me: HolderId, org: &OrgView, member: &Member, presences: &Presences, now: Now) -> api::Holder {
    let (presence, is_self) = (presences.get(&member.id).cloned().unwrap_or_default(), member.id == me);
    let unreachable = presence.unreachable(now.moment).filter(|_| !is_self);
    let volumes =
        |member: &Member| member.profile.iter().flat_map(|profile| profile.volumes.clone()).collect_vec();
    let others = org.members.iter().map(|(_, other)| other).filter(|other| other.id != member.id);
    let offer = member.profile.as_ref().and_then(|profile| profile.offer.as_ref());
    let own_volumes = volumes(member);
    let sharing = others.filter(|other| volumes(other).iter().any(|volume| own_volumes.contains(volume)));
    api::Holder {
        holder: member.id.to_string(),
        name: member.name(),
        kind: member.profile.as_ref().map_or(0, |profile| holder_kind(profile.kind)),
        site: member.site().unwrap_or_default().to_owned(),
        is_self,
        reachable: unreachable.is_none(),
        unreachable_reason: unreachable.unwrap_or_default(),
        last_heard_at: time(
            now,
            if is_self { Some(now.moment) } else { presence.heard_at.max(member.last_signed_at) },
        ),
        clock_skew_seconds: presence.clock_skew_ms.map(|millis| millis as f64 / 1000.0),
        capacity_bytes: member.profile.as_ref().map_or(0, |profile| profile.capacity_bytes),
        free_bytes: member.profile.as_ref().map_or(0, |profile| profile.free_bytes),
        shares_file_system_with: sharing.map(Member::name).sorted().collect(),
        forked: member.forked,
        bucket: member.bucket().map(|bucket| bucket.label.clone()).unwrap_or_default(),
        superseded: member.superseded,
        offered_bytes: offer.map_or(0, |offer| offer.capacity_bytes),
        room_bytes: offer.map_or(0, |offer| offer.room_bytes),
        backup: offer.is_some_and(|offer| offer.is_backup),
        cloned: is_recent(presence.twin_seen_at, now),
        ..Default::default()
    }
}

pub fn file_name(label: String, org: &OrgView, file: FileRef) -> api::FileName {
    let (path, path_raw) = to_fields(org.shown_path(file).as_bytes());
    api::FileName { org: label, root: org.root(file.root).name(), path, path_raw }
}

/// A problem with something in one of this node's folders. A mirror's file goes by the
/// name that the org has for its bytes.
pub fn problem(
    state: &State,
    caller: Caller,
    folder: FolderId,
    inside: &[u8],
    reason: String,
) -> Option<api::FileProblem> {
    let (setup, files) = state.inventory.folder(folder)?;
    let org = caller.org(state, setup.org)?;
    let held_as = name_in_root(&state.views, state.me, setup, inside).map(|(root, path)| (root.name(), path));
    let namesake = || {
        let blob = org.blobs.find(files.get(inside)?.content()?)?;
        org.blobs
            .files_with(blob)
            .take(100)
            .find_or_first(|&file| inside.ends_with(org.shown_path(file).as_bytes()))
    };
    let api::FileName { org, root, path, path_raw } = match namesake().filter(|_| held_as.is_none()) {
        Some(file) => file_name(caller.label(state, org), org, file),
        None => {
            let (root, path) = held_as.unwrap_or_else(|| (String::new(), inside.to_vec()));
            let (path, path_raw) = to_fields(&path);
            api::FileName { org: caller.label(state, org), root, path, path_raw }
        }
    };
    // Where the node keeps its folders is for its operator to know.
    let local = caller.require_operator().map(|()| setup.place.locate(inside)).unwrap_or_default();
    let (local_path, local_path_raw) = to_fields(local.as_os_str().as_bytes());
    Some(api::FileProblem { org, root, path, path_raw, local_path, local_path_raw, reason })
}

/// Where the page of a list begins.
pub fn page_start(token: &str) -> Result<u32> {
    let start = if token.is_empty() { Ok(0) } else { token.parse() };
    start.map_err(|_| Error::Invalid("page_token is not one that this node gave".to_owned()))
}

/// The first items, until they fill `room` bytes, so that no answer meets a client's limit.
pub fn first<M: Message>(items: impl IntoIterator<Item = M>, room: usize) -> Vec<M> {
    items.into_iter().take_while_inclusive(leaves_room(room)).collect()
}

/// Says of one item after another whether some of `room` is left.
pub fn leaves_room<M: Message>(mut room: usize) -> impl FnMut(&M) -> bool {
    move |item| {
        room = room.saturating_sub(item.encoded_len());
        room > 0
    }
}

/// How each exchange with a peer went, by the peers' names.
pub fn exchanges(state: &State, outcomes: Vec<(HolderId, Result<()>)>) -> Vec<api::PeerSync> {
    let name = |peer| state.views.orgs().find_map(|org| org.members.get(peer)).map(Member::name);
    let peers = outcomes.into_iter().map(|(peer, outcome)| api::PeerSync {
        holder: peer.to_string(),
        name: name(peer).unwrap_or_else(|| peer.short()),
        synced: outcome.is_ok(),
        reason: outcome.err().map(|error| error.to_string()).unwrap_or_default(),
    });
    peers.sorted_by(|left, right| left.name.cmp(&right.name)).collect()
}

/// Adds up the sizes of the blobs that each holder fetches.
pub fn moves(state: &State, blobs: impl Iterator<Item = (OrgId, HolderId, u64)>) -> Vec<api::Move> {
    let mut moves = BTreeMap::new();
    for (org, holder, size) in blobs {
        let Some(member) = state.views.org(org).and_then(|org| org.members.get(holder)) else { continue };
        let new = || api::Move {
            holder: holder.to_string(),
            name: member.name(),
            site: member.site().unwrap_or_default().to_owned(),
            files: 0,
            bytes: 0,
        };
        let sum = moves.entry(holder).or_insert_with(new);
        (sum.files, sum.bytes) = (sum.files + 1, sum.bytes + size);
    }
    moves.into_values().sorted_by(|left, right| left.name.cmp(&right.name)).collect()
}

pub async fn describe_removal(
    ledger: &Arc<Ledger>,
    caller: Caller,
    Removed { files, bytes, refusals }: Removed,
    dry_run: bool,
) -> api::RemovalResult {
    let read = ledger.read(move |state, _| {
        let refused_files = refusals.len() as u64;
        let refused = refusals.into_iter().filter_map(|Refusal { org, content, left, need, reason }| {
            let org = caller.org(state, org)?;
            let (label, file) = (
                caller.label(state, org),
                org.blobs.find(&content).and_then(|blob| org.blobs.files_with(blob).next()),
            );
            let name = file.map(|file| file_name(label.clone(), org, file)).unwrap_or_default();
            Some(api::Refusal {
                org: label,
                root: name.root,
                path: name.path,
                path_raw: name.path_raw,
                sha256: content.hash.to_string(),
                verified: left.verified,
                sites: left.sites,
                min_verified: need.verified,
                min_sites: need.sites,
                reason,
            })
        });
        let mut refused = first(refused, REFUSALS_BYTES);
        refused.sort_by(|left, right| {
            (&left.org, &left.root, &left.path).cmp(&(&right.org, &right.root, &right.path))
        });
        api::RemovalResult { files, bytes, dry_run, refused_files, refused, ..Default::default() }
    });
    read.await
}
