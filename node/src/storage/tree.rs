//! The one writer of files in folders: for restores, repairs, pins and the blob store.
//!
//! A file is written as a draft, synced, renamed, and its folder synced. No symlink is
//! followed, so no name can lead it outside its folder.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::PathBuf,
    sync::Arc,
};

use itertools::Itertools;
use surety_proto::{
    digest::Digester,
    ids::{Content, MerkleHash},
    merkle::CHUNK_BYTES,
    path::{self, RelPath},
    time::FileTime,
};

use super::{Deletion, Landed, Parcel, Replaces, Sink, Stock, Upload};
use crate::env::{
    disk::{Disk, Kind, ReadBuffer, ReadFrom, Stat},
    writer::{At, WritableFile, Writer},
};

const DRAFT_ENDS: (&str, &str) = (".surety-", ".part");
const PIN_DRAFT: &str = ".surety-pin";
/// How the name of a blob that is set aside ends.
pub const ASIDE: &str = ".aside";
const DRAFT_DIGITS: usize = 32;
/// What cannot be read of a damaged file is left out in pieces of this size.
const SALVAGED_BYTES: usize = 64 << 10;
/// The disk thus works while the rest arrives, and a large file does not push others out of the page cache.
const WRITE_BEHIND_BYTES: u64 = 8 << 20;

pub(super) fn draft_of(path: &RelPath) -> String {
    [DRAFT_ENDS.0, &blake3::hash(path.as_bytes()).to_hex()[..DRAFT_DIGITS], DRAFT_ENDS.1].concat()
}

/// A pin's drafts have names of their own, so that it can tell which to clear away.
pub fn pin_draft_of(path: &RelPath) -> String {
    let mut name = draft_of(path);
    name.replace_range(..PIN_DRAFT.len(), PIN_DRAFT);
    name
}

pub(super) fn is_pin_draft(name: &[u8]) -> bool {
    name.starts_with(PIN_DRAFT.as_bytes()) && is_draft(name)
}

pub fn is_draft(name: &[u8]) -> bool {
    let digits = name
        .strip_prefix(DRAFT_ENDS.0.as_bytes())
        .and_then(|rest| rest.strip_suffix(DRAFT_ENDS.1.as_bytes()));
    digits.is_some_and(|digits| digits.len() == DRAFT_DIGITS)
}

#[derive(Clone)]
pub struct Tree {
    pub disk: Arc<dyn Disk>,
    pub writer: Arc<dyn Writer>,
    pub top: PathBuf,
    /// A store keeps its drafts apart. Without this, each lies beside its file.
    pub drafts: Option<PathBuf>,
    /// Where damaged bytes go. A store's is on its own disk.
    pub corrupt: PathBuf,
}

/// The folders that lead to a path, innermost first, down to the top.
pub(super) fn folders_of(inside: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path::split(inside).0), |folder| {
        (!folder.is_empty()).then(|| path::split(folder).0)
    })
}

pub(super) fn is_missing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}

pub(super) fn in_the_way(what: &str) -> io::Error {
    io::Error::new(ErrorKind::AlreadyExists, what)
}

