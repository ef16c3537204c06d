//! Reads this node's copies from the medium: in turn and paced, on request, and at
//! once when a challenge of one has failed.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::{api, ids::MerkleHash, merkle, text::printable, time::Moment};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Errand, attest,
    index::Indexer,
    pool::{Desk, Readers, groups},
    publish::Publisher,
    ration,
    reader::{Finding, Subject, Unread},
    schedule::{self, Plan, Turn},
};
use crate::{
    activity::{Activity, Meter},
    env::{Env, Random, Tasks, disk::ReadFrom},
    error::{Error, Result},
    home::Rate,
    inventory::{Bookmark, Entry, Health, Local},
    ledger::Ledger,
    storage::Problem,
};

/// The background scrub reads about this long at its allowed rate, then rests and commits.
const SLICE: Duration = Duration::from_secs(4);
const SLICE_FILES: usize = 1000;
/// Timers stop while the machine sleeps, so none is set for longer than this.
const LONGEST_NAP: Duration = Duration::from_secs(60);
/// A plan looks at every file, so news waits this many times as long as the last plan took.
const PLAN_REST: u32 = 20;
const BUCKET_READS: usize = 4;
const WORKER: &str = "scrub";

#[derive(Debug, Default)]
pub struct ScrubReport {
    pub files: u64,
    pub bytes: u64,
    pub damaged: Vec<(Local, String)>,
    pub unread: Vec<(Local, String)>,
    pub flaky: Vec<(Local, String)>,
    /// Those of the unread files that neither changed nor went.
    pub unavailable: u64,
}

struct Scrubbed {
    local: Local,
    /// As it was when the read began.
    entry: Entry,
    began_at: Moment,
    finding: Finding,
    /// The one chunk that was read, if the finding is about no more.
    sample: Option<u64>,
    /// They came from beside the blob.
    new_leaves: Option<Vec<MerkleHash>>,
}

/// How much of a file is read.
#[derive(Clone)]
enum Extent {
    Whole,
    Chunks(Range<u64>),
    Sample,
}

pub struct Scrubber {
    ledger: Arc<Ledger>,
    readers: Readers,
    indexer: Arc<Indexer>,
    activity: Arc<Activity>,
    rate: Rate,
    random: Random,
    tasks: Tasks,
    pace: Mutex<api::ScrubPace>,
}

impl Scrubber {
    pub fn start(
        env: &Env,
        ledger: Arc<Ledger>,
        readers: Readers,
        indexer: Arc<Indexer>,
        activity: Arc<Activity>,
        rate: Rate,
    ) -> Arc<Self> {
        activity.doing(WORKER, "waiting for the next turn");
        let scrubber = Arc::new(Self {
            ledger,
            readers,
            indexer,
            activity,
            rate,
            random: env.random.clone(),
            tasks: env.tasks.clone(),
            pace: Mutex::default(),
        });
        env.tasks.spawn(scrubber.clone().keep_pace());
        env.tasks.spawn(scrubber.clone().answer_failures());
        scrubber
    }

    pub fn pace(&self) -> api::ScrubPace {
        *self.pace.lock()
    }

    /// Scrubs files now, unpaced. Each comes with its size.
    pub async fn scrub(
        self: &Arc<Self>,
        files: Vec<(Local, u64)>,
        errand: Errand,
        meter: Arc<Meter>,
    ) -> Result<ScrubReport> {
        meter.begin("scrubbing", files.len() as u64, files.iter().map(|file| file.1).sum());
        let (this, mut report) = (self.clone(), ScrubReport::default());
        let read = move |desk: &Desk, group: Vec<(Local, u64)>| {
            this.read(desk, group.into_iter().map(|file| (file.0, Extent::Whole)), errand)
        };
        // With no read-ahead, a core hashes one file while it waits for another.
        let mut lots = self.readers.many(files, |file| file.1, 2 * self.readers.cores(), meter, read);
        while let Some(lot) = lots.next().await {
            self.record(lot, &mut report).await?;
        }
        attest::settle(&self.ledger).await?;
        Ok(report)
    }

