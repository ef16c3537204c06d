//! The blob store's disks: their layout, their room, and whether they are there.
//!
//! Each org has a folder of its own on each disk, which is in the inventory like any other.
//! So scrubs, challenges and attestations need nothing of their own for it, and no org's
//! removal can take another's copy.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::ids::{HolderId, OrgId};

use super::BucketStore;
use crate::{
    env::{
        Env, Tasks,
        disk::{DirEntry, Disk, ReadBuffer, ReadFrom, Visitor, Volume},
        writer::{Access, At, Writer},
    },
    error::{Doing, Error, Result, shown},
    evidence::{Piece, StoreTurn},
    home::StoreSettings,
    inventory::{FolderId, FolderSetup},
    ledger::{Ledger, State},
    storage::{Folder, Mount, Parcel, Place, Replaces, STORE_MARKER, Stock, Tree, disk_of, drafts_of},
};

const BLOBS: &str = "blobs";
const CORRUPT: &str = "corrupt";
const FORMAT_NAME: &str = "surety store ";
const FORMAT_VERSION: u32 = 1;
const LARGEST_DEFAULT_RESERVE: u64 = 20 << 30;
/// A peer with bad memory must not fill the disk with samples of it.
const QUARANTINED_CHUNKS: usize = 64;

/// One org's folder on one disk or in a bucket, which was there a moment ago.
#[derive(Clone)]
pub struct Bay {
    pub folder: FolderId,
    pub stock: Arc<dyn Stock>,
}

/// The disks together, less their reserves.
#[derive(Debug, Clone, Default)]
pub struct Space {
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub problems: Vec<String>,
}

pub struct Store {
    pub settings: StoreSettings,
    pub turn: StoreTurn,
    /// With one, no disk is used.
    pub bucket: Option<BucketStore>,
    ledger: Arc<Ledger>,
    disk: Arc<dyn Disk>,
    writer: Arc<dyn Writer>,
    tasks: Tasks,
    space: Mutex<Space>,
    quarantined: Mutex<usize>,
}

struct Names(Vec<Vec<u8>>);

impl Visitor for Names {
    fn visit(&mut self, inside: &[u8], _: &dyn DirEntry) -> bool {
        self.0.push(inside.to_vec());
        false
    }

    fn unreadable(&mut self, _: &[u8], _: io::Error) {}
}

/// A power cut can leave a small file short, or with zeros for its end.
fn is_torn(found: &[u8], meant: &[u8]) -> bool {
    found.iter().zip(meant).skip_while(|(found, meant)| found == meant).all(|(&found, _)| found == 0)
}

impl Store {
    pub async fn open(
        env: &Env,
        ledger: Arc<Ledger>,
        settings: StoreSettings,
        turn: StoreTurn,
        bucket: Option<BucketStore>,
    ) -> Result<Arc<Self>> {
        let (Env { disk, writer, tasks, .. }, (space, quarantined)) = (env.clone(), Default::default());
        let store =
            Arc::new(Self { settings, turn, bucket, ledger, disk, writer, tasks, space, quarantined });
        store.follow_data_directory().await?;
        let this = store.clone();
        let prepare = move || {
            let named = this.dirs().into_iter().filter(|dir| *dir != this.settings.data);
            named.filter(|dir| this.places_on(dir).is_empty()).try_for_each(|dir| this.prepare(&dir))?;
            this.clear_drafts();
            this.measure();
            Ok(this)
        };
        env.tasks.blocking(prepare).await
    }

    /// A data directory that was moved or restored has its store with it, which is then read anew.
    async fn follow_data_directory(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        let follow = self.ledger.commit(move |draft| {
            let (before, data) =
                (draft.inventory.setup().data_directory.clone(), this.settings.data.as_os_str().as_bytes());
            let inside = draft.inventory.stores().filter(|(_, setup, _)| {
                !setup.place.is_remote && disk_of(&setup.place).as_os_str().as_bytes() == before
            });
            let moved =
                inside.filter(|(_, setup, _)| before != data || this.check_mount(&setup.place).is_err());
            moved
                .map(|(folder, ..)| folder)
                .collect_vec()
                .into_iter()
                .for_each(|folder| draft.inventory.drop_folder(folder));
            let is_set = |released: &Vec<u8>| {
                this.settings.dirs.iter().any(|dir| dir.as_os_str().as_bytes() == released)
            };
            if !draft.inventory.setup().released_stores.iter().all(is_set) {
                draft.inventory.edit_setup().released_stores.retain(is_set);
            }
            if before != data {
                draft.inventory.edit_setup().data_directory = data.to_vec();
            }
            Ok(())
        });
        follow.await
    }

