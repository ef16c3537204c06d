//! The end of a removal: copies that have passed are deleted and withdrawn, and the others return.
//!
//! A blob's fate is durable before its deletion is sent. From then on it stays marked until it is
//! known to be gone, or known to stay.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use surety_proto::path::RelPath;

use super::{Act, Order, Remover, Target, remover::TARGETS_PER_COMMIT};
use crate::{
    error::{Error, Result},
    evidence::attest,
    inventory::{Entry, Fate, FolderId, Health, Keep, Local},
    ledger::{Draft, State},
    storage::Deletion,
};

type Marked = BTreeMap<FolderId, Vec<(RelPath, u64)>>;

/// The marked files with their sizes: those that have a fate, or those that have none.
fn marked(state: &State, has_fate: bool) -> Marked {
    let folders = state.inventory.folders().filter(|(.., files)| files.evicting > 0);
    let marked = folders.map(|(folder, _, files)| {
        let entries = files.iter().filter(|(_, entry)| entry.is_evicting && entry.fate.is_some() == has_fate);
        (folder, entries.map(|(row, entry)| (files.path(row), entry.signs.size)).collect_vec())
    });
    marked.filter(|(_, files)| !files.is_empty()).collect()
}

/// An edit meanwhile has taken the mark off, and the new bytes stay counted.
fn given_up(entry: Entry) -> Option<Entry> {
    match entry.fate {
        _ if !entry.is_evicting => Some(entry),
        Some(Fate::Forgotten) => None,
        _ => Some(Entry { keep: Keep::GivenUp, is_evicting: false, is_gone: false, fate: None, ..entry }),
    }
}

impl Remover {
    pub(super) async fn finish(self: &Arc<Self>, order: &Order, cleared: Vec<Target>) -> Result<()> {
        let fate = match order.act.clone() {
            Act::Release(folders) => {
                self.ledger.commit(move |draft| drop_marked_folders(draft, &folders)).await?;
                return attest::settle(&self.ledger).await;
            }
            Act::Archive => {
                return self
                    .amend(cleared.into_iter().flat_map(|target| target.locals).collect(), given_up)
                    .await;
            }
            Act::Evict => Fate::GivenUp,
            Act::Drop => Fate::Forgotten,
        };
        let mut blobs = Marked::new();
        for Target { content, locals, .. } in &cleared {
            locals.iter().for_each(|local| {
                blobs.entry(local.folder).or_default().push((local.path.clone(), content.size))
            });
        }
        let doom = move |entry: Entry| Some(Entry { fate: entry.is_evicting.then_some(fate), ..entry });
        self.amend(cleared.into_iter().flat_map(|target| target.locals).collect(), doom).await?;
        self.delete(blobs, false).await
    }

    /// What fails holds up nothing else.
    async fn delete(self: &Arc<Self>, blobs: Marked, is_repeat: bool) -> Result<()> {
        let mut outcome = Ok(());
        let lots = blobs.iter().flat_map(|(&folder, blobs)| {
            blobs.chunks(TARGETS_PER_COMMIT).map(move |lot| (folder, lot.to_vec()))
        });
        for (folder, lot) in lots.collect_vec() {
            let store = self.store.clone();
            let delete =
                move || store.bay(folder).map(|bay| bay.stock.delete(&lot, is_repeat).into_iter().zip(lot));
            let (mut gone, mut staying) = (Vec::new(), Vec::new());
            let deletions = self.tasks.blocking(delete).await.map_err(|error| outcome = Err(error));
            for (deletion, (path, size)) in deletions.into_iter().flatten() {
                match deletion {
                    Deletion::Gone => {
                        self.activity.removed_bytes.add(size);
                        gone.push(Local { folder, path });
                    }
                    Deletion::Refused(why) => {
                        outcome =
                            Err(Error::Failed(format!("cannot delete a blob, which stays a copy: {why}")));
                        staying.push(Local { folder, path });
                    }
                    Deletion::Unknown(why) => {
                        outcome = Err(Error::Failed(format!(
                            "cannot tell whether a blob was deleted, so it stays evicting until that is known: {why}"
                        )));
                    }
                }
            }
            self.amend(gone, given_up).await?;
            self.amend(staying, |entry| Some(Entry { fate: None, ..entry })).await?;
        }
        outcome
    }