    /// This blocks.
    fn read(
        &self,
        desk: &Desk,
        files: impl Iterator<Item = (Local, Extent)>,
        errand: Errand,
    ) -> Vec<Scrubbed> {
        let mut scrubbed = Vec::new();
        for (folder, files) in &files.chunk_by(|(local, _)| local.folder) {
            let known = self.ledger.read_blocking(|state, _| {
                let entries = files.filter_map(|(local, extent)| {
                    Some((state.inventory.entry(&local)?.clone(), local, extent))
                });
                Some((state.inventory.folder(folder)?.0.place.clone(), entries.collect_vec()))
            });
            let Some((place, entries)) = known else { continue };
            let mut reader = desk.reader(place, errand);
            for (entry, local, extent) in entries {
                let Some(content) = entry.content().filter(|_| entry.is_here()) else { continue };
                let (began_at, file) = (
                    self.ledger.now().moment,
                    Subject { path: &local.path, signs: entry.signs, is_exact: false },
                );
                let (count, kept) = (merkle::chunk_count(content.size), self.ledger.leaves(content));
                let sample = matches!(extent, Extent::Sample).then(|| self.random.below(count));
                let chunks = match (extent, sample) {
                    (Extent::Chunks(chunks), _) => chunks,
                    (_, Some(chunk)) => chunk..chunk + 1,
                    _ => 0..count,
                };
                let new_leaves = if kept.is_none() { reader.stored_leaves(content) } else { None };
                let finding = match kept.as_ref().or(new_leaves.as_ref()) {
                    Some(leaves) => reader.scrub(&file, content, leaves, chunks),
                    None => reader.examine(&file, ReadFrom::Medium, Some(content), false),
                };
                desk.meter.files_done.add(1);
                let sample = sample.filter(|_| matches!(finding, Finding::Confirmed));
                scrubbed.push(Scrubbed { local, entry, began_at, finding, sample, new_leaves });
            }
            self.activity.scrubbed_bytes.add(reader.bytes_read);
        }
        scrubbed
    }

    async fn record(&self, lot: Vec<Scrubbed>, report: &mut ScrubReport) -> Result<()> {
        for Scrubbed { local, entry, finding, .. } in &lot {
            if let Finding::Unread(unread) = finding {
                match unread {
                    Unread::Changed | Unread::Missing => self.indexer.look_at(local),
                    Unread::Unavailable(_) | Unread::Failed(_) => report.unavailable += 1,
                }
                report.unread.push((local.clone(), unread.reason()));
                continue;
            }
            report.files += 1;
            report.bytes += entry.signs.size;
            if let Finding::Sound { flaky: Some(how), .. } = finding {
                self.indexer.note_flaky(
                    local.folder,
                    Problem { path: local.path.as_bytes().to_vec(), reason: how.clone() },
                );
                report.flaky.push((local.clone(), how.clone()));
            }
        }
        let commit = self.ledger.commit(|draft| {
            let mut damaged = Vec::new();
            for (folder, lot) in &lot.into_iter().chunk_by(|scrubbed| scrubbed.local.folder) {
                if let Some(mut publisher) = Publisher::new(draft, folder) {
                    damaged.extend(lot.filter_map(|scrubbed| enter(&mut publisher, scrubbed)));
                }
            }
            attest::restate(draft);
            Ok(damaged)
        });
        report.damaged.extend(commit.await?);
        Ok(())
    }

    async fn answer_failures(self: Arc<Self>) {
        let mut answered = BTreeMap::new();
        loop {
            let changed = self.ledger.changed();
            let doubted = self.ledger.read(|state, _| {
                let doubted = state.views.orgs().flat_map(|org| {
                    let blobs = org.members.find(state.me).into_iter().flat_map(|me| org.claims.doubted(me));
                    blobs.flat_map(|(blob, doubt)| {
                        let files = state.inventory.with_blob(org.id, org.blobs[blob].content.hash);
                        files.map(|held| ((held.local(), held.entry.signs.size), doubt.heard_at))
                    })
                });
                doubted.collect::<BTreeMap<_, _>>()
            });
            let doubted = doubted.await;
            let files = doubted.iter().filter(|&(file, at)| answered.get(file) != Some(at));
            let files = files.map(|(file, _)| file.clone()).collect_vec();
            answered = doubted;
            if !files.is_empty() {
                // Only a read that begins after the news, by the clock, can clear it.
                tokio::time::sleep(Duration::from_millis(2)).await;
                self.activity.ended(WORKER, self.scrub(files, Errand::Rescue, Arc::default()).await);
            }
            changed.await;
        }
    }