    fn dirs(&self) -> Vec<PathBuf> {
        let released = self.ledger.read_blocking(|state, _| state.inventory.setup().released_stores.clone());
        self.settings
            .dirs
            .iter()
            .filter(|dir| !released.contains(dir.as_os_str().as_bytes()))
            .cloned()
            .collect()
    }

    fn places_on(&self, dir: &Path) -> Vec<Arc<Place>> {
        self.ledger.read_blocking(|state, _| {
            state
                .inventory
                .stores()
                .map(|(_, setup, _)| setup.place.clone())
                .filter(|place| disk_of(place) == dir)
                .collect()
        })
    }

    fn check_mount(&self, place: &Arc<Place>) -> Result<()> {
        Folder::new(self.disk.clone(), place.clone(), false).check_own_mount().map_err(|why| {
            let dir = shown(disk_of(place));
            Error::Failed(format!("cannot use the store {dir}: {why}; if that is gone for good, run `surety release {dir} --lost`"))
        })
    }

    /// Marks a folder as this node's, so that no node indexes it and no other writes to it.
    fn claim(&self, top: &Path) -> Result<()> {
        let format = format!("{FORMAT_NAME}{FORMAT_VERSION}\n");
        let (at, own) =
            (At { top, inside: STORE_MARKER.as_bytes() }, format!("{format}{}\n", self.ledger.me()));
        let marker = shown(&top.join(STORE_MARKER));
        let read = || {
            let mut buffer = ReadBuffer::default();
            let room = buffer.room(own.len());
            let length = self.disk.open(top, at.inside, ReadFrom::Cache)?.read_at(room, 0)?;
            io::Result::Ok(room[..length].to_vec())
        };
        let write = || {
            self.writer.make_top(top, Access::Private)?;
            self.writer.open(at, false)?.write_at(own.as_bytes(), 0)?;
            self.writer.sync(&[at, At { top, inside: b"" }])
        };
        match read().unwrap_or_default() {
            found if found == own.as_bytes() => Ok(()),
            found if is_torn(&found, own.as_bytes()) => write().doing(format_args!("write {marker}")),
            found if found.starts_with(FORMAT_NAME.as_bytes()) && !found.starts_with(format.as_bytes()) => {
                Err(Error::Invalid(format!("a later Surety wrote {}; upgrade this one", shown(top))))
            }
            _ => Err(Error::Invalid(format!(
                "{} is another node's; if that node is gone for good, delete {marker} to take it over",
                shown(top)
            ))),
        }
    }

    fn prepare(&self, dir: &Path) -> Result<()> {
        let real = dir.ancestors().find_map(|folder| self.disk.resolve(folder).ok()).unwrap_or_default();
        let around = self.ledger.read_blocking(|state, _| {
            let mut places = state.inventory.folders().map(|(_, setup, _)| &setup.place);
            places.find(|place| !place.is_store && real.starts_with(&place.path)).cloned()
        });
        if let Some(place) = around.filter(|_| dir != self.settings.data && self.places_on(dir).is_empty()) {
            return Err(Error::Invalid(format!(
                "the store {} cannot lie in {}, which this node only reads",
                shown(dir),
                shown(&place.path)
            )));
        }
        self.claim(&dir.join(BLOBS)).and_then(|()| self.claim(&dir.join(CORRUPT)))
    }

    /// The data directory's folder for damaged bytes. This blocks.
    pub fn corrupt_folder(&self) -> Result<PathBuf> {
        let folder = self.settings.data.join(CORRUPT);
        self.writer
            .make_top(&folder, Access::Private)
            .doing(format_args!("make {}", shown(&folder)))
            .map(|()| folder)
    }

    /// Keeps bytes that a peer sent in place of a chunk, for whoever looks into it. This blocks.
    pub(super) fn quarantine(&self, peer: HolderId, piece: &Piece, bytes: &[u8]) {
        tracing::warn!(
            "holder {} sent other bytes for chunk {} of {}; check its memory",
            peer.short(),
            piece.chunk,
            piece.hash
        );
        let mut kept = self.quarantined.lock();
        if *kept < QUARANTINED_CHUNKS
            && let Ok(top) = self.corrupt_folder()
        {
            *kept += 1;
            let name = format!("{}.chunk-{}-from-{}", piece.hash, piece.chunk, peer.short());
            let _ = self
                .writer
                .open(At { top: &top, inside: name.as_bytes() }, false)
                .and_then(|file| file.write_at(bytes, 0));
        }
    }

