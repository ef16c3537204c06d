//! Lets go of folders, and of the names in them.

use std::sync::Arc;

use itertools::Itertools;
use surety_proto::{
    api,
    ids::{OrgId, RootId, VersionId},
    manifest::{Body, Version},
    record::{Record, Tenure, Topic},
    time::FileTime,
};

use super::{
    Removals,
    describe::describe_removal,
    folders::dir_of,
    orgs::require_root_writer,
    select::{address, org_in, scope_of, select},
};
use crate::{
    activity::Meter,
    error::{Error, Result, shown},
    evidence::{IndexRequest, attest, groups},
    inventory::{FolderId, Health, Local},
    ledger::{Caller, State},
    removal::{Act, Order, Removed, Target},
    storage::disk_of,
};

const TOMBSTONES_PER_COMMIT: usize = 10_000;

/// The copies that some folders count for.
fn copies_in(state: &State, folders: &[FolderId]) -> Vec<Target> {
    Target::group(
        folders.iter().filter_map(|&folder| Some((folder, state.inventory.folder(folder)?))).flat_map(
            |(folder, (setup, files))| {
                let good = files.iter().filter(|(_, entry)| entry.is_here() && entry.health == Health::Good);
                good.filter_map(move |(row, entry)| {
                    let content = entry.content().filter(|content| {
                        state.views.org(setup.org).is_some_and(|org| org.blobs.find_named(content).is_some())
                    })?;
                    Some((setup.org, *content, Local { folder, path: files.path(row) }))
                })
            },
        ),
    )
}

impl Removals {
    pub async fn release(
        &self,
        caller: Caller,
        request: api::ReleaseRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_operator()?;
        let dir = match &self.remote {
            Some(remote) => remote.mirror_path(request.prefix.as_ref().unwrap_or(&request.dir)),
            None => dir_of(&request.dir, &request.dir_raw),
        };
        let (disk, ledger) = (self.disk.clone(), self.ledger.clone());
        let find = self.tasks.blocking(move || {
            let (folders, data) = ledger.read_blocking(|state, _| {
                (state.inventory.setup().folders.clone(), dir_of("", &state.inventory.setup().data_directory))
            });
            let is_it =
                |path: &std::path::Path| path == dir || disk.resolve(path).is_ok_and(|real| real == dir);
            let named = folders
                .into_iter()
                .filter(|(_, setup)| {
                    is_it(&setup.place.path) || (setup.place.is_store && is_it(disk_of(&setup.place)))
                })
                .collect_vec();
            if named.iter().any(|(_, setup)| setup.place.is_store && setup.place.is_remote) {
                return Err(Error::Invalid(
                    "the bucket's store stays in use; `surety drain` empties it".to_owned(),
                ));
            }
            let store = named
                .iter()
                .find(|(_, setup)| setup.place.is_store)
                .map(|(_, setup)| disk_of(&setup.place).to_owned());
            match store {
                Some(store) if store == data => Err(Error::Invalid(
                    "the data directory stays in use; `surety drain` empties its store".to_owned(),
                )),
                Some(store) if !is_it(&store) => {
                    Err(Error::Invalid(format!("a store is released as a whole; give {}", shown(&store))))
                }
                _ if named.is_empty() => Err(Error::NotFound(format!(
                    "this node does not use {}; `surety status` lists its folders",
                    shown(&dir)
                ))),
                _ => Ok(named),
            }
        });
        let (folders, roots): (Vec<_>, Vec<_>) = find
            .await?
            .into_iter()
            .map(|(folder, setup)| (folder, setup.root.map(|root| (setup.org, root))))
            .unzip();
        if !request.lost {
            // A file that was not seen yet needs its copies too.
            self.indexer
                .index(folders.iter().map(|&folder| (folder, IndexRequest::default())).collect(), &meter)
                .await?;
            self.peers.refresh().await;
        }
        let named = folders.clone();
        let targets = self.ledger.read(move |state, _| copies_in(state, &named)).await;
        let removed = if request.lost {
            let lose = self.ledger.commit(move |draft| {
                if !request.dry_run {
                    draft.inventory.release(&folders);
                }
                Ok(())
            });
            lose.await.and(attest::settle(&self.ledger).await)?;
            Removed::of(&targets, Vec::new())
        } else {
            let order = Order {
                is_dry_run: request.dry_run,
                trusts_offline: request.trust_offline,
                ..Order::new(Act::Release(folders), targets)
            };
            self.remover.remove(order, meter).await?
        };
        if removed.refusals.is_empty() && !request.dry_run {
            self.give_up_roots(roots.into_iter().flatten().collect()).await?;
        }
        Ok(describe_removal(&self.ledger, caller, removed, request.dry_run).await)
    }

