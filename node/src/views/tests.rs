//! Holds the kept counts against a recount that shares no code with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use proptest::{collection::vec, prelude::*};
use surety_proto::{
    checkpoint::Checkpoint,
    ids::*,
    manifest::{Body, Version},
    path::RelPath,
    policy::{PolicyChange, PolicyWrite},
    record::*,
    time::{FileTime, Moment, WallTime},
};

use super::{fixture::*, *};

#[derive(Debug, Clone)]
enum Step {
    Save { root: u8, path: u8, blob: Option<u8> },
    Attest { holder: u8, batch: Vec<Said> },
    Pass { holder: u8, blob: u8 },
    Fail { holder: u8, blob: u8 },
    SetWindow { root: u8, seconds: u8 },
    Wait { seconds: u8 },
    Restart,
}

#[derive(Debug, Clone)]
struct Said {
    blob: u8,
    object: u8,
    is_held: bool,
    has_right_root: bool,
}

fn step() -> impl Strategy<Value = Step> {
    let (holder, blob, often) = (1..4u8, 0..4u8, || prop::bool::weighted(0.85));
    let said = (blob.clone(), 0..6u8, often(), often())
        .prop_map(|(blob, object, is_held, has_right_root)| Said { blob, object, is_held, has_right_root });
    prop_oneof![
            3 => (0..2u8, 0..3u8, prop::option::weighted(0.8, blob.clone())).prop_map(|(root, path, blob)| Step::Save { root, path, blob }),
            6 => (holder.clone(), vec(said, 1..5)).prop_map(|(holder, batch)| Step::Attest { holder, batch }),
            2 => (holder.clone(), blob.clone()).prop_map(|(holder, blob)| Step::Pass { holder, blob }),
            1 => (holder, blob).prop_map(|(holder, blob)| Step::Fail { holder, blob }),
            1 => (0..2u8, 1..20u8).prop_map(|(root, seconds)| Step::SetWindow { root, seconds }),
            3 => (1..8u8).prop_map(|seconds| Step::Wait { seconds }),
    1 => Just(Step::Restart),
        ]
}

#[derive(Default, Clone, Copy)]
struct PlainCopy {
    /// The time of the scrub, and the object.
    attested: Option<(i64, u8)>,
    sampled_at: Option<i64>,
    has_failed: bool,
}

/// Files and bytes, by root and number of verified copies.
type Figures = BTreeMap<(RootId, u32), (u64, u64)>;

#[derive(Default)]
struct Rack {
    fixture: Fixture,
    serial: u64,
    files: BTreeMap<(u8, u8), (VersionId, Option<u8>)>,
    copies: BTreeMap<(u8, u8), PlainCopy>,
    windows: BTreeMap<u8, i64>,
}

impl Rack {
    fn take(&mut self, step: Step) {
        self.serial += 1;
        let (stamp, now) = (Stamp { clock: self.serial, author: identity(0).id() }, self.fixture.now);
        let check = |holder, blob, outcome| Check {
            holder: identity(holder).id(),
            content: content(blob),
            chunk: 0,
            at: Some(WallTime(now)),
            outcome,
            is_restated: false,
        };
        match step {
            Step::Save { root, path, blob } => {
                let id = VersionId(self.serial);
                let replaces =
                    self.files.insert((root, path), (id, blob)).map(|(old, _)| old).into_iter().collect();
                let body = blob
                    .map_or(Body::Deleted, |blob| Body::File { content: content(blob), executable: false });
                let (path, version) = (
                    RelPath::new(&[b'a' + path]).unwrap(),
                    Version { id, stamp, mtime: FileTime::default(), body },
                );
                self.fixture.write(
                    0,
                    Topic::Manifest(RootId([root; 16])),
                    Record::Version { path, version, replaces },
                );
            }
            Step::Attest { holder, batch } => {
                let attest = |Said { blob, object, is_held, has_right_root }| {
                    self.copies.entry((blob, holder)).or_default().attested =
                        (is_held && has_right_root).then_some((now, object));
                    let content = if has_right_root {
                        content(blob)
                    } else {
                        Content { merkle_root: MerkleHash([99; 32]), ..content(blob) }
                    };
                    Record::Attestation(Attestation {
                        content,
                        state: if is_held { CopyState::Full } else { CopyState::Withdrawn },
                        bytes_held: content.size,
                        verified_at: Some(WallTime(now)),
                        object: ObjectId(object.into()),
                        damaged: false,
                        clears: vec![],
                        is_restated: false,
                    })
                };
                let records = batch.into_iter().map(attest).collect();
                self.fixture.write_batch(holder, Topic::Ledger, records);
            }
            Step::Pass { holder, blob } => {
                self.copies.entry((blob, holder)).or_default().sampled_at = Some(now);
                self.fixture.write(
                    0,
                    Topic::Ledger,
                    Record::Check(check(holder, blob, Outcome::Passed { clears: vec![] })),
                );
            }
            Step::Fail { holder, blob } => {
                self.copies.entry((blob, holder)).or_default().has_failed = true;
                self.fixture.write(
                    0,
                    Topic::Ledger,
                    Record::Check(check(holder, blob, Outcome::Failed(FailureId(self.serial)))),
                );
            }
            Step::SetWindow { root, seconds } => {
                self.windows.insert(root, i64::from(seconds) * 1000);
                let change =
                    PolicyChange { window: Some(Duration::from_secs(seconds.into())), ..Default::default() };
                self.fixture.write(
                    0,
                    Topic::Policy,
                    Record::Policy(PolicyWrite { stamp, root: Some(RootId([root; 16])), change }),
                );
            }
            Step::Wait { seconds } => self.fixture.now += i64::from(seconds) * 1000,
            Step::Restart => self.fixture.restart(),
        }
    }

