//! One removable disk, mounted at [`TOP`], whose files can rot, tear and misread.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, Weak},
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use surety_node::env::{Clock, disk::*};
use surety_proto::{ids::VolumeId, merkle::CHUNK_BYTES, path, time::FileTime};
use tokio::{sync::Notify, time::Instant};

use super::{journal::Unsynced, power::Power};

pub const TOP: &str = "/disk";
/// The node's data directory, which has its store.
pub const DATA: &str = "/data";

/// What happens to one read of a file.
#[derive(Clone)]
pub enum Fault {
    None,
    Error,
    Garbled,
    /// The file gets these bytes just after the read.
    Rewritten(Vec<u8>),
}

#[derive(Clone)]
pub struct SimFile {
    pub bytes: Bytes,
    pub signs: Signs,
    pub faults: VecDeque<Fault>,
    /// When it was read to its end, and the SHA-256 that it had then.
    pub reads: Vec<(Instant, String)>,
    pub sha256: String,
    /// The SHA-256 that it was written with.
    pub meant: String,
    pub rotten_chunks: BTreeSet<usize>,
    /// A power cut may take its bytes.
    pub is_dirty: bool,
}

impl SimFile {
    pub fn new(bytes: Vec<u8>, signs: Signs) -> Self {
        let (sha256, (faults, reads, rotten_chunks, is_dirty)) = (crate::sha256(&bytes), Default::default());
        Self {
            bytes: bytes.into(),
            signs,
            faults,
            reads,
            meant: sha256.clone(),
            sha256,
            rotten_chunks,
            is_dirty,
        }
    }
}

/// What a node does to a path.
pub enum Deed<'a> {
    Touched(&'a str),
    /// A draft became this file.
    Named(&'a str, &'a SimFile),
    Deleted(&'a str, &'a SimFile),
    /// A pin moved it from its name, to delete it.
    TakenAway(&'a str, &'a SimFile),
}

pub trait Witness: Send + Sync {
    fn saw(&self, disk: &SimDisk, deed: Deed<'_>);
}

#[derive(Default)]
pub struct Contents {
    pub files: BTreeMap<String, SimFile>,
    pub is_unplugged: bool,
    /// The disk goes after a walk has visited this many more entries.
    pub unplug_after_visits: Option<usize>,
    pub bytes_read: u64,
    /// When each chunk was last read and was right, by its blob's SHA-256.
    pub last_read: BTreeMap<String, BTreeMap<usize, Instant>>,
    /// Folders that were made, and may be empty.
    pub folders: BTreeSet<String>,
    /// Writes fail once the files take more than this, although the disk says that it has room.
    pub fills_at: Option<usize>,
    pub journal: Vec<Unsynced>,
    /// Runs once, just before a blob is set aside.
    pub before_setting_aside: Option<Box<dyn FnOnce() + Send>>,
    /// Runs once, just before a draft takes a file's place.
    pub before_exchange: Option<Box<dyn FnOnce() + Send>>,
    pub announces_folders: bool,
    events: Vec<PathBuf>,
    ticks: u64,
}

impl Contents {
    pub fn note_read(&mut self, path: &str, bytes: Range<usize>) {
        let file = &self.files[path];
        let chunks = bytes.start / CHUNK_BYTES..bytes.end.min(file.bytes.len()).div_ceil(CHUNK_BYTES);
        let right = chunks.filter(|chunk| !file.rotten_chunks.contains(chunk));
        self.last_read
            .entry(file.meant.clone())
            .or_default()
            .extend(right.map(|chunk| (chunk, Instant::now())));
    }
}

#[derive(Clone)]
pub struct SimDisk {
    id: u64,
    pub top: &'static str,
    pub power: Arc<Power>,
    pub witness: Arc<OnceLock<Weak<dyn Witness>>>,
    clock: Arc<dyn Clock>,
    contents: Arc<Mutex<Contents>>,
    has_events: Arc<Notify>,
}

impl SimDisk {
    pub fn new(id: u64, top: &'static str, clock: Arc<dyn Clock>, power: Arc<Power>) -> Self {
        let (witness, contents, has_events) = Default::default();
        Self { id, top, power, witness, clock, contents, has_events }
    }

    /// A copy of the whole disk, as of a virtual machine.
    pub fn image(&self, clock: Arc<dyn Clock>, power: Arc<Power>) -> Self {
        let Contents { files, folders, announces_folders, ticks, .. } = &*self.contents();
        let image = Self::new(self.id, self.top, clock, power);
        *image.contents() = Contents {
            files: files.clone(),
            folders: folders.clone(),
            announces_folders: *announces_folders,
            ticks: *ticks,
            ..Default::default()
        };
        image.contents().write_back();
        image
    }

