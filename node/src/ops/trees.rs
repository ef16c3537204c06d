//! Restores files to a new folder, and repairs them in place.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools;
use surety_proto::{
    api,
    ids::OrgId,
    manifest::Version,
    path::{self, RelPath},
    scope::Scope,
    text::to_fields,
    time::WallTime,
};

use super::{
    describe,
    folders::dir_of,
    select::{Address, Extent, Selection, address, find_org, scope_of, select},
};
use crate::{
    activity::Meter,
    env::{Tasks, disk::Disk},
    error::{Error, Result, shown},
    evidence::{IndexRequest, Indexer, published_root},
    inventory::{Entry, Files, FolderId, FolderSetup, Health, Keep},
    ledger::{Caller, Ledger, State},
    peers::Peers,
    storage::{self, Absent, Focus, Folder, Place, Replaces, Source, Wanted},
    transfer::{Planted, Planter, Sprout},
    upkeep::Replicator,
    views::{BlobIdx, OrgView, Root},
};

const LIST_BYTES: usize = 1 << 20;

pub struct Trees {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) indexer: Arc<Indexer>,
    pub(crate) replicator: Arc<Replicator>,
    pub(crate) planter: Arc<Planter>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) tasks: Tasks,
}

pub(super) fn sprout(org: &OrgView, path: RelPath, version: Version<BlobIdx>) -> Sprout {
    let body = version.body.map(|blob| org.blobs[blob].content);
    Sprout { path, body, mtime: version.mtime, replaces: Replaces::Nothing }
}

fn sprouts(org: &OrgView, root: &Root, under: Option<&RelPath>) -> impl Iterator<Item = Sprout> {
    org.listing(root, under).into_iter().map(|(_, path, version)| sprout(org, path, version))
}

/// A whole org has a folder for each root.
fn tree_of(org: &OrgView, address: Option<&Address>) -> Vec<Sprout> {
    if let Some(Address { root, path, .. }) = address {
        return org.root_named(root).into_iter().flat_map(|root| sprouts(org, root, path.as_ref())).collect();
    }
    let roots =
        org.roots.iter().flat_map(|root| sprouts(org, root, None).map(|sprout| (root.name(), sprout)));
    roots
        .map(|(root, sprout)| Sprout {
            path: RelPath::from_parts([root.as_bytes(), sprout.path.as_bytes()]),
            ..sprout
        })
        .collect()
}

/// What a folder should have of a selection. Those that replace nothing are wanted only if they are missing.
fn expected(state: &State, selection: &Selection<'_>, setup: &FolderSetup, files: &Files) -> Vec<Sprout> {
    let org = selection.org;
    let replaces = |entry: &Entry| {
        if entry.health == Health::Damaged { Replaces::Damaged(Some(entry.signs)) } else { Replaces::Nothing }
    };
    let Some((_, root)) = published_root(&state.views, state.me, setup) else {
        let is_selected = |entry: &Entry| {
            entry
                .content()
                .and_then(|content| org.blobs.find(content))
                .is_some_and(|blob| selection.files_with(blob).next().is_some())
        };
        // A pin's own edit is no file of the root.
        let is_wanted = |entry: &Entry| match setup.pin {
            Some(_) => !entry.is_gone && (!entry.is_unpublished || entry.health == Health::Damaged),
            None => entry.keep != Keep::GivenUp,
        };
        let entries = files.iter().filter(|(_, entry)| is_wanted(entry) && is_selected(entry));
        return entries
            .map(|(row, entry)| Sprout {
                path: files.path(row),
                body: entry.body.clone(),
                mtime: entry.signs.mtime,
                replaces: replaces(entry),
            })
            .collect();
    };
    let is_whole = selection.roots().iter().any(|selected| selected.id == root.id)
        && matches!(selection.extent, Extent::Org | Extent::Root(_));
    let selected = org.listing(root, None).into_iter().filter(|(path, _, version)| {
        is_whole
            || version
                .body
                .content()
                .is_some_and(|&blob| selection.files_with(blob).any(|file| file.path == *path))
    });
    // The other side of a conflict has a name that the folder never had.
    let own = selected.filter(|(path, name, _)| org.names.paths.path(root.top, *path) == *name);
    own.filter_map(|(_, path, version)| {
        let author = version.stamp.author;
        let is_authors = author == state.me
            || version.body.content().is_none_or(|&blob| org.has_every_root_of(author, blob));
        let body = version.body.map(|blob| org.blobs[blob].content);
        match files.get(path.as_bytes()) {
            // In this folder, the bytes would be open to an author that may only have named their hash (P6).
            None if !is_authors => None,
            None => Some(Sprout { path, body, mtime: version.mtime, replaces: Replaces::Nothing }),
            Some(entry)
                if entry.keep == Keep::GivenUp
                    || entry.content().is_none()
                    || !entry.body.shows_as(&body) =>
            {
                None
            }
            Some(entry) => Some(Sprout { path, body, mtime: entry.signs.mtime, replaces: replaces(entry) }),
        }
    })
    .collect()
}

