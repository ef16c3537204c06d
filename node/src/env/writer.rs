//! Writing to disks. A user's files are written through [`Tree`](crate::storage::Tree) alone.

use std::{io, path::Path};

use surety_proto::time::FileTime;

use super::disk::{OpenFile, Stat};

/// A path under `top`. No part of `inside` is followed if it is a symlink, so no call
/// can be led outside `top`.
#[derive(Debug, Clone, Copy)]
pub struct At<'a> {
    pub top: &'a Path,
    pub inside: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// As the umask has it.
    Usual,
    /// For the node's own user only.
    Private,
}

pub trait Writer: Send + Sync {
    /// Makes a folder and those above it, durably, where they are new.
    fn make_top(&self, top: &Path, access: Access) -> io::Result<()>;
    /// A folder that is there already is no error.
    fn make_folder(&self, at: At<'_>) -> io::Result<()>;
    fn make_symlink(&self, at: At<'_>, target: &[u8]) -> io::Result<()>;
    /// Opens a file to read and write, and makes it if it is new.
    fn open(&self, at: At<'_>, executable: bool) -> io::Result<Box<dyn WritableFile>>;
    fn stat(&self, at: At<'_>) -> io::Result<Stat>;
    fn link_target(&self, at: At<'_>) -> io::Result<Vec<u8>>;
    /// Gives a file the mode of another but for `executable`, and its owner if the node may.
    fn copy_access(&self, from: At<'_>, to: At<'_>, executable: bool) -> io::Result<()>;
    fn set_mtime(&self, at: At<'_>, mtime: FileTime) -> io::Result<()>;
    /// Fails with `AlreadyExists` if something is at `to`, unless it `may_replace` that.
    fn rename(&self, from: At<'_>, to: At<'_>, may_replace: bool) -> io::Result<()>;
    /// Gives two paths each other's names in one step. Some file systems say `Unsupported`.
    fn exchange(&self, one: At<'_>, other: At<'_>) -> io::Result<()>;
    fn remove(&self, at: At<'_>) -> io::Result<()>;
    /// Fails if it is not empty.
    fn remove_folder(&self, at: At<'_>) -> io::Result<()>;
    /// It says no where it cannot tell, as for another user's file.
    fn is_open_for_writing(&self, at: At<'_>) -> bool;
    /// Makes files and folders durable. Many cost little more than one.
    fn sync(&self, paths: &[At<'_>]) -> io::Result<()>;
}

pub trait WritableFile: OpenFile {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn set_len(&self, length: u64) -> io::Result<()>;
    /// Begins to send what was written to the disk, and frees the memory of what is there. It promises nothing.
    fn write_behind(&self) {}
}