    async fn amend(
        &self,
        locals: Vec<Local>,
        change: impl Fn(Entry) -> Option<Entry> + Copy + Send + 'static,
    ) -> Result<()> {
        for lot in locals.chunks(TARGETS_PER_COMMIT).map(<[_]>::to_vec).collect_vec() {
            let commit = self.ledger.commit(move |draft| {
                lot.into_iter().for_each(|local| draft.inventory.amend(local, change));
                attest::restate(draft);
                Ok(())
            });
            commit.await?;
        }
        attest::settle(&self.ledger).await
    }

    /// A removal gives up good copies only. This does the same for the folders, symlinks and damaged files
    /// among some entries.
    pub async fn give_up_the_rest(&self, locals: Vec<Local>) -> Result<()> {
        let is_no_copy = |entry: &Entry| entry.content().is_none() || entry.health == Health::Damaged;
        let rest = self.ledger.read(move |state, _| {
            locals.into_iter().filter(|local| state.inventory.entry(local).is_some_and(is_no_copy)).collect()
        });
        let give_up = move |entry: Entry| {
            Some(Entry { keep: if is_no_copy(&entry) { Keep::GivenUp } else { entry.keep }, ..entry })
        };
        self.amend(rest.await, give_up).await
    }

    /// Deals with the copies that a removal left marked.
    pub async fn settle_marks(self: &Arc<Self>) -> Result<()> {
        if self.ledger.read(|state, _| state.inventory.folders().all(|(.., files)| files.evicting == 0)).await
        {
            return Ok(());
        }
        let _turn = self.store.turn.write().await;
        self.ledger.recover().await?;
        let deleted = self.delete(self.ledger.read(|state, _| marked(state, true)).await, true).await;
        self.undo_marks().await.and(deleted)
    }

    /// Returns to their state the marked copies that have no fate. A blob whose disk is away
    /// stays marked, since it may be set aside. The caller has the store's turn.
    pub(super) async fn undo_marks(self: &Arc<Self>) -> Result<()> {
        self.ledger.recover().await?;
        let this = self.clone();
        let put_back = move || {
            let (marked, stores) = this.ledger.read_blocking(|state, _| {
                (marked(state, false), state.inventory.stores().map(|(folder, ..)| folder).collect_vec())
            });
            let (mut there, mut missing) = (Vec::new(), Vec::new());
            for (folder, files) in marked {
                let found = match stores.contains(&folder).then(|| this.store.bay(folder)) {
                    Some(Ok(bay)) => bay.stock.put_back(&files),
                    Some(Err(_)) => continue,
                    None => files.iter().map(|_| Ok(true)).collect(),
                };
                for (is_there, (path, _)) in
                    found.into_iter().zip(files).filter_map(|(found, file)| Some((found.ok()?, file)))
                {
                    if is_there { &mut there } else { &mut missing }.push(Local { folder, path });
                }
            }
            (there, missing)
        };
        let (there, missing) = self.tasks.blocking(put_back).await;
        self.amend(there, |entry| Some(Entry { is_evicting: false, ..entry })).await?;
        self.amend(missing, |entry| {
            (entry.keep == Keep::Full).then_some(Entry {
                is_evicting: false,
                health: Health::Damaged,
                ..entry
            })
        })
        .await
    }
}

fn drop_marked_folders(draft: &mut Draft<'_>, folders: &[FolderId]) -> Result<()> {
    for (setup, files) in folders.iter().filter_map(|&folder| draft.inventory.folder(folder)) {
        if files.iter().any(|(_, entry)| {
            entry.is_sound() && entry.content().is_some_and(|content| draft.names(setup.org, content))
        }) {
            return Err(Error::Conflict("the folder gained a file meanwhile; run this again".to_owned()));
        }
    }
    draft.inventory.release(folders);
    Ok(())
}
