//! Looking at disks, and reading them. There is no call that writes, so nothing
//! built on this can touch what is held in place (P3).

use std::{
    io,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use surety_proto::{
    ids::{ObjectId, VolumeId},
    time::FileTime,
};

/// Paths called `inside` are relative to `top`, and never followed through a symlink.
#[async_trait]
pub trait Disk: Send + Sync {
    /// The absolute path, with symlinks resolved.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;

    /// The file system that a folder is on. An empty `inside` means `top` itself.
    fn volume(&self, top: &Path, inside: &[u8]) -> io::Result<Volume>;

    /// Visits what lies under `top`, each folder before what is in it.
    fn walk(&self, top: &Path, visitor: &mut dyn Visitor);

    fn open(&self, top: &Path, inside: &[u8], from: ReadFrom) -> io::Result<Box<dyn OpenFile>>;

    /// Has changes directly in this folder reported by [`Disk::changes`].
    fn watch(&self, folder: &Path) -> io::Result<()>;

    /// Waits for paths at or under which something changed.
    async fn changes(&self) -> Vec<PathBuf>;
}

pub trait Visitor {
    /// Returns whether to go into the entry, if it is a folder.
    fn visit(&mut self, inside: &[u8], entry: &dyn DirEntry) -> bool;

    /// A folder could not be listed, or not to its end.
    fn unreadable(&mut self, inside: &[u8], error: io::Error);
}

pub trait DirEntry {
    fn stat(&self) -> io::Result<Stat>;
    fn link_target(&self) -> io::Result<Vec<u8>>;
    /// Whether this is a folder with an entry of that name.
    fn contains(&self, name: &str) -> bool;
}

pub trait OpenFile: Send {
    fn stat(&self) -> io::Result<Stat>;

    /// Fills `buffer` unless the file ends first. The buffer's address and length,
    /// and `offset`, are multiples of [`ALIGNMENT`].
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
}

/// What reading past the page cache asks of a buffer, on any common disk.
pub const ALIGNMENT: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadFrom {
    /// The page cache will do.
    Cache,
    /// The disk itself.
    Medium,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    /// A FIFO, socket or device.
    Special,
}

#[derive(Debug, Clone, Copy)]
pub struct Stat {
    pub kind: Kind,
    pub signs: Signs,
    pub executable: bool,
    pub born: Option<FileTime>,
    /// Good for comparing within one walk only.
    pub device: u64,
    pub is_mount_point: bool,
}

/// What moves when a file is written to or replaced.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Signs {
    pub size: u64,
    pub mtime: FileTime,
    pub ctime: FileTime,
    pub inode: u64,
}

impl Signs {
    /// Whether nothing says that the file was edited.
    pub fn look_unedited(&self, before: &Self) -> bool {
        (self.size, self.mtime) == (before.size, before.mtime)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Volume {
    pub id: VolumeId,
    /// Whether the file system gives that id itself, so that every process sees the same.
    pub id_is_native: bool,
    /// The sort of file system, if its bytes may live on another holder's disk.
    pub indirect: Option<&'static str>,
    pub device: u64,
    pub is_mount_point: bool,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

impl Volume {
    /// Equal for every path and process that reaches the same stored bytes. The birth
    /// time keeps a reused inode, or the same inode of a cloned disk image, apart.
    pub fn object(&self, stat: &Stat) -> ObjectId {
        let volume = if self.id_is_native || stat.born.is_none() { self.id.0 } else { 0 };
        let born = stat.born.unwrap_or_default();
        ObjectId(short_id(&[volume, stat.signs.inode, born.seconds as u64, born.nanos.into()]))
    }
}

/// The length of a read that gives `length` bytes.
pub fn rounded(length: usize) -> usize {
    length.max(1).next_multiple_of(ALIGNMENT)
}

/// How far into some memory a read can start. It is less than [`ALIGNMENT`].
pub fn aligned_start(memory: &[u8]) -> usize {
    memory.as_ptr().addr().wrapping_neg() % ALIGNMENT
}

/// Memory that starts on a multiple of [`ALIGNMENT`].
#[derive(Default)]
pub struct ReadBuffer(Vec<u8>);

impl ReadBuffer {
    /// Room for at least `length` bytes, rounded up.
    pub fn room(&mut self, length: usize) -> &mut [u8] {
        let length = rounded(length);
        if self.0.len() < length + ALIGNMENT {
            self.0 = vec![0; length.next_power_of_two() + ALIGNMENT];
        }
        let start = aligned_start(&self.0);
        &mut self.0[start..start + length]
    }
}

/// Hashes some numbers into one that is the same on every machine.
pub fn short_id(parts: &[u64]) -> u64 {
    let mut hasher = blake3::Hasher::new();
    parts.iter().for_each(|part| _ = hasher.update(&part.to_le_bytes()));
    let hash = hasher.finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
