//! Where fetched bytes go. They are written in order, and have no name until they are
//! whole and durable, which is also how a multipart upload works.

use std::io;

use surety_proto::{
    ids::{Content, MerkleHash, ObjectId},
    path::RelPath,
    time::FileTime,
};

use crate::env::disk::{Signs, Stat, Volume};

/// A file to be written.
#[derive(Debug, Clone)]
pub struct Parcel {
    pub path: RelPath,
    /// Only a folder can take bytes that are not known yet.
    pub content: Option<Content>,
    /// Names the unfinished upload. It follows from the path, so a later try finds it again.
    pub draft: String,
    pub mtime: Option<FileTime>,
    pub executable: bool,
    pub replaces: Replaces,
    /// Its bytes are worth their room in the page cache.
    pub is_read_soon: bool,
}

/// What may be at a parcel's path already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replaces {
    Nothing,
    Anything,
    /// A damaged file, whose bytes are saved first. With signs, only if it was not edited since.
    Damaged(Option<Signs>),
    /// A file or symlink, only if nothing has written to it since it had these signs.
    Untouched(Signs),
}

impl Parcel {
    pub fn new(path: RelPath, replaces: Replaces) -> Self {
        Self {
            draft: super::tree::draft_of(&path),
            path,
            content: None,
            mtime: None,
            executable: false,
            replaces,
            is_read_soon: false,
        }
    }

    /// A blob on its way into a store.
    pub fn of_blob(content: Content, replaces: Replaces) -> Self {
        Self { content: Some(content), ..Self::new(super::blob_path(content.hash), replaces) }
    }
}

/// A file that has its name.
#[derive(Debug, Clone, Copy)]
pub struct Landed {
    pub signs: Signs,
    pub object: ObjectId,
    pub executable: bool,
    /// In a bucket, the one chunk that was read back. The others are on the server's word.
    pub proved_chunk: Option<u64>,
}

impl Landed {
    pub(super) fn on(volume: &Volume, stat: Stat) -> Self {
        Self {
            signs: stat.signs,
            object: volume.object(&stat),
            executable: stat.executable,
            proved_chunk: None,
        }
    }
}

/// Its calls block.
pub trait Sink: Send + Sync {
    fn begin(&self, parcel: &Parcel) -> io::Result<Box<dyn Upload>>;
    /// Gives finished uploads their names, durably, and as a group.
    fn commit(&self, parcels: &[Parcel]) -> Vec<io::Result<Landed>>;
    /// Throws an unfinished upload away.
    fn abort(&self, parcel: &Parcel);
}

/// Dropping it leaves what was written, for a later try.
pub trait Upload: Send {
    /// Keeps the next `length` bytes of an earlier try, if they are there and `are_right`.
    fn resume(&mut self, length: usize, are_right: &mut dyn FnMut(&[u8]) -> bool) -> bool;
    fn write(&mut self, chunk: &[u8]) -> io::Result<()>;
    fn finish(self: Box<Self>, leaves: &[MerkleHash]) -> io::Result<()>;
}

#[derive(Debug)]
pub enum Deletion {
    Gone,
    /// It was not deleted, and will not be.
    Refused(io::Error),
    /// It may have been deleted, or may still be.
    Unknown(io::Error),
}

/// A store's sink, which can also remove. Each blob comes with its size, and all calls block.
pub trait Stock: Sink {
    /// Takes a blob out of its place, if that can be undone.
    fn set_aside(&self, path: &RelPath) -> io::Result<()>;

    /// Gives whether each blob is durably in its place afterwards. No deletion of it is under way.
    fn put_back(&self, blobs: &[(RelPath, u64)]) -> Vec<io::Result<bool>>;

    /// `is_repeat` says that an earlier deletion of these may be under way.
    fn delete(&self, blobs: &[(RelPath, u64)], is_repeat: bool) -> Vec<Deletion>;
}