fn add(
    result: &mut api::TreeResult,
    Planted { files, bytes, unchanged, failed }: Planted,
    describe: impl Fn(RelPath, String) -> Option<api::FileProblem>,
) {
    (result.files, result.bytes) = (result.files + files, result.bytes + bytes);
    result.unchanged_files += unchanged;
    result.failed_files += failed.len() as u64;
    result.unreachable_files +=
        failed.iter().filter(|(_, error)| matches!(error, Error::Unreachable(_))).count() as u64;
    let problems = failed
        .into_iter()
        .sorted_by(|left, right| left.0.cmp(&right.0))
        .filter_map(|(path, error)| describe(path, error.to_string()));
    result.failed =
        describe::first(std::mem::take(&mut result.failed).into_iter().chain(problems), LIST_BYTES);
}

impl Trees {
    /// The folder's real path, if Surety may write all these there (P3). This blocks.
    fn admit(&self, dir: &Path, sprouts: &[Sprout]) -> Result<PathBuf> {
        let refuse = |why: &str| Error::Invalid(format!("cannot restore to {}: {why}", shown(dir)));
        let real = storage::real_path(&*self.disk, dir).map_err(refuse)?;
        let (data, used) = self.ledger.read_blocking(|state, _| {
            let setup = state.inventory.setup();
            (
                setup.data_directory.clone(),
                setup.folders.values().map(|folder| folder.place.path.clone()).collect_vec(),
            )
        });
        let is_written = |folder: &&PathBuf| {
            real.starts_with(folder)
                || folder.strip_prefix(&real).is_ok_and(|inside| {
                    sprouts
                        .iter()
                        .any(|sprout| path::is_within(sprout.path.as_bytes(), inside.as_os_str().as_bytes()))
                })
        };
        // A symlink may since have taken a folder's place.
        let resolved = used.iter().filter_map(|folder| self.disk.resolve(folder).ok()).collect_vec();
        match used.iter().chain(&resolved).chain([&dir_of("", &data)]).find(is_written) {
            Some(folder) => Err(refuse(&format!(
                "this node uses {}, so restore elsewhere; `surety repair` puts files right in place",
                shown(folder)
            ))),
            None => Ok(real),
        }
    }

    pub async fn restore(
        self: &Arc<Self>,
        caller: Caller,
        request: api::RestoreRequest,
        meter: Arc<Meter>,
    ) -> Result<api::TreeResult> {
        caller.require_operator()?;
        let (scope, dir) =
            (scope_of(&request.scope, &request.scope_raw)?, dir_of(&request.dir, &request.dir_raw));
        let at = request.at.map(|at| {
            WallTime(at.seconds.saturating_mul(1000).saturating_add(i64::from(at.nanos / 1_000_000)))
        });
        self.peers.refresh().await;
        let this = self.clone();
        let find = self.tasks.blocking(move || {
            let (org, root, address) =
                this.ledger.read_blocking(|state, _| match (address(state, caller, &scope)?, &scope) {
                    (Some(address), _) => {
                        Ok((address.org, Some(address.find(&state.views)?.1.id), Some(address)))
                    }
                    (None, Scope::Org(org)) => Ok((find_org(state, caller, org)?.id, None, None)),
                    (None, _) => Err(Error::Invalid(
                        "restore takes ORG, ORG/ROOT or ORG/ROOT/PATH; `surety get` takes a hash".to_owned(),
                    )),
                })?;
            let tree = match at {
                Some(time) => {
                    this.ledger.names_at(org, root, time)?.map(|then| tree_of(&then, address.as_ref()))
                }
                None => this
                    .ledger
                    .read_blocking(|state, _| state.views.org(org).map(|org| tree_of(org, address.as_ref()))),
            };
            let nothing = if at.is_some() {
                "nothing had been published there by that time; `surety history` shows when a file was"
            } else {
                "there is nothing there to restore; --at goes back to before a deletion"
            };
            let mut tree =
                tree.filter(|tree| !tree.is_empty()).ok_or_else(|| Error::NotFound(nothing.to_owned()))?;
            tree.iter_mut()
                .filter(|_| request.overwrite)
                .for_each(|sprout| sprout.replaces = Replaces::Anything);
            Ok::<_, Error>((org, this.admit(&dir, &tree)?, tree))
        });
        let (org, top, tree) = find.await?;
        let mut result = api::TreeResult::default();
        add(&mut result, self.planter.plant(org, top.clone(), tree, meter).await?, |path, reason| {
            let (local_path, local_path_raw) =
                to_fields(&path::join(top.as_os_str().as_bytes(), path.as_bytes()));
            let (path, path_raw) = to_fields(path.as_bytes());
            Some(api::FileProblem {
                path,
                path_raw,
                local_path,
                local_path_raw,
                reason,
                ..Default::default()
            })
        });
        Ok(result)
    }

