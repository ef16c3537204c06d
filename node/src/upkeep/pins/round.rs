//! One round of changes to a pin, in an order in which each finds its way clear.

use std::{collections::BTreeMap, sync::Arc};

use futures::StreamExt;
use itertools::Itertools;
use surety_proto::{
    ids::{Content, OrgId},
    merkle,
    path::RelPath,
    time::Moment,
};

use super::{
    Pins, Waiting, Working,
    plan::{Plan, Step},
    write::{Change, parcel_of},
};
use crate::{
    activity::Meter,
    error::{Error, Result},
    evidence::{Publisher, attest, groups, pinned_root},
    inventory::{FolderId, Local},
    storage::{Focus, Folder, Leave, Place, Replaces, Sink, Tree, pin_draft_of},
    transfer::{Seed, refusal},
};

/// Bounds how long passes are kept waiting.
const CHANGES_PER_TURN: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Round {
    NoPin,
    /// Its folder has not been walked, or is not there.
    Paused,
    Still,
    Changed,
}

/// A pin that is being written to.
pub struct Site {
    pub folder: FolderId,
    pub org: OrgId,
    pub tree: Arc<Tree>,
    pub meter: Arc<Meter>,
    /// The date of the evidence for what is fetched.
    pub began_at: Moment,
    pub failed: Waiting,
    /// Files that must be written anew to get their mode, since they have other names.
    pub linked: Vec<Step>,
    /// Old bytes that are needed, and could not be stored.
    pub unkept: BTreeMap<Content, Error>,
    pub has_changed: bool,
}

impl Site {
    pub fn new(folder: FolderId, org: OrgId, tree: Arc<Tree>, meter: Arc<Meter>, began_at: Moment) -> Self {
        Self {
            folder,
            org,
            tree,
            meter,
            began_at,
            failed: Waiting::new(),
            linked: Vec::new(),
            unkept: BTreeMap::new(),
            has_changed: false,
        }
    }

    pub fn fail(&mut self, step: Step, why: Error) {
        self.failed.insert(step.name.clone(), (step, why));
    }
}

/// Pairs each file that is to go with a free name that wants its bytes.
fn take_renames(steps: &mut Vec<Step>) -> Vec<Change> {
    let mut leaving = BTreeMap::<Content, Vec<usize>>::new();
    for (place, step) in steps.iter().enumerate().rev().filter(|(_, step)| step.wanted_content().is_none()) {
        step.good_content().inspect(|&&content| leaving.entry(content).or_default().push(place));
    }
    let pairs = steps
        .iter()
        .enumerate()
        .filter(|(_, step)| step.there().is_none())
        .filter_map(|(to, step)| Some((leaving.get_mut(step.wanted_content()?)?.pop()?, to)));
    let (pairs, mut left) = (pairs.collect_vec(), steps.drain(..).map(Some).collect_vec());
    let renames = pairs
        .into_iter()
        .filter_map(|(from, to)| {
            Some(Change::Rename { from: Box::new(left[from].take()?), to: left[to].take()? })
        })
        .collect();
    steps.extend(left.into_iter().flatten());
    renames
}