    /// Gives when the plan begins, too. This blocks.
    fn plan(&self) -> (Plan, Moment) {
        let (rate, now) = (self.rate.daily_mean(), self.ledger.now().moment);
        match &self.readers.budget {
            Some(budget) => self.ledger.read_blocking(|state, now| {
                (ration::plan(state, &self.indexer, budget, now.moment, rate), now.moment)
            }),
            None => {
                let is_away = |folder| self.indexer.outlook(folder, |outlook, _| outlook.away.is_some());
                (schedule::plan(&self.ledger, is_away, now, rate), now)
            }
        }
    }

    async fn keep_pace(self: Arc<Self>) {
        loop {
            let mut reshaped = std::pin::pin!(self.ledger.reshaped());
            let this = self.clone();
            let (plan, asked_at) = (self.tasks.blocking(move || this.plan()), Instant::now());
            let (plan, began_at) = plan.await;
            let next_plan = Instant::now() + asked_at.elapsed().min(SLICE) * PLAN_REST;
            *self.pace.lock() = plan.pace;
            let (end, mut turns) = (began_at + plan.length, VecDeque::from(plan.turns));
            // Turns are taken in lots, since each lot is a commit and a batch for every peer.
            let (lot_gap, mut next_lot) = (plan.length / 4, began_at);
            loop {
                let now = self.ledger.now().moment;
                let due = turns.iter().take_while(|turn| turn.due_at <= now).count();
                if due > 0 && now >= next_lot {
                    self.activity.doing(WORKER, "reading the files whose turn has come");
                    let judged =
                        self.activity.ended(WORKER, self.take_turns(turns.drain(..due).collect(), end).await);
                    self.activity.doing(WORKER, "waiting for the next turn");
                    next_lot = now + lot_gap;
                    // Says at once, and not a plan later, that the scrub has caught up.
                    if plan.pace.overdue_files > 0 && judged.is_some_and(|files| files > 0) {
                        break;
                    }
                }
                let now = self.ledger.now().moment;
                let wake = turns.front().map_or(end, |turn| turn.due_at.max(next_lot).min(end));
                if now >= end {
                    break;
                } else if timeout(wake.since(now).min(LONGEST_NAP), reshaped.as_mut()).await.is_ok() {
                    sleep_until(next_plan).await;
                    break;
                }
            }
        }
    }

    /// Gives how many files were judged. Stops early at `end`, so that the plan and the pace that it reports stay current.
    async fn take_turns(self: &Arc<Self>, turns: Vec<Turn>, end: Moment) -> Result<u64> {
        let slice_bytes = self
            .rate
            .at(self.ledger.now().wall)
            .saturating_mul(SLICE.as_secs())
            .max(merkle::CHUNK_BYTES as u64);
        let mut report = ScrubReport::default();
        let (large, small): (Vec<_>, _) = turns.into_iter().partition(|turn| turn.size > slice_bytes);
        let lots = groups(small, |turn| turn.size, SLICE_FILES, slice_bytes)
            .chain(large.into_iter().map(|turn| vec![turn]));
        for lot in lots.sorted_by_key(|lot| lot[0].read_at) {
            let (oldest, rest_until) =
                (lot[0].read_at, self.rest_after(lot.iter().map(|turn| turn.size).sum()));
            let judged_before = report.files;
            if lot[0].size > slice_bytes {
                self.scrub_in_slices(lot[0].local.clone(), oldest, slice_bytes, &mut report).await?;
            } else {
                self.record(self.read_turns(lot).await, &mut report).await?;
                if report.files > judged_before {
                    sleep_until(rest_until).await;
                }
            }
            if self.ledger.now().moment >= end {
                break;
            }
        }
        match report.unread.first().filter(|_| report.unavailable > 0) {
            Some((local, why)) => {
                Err(Error::Failed(format!("cannot scrub {}: {why}", printable(local.path.as_bytes()))))
            }
            None => Ok(report.files),
        }
    }

    /// A disk has them read one after another, so that it seeks little.
    async fn read_turns(self: &Arc<Self>, turns: Vec<Turn>) -> Vec<Scrubbed> {
        let this = self.clone();
        let read = move |desk: &Desk, turns: Vec<Turn>| {
            let files = turns
                .into_iter()
                .map(|turn| (turn.local, if turn.is_sample { Extent::Sample } else { Extent::Whole }));
            this.read(desk, files, Errand::Verify)
        };
        match self.readers.budget {
            Some(_) => {
                self.readers.many(turns, |turn| turn.size, BUCKET_READS, Arc::default(), read).concat().await
            }
            None => self.readers.one(Arc::default(), move |desk| read(desk, turns)).await,
        }
    }