    async fn give_up_roots(&self, roots: Vec<(OrgId, RootId)>) -> Result<()> {
        let say = self.ledger.commit(move |draft| {
            for (org, root) in roots {
                if org_in(draft, org)?.find_root(root).is_some_and(|root| root.holder() == Some(draft.me)) {
                    draft.write(
                        org,
                        Topic::Manifest(root),
                        Record::Claim { stamp: draft.stamp(org), tenure: Tenure::Released },
                    );
                }
            }
            Ok(())
        });
        say.await.and(self.announcer.announce().await)
    }

    pub async fn forget(&self, caller: Caller, request: api::ForgetRequest) -> Result<api::ForgetResponse> {
        caller.require_operator()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        self.peers.refresh().await;
        let find = self.ledger.read(move |state, _| {
            let address = address(state, caller, &scope)?
                .ok_or_else(|| Error::Invalid("forget takes a root, or files in one".to_owned()))?;
            let (org, root) = address.find(&state.views)?;
            require_root_writer(org, state.me, &address.root)?;
            select(state, caller, &scope)?;
            let tombstones = org.listing(root, address.path.as_ref()).into_iter().map(|(path, _, shown)| {
                let replaces = org
                    .names
                    .state(path, &org.members)
                    .heads()
                    .iter()
                    .filter(|head| head.body.shows_as(&shown.body))
                    .map(|head| head.id)
                    .collect_vec();
                (
                    org.names.paths.path(root.top, path),
                    replaces,
                    shown.body.content().map(|&blob| org.blobs[blob].content.size),
                )
            });
            let held = state
                .inventory
                .folders()
                .filter(|(_, setup, _)| setup.root == Some(root.id))
                .map(|(folder, ..)| folder);
            Ok::<_, Error>((
                org.id,
                root.id,
                tombstones.collect_vec(),
                address.path.is_none().then(|| held.collect_vec()),
            ))
        });
        let (org, root, tombstones, whole_root) = find.await?;
        let sizes = tombstones.iter().filter_map(|&(.., size)| size);
        let mut forgotten = api::ForgetResponse {
            files: sizes.clone().count() as u64,
            bytes: sizes.sum(),
            dry_run: request.dry_run,
            still_mirrored: false,
        };
        if request.dry_run {
            return Ok(forgotten);
        }

        if whole_root.is_some() {
            // From here on its folder publishes nothing.
            self.ledger
                .commit(move |draft| {
                    draft.write(
                        org,
                        Topic::Manifest(root),
                        Record::Claim { stamp: draft.stamp(org), tenure: Tenure::Forgotten },
                    );
                    Ok(())
                })
                .await?;
        }
        for lot in groups(tombstones, |_| 0, TOMBSTONES_PER_COMMIT, 1) {
            let bury = self.ledger.commit(move |draft| {
                for (path, replaces, _) in lot {
                    let version = Version {
                        id: VersionId(draft.random.id()),
                        stamp: draft.stamp(org),
                        mtime: FileTime::default(),
                        body: Body::Deleted,
                    };
                    draft.write(org, Topic::Manifest(root), Record::Version { path, version, replaces });
                }
                Ok(())
            });
            bury.await?;
        }
        if let Some(folders) = whole_root.filter(|folders| !folders.is_empty()) {
            let named = folders.clone();
            let targets = self.ledger.read(move |state, _| copies_in(state, &named)).await;
            let order = Order { keeps_history: false, ..Order::new(Act::Release(folders), targets) };
            forgotten.still_mirrored = !self.remover.remove(order, Arc::default()).await?.refusals.is_empty();
        }
        Ok(forgotten)
    }
}
