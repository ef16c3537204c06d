//! Applies one org's records to its views, and keeps its counts equal to a recount.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use smallvec::SmallVec;
use surety_proto::{
    batch::Batch,
    confidence::Failure,
    ids::{Content, HolderId, OrgId, RootId, RootKey, VersionId},
    manifest::{Body, Version},
    merkle,
    name::Slug,
    path::RelPath,
    policy::{Policies, PolicyWrite},
    record::{Attestation, Check, CopyState, Outcome, Record, Topic},
    roster::Roster,
    time::{Dating, Moment, WallTime},
};

use super::{
    BlobIdx, Coverage, HolderIdx, Root, RootIdx, Word,
    blobs::Blobs,
    claims::Claims,
    counts::{Counts, Facts},
    doubts::Voice,
    members::Members,
    names::Names,
};

/// What this node knows of a batch besides its bytes.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    /// When it was signed, at the latest.
    pub dated_at: Moment,
    pub now: Moment,
    /// Its feed has more than one head.
    pub is_forked: bool,
}

/// Where a ledger record comes from.
#[derive(Clone, Copy)]
struct Source {
    voice: Voice,
    arrival: Arrival,
}

impl Source {
    fn date(self, evidence_at: WallTime) -> Option<Moment> {
        Dating { signed_at: self.voice.signed_at, dated_at: self.arrival.dated_at }.date(evidence_at)
    }
}

pub struct OrgView {
    pub id: OrgId,
    pub roster: Roster,
    /// What the roster is worked out from.
    pub membership: Vec<Batch>,
    /// Only members with the whole org have it.
    pub root_key: Option<RootKey>,
    /// The highest Lamport clock seen.
    pub clock: u64,
    pub members: Members,
    pub policies: Policies,
    pub roots: Vec<Root>,
    pub names: Names,
    pub blobs: Blobs,
    pub claims: Claims,
    pub counts: Counts,
    /// What the saved pages reflect, if there are any.
    pub saved: Option<Coverage>,
    /// Records that were applied since.
    pub unsaved_records: u64,
    pub(super) root_by_id: BTreeMap<RootId, RootIdx>,
    policy_writes: BTreeSet<PolicyWrite>,
}

impl OrgView {
    /// None if the batches hold no charter.
    pub fn new(membership: Vec<Batch>) -> Option<Self> {
        let roster = Roster::of(&membership)?;
        let (root_key, clock, mut members, policies, roots, names, blobs, claims, counts) =
            Default::default();
        let (saved, unsaved_records, root_by_id, policy_writes) = Default::default();
        Members::admit(&mut members, &roster);
        Some(Self {
            id: roster.charter.org(),
            roster,
            membership,
            root_key,
            clock,
            members,
            policies,
            roots,
            names,
            blobs,
            claims,
            counts,
            saved,
            unsaved_records,
            root_by_id,
            policy_writes,
        })
    }

    pub fn slug(&self) -> &Slug {
        &self.roster.charter.slug
    }

    pub fn apply(&mut self, batch: Batch, arrival: Arrival) {
        let Some(author) = self.members.intern(batch.feed.author) else { return };
        let member = self.members.edit(author);
        member.last_signed_at = member.last_signed_at.max(Some(arrival.dated_at));
        self.clock = batch.records.iter().filter_map(Record::clock).fold(self.clock, u64::max);
        match batch.feed.topic {
            Topic::Members => self.apply_membership(batch),
            Topic::Manifest(id) => self.apply_manifest(id, batch.feed.author, batch.records),
            Topic::Ledger => {
                member.forked = arrival.is_forked;
                let voice = Voice { by: author, link: batch.link, signed_at: batch.signed_at };
                self.apply_ledger(Source { voice, arrival }, batch.records);
            }
            Topic::RootKey | Topic::Profile | Topic::Policy => self.apply_settings(author, batch.records),
        }
    }

    fn apply_membership(&mut self, batch: Batch) {
        self.membership.push(batch);
        if let Some(roster) = Roster::of(&self.membership) {
            self.members.admit(&roster);
            self.roster = roster;
            self.find_policies();
        }
    }

    fn apply_settings(&mut self, author: HolderIdx, records: Vec<Record>) {
        for record in records {
            match record {
                Record::RootKey(key) => _ = self.root_key.get_or_insert(key),
                Record::Profile { clock, profile } => {
                    if profile.kind != self.members[author].kind()
                        || profile.bucket.as_ref() != self.members[author].bucket()
                    {
                        self.counts.touch_all(&self.blobs);
                    }
                    self.members.describe(author, clock, profile);
                }
                Record::Policy(write) => {
                    self.policy_writes.insert(write);
                    self.find_policies();
                }
                _ => {}
            }
        }
    }