    /// The contents must not be locked.
    pub fn report(&self, deed: Deed<'_>) {
        self.witness.get().and_then(Weak::upgrade).inspect(|witness| witness.saw(self, deed));
    }

    /// Each change gets its own time, as on a file system with a fine clock.
    pub fn tick(&self, contents: &mut Contents) -> FileTime {
        contents.ticks += 1;
        let millis = self.clock.wall().0;
        let nanos = (millis % 1000) as u32 * 1_000_000 + (contents.ticks % 1_000_000) as u32;
        FileTime { seconds: millis / 1000, nanos }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock()
    }

    fn announce(&self, contents: &mut Contents, path: &str) {
        // Folders come and go with their files here, so the event names the outermost.
        let outermost = if contents.announces_folders { path.split('/').next().unwrap() } else { path };
        contents.events.extend((self.top == TOP).then(|| Path::new(TOP).join(outermost)));
        self.has_events.notify_one();
    }

    /// Like all that a user does, it is durable at once, and so are the changes of names before it.
    pub fn write(&self, path: &str, bytes: Vec<u8>) {
        let contents = &mut *self.contents();
        contents.journal.clear();
        self.write_locked(contents, path, bytes);
    }

    pub fn write_locked<'a>(
        &self,
        contents: &'a mut Contents,
        path: &str,
        bytes: Vec<u8>,
    ) -> &'a mut SimFile {
        let (now, old) = (self.tick(contents), contents.files.remove(path));
        let inode = old.as_ref().map_or(contents.ticks, |old| old.signs.inode);
        let signs = Signs { size: bytes.len() as u64, mtime: now, ctime: now, inode };
        let (faults, reads) = old.map(|old| (old.faults, old.reads)).unwrap_or_default();
        self.announce(contents, path);
        contents.files.entry(path.to_owned()).or_insert(SimFile {
            faults,
            reads,
            ..SimFile::new(bytes, signs)
        })
    }

    pub fn remove(&self, path: &str) {
        let mut contents = self.contents();
        contents.journal.clear();
        contents.files.remove(path);
        self.announce(&mut contents, path);
    }

    /// Moves or deletes a file, or a folder with all that is in it.
    pub fn shift(&self, from: &str, to: Option<&str>) {
        let contents = &mut *self.contents();
        contents.journal.clear();
        let is_inside = |path: &String| path::is_within(path.as_bytes(), from.as_bytes());
        let moved = |path: String| to.map(|to| format!("{to}{}", &path[from.len()..]));
        let mut files: Vec<_> = contents.files.extract_if(.., |path, _| is_inside(path)).collect();
        let now = self.tick(contents);
        files.iter_mut().filter(|(path, _)| path == from).for_each(|(_, file)| file.signs.ctime = now);
        contents.files.extend(files.into_iter().filter_map(|(path, file)| Some((moved(path)?, file))));
        let folders: Vec<_> = contents.folders.extract_if(.., is_inside).collect();
        contents.folders.extend(folders.into_iter().filter_map(moved));
        [from].into_iter().chain(to).for_each(|path| self.announce(contents, path));
    }

    /// Changes a byte, and leaves no sign of it.
    pub fn rot(&self, path: &str, offset: usize) {
        let mut contents = self.contents();
        let file = contents.files.get_mut(path).unwrap();
        let mut bytes = file.bytes.to_vec();
        bytes[offset] = bytes[offset].wrapping_add(1);
        (file.sha256, file.bytes) = (crate::sha256(&bytes), bytes.into());
        file.rotten_chunks.insert(offset / CHUNK_BYTES);
        contents.journal.clear();
    }

    pub fn plan(&self, path: &str, faults: impl IntoIterator<Item = Fault>) {
        self.contents().files.get_mut(path).unwrap().faults.extend(faults);
    }

    pub fn stat(&self, path: &str) -> io::Result<Stat> {
        let contents = self.contents();
        let stat = |kind, signs| Stat {
            kind,
            signs,
            executable: false,
            born: None,
            device: self.id,
            is_mount_point: false,
        };
        match contents.files.get(path) {
            _ if contents.is_unplugged => Err(io::ErrorKind::NotFound.into()),
            Some(file) => Ok(stat(Kind::File, file.signs)),
            None if contents.folders.contains(path)
                || contents.files.keys().any(|file| path::is_within(file.as_bytes(), path.as_bytes())) =>
            {
                Ok(stat(Kind::Folder, Signs::default()))
            }
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

impl SimDisk {
    /// A path's name on this disk.
    pub fn key(&self, top: &Path, inside: &[u8]) -> String {
        let whole = top.join(str::from_utf8(inside).unwrap());
        whole.strip_prefix(self.top).unwrap_or(&whole).to_str().unwrap().trim_end_matches('/').to_owned()
    }
}

/// A host's two disks: the user's, and the one with the data directory.
#[derive(Clone)]
pub struct Disks(pub SimDisk, pub SimDisk);

impl Disks {
    pub fn with(&self, path: &Path) -> &SimDisk {
        if path.starts_with(DATA) { &self.1 } else { &self.0 }
    }
}

pub struct At(pub SimDisk, pub String);

impl DirEntry for At {
    fn stat(&self) -> io::Result<Stat> {
        self.0.stat(&self.1)
    }

    fn link_target(&self) -> io::Result<Vec<u8>> {
        Err(io::ErrorKind::InvalidInput.into())
    }

    fn contains(&self, name: &str) -> bool {
        self.0.stat(&format!("{}/{name}", self.1)).is_ok()
    }
}

impl OpenFile for At {
    fn stat(&self) -> io::Result<Stat> {
        self.0.stat(&self.1)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let contents = &mut *self.0.contents();
        let file = contents.files.get_mut(&self.1).ok_or(io::ErrorKind::NotFound)?;
        let rest = file.bytes.get(offset as usize..).unwrap_or_default();
        let count = rest.len().min(buffer.len());
        buffer[..count].copy_from_slice(&rest[..count]);
        contents.bytes_read += count as u64;

        if count == rest.len() {
            file.reads.push((Instant::now(), file.sha256.clone()));
        }
        match file.faults.pop_front().unwrap_or(Fault::None) {
            Fault::None => contents.note_read(&self.1, offset as usize..offset as usize + count),
            Fault::Error => return Err(io::Error::from_raw_os_error(5)),
            Fault::Garbled => buffer[0] ^= 0x80,
            Fault::Rewritten(bytes) => _ = self.0.write_locked(contents, &self.1, bytes),
        }
        Ok(count)
    }
}

#[async_trait]
impl Disk for Disks {
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let disk = self.with(path);
        if path == Path::new(disk.top) {
            Ok(path.to_owned())
        } else {
            disk.stat(&disk.key(path, b"")).map(|_| path.to_owned())
        }
    }

    /// Without the disk, its mount point is an empty folder on another file system.
    fn volume(&self, top: &Path, _: &[u8]) -> io::Result<Volume> {
        let disk = self.with(top);
        let is_disk = top.starts_with(disk.top) && !disk.contents().is_unplugged;
        let id = if is_disk { disk.id } else { 0 };
        let (capacity_bytes, free_bytes) = (1 << 40, 1 << 39);
        Ok(Volume {
            id: VolumeId(id),
            id_is_native: true,
            indirect: None,
            device: id,
            is_mount_point: is_disk && top == Path::new(disk.top),
            capacity_bytes,
            free_bytes,
        })
    }

    fn walk(&self, top: &Path, visitor: &mut dyn Visitor) {
        let disk = self.with(top);
        let folders =
            disk.contents().folders.clone().into_iter().filter(|_| disk.top == TOP).collect::<Vec<_>>();
        let files: Vec<_> = disk
            .contents()
            .files
            .keys()
            .chain(&folders)
            .filter_map(|file| Some(Path::new(file).strip_prefix(disk.key(top, b"")).ok()?.to_owned()))
            .collect();
        let entries: BTreeSet<_> =
            files.iter().flat_map(|file| file.ancestors()).filter(|path| *path != Path::new("")).collect();
        let mut skipped = None;
        for entry in entries {
            let mut contents = disk.contents();
            contents.is_unplugged |= contents.unplug_after_visits == Some(0);
            contents.unplug_after_visits =
                contents.unplug_after_visits.and_then(|visits| visits.checked_sub(1));
            if contents.is_unplugged {
                return;
            }
            drop(contents);
            let inside = entry.to_str().unwrap();
            if !skipped.is_some_and(|folder| entry.starts_with(folder))
                && !visitor.visit(inside.as_bytes(), &At(disk.clone(), disk.key(top, inside.as_bytes())))
            {
                skipped = Some(entry);
            }
        }
    }

    fn open(&self, top: &Path, inside: &[u8], _: ReadFrom) -> io::Result<Box<dyn OpenFile>> {
        let (disk, path) = (self.with(top), self.with(top).key(top, inside));
        disk.stat(&path)?;
        Ok(Box::new(At(disk.clone(), path)))
    }

    fn watch(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    async fn changes(&self) -> Vec<PathBuf> {
        self.0.has_events.notified().await;
        std::mem::take(&mut self.0.contents().events)
    }
}
