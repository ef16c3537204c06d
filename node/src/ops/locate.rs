//! One file's copies, each with its evidence.

use itertools::Itertools;
use surety_proto::{api, confidence::Confidence, record::CopyState, time::Now};

use super::{
    describe::{self, Presences},
    select::{Extent, Selection},
};
use crate::{
    error::{Error, Result},
    ledger::State,
    views::{BlobIdx, Claim, OrgView},
};

pub fn locate(
    state: &State,
    selections: &[Selection<'_>],
    presences: &Presences,
    now: Now,
) -> Result<api::LocateResponse> {
    // Each org counts for itself, so a blob that is in several is shown where it is live.
    let files = selections.iter().filter_map(|selection| match &selection.extent {
        Extent::File(blob, files) => Some((selection, *blob, files.first())),
        _ => None,
    });
    let Some((Selection { org, label, .. }, blob, file)) = files.find_or_first(|(.., file)| file.is_some())
    else {
        return Err(Error::Invalid(
            "that is not one file; `surety copies` reports on a folder, root or org".to_owned(),
        ));
    };
    let unnamed = || api::FileName { org: label.clone(), ..Default::default() };
    let name = file.map_or_else(unnamed, |&file| describe::file_name(label.clone(), org, file));
    let (content, verdict) = (org.blobs[blob].content, org.judge(&org.standing_of(blob, now.moment), &[]));
    let copies = org.blobs.with_hash(content.hash).flat_map(|row| {
        org.claims.standing(row).map(move |claim| {
            let copy = copy(state, org, row, claim, presences, now);
            let reason = "its size or Merkle root differs from the file's".to_owned();
            if row == blob {
                copy
            } else {
                api::Copy { confidence: api::Confidence::Unknown.into(), reason, ..copy }
            }
        })
    });
    Ok(api::LocateResponse {
        org: name.org,
        root: name.root,
        path: name.path,
        path_raw: name.path_raw,
        sha256: content.hash.to_string(),
        size: content.size,
        merkle_root: content.merkle_root.to_string(),
        verified: verdict.count.verified,
        sites: verdict.count.sites,
        min_verified: verdict.policy.min_verified,
        min_sites: verdict.policy.min_sites,
        copies: copies.sorted_by(|left, right| left.name.cmp(&right.name)).collect(),
        as_of: Some(now.wall.into()),
    })
}

fn copy(
    state: &State,
    org: &OrgView,
    blob: BlobIdx,
    claim: &Claim,
    presences: &Presences,
    now: Now,
) -> api::Copy {
    let member = &org.members[claim.holder];
    let holder = describe::holder(state.me, org, member, presences, now);
    let (window, confidence) = (org.window_of(blob), org.confidence_of(blob, claim.holder, now.moment));
    let (counts_from, sample) = (org.counts_from(blob, claim.holder), org.claims.sample(blob, claim.holder));
    let twin = org.claims.standing(blob).find(|other| {
        (other.object == claim.object || org.members[other.holder].shares_bucket_with(member))
            && other.holder != claim.holder
            && claim.state() != CopyState::Partial
    });
    let twin = twin.map(|twin| org.members[twin.holder].name());
    let reason = match (confidence, org.claims.open_failures(claim.holder, blob).first(), &twin) {
        (Confidence::Verified | Confidence::Stale, ..) => String::new(),
        (Confidence::Unknown, ..) if member.forked => "its holder's ledger has two histories".to_owned(),
        (Confidence::Unknown, ..) if claim.state() == CopyState::Partial => "it is being fetched".to_owned(),
        (Confidence::Unknown, ..) if claim.state() == CopyState::Evicting => "it is being removed".to_owned(),
        (Confidence::Unknown, ..) => "there is no usable evidence for it".to_owned(),
        (Confidence::Failed, ..) if !claim.state().can_count() => "its holder found it damaged".to_owned(),
        (Confidence::Failed, Some(failure), _) => {
            format!("chunk {} failed a challenge by {}", failure.chunk, org.members.name_of(failure.verifier))
        }
        (Confidence::Failed, None, twin) => {
            format!("the same bytes failed on {}", twin.as_deref().unwrap_or("another holder"))
        }
    };
    api::Copy {
        holder: holder.holder,
        name: holder.name,
        kind: holder.kind,
        site: holder.site,
        state: describe::copy_state(claim),
        confidence: describe::confidence(confidence),
        reachable: holder.reachable,
        scrubbed_at: describe::time(now, claim.scrubbed_at()),
        challenged_at: describe::time(now, sample.map(|sample| sample.at)),
        challenged_by: sample.map(|sample| org.members[sample.by].name()),
        verified_until: describe::time(
            now,
            counts_from.filter(|_| reason.is_empty()).map(|from| from + window),
        ),
        same_bytes_as: twin,
        reason,
    }
}