    /// Also gives the bytes that are verified by samples alone.
    fn recount(&self) -> (Figures, u64) {
        let (mut figures, mut sampled_only) = (Figures::new(), 0);
        let live = || self.files.iter().filter_map(|(&(root, _), &(_, blob))| Some((root, blob?)));
        for (root, blob) in live() {
            let windows = live()
                .filter(|file| file.1 == blob)
                .map(|(root, _)| self.windows.get(&root).copied().unwrap_or(i64::MAX / 4));
            let window = windows.min().unwrap();
            let copies = || {
                self.copies
                    .range((blob, 0)..(blob + 1, 0))
                    .filter_map(|(_, copy)| Some((copy.attested?, copy)))
            };
            let verified = copies().filter(|&((scrubbed_at, object), copy)| {
                self.fixture.now - scrubbed_at.max(copy.sampled_at.unwrap_or(0)) < window
                    && self.fixture.now - scrubbed_at < 2 * window
                    && !copies().any(|((_, other), twin)| other == object && twin.has_failed)
            });
            let verified: Vec<_> = verified.map(|(attested, _)| attested).collect();
            let objects: BTreeSet<_> = verified.iter().map(|&(_, object)| object).collect();
            let totals = figures.entry((RootId([root; 16]), objects.len() as u32)).or_default();
            *totals = (totals.0 + 1, totals.1 + content(blob).size);
            if !verified.is_empty()
                && verified.iter().all(|(scrubbed_at, _)| self.fixture.now - scrubbed_at >= window)
            {
                sampled_only += content(blob).size;
            }
        }
        (figures, sampled_only)
    }

    fn kept(&self) -> (Figures, u64) {
        let (org, mut figures, mut sampled_only) = (self.fixture.org(), Figures::new(), 0);
        for group @ Group { standing, .. } in org.counts.groups() {
            let verdict = org.judge(standing, &[]);
            for (&root, &(files, bytes)) in standing.roots.iter().zip(&group.tally.by_root) {
                let listed = org
                    .counts
                    .blobs_in(group)
                    .flat_map(|blob| org.blobs.files_with(blob))
                    .filter(|file| file.root == root);
                assert_eq!(listed.count() as u64, files);
                let totals = figures.entry((org.root(root).id, verdict.count.verified)).or_default();
                *totals = (totals.0 + files, totals.1 + bytes);
                sampled_only += if verdict.is_sampled_only { bytes } else { 0 };
            }
        }
        (figures, sampled_only)
    }
}

#[test]
fn a_checkpoint_retires_a_failure_only_if_it_names_its_batch() {
    let mut rack = Rack { fixture: Fixture::new(), ..Default::default() };
    rack.take(Step::Fail { holder: 1, blob: 0 });
    let failure = rack.fixture.head(0, Topic::Ledger).unwrap();
    for (retired, open) in [(None, 1), (Some(failure.hash), 0)] {
        let checkpoint = Checkpoint::new(failure.number + 1, retired, []);
        rack.fixture.write(0, Topic::Ledger, Record::Checkpoint(checkpoint));
        let org = rack.fixture.org();
        let (holder, blob) =
            (org.members.find(identity(1).id()).unwrap(), org.blobs.find(&content(0)).unwrap());
        assert_eq!(org.claims.open_failures(holder, blob).len(), open);
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn the_kept_counts_equal_a_full_recount(commits in vec(vec(step(), 1..4), 1..40)) {
        let mut rack = Rack { fixture: Fixture::new(), ..Default::default() };
        for commit in commits {
            // As in the node, time alone settles the counts only if they say that they are behind.
            let is_only_waiting = commit.iter().all(|step| matches!(step, Step::Wait { .. }));
            commit.into_iter().for_each(|step| rack.take(step));
            if !is_only_waiting || rack.fixture.views.is_behind(Moment(rack.fixture.now)) {
                rack.fixture.views.settle(Moment(rack.fixture.now));
            }
            prop_assert_eq!(rack.kept(), rack.recount());
        }
    }
}

#[test]
fn a_version_keeps_any_clock_and_mtime_across_a_restart() {
    let mut fixture = Fixture::new();
    let (root, far) = (RootId([1; 16]), 300 * 365 * 24 * 3600);
    let dates = [(0, 0), (-1, 999_999_999), (far, 1), (-far, 1), (i64::MIN, 0), (5, u32::MAX)];
    let cases = itertools::iproduct!([1, u32::MAX.into(), 1 << 32], dates);
    for (number, (clock, (seconds, nanos))) in cases.enumerate() {
        let (id, stamp, mtime) =
            (VersionId(1), Stamp { clock, author: identity(0).id() }, FileTime { seconds, nanos });
        let (path, body) = (
            RelPath::new(number.to_string().as_bytes()).unwrap(),
            Body::File { content: content(1), executable: false },
        );
        let version = Version { id, stamp, mtime, body };
        fixture.write(
            0,
            Topic::Manifest(root),
            Record::Version { path: path.clone(), version, replaces: Default::default() },
        );
        fixture.restart();
        let org = fixture.org();
        let (path, kept) = org.resolve(org.find_root(root).unwrap(), &path).unwrap();
        assert_eq!((kept.stamp, kept.mtime, org.names.live(path).1.len()), (stamp, mtime, 1));
    }
}