    fn find_policies(&mut self) {
        let is_granted = |write: &&PolicyWrite| {
            self.roster.members.get(&write.stamp.author).is_some_and(|member| member.grant.writes(write.root))
        };
        let policies = Policies::from_writes(
            &self.policy_writes.iter().filter(is_granted).copied().collect(),
            self.roster.owner,
        );
        if self
            .roots
            .iter()
            .any(|root| policies.of(Some(root.id)).window != self.policies.of(Some(root.id)).window)
        {
            self.counts.touch_all(&self.blobs);
        }
        self.policies = policies;
    }

    fn apply_manifest(&mut self, id: RootId, author: HolderId, records: Vec<Record>) {
        let Some(root) = self.intern_root(id) else { return };
        let place = usize::from(root.0);
        self.unsaved_records += records.len() as u64;
        self.roots[place].assets = OnceLock::new();
        for record in records {
            match record {
                Record::RootName(named) => {
                    (self.roots[place].given_name, self.roots[place].salt) = (Some(named.name), named.salt)
                }
                Record::Claim { stamp, tenure } => {
                    self.roots[place].claim = self.roots[place].claim.max(Some((stamp, tenure)))
                }
                Record::Pruned { before } => {
                    self.roots[place].pruned_before = self.roots[place].pruned_before.max(Some(before))
                }
                Record::Ranking { clock, ranking } => {
                    let kept = self.roots[place].rankings.entry(author).or_default();
                    *kept = (clock, ranking).max(std::mem::take(kept));
                }
                Record::Note { content, note } => {
                    // Writers may disagree, and the order of arrival must not decide.
                    let kept = self.roots[place].notes.entry(self.blobs.intern(content)).or_default();
                    *kept = note.max(std::mem::take(kept));
                }
                Record::Version { path, version, replaces } => self.merge(root, &path, version, &replaces),
                _ => {}
            }
        }
    }

    /// None only if the indices have run out, far past the limit on roots.
    fn intern_root(&mut self, id: RootId) -> Option<RootIdx> {
        self.root_by_id.get(&id).copied().or_else(|| {
            let index = RootIdx(self.roots.len().try_into().ok()?);
            self.roots.push(Root::new(id, index, self.names.intern_root(id)));
            self.root_by_id.insert(id, index);
            Some(index)
        })
    }

    fn merge(&mut self, root: RootIdx, path: &RelPath, version: Version<Content>, replaces: &[VersionId]) {
        let Version { id, stamp, mtime, body } = version;
        let body = body.map(|content| self.blobs.intern(content));
        if let Some(&blob) = body.content() {
            self.blobs.name(blob, root);
        }

        let path = self.names.intern(self.root(root).top, path);
        let before = self.files_at(root, path);
        // A deletion that leaves the bytes under another name is the end of a rename.
        let is_kept = |blob| self.blobs.live_in(blob).any(|(other, names)| other == root && names > 1);
        let (shown, files) = self.names.live(path);
        let is_rename = body == Body::Deleted && shown > 0 && files.into_iter().all(is_kept);
        self.roots[usize::from(root.0)].changes += u64::from(!replaces.is_empty() && !is_rename);
        let is_large = |blob: &BlobIdx| merkle::chunk_count(self.blobs[*blob].content.size) > 1;
        if let Some(&blob) = body.content().filter(|blob| is_large(blob))
            && let Some(earlier) =
                self.names.live(path).1.into_iter().find(|other| *other != blob && is_large(other))
        {
            self.roots[usize::from(root.0)].forerunners.insert(blob, earlier);
        }
        self.names.merge(path, Version { id, stamp, mtime, body }, replaces, &self.members);
        for (file, is_live) in
            before.map(|file| (file, false)).chain(self.files_at(root, path).map(|file| (file, true)))
        {
            self.counts.remove(file.blob, &self.blobs);
            self.blobs.set_live(file, is_live);
        }
    }

    /// Claims get their rows as they come, and counting is twice as fast if that is in the order of their blobs.
    /// Only attestations of different SHA-256s change places, and those do not bear on each other.
    fn line_up(&self, records: &mut [Record]) {
        let hash = |record: &Record| match record {
            Record::Attestation(attestation) => Some(attestation.content.hash),
            _ => None,
        };
        for run in records.chunk_by_mut(|left, right| hash(left).and(hash(right)).is_some()) {
            run.sort_by_cached_key(|record| self.blobs.with_hash(hash(record)?).min());
        }
    }

