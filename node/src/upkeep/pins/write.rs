//! Makes a lot of changes in a pin's folder, durably, and then in its entries.

use std::{io, sync::Arc};

use itertools::{Either, Itertools};
use surety_proto::{
    ids::{MerkleHash, OrgId},
    manifest::Body,
    time::Moment,
};

use super::{Pins, plan::Step, round::Site};
use crate::{
    env::disk::Signs,
    error::{Doing, Error, Result},
    evidence::attest,
    inventory::{Entry, FolderId, Health, Keep, Local},
    ledger::{Draft, State},
    storage::{Landed, Parcel, Replaces, Sink, Tree, pin_draft_of},
    transfer::refusal,
};

#[derive(Debug, Clone)]
pub enum Change {
    /// Gives a fetched draft its name.
    Name(Step, Vec<MerkleHash>),
    /// Makes a folder or a symlink, or sets the executable bit.
    Make(Step),
    Rename {
        from: Box<Step>,
        to: Step,
    },
    Remove(Step),
}

/// What must happen to the bytes under a name before they go.
#[derive(Clone)]
enum Before {
    Nothing,
    /// No copy of them is known, so they are copied to `corrupt/`.
    Saving,
    /// They are needed, and could not be stored.
    Waiting(Error),
}

/// Why a change was not made.
enum Unmade {
    /// The file's mode is that of a hard link elsewhere too.
    Linked,
    /// The folder has files that are not synced.
    FolderStays,
    Failed(Error),
}

impl From<Error> for Unmade {
    fn from(why: Error) -> Self {
        Self::Failed(why)
    }
}

pub fn parcel_of(step: &Step, replaces: Replaces) -> Parcel {
    Parcel {
        draft: pin_draft_of(&step.name),
        mtime: step.want.as_ref().map(|want| want.mtime),
        executable: matches!(step.wanted(), Some(Body::File { executable: true, .. })),
        ..Parcel::new(step.name.clone(), replaces)
    }
}

impl Step {
    /// The signs of what is under the name, if it is as the last pass saw it. This blocks.
    pub fn as_seen(&self, tree: &Tree) -> io::Result<Option<Signs>> {
        match self.there() {
            None if self.want.is_none() && !self.have.as_ref().is_some_and(Entry::is_ignored) => Ok(None),
            there => tree.as_seen(&self.name, there.map(|entry| (&entry.body, entry.signs))),
        }
    }

    /// Whether the name's entry is still the one that the step was planned on.
    pub fn has_entry(&self, now: Option<&Entry>) -> bool {
        let unread = |entry: &Entry| Entry { read_at: Moment::default(), ..entry.clone() };
        self.have.as_ref().map(unread) == now.map(unread)
    }
}

impl Change {
    pub fn step(&self) -> &Step {
        let (Self::Name(step, _) | Self::Make(step) | Self::Remove(step) | Self::Rename { to: step, .. }) =
            self;
        step
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        let from = if let Self::Rename { from, .. } = self { Some(&**from) } else { None };
        from.into_iter().chain([self.step()])
    }

    /// The step, if the folder is to lose a file's bytes by it.
    pub fn loses(&self) -> Option<&Step> {
        let step = self.step();
        let stays = step.good_content().is_some() && step.good_content() == step.wanted_content();
        (!stays && step.there()?.content().is_some()).then_some(step)
    }

    pub fn abort(&self, tree: &Tree) {
        if let Self::Name(step, _) = self {
            tree.abort(&parcel_of(step, Replaces::Nothing));
        }
    }

    /// Gives what is then under the name, or else a draft that is ready for it.
    fn make(&self, tree: &Tree, before: Before) -> Result<Either<Option<Landed>, Parcel>, Unmade> {
        let step = self.step();
        let seen = step.as_seen(tree).map_err(refusal)?;
        match before {
            Before::Nothing => {}
            Before::Saving => tree.save(&step.name).doing("save its bytes to corrupt/")?,
            Before::Waiting(why) => return Err(why.into()),
        }
        let parcel = parcel_of(step, seen.map_or(Replaces::Nothing, Replaces::Untouched));
        let made = match (self, seen, step.wanted()) {
            (Self::Name(..), ..) => return Ok(Either::Right(parcel)),
            (Self::Rename { from, .. }, ..) => {
                tree.shift(&from.name, &step.name, from.there().map_or_default(|entry| entry.signs)).map(Some)
            }
            (Self::Make(_), Some(seen), Some(Body::File { executable, .. })) => {
                tree.set_executable(&step.name, *executable, seen).map(Some)
            }
            (Self::Make(_), _, Some(body)) => tree.make(&parcel, body).map(Some),
            (_, None, _) => Ok(None),
            _ if step.has_folder() => tree.take_folder_away(&step.name).map(|()| None),
            (_, Some(seen), _) => tree.take_away(&step.name, seen).map(|()| None),
        };
        made.map(Either::Left).map_err(|cause| match cause.kind() {
            io::ErrorKind::TooManyLinks
                if matches!(self, Self::Make(_)) && step.wanted_content().is_some() =>
            {
                Unmade::Linked
            }
            io::ErrorKind::DirectoryNotEmpty => Unmade::FolderStays,
            _ => refusal(cause).into(),
        })
    }

