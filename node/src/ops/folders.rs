//! Holds and mirrors folders, and syncs them.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf, sync::Arc};

use futures::future::join_all;
use itertools::Itertools;
use surety_proto::{
    api,
    ids::OrgId,
    name::Name,
    record::{Record, Tenure, Topic},
    scope::Scope,
    text::from_fields,
};

use super::{
    describe,
    orgs::writable_root,
    pinning::check_no_pin,
    select::{address, find_org, org_id, org_in, scope_of},
    status::describe_folder,
};
use crate::{
    activity::{Activity, Meter},
    env::{Tasks, disk::Disk, writer::Writer},
    error::{Error, Result, shown},
    evidence::{Compactor, IndexRequest, Indexer, attest, published_root},
    inventory::{FolderId, FolderSetup, Health},
    ledger::Caller,
    ledger::{Draft, Ledger},
    peers::{Announcer, Peers},
    removal::Remover,
    storage::{self, Place},
    transfer::Store,
    upkeep::{Pins, Replicator},
};

const LIST_BYTES: usize = 256 << 10;

pub struct Folders {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) indexer: Arc<Indexer>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) announcer: Arc<Announcer>,
    pub(crate) compactor: Arc<Compactor>,
    pub(crate) replicator: Arc<Replicator>,
    pub(crate) remover: Arc<Remover>,
    pub(crate) pins: Arc<Pins>,
    pub(crate) store: Arc<Store>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) writer: Arc<dyn Writer>,
    pub(crate) tasks: Tasks,
}

/// A folder that a user wants used.
struct Wish {
    org: String,
    root: Option<Name>,
    dir: PathBuf,
    /// The folder as it was typed, which is what a bucket manager takes.
    prefix: String,
    take_over: bool,
    exclusive_share: bool,
    new_disk: bool,
}

pub(super) fn dir_of(text: &str, raw: &[u8]) -> PathBuf {
    OsStr::from_bytes(from_fields(text, raw)).into()
}

/// Enters a folder in the inventory. A folder has one use in an org, and a root one folder.
fn register(
    draft: &mut Draft<'_>,
    org: OrgId,
    root: Option<Name>,
    place: Place,
    take_over: bool,
) -> Result<FolderId> {
    let (views, me) = (draft.views, draft.me);
    let view = org_in(draft, org)?;
    check_no_pin(draft, org, root.as_ref(), &place.path)?;
    let (name, root) = (root.clone(), root.map(|name| writable_root(draft, view, name)).transpose()?);
    let in_org = || draft.inventory.setup().folders.iter().filter(|(_, setup)| setup.org == org);
    let here = in_org().find(|(_, setup)| setup.place.path == place.path);
    let here_as = here.map(|(_, setup)| published_root(views, me, setup).map(|(_, root)| root));
    if let Some((&id, setup)) = here.filter(|_| here_as.map(|held| held.map(|held| held.id)) == Some(root)) {
        if place.exclusive_share && !setup.place.exclusive_share {
            draft
                .inventory
                .edit_setup()
                .folders
                .entry(id)
                .and_modify(|setup| Arc::make_mut(&mut setup.place).exclusive_share = true);
        }
        return Ok(id);
    }
    if let Some(Some(other)) = here_as {
        return Err(Error::Conflict(format!(
            "{} is already held as the root \"{}\" of this org",
            shown(&place.path),
            other.name()
        )));
    }
    let replaced = in_org()
        .filter(|(_, setup)| setup.place.path == place.path || (root.is_some() && setup.root == root));
    let replaced = replaced.map(|(&id, _)| id).collect_vec();
    if let Some((id, name)) = root.zip(name) {
        match view.find_root(id).and_then(|root| root.holder()) {
            Some(holder) if holder == me => {}
            Some(holder) if !take_over => {
                let holder = view.members.name_of(holder);
                return Err(Error::Conflict(format!(
                    "{holder} holds the root \"{name}\"; to count this folder as a copy use `surety mirror`, \
                     and to make it the original pass --take-over"
                )));
            }
            _ => draft.write(
                org,
                Topic::Manifest(id),
                Record::Claim { stamp: draft.stamp(org), tenure: Tenure::Held },
            ),
        }
    }
    replaced.into_iter().for_each(|id| draft.inventory.drop_folder(id));
    Ok(draft.inventory.add_folder(FolderSetup { org, root, pin: None, place: Arc::new(place) }))
}