    fn apply_ledger(&mut self, source: Source, mut records: Vec<Record>) {
        self.unsaved_records += records.len() as u64;
        self.line_up(&mut records);
        for record in records {
            match record {
                Record::Attestation(attestation) => self.attest(source, attestation),
                Record::Check(check) => self.check(source, check),
                Record::Checkpoint(checkpoint) if checkpoint.base <= source.voice.link.number => {
                    self.claims.retire(source.voice.by, &checkpoint, |blob| self.counts.touch(blob));
                }
                _ => {}
            }
        }
    }

    fn attest(&mut self, source @ Source { voice, arrival }: Source, attestation: Attestation) {
        let (holder, number) = (voice.by, voice.link.number);
        let blob = self.blobs.intern(attestation.content);
        self.counts.touch(blob);
        for id in attestation.clears {
            self.claims.doubt_mut(holder, blob).hear(Word::ClearedByScrub(id), voice, arrival.now);
        }
        // An attestation replaces the holder's last of that SHA-256, whatever else it said.
        let namesakes = self.blobs.with_hash(attestation.content.hash);
        let said: SmallVec<_, 2> =
            namesakes.filter_map(|row| Some((row, self.claims.get(row, holder)?.number))).collect();
        if said.iter().any(|&(_, later)| later > number) {
            return;
        }
        for (other, _) in said.into_iter().filter(|&(other, _)| other != blob) {
            self.counts.touch(other);
            self.claims.edit(other, holder).withdraw(number);
        }
        let claim = self.claims.edit(blob, holder);
        let is_gain = !claim.state().can_count()
            && (attestation.state.can_count() || attestation.state == CopyState::Partial);
        self.members.edit(holder).gains += u64::from(is_gain);
        let date = attestation.verified_at.and_then(|time| source.date(time));
        // After a gap or a fork, the claim that is here may not be the one that is restated.
        let repeats = attestation.is_restated && !arrival.is_forked && claim.stands();
        let date = if repeats { date.min(claim.scrubbed_at()) } else { date };
        let is_whole = attestation.bytes_held == attestation.content.size;
        let state =
            if attestation.state.can_count() && !is_whole { CopyState::Partial } else { attestation.state };
        claim.set_condition(state, attestation.damaged, date);
        (claim.object, claim.number) = (attestation.object, number);
    }

    fn check(&mut self, source @ Source { voice, arrival }: Source, check: Check) {
        let (by, number) = (voice.by, voice.link.number);
        let Some(holder) = self.members.intern(check.holder) else { return };
        let (blob, chunk) = (self.blobs.intern(check.content), check.chunk);
        self.counts.touch(blob);
        let (words, date) = match check.outcome {
            Outcome::Failed(id) => {
                (vec![Word::Failed(Failure { id, chunk, verifier: self.members[by].id })], None)
            }
            Outcome::Passed { clears } => (
                clears.into_iter().map(|id| Word::ClearedByPass { id, chunk }).collect(),
                check.at.and_then(|at| source.date(at)),
            ),
        };
        words.into_iter().for_each(|word| self.claims.doubt_mut(holder, blob).hear(word, voice, arrival.now));
        let Some(date) = date else { return };
        let at = match self.claims.sample(blob, holder) {
            Some(old) if old.by != by && old.at >= date => return,
            Some(old) if old.by == by && old.number > number => return,
            Some(old) if old.by == by && check.is_restated && !arrival.is_forked => old.at.min(date),
            _ => date,
        };
        let sample = self.claims.edit_sample(blob, holder);
        (sample.at, sample.by, sample.chunk, sample.number) = (at, by, chunk as u32, number);
    }

    /// Says whose ledgers have two histories. It is kept up to date by [`OrgView::apply`].
    pub fn set_forked(&mut self, is_forked: impl Fn(HolderId) -> bool) {
        for holder in (0..=u16::MAX).take(self.members.all().len()).map(HolderIdx) {
            self.members.edit(holder).forked = is_forked(self.members[holder].id);
        }
    }

    pub fn settle(&mut self, now: Moment) {
        let facts = Facts { blobs: &self.blobs, claims: &self.claims, members: &self.members, now };
        self.counts
            .settle(facts, || self.roots.iter().map(|root| self.policies.of(Some(root.id)).window).collect());
    }
}