    fn tree_of(&self, place: &Place) -> Tree {
        let (disk, writer, corrupt) = (self.disk.clone(), self.writer.clone(), disk_of(place).join(CORRUPT));
        Tree { disk, writer, top: place.path.clone(), drafts: Some(drafts_of(place)), corrupt }
    }

    /// Keeps only the drafts of fetches that are to be resumed, and blobs that were set aside.
    fn clear_drafts(&self) {
        let folders = self.ledger.read_blocking(|state, _| {
            let partials = state.inventory.underway().partials.iter();
            let kept = |folder| {
                let own = partials.clone().filter(|(_, partial)| partial.folder == folder);
                own.map(|((_, content), _)| Parcel::of_blob(*content, Replaces::Nothing).draft.into_bytes())
                    .collect::<BTreeSet<_>>()
            };
            state
                .inventory
                .stores()
                .filter(|(_, setup, _)| !setup.place.is_remote)
                .map(|(folder, setup, files)| (self.tree_of(&setup.place), kept(folder), files.evicting > 0))
                .collect_vec()
        });
        for (tree, kept, has_asides) in folders {
            let (top, mut names) = (&tree.drafts.unwrap_or_default(), Names(Vec::new()));
            self.disk.walk(top, &mut names);
            let stale = names
                .0
                .iter()
                .filter(|name| !kept.contains(*name) && (!has_asides || crate::storage::is_draft(name)));
            stale.for_each(|inside| _ = self.writer.remove(At { top, inside }));
        }
    }

    /// A disk's file system, and its room above the reserve.
    fn look_at(&self, dir: &Path) -> Result<(Volume, u64)> {
        self.places_on(dir).iter().try_for_each(|place| self.check_mount(place))?;
        let volume = dir.ancestors().find_map(|folder| self.disk.volume(folder, b"").ok());
        let volume = volume.ok_or_else(|| Error::Failed(format!("cannot read {}", shown(dir))))?;
        let reserve =
            self.settings.reserve_bytes.unwrap_or(LARGEST_DEFAULT_RESERVE.min(volume.capacity_bytes / 20));
        Ok((volume, volume.free_bytes.saturating_sub(reserve)))
    }

    /// This blocks.
    pub fn measure(&self) {
        if self.bucket.is_some() {
            *self.space.lock() =
                Space { capacity_bytes: u64::MAX, free_bytes: u64::MAX, problems: Vec::new() };
            return;
        }
        let (disks, problems): (Vec<_>, Vec<_>) =
            self.dirs().iter().map(|dir| self.look_at(dir)).partition_result();
        let disks: BTreeMap<_, _> =
            disks.into_iter().map(|(volume, free)| (volume.id, (volume.capacity_bytes, free))).collect();
        let (capacity_bytes, free_bytes) =
            (disks.values().map(|disk| disk.0).sum(), disks.values().map(|disk| disk.1).sum());
        *self.space.lock() =
            Space { capacity_bytes, free_bytes, problems: problems.iter().map(Error::to_string).collect() };
    }

    /// As it was last measured.
    pub fn space(&self) -> Space {
        self.space.lock().clone()
    }

    /// The size of the blobs that are kept on purpose, and of the cached ones.
    pub fn used_bytes(state: &State) -> (u64, u64) {
        let (all, cached) = state
            .inventory
            .stores()
            .fold((0, 0), |(all, cached), (.., files)| (all + files.bytes, cached + files.cached_bytes));
        (all - cached, cached)
    }

    /// All the room that is offered for copies, and what is left of it.
    pub fn room(&self, state: &State) -> (u64, u64) {
        let (Space { capacity_bytes, free_bytes, .. }, offered) = (self.space(), self.settings.offered_bytes);
        (offered.min(capacity_bytes), offered.saturating_sub(Self::used_bytes(state).0).min(free_bytes))
    }

    /// A folder of the store, if its disk is there. This blocks.
    pub fn bay(&self, folder: FolderId) -> Result<Bay> {
        let place = self.ledger.read_blocking(|state, _| state.inventory.place(folder).cloned());
        let place = place.ok_or_else(|| Error::Conflict("the store was released meanwhile".to_owned()))?;
        if let Some(bucket) = &self.bucket {
            return bucket.bay(folder, &place);
        }
        self.check_mount(&place)?;
        self.prepare(disk_of(&place))?;
        let tree = self.tree_of(&place);
        let made = tree
            .drafts
            .iter()
            .chain([&tree.top])
            .try_for_each(|top| self.writer.make_top(top, Access::Private));
        made.doing(format_args!("use the store {}", shown(&tree.top)))?;
        Ok(Bay { folder, stock: Arc::new(tree) })
    }

