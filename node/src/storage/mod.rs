//! Where bytes live, behind one trait that only reads and one that writes.
//!
//! A source always tells "it is not there" from "I cannot tell". Only the first may
//! withdraw a copy or publish a deletion (P4).

mod focus;
mod folder;
mod ignores;
mod remote;
mod sink;
mod swap;
mod tree;
mod walk;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use surety_proto::{
    ids::{BlobHash, Content, MerkleHash, ObjectId, VolumeId},
    manifest::Body,
    path::RelPath,
};

pub use self::{
    focus::Focus,
    folder::{DISK_AWAY, Folder, Leave, admit, real_path},
    ignores::IGNORE_FILE,
    remote::{Pack, PackName, Packs, Remote},
    sink::{Deletion, Landed, Parcel, Replaces, Sink, Stock, Upload},
    tree::{ASIDE, Tree, is_draft, pin_draft_of},
};
use crate::env::disk::{OpenFile, ReadFrom, Signs};

/// A folder with this file is part of some node's blob store, and is never indexed as a user's.
pub const STORE_MARKER: &str = ".surety-store";

/// Its calls block. A value serves one job, and may remember what it saw meanwhile.
pub trait Source: Send {
    /// Lists what is there within `focus`. An error means that nothing can be said.
    fn survey(&mut self, focus: &Focus, mounts: MountRule) -> Result<Listing, String>;

    /// The file is then read in order, within the wanted range. If its storage fails meanwhile, so does `stat`.
    fn open(&mut self, path: &RelPath, wanted: &Wanted) -> Result<Box<dyn OpenFile>, Absent>;

    /// A blob's leaves, if the source keeps them beside it. They are not checked yet.
    fn leaves(&mut self, _: &Content) -> Option<Vec<MerkleHash>> {
        None
    }

    /// Forgets what it saw, so that the next call checks that the storage is there.
    fn doubt(&mut self);
}

/// What is about to be read of a file, so that a bucket can get it with one request.
#[derive(Debug, Clone)]
pub struct Wanted {
    pub from: ReadFrom,
    /// The size that the file is thought to have.
    pub size: u64,
    /// Whole chunks.
    pub range: Range<u64>,
}

impl Wanted {
    /// Enough to see whether a file is there.
    pub fn glance(size: u64) -> Self {
        Self { from: ReadFrom::Cache, size, range: 0..size.min(1) }
    }
}

/// Makes the source for a place.
pub type Sources = Arc<dyn Fn(Arc<Place>) -> Box<dyn Source> + Send + Sync>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Absent {
    Missing,
    /// It may or may not be there, for this reason.
    Unavailable(String),
}

/// What to make of a file system that is not the remembered one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MountRule {
    /// The remembered one is away.
    Remembered,
    /// The user said that this one takes its place.
    AcceptNew,
}

/// A folder, and the file systems that it was last seen on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    /// Sorted by path, so the folder's own comes first.
    pub mounts: Vec<Mount>,
    /// The user confirmed that no other holder reads the disks behind network mounts.
    pub exclusive_share: bool,
    /// The node itself keeps blobs in it, each named by its SHA-256.
    pub is_store: bool,
    /// It is a key prefix in a bucket, where every read costs.
    pub is_remote: bool,
    /// Surety writes in it, so no symlink may stand in for it.
    pub is_pin: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// Inside the folder; empty for the folder itself.
    pub path: Vec<u8>,
    pub volume: VolumeId,
    /// A bind mount has the id of the file system under it, and only this tells them apart.
    pub is_mount_point: bool,
    pub capacity_bytes: u64,
    /// Rounded down to a hundredth of the capacity, so that it seldom changes.
    pub free_bytes: u64,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub entries: Vec<Listed>,
    /// Paths at and under which nothing can be said.
    pub unseen: Focus,
    /// The part of `unseen` whose disk is away.
    pub away: Focus,
    /// Paths under which a file may be absent because a mount changed.
    pub remounted: Focus,
    /// Paths that are there and are none of Surety's business.
    pub left_out: Focus,
    /// The drafts that a pin has written.
    pub drafts: Vec<RelPath>,
    pub problems: Vec<Problem>,
    pub mounts: Vec<Mount>,
    /// The folder itself is gone from a file system that is there.
    pub is_gone: bool,
    /// Why changes in some folder will not be announced.
    pub unwatched: Option<String>,
    /// What it cost, in a bucket.
    pub requests: u64,
}

#[derive(Debug, Clone)]
pub struct Listed {
    pub path: RelPath,
    pub body: Body<()>,
    pub signs: Signs,
    pub object: ObjectId,
}

/// Something to tell the folder's owner about a path in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub path: Vec<u8>,
    pub reason: String,
}

/// serde's own way with paths refuses those that are not UTF-8.
mod path_bytes {
    use std::{
        ffi::OsString,
        os::unix::ffi::{OsStrExt, OsStringExt},
        path::{Path, PathBuf},
    };

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        Vec::deserialize(input).map(|bytes| OsString::from_vec(bytes).into())
    }
}

impl Place {
    /// The absolute path of something inside.
    pub fn locate(&self, inside: &[u8]) -> PathBuf {
        use std::os::unix::ffi::OsStrExt;
        if inside.is_empty() {
            self.path.clone()
        } else {
            self.path.join(std::ffi::OsStr::from_bytes(inside))
        }
    }
}

/// The directory that the user gave for the disk that a store folder is on.
pub fn disk_of(place: &Place) -> &Path {
    place.path.ancestors().nth(2).unwrap_or(&place.path)
}

/// Where a store folder's drafts lie, and the blobs that a removal has set aside.
pub fn drafts_of(store: &Place) -> PathBuf {
    store.path.with_file_name(".drafts").join(store.path.file_name().unwrap_or_default())
}

/// Where a store keeps a blob.
pub fn blob_path(hash: BlobHash) -> RelPath {
    let name = hash.to_string();
    RelPath::from_parts([&name.as_bytes()[..2], name.as_bytes()])
}

/// The blob that belongs at a path in a store.
pub fn blob_at(path: &[u8]) -> Option<BlobHash> {
    let hash = str::from_utf8(surety_proto::path::split(path).1).ok()?.parse().ok()?;
    (blob_path(hash).as_bytes() == path).then_some(hash)
}
