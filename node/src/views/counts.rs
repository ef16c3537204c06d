//! The kept counts.
//!
//! Live blobs are grouped by their [`Standing`]: which roots use them, and how far
//! each holder's copy can be trusted. A rack has few different standings, so a
//! report adds up groups and not files, and applies policy, sites and "what if this
//! is lost?" as it goes.
//!
//! Blobs are counted again in blocks of neighbours, when one of them changes or its
//! evidence runs out. Each block keeps only its earliest dates, which takes a hundredth
//! of the memory of a queue with every copy in it.

use std::{collections::BTreeMap, time::Duration};

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use smallvec::SmallVec;
use surety_proto::{confidence::Confidence, record::CopyState, time::Moment};

use super::{BlobIdx, HolderIdx, RootIdx, blobs::Blobs, claims::Claims, members::Members};
use crate::tables::growth;

const BLOCK: u32 = 32;
const NEVER: Moment = Moment(i64::MAX);
const UNCOUNTED: u32 = u32::MAX;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    pub roots: SmallVec<RootIdx, 2>,
    pub marks: SmallVec<Mark, 4>,
    /// The shortest window of those roots.
    pub window: Duration,
}

/// One holder's copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub holder: HolderIdx,
    pub confidence: Confidence,
    pub state: CopyState,
    /// The first holder that reaches the same stored bytes, which may be this one.
    pub object: HolderIdx,
    pub is_freshly_scrubbed: bool,
    pub damaged: bool,
}

/// The size of a group of blobs of one standing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tally {
    /// With each blob taken once.
    pub blob_bytes: u64,
    /// Files and their bytes, for each root of the standing in turn.
    pub by_root: SmallVec<(u64, u64), 2>,
}

#[derive(Debug, Default)]
pub struct Group {
    pub standing: Standing,
    pub tally: Tally,
    number: u32,
    blobs: u32,
}

/// What a standing is worked out from.
#[derive(Clone, Copy)]
pub(super) struct Facts<'a> {
    pub blobs: &'a Blobs,
    pub claims: &'a Claims,
    pub members: &'a Members,
    pub now: Moment,
}

#[derive(Debug, Default)]
pub struct Counts {
    groups: Vec<Group>,
    by_standing: BTreeMap<Standing, u32>,
    unused_groups: Vec<u32>,
    /// Each blob's group.
    group_of: Vec<u32>,
    changed_blocks: FixedBitSet,
    /// For each block, when some evidence in it next runs out.
    expiries: Vec<Moment>,
    /// For each holder and block, the oldest date from which one of its copies counts.
    oldest: Vec<Vec<Moment>>,
    next_expiry: Option<Moment>,
}

impl Standing {
    /// `dated` is told each copy's holder, the date that it counts from, and that of its scrub.
    pub(super) fn of(
        blob: BlobIdx,
        Facts { blobs, claims, members, now }: Facts<'_>,
        window: Duration,
        mut dated: impl FnMut(HolderIdx, Option<Moment>, Option<Moment>),
    ) -> Self {
        let (mut marks, mut objects) = (SmallVec::<Mark, 4>::new(), SmallVec::<_, 4>::new());
        for claim in claims.standing(blob) {
            let evidence = claims.evidence(blob, claim, members[claim.holder].kind());
            dated(claim.holder, evidence.counts_from(window), evidence.scrubbed_at);
            let is_twin = |(&object, mark): (_, &Mark)| {
                object == claim.object || members[mark.holder].shares_bucket_with(&members[claim.holder])
            };
            let twin = objects.iter().zip(&marks).position(is_twin);
            objects.push(claim.object);
            marks.push(Mark {
                holder: claim.holder,
                state: claim.state(),
                confidence: evidence.confidence(now, window),
                object: twin.map_or(claim.holder, |twin| marks[twin].holder),
                is_freshly_scrubbed: evidence.is_freshly_scrubbed(now, window),
                damaged: claim.is_damaged(),
            });
        }
        Self { roots: blobs.live_in(blob).map(|(root, _)| root).collect(), marks, window }
    }
}