    fn path_for(&self, dir: &Path, org: OrgId) -> Option<PathBuf> {
        let slug =
            self.ledger.read_blocking(|state, _| state.views.org(org).map(|org| org.slug().clone()))?;
        Some(dir.join(BLOBS).join(format!("{slug}-{}", &org.to_string()[..16])))
    }

    /// The org's folder on a disk, which is made if it is new.
    pub(super) async fn bay_on(self: &Arc<Self>, dir: PathBuf, org: OrgId) -> Result<Bay> {
        let this = self.clone();
        let make = self.tasks.blocking(move || {
            let path = this
                .path_for(&dir, org)
                .ok_or_else(|| Error::NotFound("this node has left the org".to_owned()))?;
            let known = this.ledger.read_blocking(|state, _| {
                state
                    .inventory
                    .stores()
                    .find(|(_, setup, _)| setup.place.path == path)
                    .map(|(folder, ..)| folder)
            });
            if let Some(folder) = known {
                return this.bay(folder).map(Ok);
            }
            this.look_at(&dir).and_then(|_| this.prepare(&dir))?;
            let volume =
                this.writer.make_top(&path, Access::Private).and_then(|()| this.disk.volume(&path, b""));
            let mounts = vec![Mount::of(b"", &volume.doing(format_args!("make {}", shown(&path)))?)];
            Ok(Err(Arc::new(Place {
                path,
                mounts,
                exclusive_share: true,
                is_store: true,
                is_remote: false,
                is_pin: false,
            })))
        });
        let place = match make.await? {
            Ok(bay) => return Ok(bay),
            Err(place) => place,
        };
        let register = self.ledger.commit(move |draft| {
            let known = draft
                .inventory
                .stores()
                .find(|(_, setup, _)| setup.place.path == place.path)
                .map(|(folder, ..)| folder);
            Ok(known.unwrap_or_else(|| {
                draft.inventory.add_folder(FolderSetup { org, root: None, pin: None, place })
            }))
        });
        let (folder, this) = (register.await?, self.clone());
        self.tasks.blocking(move || this.bay(folder)).await
    }

    /// This blocks.
    pub fn require_room(&self, folder: FolderId, bytes: u64) -> Result<()> {
        let dir = self
            .ledger
            .read_blocking(|state, _| state.inventory.place(folder).map(|place| disk_of(place).to_owned()))
            .unwrap_or_default();
        if self.look_at(&dir)?.1 < bytes {
            return Err(Error::Failed(format!(
                "the store has no room: {} is down to its reserve",
                shown(&dir)
            )));
        }
        Ok(())
    }

    /// Each disk that is there with its room, or else why none is. This blocks.
    pub(super) fn rooms(&self) -> Result<Vec<(PathBuf, u64)>> {
        let (disks, problems): (Vec<_>, Vec<_>) = self
            .dirs()
            .iter()
            .map(|dir| self.look_at(dir).map(|(_, free)| (dir.clone(), free)))
            .partition_result();
        let released = || Error::Failed("this node's store was released".to_owned());
        if disks.is_empty() { Err(problems.into_iter().next().unwrap_or_else(released)) } else { Ok(disks) }
    }

    /// Takes in the folders that are on its disks already, as after the loss of the database.
    pub async fn adopt(self: &Arc<Self>) -> Result<()> {
        if let Some(bucket) = &self.bucket {
            return bucket.adopt().await;
        }
        let this = self.clone();
        let find = self.tasks.blocking(move || {
            let orgs = this.ledger.read_blocking(|state, _| state.views.orgs.keys().copied().collect_vec());
            let is_new = |(dir, org): &(PathBuf, OrgId)| {
                this.path_for(dir, *org).is_some_and(|path| {
                    this.disk.resolve(&path).is_ok()
                        && this.places_on(dir).iter().all(|place| place.path != path)
                })
            };
            this.dirs().into_iter().cartesian_product(orgs).filter(is_new).collect_vec()
        });
        for (dir, org) in find.await {
            self.bay_on(dir, org).await?;
        }
        Ok(())
    }
}