fn copy_of(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

impl Tree {
    pub(super) fn at<'a>(&'a self, inside: &'a [u8]) -> At<'a> {
        At { top: &self.top, inside }
    }

    fn in_drafts<'a>(&'a self, inside: &'a [u8]) -> At<'a> {
        At { top: self.drafts.as_ref().unwrap_or(&self.top), inside }
    }

    fn draft_path(&self, parcel: &Parcel) -> Vec<u8> {
        path::join(if self.drafts.is_some() { b"" } else { parcel.path.split().0 }, parcel.draft.as_bytes())
    }

    /// Makes the folders that lead to a path, if `act` finds one missing.
    pub(super) fn making_way<T>(&self, inside: &[u8], act: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match act() {
            Err(error) if super::folder::is_absence(&error) => {
                for folder in folders_of(inside).collect_vec().into_iter().rev().skip(1) {
                    self.writer.make_folder(self.at(folder)).map_err(|error| match error.kind() {
                        ErrorKind::AlreadyExists => {
                            in_the_way("a file or symlink is in the place of a folder above it")
                        }
                        _ => error,
                    })?;
                }
                act()
            }
            done => done,
        }
    }

    pub fn make_folder(&self, path: &RelPath) -> io::Result<()> {
        self.making_way(path.as_bytes(), || self.writer.make_folder(self.at(path.as_bytes())))
    }

    pub fn make_symlink(&self, path: &RelPath, target: &[u8], may_replace: bool) -> io::Result<()> {
        let at = self.at(path.as_bytes());
        match self.making_way(at.inside, || self.writer.make_symlink(at, target)) {
            Err(_) if self.writer.link_target(at).is_ok_and(|found| found == target) => Ok(()),
            Err(error) if error.kind() == ErrorKind::AlreadyExists && may_replace => {
                self.writer.remove(at).and_then(|()| self.writer.make_symlink(at, target))
            }
            made => made,
        }
    }

    pub fn set_mtime(&self, path: &RelPath, mtime: FileTime) -> io::Result<()> {
        self.writer.set_mtime(self.at(path.as_bytes()), mtime)
    }

    /// Gives a file that has a parcel's bytes its mtime and executable bit too.
    pub fn dress(&self, parcel: &Parcel) -> io::Result<()> {
        let at = self.at(parcel.path.as_bytes());
        self.writer.copy_access(at, at, parcel.executable)?;
        parcel.mtime.map_or(Ok(()), |mtime| self.writer.set_mtime(at, mtime))
    }

    /// Makes the names of some paths durable.
    pub fn sync_names<'a>(&self, paths: impl Iterator<Item = &'a RelPath>) -> io::Result<()> {
        let folders: BTreeSet<_> = paths.flat_map(|path| folders_of(path.as_bytes())).collect();
        self.writer.sync(&folders.into_iter().map(|folder| self.at(folder)).collect_vec())
    }

    /// Whether what is at a path has these bytes; none if nothing is there.
    pub fn has(&self, path: &RelPath, content: &Content) -> Option<bool> {
        let stat = self.writer.stat(self.at(path.as_bytes())).ok()?;
        let digest = || {
            let file = self.disk.open(&self.top, path.as_bytes(), ReadFrom::Cache).ok()?;
            let (mut digester, mut buffer) = (Digester::default(), ReadBuffer::default());
            for offset in (0..content.size).step_by(CHUNK_BYTES) {
                let room = buffer.room((content.size - offset).min(CHUNK_BYTES as u64) as usize);
                let length = file.read_at(room, offset).ok()?;
                digester.update(&room[..length]);
            }
            Some(digester.finish().0)
        };
        Some(stat.kind == Kind::File && stat.signs.size == content.size && digest() == Some(*content))
    }

    pub(super) fn save_damaged(&self, path: &RelPath, stat: &Stat) -> io::Result<()> {
        let (name, signs) = (path.split().1, stat.signs);
        let suffix = format!(".{}-{}", { signs.ctime.seconds }, signs.inode);
        let name = [&name[..name.len().min(200)], suffix.as_bytes()].concat();
        let (saved, folder) =
            (At { top: &self.corrupt, inside: &name }, At { top: &self.corrupt, inside: b"" });
        if self.drafts.is_some() {
            return self.writer.rename(self.at(path.as_bytes()), saved, true);
        }

        let (from, to) =
            (self.disk.open(&self.top, path.as_bytes(), ReadFrom::Cache)?, self.writer.open(saved, false)?);
        let mut buffer = ReadBuffer::default();
        for offset in (0..signs.size).step_by(SALVAGED_BYTES) {
            let room = buffer.room(SALVAGED_BYTES);
            let length = from.read_at(room, offset).unwrap_or(0);
            to.write_at(&room[..length], offset)?;
        }
        to.set_len(signs.size)?;
        self.writer.sync(&[saved, folder])
    }

    fn name(&self, parcel: &Parcel, draft: At<'_>) -> io::Result<Stat> {
        let at = self.at(parcel.path.as_bytes());
        let rename = |may_replace| self.making_way(at.inside, || self.writer.rename(draft, at, may_replace));
        let drafted = self.drafts.is_none().then(|| self.writer.stat(draft)).transpose()?;
        let renamed = match parcel.replaces {
            Replaces::Untouched(seen) => self.swap(draft, &parcel.path, seen),
            replaces => rename(replaces == Replaces::Anything),
        };
        match (renamed, parcel.replaces) {
            (Err(error), Replaces::Damaged(signs)) if error.kind() == ErrorKind::AlreadyExists => {
                let damaged = || {
                    let stat = self.writer.stat(at)?;
                    let is_it =
                        signs.is_none_or(|signs| stat.kind == Kind::File && stat.signs.look_unedited(&signs));
                    if is_it {
                        Ok(stat)
                    } else {
                        Err(in_the_way("it was edited meanwhile, and is left as it is"))
                    }
                };
                self.save_damaged(&parcel.path, &damaged()?)?;
                if signs.is_some() {
                    // Saving a large file takes long enough for a user to edit it.
                    damaged()?;
                }
                rename(true)?;
            }
            (Err(error), _) if error.kind() == ErrorKind::IsADirectory && self.drafts.is_some() => {
                self.save_damaged(&parcel.path, &self.writer.stat(at)?)?;
                rename(true)?;
            }
            (renamed, _) => renamed?,
        }
        drafted.map_or_else(|| self.writer.stat(at), |drafted| self.still_is(at, drafted.signs))
    }

    fn aside(path: &RelPath) -> Vec<u8> {
        [draft_of(path).as_bytes(), ASIDE.as_bytes()].concat()
    }

    fn put_one_back(&self, path: &RelPath) -> io::Result<bool> {
        let at = self.at(path.as_bytes());
        let found = match self.writer.rename(self.in_drafts(&Self::aside(path)), at, true) {
            Err(error) if is_missing(&error) => self.writer.stat(at).map(drop),
            moved => moved,
        };
        found.map(|()| true).or_else(|error| if is_missing(&error) { Ok(false) } else { Err(error) })
    }

    /// A power cut may have undone its setting aside.
    fn delete_one(&self, path: &RelPath) -> io::Result<()> {
        let unless_missing = |error: io::Error| if is_missing(&error) { Ok(()) } else { Err(error) };
        let aside = self.writer.remove(self.in_drafts(&Self::aside(path)));
        aside.or_else(|error| {
            unless_missing(error)
                .and_then(|()| self.writer.remove(self.at(path.as_bytes())).or_else(unless_missing))
        })
    }
}