impl Group {
    /// Adds or takes away a blob with its files. The arithmetic wraps, since a peer
    /// may claim any sizes, and what was added must come off exactly.
    fn shift(&mut self, blob: BlobIdx, blobs: &Blobs, sign: i32) {
        let shift =
            |sum: &mut u64, amount: u64| *sum = sum.wrapping_add(amount.wrapping_mul(i64::from(sign) as u64));
        let size = blobs[blob].content.size;
        self.blobs = self.blobs.wrapping_add_signed(sign);
        shift(&mut self.tally.blob_bytes, size);
        for ((files, bytes), (_, uses)) in self.tally.by_root.iter_mut().zip(blobs.live_in(blob)) {
            shift(files, uses.into());
            shift(bytes, size.wrapping_mul(uses.into()));
        }
    }
}

impl Counts {
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.by_standing.values().map(|&number| &self.groups[number as usize])
    }

    pub fn group_of(&self, blob: BlobIdx) -> Option<&Group> {
        self.groups.get(*self.group_of.get(blob.0 as usize)? as usize)
    }

    pub fn blobs_in<'a>(&'a self, group: &Group) -> impl Iterator<Item = BlobIdx> + use<'a> {
        let wanted = group.number;
        let found = self.group_of.iter().positions(move |&number| number == wanted);
        found.map(|blob| BlobIdx(blob as u32)).take(group.blobs as usize)
    }

    /// The blobs of some groups, in one pass over all.
    pub fn blobs_in_any<'a>(
        &'a self,
        groups: impl Iterator<Item = &'a Group>,
    ) -> impl Iterator<Item = (BlobIdx, &'a Group)> {
        let wanted: FixedBitSet = groups.map(|group| group.number as usize).collect();
        let numbers = if wanted.is_empty() { &[] } else { &self.group_of[..] };
        let found = (0..).zip(numbers).filter(move |&(_, &number)| wanted.contains(number as usize));
        found.map(|(blob, &number)| (BlobIdx(blob), &self.groups[number as usize]))
    }

    fn oldest_by_block(&self, holder: HolderIdx) -> impl Iterator<Item = (Moment, u32)> {
        let dates = self.oldest.get(usize::from(holder.0)).into_iter().flatten();
        dates.copied().zip(0..).filter(|&(date, _)| date != NEVER)
    }

    /// The oldest date from which one of a holder's copies counts.
    pub fn oldest_evidence(&self, holder: HolderIdx) -> Option<Moment> {
        self.oldest_by_block(holder).map(|(date, _)| date).min()
    }

    /// Some live blobs, among which are the `count` that a holder has the oldest evidence for.
    pub fn around_stalest(&self, holder: HolderIdx, count: usize) -> impl Iterator<Item = BlobIdx> {
        let blobs = self
            .oldest_by_block(holder)
            .k_smallest(count)
            .flat_map(|(_, block)| block * BLOCK..(block + 1) * BLOCK);
        blobs.map(BlobIdx).filter(|&blob| self.group_of(blob).is_some())
    }

    pub(super) fn is_behind(&self, now: Moment) -> bool {
        self.next_expiry.is_some_and(|expiry| expiry <= now)
    }

    /// Has the blob counted again when the counts are next settled.
    pub(super) fn touch(&mut self, blob: BlobIdx) {
        self.changed_blocks.grow_and_insert((blob.0 / BLOCK) as usize);
    }

    pub(super) fn touch_all(&mut self, blobs: &Blobs) {
        (0..blobs.len()).step_by(BLOCK as usize).for_each(|blob| self.touch(BlobIdx(blob)));
    }

    /// Must come before a change of the blob's files, so that it takes away what was added.
    pub(super) fn remove(&mut self, blob: BlobIdx, blobs: &Blobs) {
        self.touch(blob);
        self.leave(blob, blobs);
    }

    fn leave(&mut self, blob: BlobIdx, blobs: &Blobs) {
        let Some(number) = self.group_of(blob).map(|group| group.number) else { return };
        self.group_of[blob.0 as usize] = UNCOUNTED;
        let group = &mut self.groups[number as usize];
        group.shift(blob, blobs, -1);
        if group.blobs == 0 {
            self.by_standing.remove(&group.standing);
            self.unused_groups.push(number);
        }
    }

    fn enter(&mut self, blob: BlobIdx, standing: Standing, blobs: &Blobs) {
        let neighbour =
            self.group_of(BlobIdx(blob.0.wrapping_sub(1))).filter(|group| group.standing == standing);
        let known = neighbour.map(|group| group.number).or_else(|| self.by_standing.get(&standing).copied());
        let number = known.unwrap_or_else(|| {
            let number = self.unused_groups.pop().unwrap_or_else(|| {
                self.groups.push(Group::default());
                self.groups.len() as u32 - 1
            });
            let tally =
                Tally { blob_bytes: 0, by_root: std::iter::repeat_n((0, 0), standing.roots.len()).collect() };
            self.by_standing.insert(standing.clone(), number);
            self.groups[number as usize] = Group { standing, tally, number, blobs: 0 };
            number
        });
        self.groups[number as usize].shift(blob, blobs, 1);
        self.group_of[blob.0 as usize] = number;
    }

    /// `windows` gives each root's window, and is called only if there is work.
    pub(super) fn settle(&mut self, facts: Facts<'_>, windows: impl FnOnce() -> Vec<Duration>) {
        let mut blocks = std::mem::take(&mut self.changed_blocks);
        if self.is_behind(facts.now) {
            self.expiries
                .iter()
                .positions(|&expiry| expiry <= facts.now)
                .for_each(|block| blocks.grow_and_insert(block));
        }
        if blocks.is_empty() {
            return;
        }
        let (windows, count) = (windows(), facts.blobs.len());
        let known = self.group_of.len();
        self.group_of.reserve_exact(growth(known, self.group_of.capacity(), count as usize - known));
        self.group_of.resize(count as usize, UNCOUNTED);
        self.expiries.resize(count.div_ceil(BLOCK) as usize, NEVER);
        self.oldest.resize(facts.members.all().len(), Vec::new());
        blocks.ones().for_each(|block| self.recount(block, facts, &windows));
        self.next_expiry = self.expiries.iter().copied().min();
    }

    fn recount(&mut self, block: usize, facts: Facts<'_>, windows: &[Duration]) {
        let (first, blocks, mut expiry) = (block as u32 * BLOCK, self.expiries.len(), NEVER);
        self.oldest.iter_mut().filter_map(|dates| dates.get_mut(block)).for_each(|date| *date = NEVER);
        for blob in (first..facts.blobs.len().min(first + BLOCK)).map(BlobIdx) {
            let roots = facts.blobs.live_in(blob);
            let Some(window) = roots.map(|(root, _)| windows[usize::from(root.0)]).min() else { continue };
            let running_after = facts.now - window;
            let mut first_running = NEVER;
            let standing = Standing::of(blob, facts, window, |holder, counts_from, scrubbed_at| {
                let running =
                    [counts_from, scrubbed_at].into_iter().flatten().filter(|&date| date > running_after);
                first_running = running.fold(first_running, Moment::min);
                let oldest = &mut self.oldest[usize::from(holder.0)];
                oldest.resize(blocks, NEVER);
                oldest[block] = oldest[block].min(counts_from.unwrap_or(NEVER));
            });
            expiry = expiry.min(first_running + window);
            if self.group_of(blob).is_none_or(|group| group.standing != standing) {
                self.leave(blob, facts.blobs);
                self.enter(blob, standing, facts.blobs);
            }
        }
        self.expiries[block] = expiry;
    }
}