    /// Leaves the sprouts whose files are damaged or missing, and gives those whose disk is away. This blocks.
    fn keep_wanted(&self, place: Arc<Place>, sprouts: &mut Vec<Sprout>) -> Vec<(RelPath, Error)> {
        let (mut folder, mut away) = (Folder::new(self.disk.clone(), place, false), Vec::new());
        sprouts.retain_mut(|sprout| match folder.open(&sprout.path, &Wanted::glance(0)) {
            Ok(_) => sprout.replaces != Replaces::Nothing,
            Err(Absent::Missing) => {
                sprout.replaces = Replaces::Nothing;
                true
            }
            Err(Absent::Unavailable(why)) => {
                away.push((sprout.path.clone(), Error::Failed(why)));
                false
            }
        });
        away
    }

    pub async fn repair(
        self: &Arc<Self>,
        caller: Caller,
        request: api::RepairRequest,
        meter: Arc<Meter>,
    ) -> Result<api::TreeResult> {
        caller.require_writer()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        self.peers.refresh().await;
        let find = self.ledger.read(move |state, _| {
            let selections = select(state, caller, &scope)?;
            let folders = selections
                .iter()
                .cartesian_product(state.inventory.folders().collect_vec())
                .filter(|(selection, (_, setup, _))| setup.org == selection.org.id);
            let work = folders.map(|(selection, (folder, setup, files))| {
                (folder, setup.clone(), expected(state, selection, setup, files))
            });
            Ok::<_, Error>(work.collect_vec())
        });
        let mut result = api::TreeResult::default();
        for (folder, FolderSetup { org, place, .. }, sprouts) in find.await? {
            let planted = if place.is_store {
                self.rebuild(org, sprouts, &meter).await
            } else if place.is_remote {
                let damaged = sprouts.into_iter().filter(|sprout| sprout.replaces != Replaces::Nothing);
                let refusal = Error::Invalid(
                    "a mirror in a bucket is only read; upload the file again with the tool that fills it"
                        .to_owned(),
                );
                Planted {
                    failed: damaged.map(|sprout| (sprout.path, refusal.clone())).collect(),
                    ..Default::default()
                }
            } else {
                self.mend(org, folder, place, sprouts, &meter).await?
            };
            let describe = self.ledger.read(move |state, _| {
                add(&mut result, planted, |path, why| {
                    describe::problem(state, caller, folder, path.as_bytes(), why)
                });
                result
            });
            result = describe.await;
        }
        Ok(result)
    }

    async fn mend(
        self: &Arc<Self>,
        org: OrgId,
        folder: FolderId,
        place: Arc<Place>,
        mut sprouts: Vec<Sprout>,
        meter: &Arc<Meter>,
    ) -> Result<Planted> {
        let (this, top) = (self.clone(), place.path.clone());
        let (away, sprouts) =
            self.tasks.blocking(move || (this.keep_wanted(place, &mut sprouts), sprouts)).await;
        let mut planted = Planted::default();
        if !sprouts.is_empty() {
            let mut focus = Focus::default();
            focus.extend(sprouts.iter().map(|sprout| sprout.path.as_bytes()));
            planted = self.planter.plant(org, top, sprouts, meter.clone()).await?;
            self.indexer
                .index(vec![(folder, IndexRequest { focus: Some(focus), ..Default::default() })], meter)
                .await?;
        }
        planted.failed.extend(away);
        Ok(planted)
    }

    /// The store rebuilds its own blobs, so this only waits for that.
    async fn rebuild(&self, org: OrgId, mut sprouts: Vec<Sprout>, meter: &Meter) -> Planted {
        sprouts.retain(|sprout| sprout.replaces != Replaces::Nothing);
        if sprouts.is_empty() {
            return Planted::default();
        }
        self.replicator.finish(meter).await;
        let look = self.ledger.read(move |state, _| {
            let mut planted = Planted::default();
            for (path, content) in
                sprouts.into_iter().filter_map(|sprout| Some((sprout.path, *sprout.body.content()?)))
            {
                if state.inventory.has_stored(org, content) {
                    (planted.files, planted.bytes) = (planted.files + 1, planted.bytes + content.size);
                } else {
                    planted.failed.push((
                        path,
                        Error::Unreachable(
                            "it could not be rebuilt yet; `surety status` says why".to_owned(),
                        ),
                    ));
                }
            }
            planted
        });
        look.await
    }
}