impl Stock for Tree {
    fn set_aside(&self, path: &RelPath) -> io::Result<()> {
        let moved = self.writer.rename(self.at(path.as_bytes()), self.in_drafts(&Self::aside(path)), true);
        moved.or_else(|error| {
            if is_missing(&error) && self.writer.stat(self.at(path.as_bytes())).is_err() {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    fn put_back(&self, blobs: &[(RelPath, u64)]) -> Vec<io::Result<bool>> {
        let found = blobs.iter().map(|(path, _)| self.put_one_back(path)).collect_vec();
        let there = blobs.iter().zip(&found).filter(|(_, found)| matches!(found, Ok(true)));
        match self.sync_names(there.map(|((path, _), _)| path)) {
            Ok(()) => found,
            Err(error) => blobs.iter().map(|_| Err(copy_of(&error))).collect(),
        }
    }

    fn delete(&self, blobs: &[(RelPath, u64)], _: bool) -> Vec<Deletion> {
        let deleted = blobs.iter().map(|(path, _)| self.delete_one(path)).collect_vec();
        let unsynced =
            self.sync_names(blobs.iter().map(|(path, _)| path)).err().filter(|error| !is_missing(error));
        let judge = |deleted| match (deleted, &unsynced) {
            (Err(error), _) => Deletion::Refused(error),
            (Ok(()), Some(error)) => Deletion::Unknown(copy_of(error)),
            (Ok(()), None) => Deletion::Gone,
        };
        deleted.into_iter().map(judge).collect()
    }
}

impl Sink for Tree {
    fn begin(&self, parcel: &Parcel) -> io::Result<Box<dyn Upload>> {
        let inside = self.draft_path(parcel);
        let draft = self.in_drafts(&inside);
        let file = self.making_way(&inside, || self.writer.open(draft, parcel.executable))?;
        let at = self.at(parcel.path.as_bytes());
        if self.drafts.is_none()
            && parcel.replaces != Replaces::Nothing
            && self.writer.stat(at).is_ok_and(|stat| stat.kind == Kind::File)
        {
            // The draft of a private file is private from its first byte.
            self.writer.copy_access(at, draft, parcel.executable)?;
        }
        Ok(Box::new(Draft {
            length: file.stat()?.signs.size,
            file,
            offset: 0,
            buffer: ReadBuffer::default(),
            is_read_soon: parcel.is_read_soon,
        }))
    }

    fn commit(&self, parcels: &[Parcel]) -> Vec<io::Result<Landed>> {
        let paths = parcels.iter().map(|parcel| self.draft_path(parcel)).collect_vec();
        let drafts = paths.iter().map(|inside| self.in_drafts(inside)).collect_vec();
        let date = |(parcel, &draft): (&Parcel, _)| {
            parcel.mtime.map_or(Ok(()), |mtime| self.writer.set_mtime(draft, mtime))
        };
        let named =
            parcels.iter().zip(&drafts).try_for_each(date).and_then(|()| self.writer.sync(&drafts)).and_then(
                |()| {
                    let volume = self.disk.volume(&self.top, b"")?;
                    let land = |stat| Landed::on(&volume, stat);
                    let stats = parcels
                        .iter()
                        .zip(drafts)
                        .map(|(parcel, draft)| self.name(parcel, draft).map(land))
                        .collect_vec();
                    let named = parcels.iter().zip(&stats).filter(|(_, stat)| stat.is_ok());
                    self.sync_names(named.map(|(parcel, _)| &parcel.path)).map(|()| stats)
                },
            );
        named.unwrap_or_else(|error| parcels.iter().map(|_| Err(copy_of(&error))).collect())
    }

    fn abort(&self, parcel: &Parcel) {
        let _ = self.writer.remove(self.in_drafts(&self.draft_path(parcel)));
    }
}

struct Draft {
    file: Box<dyn WritableFile>,
    /// All before this is right.
    offset: u64,
    length: u64,
    buffer: ReadBuffer,
    is_read_soon: bool,
}

impl Draft {
    fn set_len(&mut self, length: u64) -> io::Result<()> {
        if std::mem::replace(&mut self.length, length) == length { Ok(()) } else { self.file.set_len(length) }
    }
}

impl Upload for Draft {
    fn resume(&mut self, length: usize, are_right: &mut dyn FnMut(&[u8]) -> bool) -> bool {
        let is_kept = self.offset + length as u64 <= self.length && {
            let room = self.buffer.room(length);
            self.file.read_at(room, self.offset).is_ok_and(|count| count >= length)
                && are_right(&room[..length])
        };
        self.offset += if is_kept { length as u64 } else { 0 };
        is_kept
    }

    /// A chunk of zeros becomes a hole, so that a sparse file stays sparse.
    fn write(&mut self, chunk: &[u8]) -> io::Result<()> {
        static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];
        self.set_len(self.offset)?;
        let end = self.offset + chunk.len() as u64;
        if chunk == ZEROS {
            self.file.set_len(end)?
        } else {
            self.file.write_at(chunk, self.offset)?
        }
        if !self.is_read_soon && end / WRITE_BEHIND_BYTES > self.offset / WRITE_BEHIND_BYTES {
            self.file.write_behind();
        }
        (self.offset, self.length) = (end, end);
        Ok(())
    }

    fn finish(mut self: Box<Self>, _: &[MerkleHash]) -> io::Result<()> {
        self.set_len(self.offset)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::env::disk::OpenFile;

    struct Handovers(Arc<AtomicUsize>);

    impl OpenFile for Handovers {
        fn stat(&self) -> io::Result<Stat> {
            Err(ErrorKind::Unsupported.into())
        }

        fn read_at(&self, _: &mut [u8], _: u64) -> io::Result<usize> {
            Ok(0)
        }
    }

    impl WritableFile for Handovers {
        fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
            Ok(())
        }

        fn set_len(&self, _: u64) -> io::Result<()> {
            Ok(())
        }

        fn write_behind(&self) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn a_large_draft_goes_to_the_disk_as_it_arrives_unless_it_is_about_to_be_read() {
        for (chunks, is_read_soon, expected) in [(7, false, 0), (25, false, 3), (25, true, 0)] {
            let (count, chunk) = (Arc::default(), vec![1; CHUNK_BYTES]);
            let file = Box::new(Handovers(Arc::clone(&count)));
            let mut draft = Draft { file, offset: 0, length: 0, buffer: ReadBuffer::default(), is_read_soon };
            (0..chunks).for_each(|_| draft.write(&chunk).unwrap());
            assert_eq!(count.load(Ordering::Relaxed), expected);
        }
    }
}