    fn rest_after(&self, bytes: u64) -> Instant {
        Instant::now() + Duration::from_secs_f64(bytes as f64 / self.rate.at(self.ledger.now().wall) as f64)
    }

    /// Keeps a bookmark, so that a node which restarts often still gets through a huge file.
    async fn scrub_in_slices(
        self: &Arc<Self>,
        local: Local,
        read_at: Moment,
        slice_bytes: u64,
        report: &mut ScrubReport,
    ) -> Result<()> {
        let wanted = local.clone();
        let start = self.ledger.read(move |state, now| {
            let entry = state.inventory.entry(&wanted)?;
            let new = Bookmark {
                content: *entry.content()?,
                signs: entry.signs,
                began_at: now.moment,
                next_chunk: 0,
            };
            let kept = state.inventory.underway().bookmark.clone();
            let is_this_read = |kept: &Bookmark| {
                (kept.content, kept.signs) == (new.content, new.signs) && kept.began_at > read_at
            };
            Some(kept.filter(is_this_read).unwrap_or(new))
        });
        let Some(mut bookmark) = start.await else { return Ok(()) };
        let count = merkle::chunk_count(bookmark.content.size);
        loop {
            let chunks = bookmark.next_chunk
                ..count.min(bookmark.next_chunk + slice_bytes / merkle::CHUNK_BYTES as u64);
            let (this, file, rest_until) = (self.clone(), local.clone(), self.rest_after(slice_bytes));
            bookmark.next_chunk = chunks.end;
            let read = self.readers.one(Arc::default(), move |desk| {
                this.read(desk, [(file, Extent::Chunks(chunks))].into_iter(), Errand::Verify)
            });
            let Some(mut slice) = read.await.pop().filter(|slice| slice.entry.signs == bookmark.signs) else {
                return Ok(());
            };
            // Any other finding is about the whole file.
            let is_part = matches!(slice.finding, Finding::Confirmed);
            let kept = (is_part && bookmark.next_chunk < count).then(|| bookmark.clone());
            let is_finished = kept.is_none();
            if is_finished {
                slice.began_at = if is_part { bookmark.began_at } else { slice.began_at };
                self.record(vec![slice], report).await?;
            }
            let save = self.ledger.commit(|draft| {
                draft.inventory.edit_underway(|underway| underway.bookmark = kept);
                Ok(())
            });
            save.await?;
            if is_finished {
                return Ok(());
            }
            sleep_until(rest_until).await;
        }
    }
}

/// Enters a finding unless the entry has moved on meanwhile, and gives it back if it is damage.
fn enter(publisher: &mut Publisher<'_, '_>, scrubbed: Scrubbed) -> Option<(Local, String)> {
    let Scrubbed { local, entry: before, began_at, finding, sample, new_leaves } = scrubbed;
    let reason = if let Finding::Damaged { reason, .. } = &finding { Some(reason.clone()) } else { None };
    let current = publisher
        .entry(&local.path)
        .filter(|now| now.body == before.body && now.signs.look_unedited(&before.signs))?;
    let (mut health, is_outdone) =
        (current.health, current.read_at > began_at || current.health == Health::Changing);
    if let Some((content, leaves)) = before.content().zip(new_leaves) {
        publisher.draft.inventory.keep_leaves(content, leaves);
    }
    if let Some((&content, chunk)) = before.content().zip(sample) {
        attest::note_sample(publisher.draft, publisher.org, content, chunk, began_at);
    } else if !is_outdone {
        let content;
        (content, health) = publisher.judge(before.content().copied(), finding)?;
        if health == Health::Damaged && before.health != Health::Damaged {
            tracing::warn!("{} is damaged: {}", local.path, reason.as_deref().unwrap_or_default());
        }
        publisher.amend(&local.path, |entry| {
            Some(Entry { body: entry.body.map(|_| content), read_at: began_at, health, ..entry })
        });
    }
    Some((local, reason.filter(|_| health == Health::Damaged)?))
}