impl Folders {
    pub async fn hold(
        &self,
        caller: Caller,
        request: api::HoldRequest,
        meter: &Meter,
    ) -> Result<api::Folder> {
        let api::HoldRequest { org, root, dir, dir_raw, take_over, exclusive_share, new_disk } = request;
        let wish = Wish {
            org,
            root: Some(root.try_into()?),
            dir: dir_of(&dir, &dir_raw),
            prefix: dir,
            take_over,
            exclusive_share,
            new_disk,
        };
        Ok(self.add(caller, wish, meter).await?.1)
    }

    pub async fn mirror(
        &self,
        caller: Caller,
        request: api::MirrorRequest,
        meter: &Meter,
    ) -> Result<api::MirrorResult> {
        let api::MirrorRequest { org, dir, dir_raw, prefix, exclusive_share, new_disk } = request;
        let wish = Wish {
            org,
            root: None,
            dir: dir_of(&dir, &dir_raw),
            prefix: prefix.unwrap_or(dir),
            take_over: false,
            exclusive_share,
            new_disk,
        };
        let (id, folder) = self.add(caller, wish, meter).await?;
        let count = self.ledger.read(move |state, _| {
            let (setup, files) = state.inventory.folder(id)?;
            let blobs = &state.views.org(setup.org)?.blobs;
            let present = files.iter().filter(|(_, entry)| !entry.is_gone);
            let unmatched = present.filter_map(|(row, entry)| match entry.content()? {
                _ if entry.health == Health::Damaged => Some((row, "it is damaged")),
                content => blobs
                    .find_named(content)
                    .is_none()
                    .then_some((row, "no root has a file with these bytes")),
            });
            let listed = unmatched.clone().filter_map(|(row, why)| {
                describe::problem(state, caller, id, files.path(row).as_bytes(), why.to_owned())
            });
            let (unmatched_files, unmatched) =
                (describe::first(listed, LIST_BYTES), unmatched.count() as u64);
            Some(api::MirrorResult {
                folder: None,
                matched: files.count - unmatched,
                unmatched,
                unmatched_files,
            })
        });
        Ok(api::MirrorResult { folder: Some(folder), ..count.await.unwrap_or_default() })
    }

    async fn add(&self, caller: Caller, wish: Wish, meter: &Meter) -> Result<(FolderId, api::Folder)> {
        caller.require_operator()?;
        let Wish { org, root, dir, prefix, take_over, exclusive_share, new_disk } = wish;
        let org = org_id(&self.ledger, caller, org).await?;
        let disk = self.disk.clone();
        let place =
            match &self.store.bucket {
                None => self.tasks.blocking(move || storage::admit(&*disk, &dir, exclusive_share)).await?,
                Some(bucket) if root.is_none() => bucket.remote.admit(&prefix).await?,
                Some(_) => return Err(Error::Invalid(
                    "a bucket manager holds no folders; run this on a node, or `surety mirror` a key prefix"
                        .to_owned(),
                )),
            };

        // Who holds the root, and which bytes the org names, should be the latest word.
        self.peers.refresh().await;
        let id = self.ledger.commit(move |draft| register(draft, org, root, place, take_over)).await?;
        self.index_new(id, new_disk, meter).await?;
        Ok((id, self.describe(vec![id]).await.pop().unwrap_or_default()))
    }

