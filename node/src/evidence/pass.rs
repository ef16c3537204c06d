//! One pass over a folder: walk, compare, read what moved, and deal with what is gone.
//!
//! A file that is gone is withdrawn at once, but its deletion is published only by a
//! later pass that finds it gone again and nothing more going. That is how a rename,
//! an editor's save and the start of an `rm -rf` are told from a deletion.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use itertools::Itertools;
use surety_proto::{
    path::RelPath,
    time::{FileTime, Moment, WallTime},
};

use super::{
    Errand, StoreTurn, attest,
    compare::{Candidate, Differences, compare, is_mass_loss},
    pinned::pinned_root,
    pool::{Desk, Readers},
    publish::{Published, Publisher, missing_versions, published_root},
    reader::{Digest, Finding, Subject, Unread},
};
use crate::{
    activity::{Activity, Meter},
    env::disk::ReadFrom,
    error::Result,
    inventory::{Entry, FolderId, Health, Local},
    ledger::Ledger,
    storage::{Absent, Focus, Listing, MountRule, Place, Problem, Wanted},
};

const ENTRIES_PER_COMMIT: usize = 10_000;
/// A file this young and this large may still be inside one long write.
const YOUNG: Duration = Duration::from_secs(2);
const LONG_WRITE_BYTES: u64 = 1 << 20;
/// In the background a file must have been still for as long as reading it would take
/// at this rate, so that a growing one is not read over and over.
const PATIENT_BYTES_PER_SECOND: u64 = 200_000_000;
/// Deletions wait until a folder has lost no file for this long, but no longer than the second.
const LOSSES_QUIET: Duration = Duration::from_secs(3);
const LONGEST_HOLD: Duration = Duration::from_secs(120);

pub struct Pass<'a> {
    pub ledger: &'a Arc<Ledger>,
    pub readers: &'a Readers,
    pub store_turn: &'a StoreTurn,
    pub activity: &'a Arc<Activity>,
    pub meter: &'a Arc<Meter>,
    pub folder: FolderId,
    /// Somebody waits for it.
    pub is_asked_for: bool,
    pub accept_deletes: bool,
    pub mounts: MountRule,
    pub losing: &'a mut Option<Losing>,
}

/// A run of passes that each found files gone.
pub struct Losing {
    since: Moment,
    last_at: Moment,
    files_before: u64,
}

#[derive(Default)]
pub struct Outcome {
    /// What was looked at.
    pub focus: Focus,
    /// Its entries have been taken.
    pub listing: Listing,
    pub flaky: Vec<Problem>,
    /// What needs another look soon.
    pub again: Focus,
    pub published: Published,
    pub files_read: u64,
    /// The size of the files that could not be judged.
    pub unread_bytes: u64,
    /// Whether names may have been left live without their files.
    pub kept_names: bool,
}

/// Two writes within one tick of the file system's clock leave the same times, so a
/// read counts only if it began after that tick.
fn tick_after(ctime: FileTime) -> WallTime {
    WallTime::from(ctime) + Duration::from_millis(if ctime.nanos == 0 { 2020 } else { 20 })
}

struct Read {
    candidate: Candidate,
    began_at: Moment,
    finding: Finding,
}