impl Pins {
    pub(super) async fn round(
        self: &Arc<Self>,
        folder: FolderId,
        working: &Working,
        retries: bool,
    ) -> Result<Round> {
        let _turn = working.turn.lock().await;
        let is_ready = self.indexer.outlook(folder, |outlook, _| {
            outlook.walked_at.is_some() && outlook.away.is_none() && !outlook.is_gone
        });
        let mut again = Focus::default();
        working.waiting.lock().keys().filter(|_| retries).for_each(|name| again.add_change(name.as_bytes()));
        let look = self.ledger.read(move |state, _| {
            let (setup, files) = state.inventory.folder(folder).ok_or(Round::NoPin)?;
            let pinned =
                pinned_root(&state.views, state.me, setup).filter(|_| is_ready).ok_or(Round::Paused)?;
            let mut focus = state.inventory.stirred.take(folder);
            focus.extend(again.tops());
            let plan = if focus.is_empty() { Plan::default() } else { Plan::of(&pinned, files, &focus) };
            Ok((setup.org, setup.place.clone(), plan, focus))
        });
        let (org, place, Plan { mut steps, to_enter }, focus) = match look.await {
            Ok(found) => found,
            Err(round) => return Ok(round),
        };

        let is_spared = |step: &Step, (tried, _): &(Step, _)| {
            !retries && tried.want == step.want && tried.have == step.have
        };
        let spared: Waiting = {
            let waiting = working.waiting.lock();
            let spared = steps
                .extract_if(.., |step| waiting.get(&step.name).is_some_and(|tried| is_spared(step, tried)));
            spared.filter_map(|step| Some((step.name.clone(), waiting.get(&step.name)?.clone()))).collect()
        };
        let drafts = self.indexer.take_drafts(folder);
        let outcome = if steps.is_empty() && to_enter.is_empty() && drafts.is_empty() {
            Ok((Round::Still, Waiting::new()))
        } else {
            let meter = working.meter.lock().insert(Arc::default()).clone();
            let work = async {
                let (planter, top) = (self.planter.clone(), place.path.clone());
                let tree = self.tasks.blocking(move || planter.tree(top)).await?;
                let mut site = Site {
                    has_changed: !to_enter.is_empty(),
                    ..Site::new(folder, org, tree, meter, self.ledger.now().moment)
                };
                self.enter_again(folder, to_enter).await?;
                self.take_steps(&mut site, place, steps).await?;
                let kept = site
                    .failed
                    .keys()
                    .chain(working.waiting.lock().keys())
                    .map(pin_draft_of)
                    .sorted()
                    .collect_vec();
                let clear = move || {
                    let is_stale = |draft: &&RelPath| {
                        kept.binary_search_by(|name| name.as_bytes().cmp(draft.split().1)).is_err()
                    };
                    drafts.iter().filter(is_stale).for_each(|draft| site.tree.clear_draft(draft));
                };
                self.tasks.blocking(clear).await;
                Ok((if site.has_changed { Round::Changed } else { Round::Still }, site.failed))
            };
            work.await
        };
        *working.meter.lock() = None;
        let Ok((round, failed)) = outcome else {
            self.ledger.read(move |state, _| state.inventory.stirred.note(folder, b"")).await;
            return outcome.map(|(round, _)| round);
        };
        let mut waiting = working.waiting.lock();
        if !focus.is_empty() {
            waiting.retain(|name, _| !focus.covers(name.as_bytes()));
        }
        waiting.extend(spared.into_iter().chain(failed));
        Ok(round)
    }

    async fn enter_again(&self, folder: FolderId, names: Vec<RelPath>) -> Result<()> {
        for lot in groups(names, |_| 0, CHANGES_PER_TURN, 1) {
            let _turn = self.indexer.turn(folder).await;
            let commit = self.ledger.commit(move |draft| {
                if let Some(mut publisher) = Publisher::new(draft, folder) {
                    for name in lot {
                        let entry = publisher.entry(&name).filter(|entry| entry.is_sound()).cloned();
                        entry.into_iter().for_each(|entry| publisher.enter(name.clone(), entry));
                    }
                }
                attest::restate(draft);
                Ok(())
            });
            commit.await?;
        }
        Ok(())
    }

    async fn take_steps(
        self: &Arc<Self>,
        site: &mut Site,
        place: Arc<Place>,
        steps: Vec<Step>,
    ) -> Result<()> {
        let mut steps = self.with_leave(site, place, steps).await;
        let wanted = steps.iter().filter_map(Step::wanted_content);
        site.meter.begin("fetching", wanted.clone().count() as u64, wanted.map(|content| content.size).sum());

        let mut changes = steps
            .extract_if(.., |step| step.wants_folder() && step.there().is_none())
            .map(Change::Make)
            .collect_vec();
        changes.extend(take_renames(&mut steps));
        for rename in self.change(site, changes).await? {
            // Its bytes are then copied, and the old name deleted.
            if let Change::Rename { from, to } = rename {
                [&from.name, &to.name].into_iter().for_each(|name| drop(site.failed.remove(name)));
                steps.extend([*from, to]);
            }
        }
        // A name that goes from file to folder, or back, is emptied in this round and filled in the next.
        let blocked = steps.iter().filter(|step| step.wants_folder()).map(|step| step.name.as_bytes());
        let mut closed = Focus::default();
        closed.extend(blocked);
        steps.retain(|step| step.there().is_some() || !closed.covers(step.name.as_bytes()));
        let (leaving, mut steps): (Vec<_>, Vec<_>) = steps
            .into_iter()
            .partition(|step| step.want.is_none() || step.wants_folder() || step.has_folder());

        let is_in_place =
            |step: &mut Step| step.wanted_content().is_none_or(|wanted| step.good_content() == Some(wanted));
        let (mut changes, modes): (Vec<_>, _) = steps
            .extract_if(.., is_in_place)
            .map(Change::Make)
            .partition(|change| change.step().wanted_content().is_none());
        self.change(site, modes).await?;
        steps.append(&mut site.linked);
        // New names come first, so that a conflict's copy is made while its bytes are in the folder.
        let (new, replacing) = steps.into_iter().partition(|step| step.there().is_none());
        self.fetch(site, new).await?;
        self.fetch(site, replacing).await?;
        changes.extend(
            leaving.into_iter().sorted_by(|left, right| right.name.cmp(&left.name)).map(Change::Remove),
        );
        self.change(site, changes).await.map(drop)
    }