    pub(super) async fn describe(&self, folders: Vec<FolderId>) -> Vec<api::Folder> {
        let (indexer, pins) = (self.indexer.clone(), self.pins.clone());
        let describe = self.ledger.read(move |state, now| {
            folders.into_iter().filter_map(|id| describe_folder(state, &indexer, &pins, id, now)).collect()
        });
        describe.await
    }

    pub(super) async fn index_new(&self, id: FolderId, new_disk: bool, meter: &Meter) -> Result<()> {
        self.indexer.index(vec![(id, IndexRequest { new_disk, ..Default::default() })], meter).await?;
        if let Some(why) = self.indexer.outlook(id, |outlook, _| outlook.away.clone()) {
            let remedy = if why == storage::DISK_AWAY {
                "; if another disk has taken its place for good, pass --new-disk"
            } else {
                ""
            };
            let path = self
                .ledger
                .read(move |state, _| {
                    state.inventory.folder(id).map_or_default(|(setup, _)| shown(&setup.place.path))
                })
                .await;
            return Err(Error::Failed(format!("cannot index {path}: {why}{remedy}")));
        }
        self.announcer.announce().await
    }

    pub async fn sync(
        &self,
        caller: Caller,
        request: api::SyncRequest,
        meter: &Meter,
    ) -> Result<api::SyncResult> {
        caller.require_operator()?;
        let fetched_before = self.activity.fetched_bytes.get();
        // News comes first, so that an edit is published on top of what it replaces.
        self.peers.refresh().await;
        let scope = scope_of(&request.scope, &[])?;
        let plan = self.ledger.read(move |state, _| {
            let (org, root) = match (&scope, address(state, caller, &scope)?) {
                (Scope::Everything, _) => (None, None),
                (Scope::Org(org), _) => (Some(find_org(state, caller, org)?.id), None),
                (_, Some(address)) if address.path.is_none() => {
                    (Some(address.org), Some(address.find(&state.views)?.1.id))
                }
                _ => return Err(Error::Invalid("deletes are accepted for ORG or ORG/ROOT".to_owned())),
            };
            let index = |(id, setup, _): (_, &FolderSetup, _)| {
                let is_named =
                    org.is_none_or(|org| setup.org == org) && (root.is_none() || setup.root == root);
                (
                    id,
                    IndexRequest { accept_deletes: request.accept_deletes && is_named, ..Default::default() },
                )
            };
            Ok(state.inventory.folders().map(index).collect_vec())
        });
        let requests = plan.await?;
        let folders = requests.iter().map(|&(id, _)| id).collect_vec();
        let published = self.indexer.index(requests, meter).await?;

        meter.begin("exchanging", 0, 0);
        let peers = self.peers.all().await;
        let pulled = join_all(peers.iter().map(|&peer| self.peers.pull_from(peer))).await;
        for pin in self.pins.folders().await {
            self.pins.settle(pin, meter).await?;
        }
        attest::settle(&self.ledger).await?;
        self.activity.ended("tidy", self.remover.settle_marks().await);
        let (unfetched_files, fetch_error) = self.replicator.finish(meter).await;
        let fetched_bytes = self.activity.fetched_bytes.get() - fetched_before;
        self.replicator.announce().await?;
        self.compactor.tidy(true).await?;
        self.announcer.announce().await?;
        let push = async |peer, pulled: Result<()>| {
            (peer, if pulled.is_ok() { self.peers.push_to(peer).await } else { pulled })
        };
        let exchanges =
            join_all(peers.into_iter().zip(pulled).map(|(peer, pulled)| push(peer, pulled))).await;

        if let Some(bucket) = &self.store.bucket {
            bucket.packer.write_all(true).await?;
        }
        let folders = self.describe(folders).await;
        let read = self.ledger.read(move |state, _| api::SyncResult {
            folders,
            published: published.versions,
            deleted: published.deletions,
            peers: describe::exchanges(state, exchanges),
            fetched_bytes,
            unfetched_files,
            fetch_error: fetch_error.map(|error| error.to_string()).unwrap_or_default(),
        });
        Ok(read.await)
    }
}