    fn enter(
        &self,
        draft: &mut Draft<'_>,
        local: impl Fn(&Step) -> Local,
        landed: Option<Landed>,
        began_at: Moment,
    ) {
        let kept = match self {
            Self::Rename { from, .. } => draft.inventory.put(local(from), None),
            Self::Make(step) => step.have.clone(),
            _ => None,
        };
        let entry =
            landed.zip(self.step().wanted()).map(|(Landed { signs, object, executable, .. }, body)| {
                // Some file systems keep no executable bit, which must not look like an edit.
                let body = body
                    .content()
                    .map_or_else(|| body.clone(), |&content| Body::File { content, executable });
                Entry::new(body, signs, object, kept.map_or(began_at, |entry| entry.read_at))
            });
        draft.inventory.put(local(self.step()), entry);
        if let (Self::Name(_, leaves), Some(content)) = (self, self.step().wanted_content()) {
            draft.inventory.keep_leaves(content, leaves.clone());
        }
    }
}

/// None if the bytes are needed, and are nowhere else.
fn before(state: &State, folder: FolderId, org: OrgId, change: &Change) -> Option<Before> {
    let Some((step, content)) = change.loses().and_then(|step| Some((step, step.there()?.content()?))) else {
        return Some(Before::Nothing);
    };

    let entry = state.inventory.entry(&Local { folder, path: step.name.clone() })?;
    if entry.health == Health::Damaged || state.views.org(org)?.blobs.find_named(content).is_none() {
        return Some(Before::Saving);
    }
    (entry.keep == Keep::GivenUp || state.inventory.has_stored(org, *content)).then_some(Before::Nothing)
}

impl Pins {
    /// Gives the changes that failed. The caller has the folder's turn.
    pub(super) async fn write(
        self: &Arc<Self>,
        site: &mut Site,
        changes: Vec<Change>,
    ) -> Result<Vec<Change>> {
        // No removal can take the stored copy that stands in for a file, until that file is withdrawn.
        let _store_turn = if changes.iter().any(|change| change.loses().is_some()) {
            Some(self.store.turn.read().await)
        } else {
            None
        };
        let (ledger, tree, unkept) =
            (self.ledger.clone(), site.tree.clone(), std::mem::take(&mut site.unkept));
        let Site { folder, org, began_at, .. } = *site;
        let write = move || {
            let not_kept = |change: &Change| {
                let why = change.step().good_content().and_then(|content| unkept.get(content));
                let why = why.map_or_else(|| "it changed meanwhile".to_owned(), ToString::to_string);
                Before::Waiting(Error::Failed(format!(
                    "the old version is needed, and cannot be stored: {why}"
                )))
            };
            let befores = ledger.read_blocking(|state, _| {
                changes
                    .iter()
                    .map(|change| before(state, folder, org, change).unwrap_or_else(|| not_kept(change)))
                    .collect_vec()
            });
            let made =
                changes.iter().zip(befores).map(|(change, before)| change.make(&tree, before)).collect_vec();
            let drafts = made.iter().flatten().filter_map(|made| made.clone().right()).collect_vec();
            let mut named = if drafts.is_empty() { Vec::new() } else { tree.commit(&drafts) }.into_iter();
            let outcomes = made.into_iter().map(|made| {
                made?.either(Ok, |_| named.next().transpose().map_err(|cause| Unmade::Failed(refusal(cause))))
            });
            let outcomes = changes.into_iter().zip(outcomes).collect_vec();
            outcomes
                .iter()
                .filter(|(_, outcome)| outcome.is_err())
                .for_each(|(change, _)| change.abort(&tree));
            let others = outcomes
                .iter()
                .filter(|(change, outcome)| outcome.is_ok() && !matches!(change, Change::Name(..)));
            let synced =
                tree.sync_what_is_left(others.flat_map(|(change, _)| change.steps()).map(|step| &step.name));
            synced.doing("sync the folder").map(|()| outcomes)
        };
        let outcomes = self.tasks.blocking(write).await?;

        let commit = self.ledger.commit(move |draft| {
            let local = |step: &Step| Local { folder, path: step.name.clone() };
            for (change, outcome) in &outcomes {
                match (outcome, change.loses()) {
                    (Ok(landed), _) => change.enter(draft, local, *landed, began_at),
                    (Err(_), Some(step)) => {
                        draft.inventory.amend(local(step), |entry| Some(Entry { keep: Keep::Full, ..entry }))
                    }
                    (Err(_), None) => {}
                }
            }
            attest::restate(draft);
            Ok(outcomes)
        });
        let mut failed = Vec::new();
        for (change, outcome) in commit.await? {
            let step = change.step();
            let why = match outcome {
                Ok(_) => {
                    site.has_changed = true;
                    continue;
                }
                Err(Unmade::Linked) => {
                    site.linked.push(step.clone());
                    continue;
                }
                Err(Unmade::FolderStays) if step.want.is_none() => continue,
                Err(Unmade::FolderStays) => {
                    Error::Conflict("a folder with files that are not synced is in its place".to_owned())
                }
                Err(Unmade::Failed(why)) => why,
            };
            self.indexer.look_at(&Local { folder, path: step.name.clone() });
            site.fail(step.clone(), why);
            failed.push(change);
        }
        Ok(failed)
    }
}