impl Pass<'_> {
    /// The inner error says why the folder is away. None means that it is no longer in use.
    pub async fn run(self, mut focus: Focus) -> Result<Option<Result<Outcome, String>>> {
        let (folder, mounts) = (self.folder, self.mounts);
        self.ledger.recover().await?;
        let known = self.ledger.read(move |state, _| {
            state
                .inventory
                .folder(folder)
                .map(|(setup, files)| (setup.place.clone(), files.gone.clone(), files.count))
        });
        let Some((place, gone, files_before)) = known.await else { return Ok(None) };
        let is_pin = place.is_pin;
        let _store_turn = if place.is_store { Some(self.store_turn.write().await) } else { None };
        focus.extend(gone.iter().map(RelPath::as_bytes));
        self.meter.begin("walking", 0, 0);

        let (ledger, walked, is_whole) = (self.ledger.clone(), place.clone(), focus.is_everything());
        let survey = self.readers.one(self.meter.clone(), move |desk| {
            let mut source = desk.source(walked);
            let mut listing = source.survey(&focus, mounts)?;
            // A changed mount is news only once, so all under it must be dealt with now.
            if listing.remounted.tops().any(|mount| !focus.covers(mount)) {
                focus = Focus::everything();
                listing = source.survey(&focus, mounts)?;
            }
            let entries = std::mem::take(&mut listing.entries);
            let differences = ledger.read_blocking(|state, _| {
                let (setup, files) = state.inventory.folder(folder)?;
                let Place { is_store, is_remote, .. } = *setup.place;
                let mut differences = compare(
                    entries,
                    &focus,
                    &listing.unseen,
                    files,
                    published_root(&state.views, state.me, setup),
                    pinned_root(&state.views, state.me, setup).as_ref(),
                    is_store,
                );
                if is_store && is_remote {
                    differences.adopt(state.views.org(setup.org)?, state.me);
                }
                Some(differences)
            });
            Ok((Outcome { focus, listing, ..Default::default() }, differences.unwrap_or_default()))
        });
        let survey = if is_whole { self.readers.walks.run(survey).await } else { survey.await };
        let (mut outcome, differences) = match survey {
            Ok(survey) => survey,
            Err(away) => return Ok(Some(Err(away))),
        };
        let Differences { ready, renamed, to_read, mut newly_gone, mut still_gone } = differences;
        if place.is_remote {
            newly_gone = self.confirm_gone(place.clone(), newly_gone).await;
            outcome.files_read += ready.len() as u64;
        }
        if place.is_store {
            self.commit(std::mem::take(&mut newly_gone), |publisher, path| publisher.miss_blob(&path))
                .await?;
        }

        let renamed = Arc::new(renamed);
        if is_pin {
            // Its deletion would take from other devices what this one only ignores.
            let is_left_out = |path: &mut RelPath| outcome.listing.left_out.covers(path.as_bytes());
            let left_out = newly_gone
                .extract_if(.., is_left_out)
                .chain(still_gone.extract_if(.., is_left_out))
                .collect();
            let ignore = |publisher: &mut Publisher<'_, '_>, path| {
                publisher.keep_name(&path);
                publisher.amend(&path, |entry| Some(Entry { is_unpublished: true, ..entry }));
            };
            self.commit(left_out, ignore).await?;
        }

        // Names under a changed mount are kept. Until they are, the mount must stay news.
        let is_remounted = |path: &RelPath| outcome.listing.remounted.covers(path.as_bytes());
        let (mut hidden, newly_gone): (Vec<_>, Vec<_>) = newly_gone.into_iter().partition(is_remounted);
        let (also_hidden, still_gone): (Vec<_>, Vec<_>) = still_gone.into_iter().partition(is_remounted);
        hidden.extend(also_hidden);
        outcome.kept_names = !hidden.is_empty();
        let lose = move |publisher: &mut Publisher<'_, '_>, path| match mounts {
            MountRule::Remembered => publisher.keep_name(&path),
            MountRule::AcceptNew => publisher.amend(&path, |_| None),
        };
        self.commit(hidden, lose).await?;
        let place = self.remember_mounts(place, &outcome.listing).await?;

        let old_names = renamed.clone();
        let enter = move |publisher: &mut Publisher<'_, '_>, (path, entry): (RelPath, Entry)| {
            publisher.enter(path.clone(), entry);
            publisher.end_rename(old_names.get(&path), &path);
        };
        outcome.published += self.commit(ready, enter).await?;
        outcome.again.extend(newly_gone.iter().map(RelPath::as_bytes));
        let is_still_losing = !newly_gone.is_empty();
        self.commit(newly_gone, |publisher, path| {
            publisher.amend(&path, |entry| Some(Entry { is_gone: true, ..entry }))
        })
        .await?;
        let unjudged = self.read(place, to_read, renamed, &mut outcome).await?;

        let now = self.ledger.now().moment;
        if is_still_losing || !still_gone.is_empty() {
            let files_before = files_before + gone.len() as u64;
            let mut losing = self.losing.take().unwrap_or(Losing { since: now, last_at: now, files_before });
            if is_still_losing {
                losing.last_at = now;
            }
            let has_stopped = !is_still_losing && (self.is_asked_for || now >= losing.last_at + LOSSES_QUIET);
            if has_stopped || now >= losing.since + LONGEST_HOLD {
                self.settle_gone(still_gone, losing.files_before, &mut outcome).await?;
            } else {
                outcome.again.extend(still_gone.iter().map(RelPath::as_bytes));
                *self.losing = Some(losing);
            }
        } else {
            *self.losing = None;
        }
        if self.accept_deletes {
            outcome.published += if is_pin {
                self.delete_missing(unjudged).await?
            } else {
                self.bury_missing(unjudged).await?
            };
        }
        attest::settle(self.ledger).await?;
        Ok(Some(Ok(outcome)))
    }

    /// Makes a change for each item, with the attestations that follow, in as few commits as will do.
    async fn commit<T: Send + 'static>(
        &self,
        items: Vec<T>,
        change: impl Fn(&mut Publisher<'_, '_>, T) + Clone + Send + 'static,
    ) -> Result<Published> {
        let (mut items, mut published, folder) = (items.into_iter(), Published::default(), self.folder);
        while items.len() > 0 {
            let (lot, change) = (items.by_ref().take(ENTRIES_PER_COMMIT).collect_vec(), change.clone());
            let commit = self.ledger.commit(move |draft| {
                let Some(mut publisher) = Publisher::new(draft, folder) else {
                    return Ok(Published::default());
                };
                lot.into_iter().for_each(|item| change(&mut publisher, item));
                let published = publisher.published;
                attest::restate(draft);
                Ok(published)
            });
            published += commit.await?;
        }
        Ok(published)
    }

    /// A bucket's listing can leave objects out, so only a clear "no such key" says that one is gone.
    async fn confirm_gone(&self, place: Arc<Place>, unlisted: Vec<RelPath>) -> Vec<RelPath> {
        let folder = self.folder;
        let doubted = self.ledger.read(move |state, _| {
            let sized = |path| {
                let local = Local { folder, path };
                let entry = state.inventory.entry(&local)?;
                let is_known_gone =
                    entry.health == Health::Damaged && entry.signs.mtime == FileTime::default();
                (!is_known_gone).then_some((local.path, entry.signs.size))
            };
            unlisted.into_iter().filter_map(sized).collect_vec()
        });
        let ask = move |desk: &Desk, group: Vec<(RelPath, u64)>| {
            let mut source = desk.source(place.clone());
            let is_gone = |(path, size): &(RelPath, u64)| {
                source.open(path, &Wanted::glance(*size)).err() == Some(Absent::Missing)
            };
            group.into_iter().filter(is_gone).map(|(path, _)| path).collect()
        };
        self.readers.many(doubted.await, |_| 0, 1, self.meter.clone(), ask).concat().await
    }

    async fn remember_mounts(&self, place: Arc<Place>, listing: &Listing) -> Result<Arc<Place>> {
        if place.mounts == listing.mounts {
            return Ok(place);
        }
        let (folder, mounts) = (self.folder, listing.mounts.clone());
        let commit = self.ledger.commit(move |draft| {
            let Some(setup) = draft.inventory.edit_setup().folders.get_mut(&folder) else { return Ok(place) };
            Arc::make_mut(&mut setup.place).mounts = mounts;
            Ok(setup.place.clone())
        });
        commit.await
    }

    /// Gives the paths that are there, or may be, and could not be judged.
    async fn read(
        &self,
        place: Arc<Place>,
        candidates: Vec<Candidate>,
        renamed: Arc<BTreeMap<RelPath, RelPath>>,
        outcome: &mut Outcome,
    ) -> Result<Focus> {
        let size = |candidate: &Candidate| candidate.listed.signs.size;
        self.meter.begin("reading", candidates.len() as u64, candidates.iter().map(size).sum());
        let wall = self.ledger.now().wall;
        let waits = candidates.iter().map(|candidate| tick_after(candidate.listed.signs.ctime).since(wall));
        // A time far ahead is a wrong clock, which no wait would mend.
        if let Some(wait) = waits.filter(|wait| !wait.is_zero() && *wait < 2 * YOUNG).max() {
            tokio::time::sleep(wait).await;
        }

        let (ledger, activity, is_patient) = (self.ledger.clone(), self.activity.clone(), !self.is_asked_for);
        let read = move |desk: &Desk, group: Vec<Candidate>| {
            let mut reader = desk.reader(place.clone(), Errand::Verify);
            let read_one = |candidate: Candidate| {
                let (now, signs) = (ledger.now(), candidate.listed.signs);
                let age = Duration::from_millis(now.wall.0.abs_diff(WallTime::from(signs.ctime).0));
                let finding = if is_patient && age.as_secs() < signs.size / PATIENT_BYTES_PER_SECOND {
                    Finding::Unread(Unread::Changed)
                } else {
                    let file = Subject { path: &candidate.listed.path, signs, is_exact: true };
                    let is_young = age < YOUNG && signs.size > LONG_WRITE_BYTES;
                    reader.examine(&file, ReadFrom::Cache, candidate.expected.as_ref(), is_young)
                };
                desk.meter.files_done.add(1);
                Read { candidate, began_at: now.moment, finding }
            };
            let reads = group.into_iter().map(read_one).collect();
            activity.indexed_bytes.add(reader.bytes_read);
            reads
        };
        let mut unjudged = outcome.listing.unseen.clone();
        let mut lots = self.readers.many(candidates, size, self.readers.cores(), self.meter.clone(), read);
        while let Some(reads) = lots.next().await {
            outcome.files_read += reads.len() as u64;
            for Read { candidate, finding, .. } in &reads {
                let path = candidate.listed.path.as_bytes();
                let problem = |reason| Problem { path: path.to_vec(), reason };
                match finding {
                    Finding::Sound { flaky: Some(how), .. } => outcome.flaky.push(problem(how.clone())),
                    Finding::Sound { digest: Digest { note: Err(fault), .. }, .. } => {
                        outcome.listing.problems.push(problem(format!(
                            "it is a file like any other, with no properties: {fault}"
                        )));
                    }
                    Finding::Unread(unread) => {
                        unjudged.add(path);
                        outcome.unread_bytes += candidate.listed.signs.size;
                        outcome.listing.problems.push(problem(unread.reason()));
                        outcome
                            .again
                            .extend(matches!(unread, Unread::Changed | Unread::Missing).then_some(path));
                    }
                    _ => {}
                }
            }
            let old_names = renamed.clone();
            let enter = move |publisher: &mut Publisher<'_, '_>, read: Read| {
                let path = read.candidate.listed.path.clone();
                enter_read(publisher, read);
                publisher.end_rename(old_names.get(&path), &path);
            };
            outcome.published += self.commit(reads, enter).await?;
        }
        Ok(unjudged)
    }

    async fn settle_gone(&self, gone: Vec<RelPath>, files_before: u64, outcome: &mut Outcome) -> Result<()> {
        let folder = self.folder;
        let find_lost = self.ledger.commit(move |draft| {
            let all = draft.inventory.folder(folder).map(|(_, files)| files.gone.clone()).unwrap_or_default();
            let lost = Publisher::new(draft, folder).map(|publisher| publisher.lost_among(all.iter()));
            Ok(lost.unwrap_or_default().into_iter().cloned().collect::<BTreeSet<_>>())
        });
        let lost = find_lost.await?;
        let keeps_names = is_mass_loss(lost.len() as u64, files_before);
        outcome.kept_names |= keeps_names;
        let gone = gone.into_iter().map(|path| (lost.contains(&path), path)).collect();
        let settle = move |publisher: &mut Publisher<'_, '_>, (is_lost, path): (bool, RelPath)| {
            let was_renamed =
                !is_lost && publisher.entry(&path).is_some_and(|entry| entry.content().is_some());
            if keeps_names && !was_renamed { publisher.keep_name(&path) } else { publisher.delete(&path) }
        };
        outcome.published += self.commit(gone, settle).await?;
        Ok(())
    }

    /// A pin deletes only what it had, and no name that it has yet to fetch.
    async fn delete_missing(&self, unjudged: Focus) -> Result<Published> {
        let folder = self.folder;
        let missing = self.ledger.read(move |state, _| {
            let (setup, files) = state.inventory.folder(folder)?;
            let pinned = pinned_root(&state.views, state.me, setup)?;
            let missing = pinned.missing(files).map(|(path, _)| path);
            Some(missing.filter(|path| !unjudged.covers(path.as_bytes())).collect())
        });
        self.commit(missing.await.unwrap_or_default(), |publisher, path| publisher.delete(&path)).await
    }

    async fn bury_missing(&self, unjudged: Focus) -> Result<Published> {
        let folder = self.folder;
        let missing = self.ledger.read(move |state, _| {
            let (setup, files) = state.inventory.folder(folder)?;
            let (org, root) = published_root(&state.views, state.me, setup)?;
            let missing = missing_versions(org, root, files)
                .into_iter()
                .filter(|(path, _)| !unjudged.covers(path.as_bytes()));
            Some(
                missing
                    .map(|(path, versions)| (path, versions.iter().map(|version| version.id).collect()))
                    .collect(),
            )
        });
        self.commit(missing.await.unwrap_or_default(), |publisher, (path, versions)| {
            publisher.bury(&path, versions)
        })
        .await
    }
}

fn enter_read(publisher: &mut Publisher<'_, '_>, Read { candidate, began_at, finding }: Read) {
    let Candidate { listed, expected } = candidate;
    let before = publisher.entry(&listed.path);
    // A scrub that began later has already said how these same bytes are.
    let later = before.filter(|entry| entry.read_at > began_at && entry.content() == expected.as_ref());
    let later = later.and_then(|entry| Some((*entry.content()?, entry.health, entry.read_at)));
    let was_edited = before.is_some_and(|entry| entry.is_gone || !listed.signs.look_unedited(&entry.signs));
    match later
        .or_else(|| publisher.judge(expected, finding).map(|(content, health)| (content, health, began_at)))
    {
        Some((content, health, read_at)) => {
            publisher.enter(listed.path.clone(), listed.entry(listed.with(content), read_at, health));
        }
        // The old bytes are no longer vouched for, and the name is no deletion.
        None if was_edited => {
            let unjudged = if publisher.is_store { Health::Damaged } else { Health::Changing };
            publisher.amend(&listed.path, |entry| Some(Entry { health: unjudged, is_gone: false, ..entry }));
        }
        None => {}
    }
}