    /// The steps that may be taken, and whose names are as the last pass saw them.
    async fn with_leave(&self, site: &mut Site, place: Arc<Place>, steps: Vec<Step>) -> Vec<Step> {
        let (mut folder, tree) = (Folder::new(self.disk.clone(), place, false), site.tree.clone());
        let check = move || {
            let names =
                steps.iter().map(|step| (&step.name, step.wants_folder() || step.has_folder())).collect_vec();
            let leaves = folder.leaves_to_write(&names);
            let judged = steps.into_iter().zip(leaves).filter_map(|(step, leave)| {
                let verdict = match leave {
                    Leave::Never => return None,
                    Leave::NotNow(why) => Err(Error::Failed(why)),
                    Leave::Given => step.as_seen(&tree).map(drop).map_err(refusal),
                };
                Some((step, verdict))
            });
            judged.collect_vec()
        };
        let mut free = Vec::new();
        for (step, verdict) in self.tasks.blocking(check).await {
            match verdict {
                Ok(()) => free.push(step),
                Err(why) => {
                    self.indexer.look_at(&Local { folder: site.folder, path: step.name.clone() });
                    site.fail(step, why);
                }
            }
        }
        free
    }

    async fn fetch(self: &Arc<Self>, site: &mut Site, steps: Vec<Step>) -> Result<()> {
        let seed = |step: &Step| {
            let replaces = step.there().map_or(Replaces::Nothing, |entry| Replaces::Untouched(entry.signs));
            Some(Seed {
                parcel: parcel_of(step, replaces),
                content: *step.wanted_content()?,
                author: step.want.as_ref()?.author,
            })
        };
        let seeds = steps.iter().filter_map(seed).collect_vec();
        if seeds.is_empty() {
            return Ok(());
        }
        let mut steps: BTreeMap<_, _> = steps.into_iter().map(|step| (step.name.clone(), step)).collect();
        let mut drafts = self.planter.draft(site.org, site.tree.clone(), seeds, site.meter.clone()).await;
        while let Some(group) = drafts.next().await {
            let (mut changes, mut spoilt) = (Vec::new(), Vec::new());
            for (parcel, size, drafted) in group {
                let Some(step) = steps.remove(&parcel.path) else { continue };
                match drafted {
                    Ok(Some(leaves)) => changes.push(Change::Name(step, leaves)),
                    // Somebody has just put the same bytes there.
                    Ok(None) => self.indexer.look_at(&Local { folder: site.folder, path: step.name }),
                    Err(why) => {
                        let can_resume =
                            matches!(why, Error::Unreachable(_)) && merkle::chunk_count(size) > 1;
                        spoilt.extend((!can_resume).then_some(parcel));
                        site.fail(step, why);
                    }
                }
            }
            let tree = site.tree.clone();
            self.tasks.blocking(move || spoilt.iter().for_each(|parcel| tree.abort(parcel))).await;
            self.change(site, changes).await?;
        }
        Ok(())
    }

    /// Gives the changes that failed.
    pub(super) async fn change(
        self: &Arc<Self>,
        site: &mut Site,
        changes: Vec<Change>,
    ) -> Result<Vec<Change>> {
        let mut failed = Vec::new();
        for lot in groups(changes, |_| 0, CHANGES_PER_TURN, 1) {
            let _turn = self.indexer.turn(site.folder).await;
            // A pass whose commit failed has left its edit looking published, and so like an old version (P5).
            self.ledger.recover().await?;
            let lot = self.still_wanted(site, lot).await;
            self.spare(site, &lot).await?;
            failed.extend(self.write(site, lot).await?);
        }
        Ok(failed)
    }

    /// A pass or a peer may have had news since the plan was made, and that brings another round.
    async fn still_wanted(&self, site: &Site, changes: Vec<Change>) -> Vec<Change> {
        let (folder, tree, ledger) = (site.folder, site.tree.clone(), self.ledger.clone());
        let sort = move || {
            let (current, outdated): (Vec<_>, Vec<_>) = ledger.read_blocking(|state, _| {
                let pin = state
                    .inventory
                    .folder(folder)
                    .and_then(|(setup, files)| Some((pinned_root(&state.views, state.me, setup)?, files)));
                let is_current = |step: &Step| {
                    pin.as_ref().is_some_and(|(pinned, files)| {
                        let entry = files.get(step.name.as_bytes());
                        step.has_entry(entry) && pinned.shows(&step.name).as_ref() == step.wanted()
                    })
                };
                let sorted =
                    changes.into_iter().partition::<Vec<_>, _>(|change| change.steps().all(is_current));
                sorted
                    .1
                    .iter()
                    .flat_map(Change::steps)
                    .for_each(|step| state.inventory.stirred.note(folder, step.name.as_bytes()));
                sorted
            });
            outdated.iter().for_each(|change| change.abort(&tree));
            current
        };
        self.tasks.blocking(sort).await
    }
}
