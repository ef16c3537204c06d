//! What was last seen in one folder, with totals that are kept as it changes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use surety_proto::{
    ids::{Content, ObjectId},
    manifest::Body,
    path::RelPath,
    time::Moment,
};

use crate::{
    env::disk::Signs,
    tables::{Column, Page, Part, PathIdx, PathTable, Shelf, load_summary, summary},
};

/// Keeps a small folder from being repacked again and again.
const SPARE_ROWS: u32 = 256;

/// A bucket's object that was uploaded or listed has not been read in full.
pub const NEVER_READ: Moment = Moment(0);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// For a damaged file, what it should be.
    pub body: Body<Content>,
    pub signs: Signs,
    pub object: ObjectId,
    /// When the full read that decided its health began, or else [`NEVER_READ`].
    pub read_at: Moment,
    pub health: Health,
    /// It was not there at the last look. It stays until it is known whether it was
    /// renamed, deleted, or lost with much else.
    pub is_gone: bool,
    pub keep: Keep,
    /// A removal has marked it. It neither counts nor backs a lease.
    pub is_evicting: bool,
    /// Its deletion may have been sent, so it stays marked until it is known to be gone.
    pub fate: Option<Fate>,
    /// In a pin, something wrote to it and that was not published, so it is the user's to deal with.
    /// With [`Keep::GivenUp`], it has come to be ignored.
    pub is_unpublished: bool,
    /// A pin found it with the size and mtime of the root's version, and never had that version's bytes.
    pub is_stranger: bool,
}

/// What is left of a stored blob's entry once it is deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    GivenUp,
    Forgotten,
}

/// Why this node has a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Keep {
    /// Its user evicted or archived it, and it need not be there. The entry keeps a backup from
    /// fetching it again, and a held folder from publishing its deletion. In a pin, it is about to
    /// be replaced, or it went missing with much else.
    GivenUp,
    /// It was fetched for a read.
    Cached,
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    Good,
    /// It has other bytes, or none that can be read, under the same size and mtime.
    Damaged,
    /// It was edited, and has not held still for a read since.
    Changing,
}

impl Entry {
    /// One that is good, kept in full, and has no mark.
    pub fn new(body: Body<Content>, signs: Signs, object: ObjectId, read_at: Moment) -> Self {
        Self {
            body,
            signs,
            object,
            read_at,
            health: Health::Good,
            is_gone: false,
            keep: Keep::Full,
            is_evicting: false,
            fate: None,
            is_unpublished: false,
            is_stranger: false,
        }
    }

    pub fn content(&self) -> Option<&Content> {
        self.body.content()
    }

    /// Whether this node has it, or should.
    pub fn is_here(&self) -> bool {
        !self.is_gone && self.keep != Keep::GivenUp
    }

    pub fn is_ignored(&self) -> bool {
        self.is_unpublished && self.keep == Keep::GivenUp
    }

    /// Whether a pin is without it, and not because it is ignored.
    pub fn went_missing(&self) -> bool {
        self.keep == Keep::GivenUp && !self.is_ignored()
    }

    /// Whether it can be attested as a copy that counts.
    pub fn is_sound(&self) -> bool {
        self.is_here() && self.health == Health::Good && !self.is_evicting
    }
}

#[derive(Serialize, Deserialize)]
pub struct Files {
    pub paths: PathTable,
    /// Pages are short, since every change of an entry rewrites its page. They fill 8 KiB.
    entries: Column<Option<Entry>, 68>,
    #[serde(skip)]
    pub damaged: BTreeSet<RelPath>,
    #[serde(skip)]
    pub gone: BTreeSet<RelPath>,
    #[serde(skip)]
    pub unpublished: BTreeSet<RelPath>,
    #[serde(skip)]
    pub ignored: BTreeSet<RelPath>,
    /// Files that are there.
    #[serde(skip)]
    pub count: u64,
    #[serde(skip)]
    pub bytes: u64,
    /// The part of `bytes` that is cached.
    #[serde(skip)]
    pub cached_bytes: u64,
    #[serde(skip)]
    pub evicting: u64,
    /// Paths that have an entry.
    #[serde(skip)]
    occupied: u32,
}

impl Default for Files {
    fn default() -> Self {
        let (paths, mut entries, damaged, gone, count, bytes, cached_bytes, evicting, occupied) =
            Default::default();
        Column::push(&mut entries, None);
        Self {
            paths,
            entries,
            damaged,
            gone,
            unpublished: BTreeSet::new(),
            ignored: BTreeSet::new(),
            count,
            bytes,
            cached_bytes,
            evicting,
            occupied,
        }
    }
}

impl Files {
    pub fn at(&self, row: PathIdx) -> Option<&Entry> {
        self.entries[row.0].as_ref()
    }

    pub fn find(&self, path: &[u8]) -> Option<(PathIdx, &Entry)> {
        let row = self.paths.find(PathIdx::TOP, path)?;
        Some((row, self.at(row)?))
    }

    pub fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.find(path).map(|(_, entry)| entry)
    }

    pub fn path(&self, row: PathIdx) -> RelPath {
        self.paths.path(PathIdx::TOP, row)
    }

    /// In the order in which they were first seen.
    pub fn iter(&self) -> impl Iterator<Item = (PathIdx, &Entry)> + Clone {
        self.entries.iter().filter_map(|(row, entry)| Some((PathIdx(row), entry.as_ref()?)))
    }

    /// The entry at a path, and those under it.
    pub fn within(&self, path: &[u8]) -> impl Iterator<Item = (PathIdx, &Entry)> + use<'_> {
        let rows = self
            .paths
            .find(PathIdx::TOP, path)
            .into_iter()
            .flat_map(|top| [top].into_iter().chain(self.paths.under(top)));
        rows.filter_map(|row| Some((row, self.at(row)?)))
    }

    /// Sets or removes an entry, and gives its row and the entry before.
    pub(super) fn put(&mut self, path: &RelPath, entry: Option<Entry>) -> (PathIdx, Option<Entry>) {
        let row = self.paths.intern(PathIdx::TOP, path);
        while self.entries.len() < self.paths.len() {
            self.entries.push(None);
        }
        let before = std::mem::replace(&mut self.entries[row.0], entry);
        if let Some(before) = &before {
            self.occupied -= 1;
            self.evicting -= u64::from(before.is_evicting);
            self.damaged.remove(path);
            self.gone.remove(path);
            self.unpublished.remove(path);
            self.ignored.remove(path);
            if let Some(content) = before.content().filter(|_| before.is_here()) {
                self.count -= 1;
                self.bytes -= content.size;
                self.cached_bytes -= if before.keep == Keep::Cached { content.size } else { 0 };
            }
        }
        self.tally(row);
        (row, before)
    }

    fn tally(&mut self, row: PathIdx) {
        let Some(entry) = &self.entries[row.0] else { return };
        self.occupied += 1;
        self.evicting += u64::from(entry.is_evicting);
        if entry.is_ignored() {
            self.ignored.insert(self.path(row));
        } else if entry.is_unpublished && entry.is_here() && entry.health != Health::Damaged {
            self.unpublished.insert(self.path(row));
        }
        if entry.is_gone {
            self.gone.insert(self.path(row));
        } else if let Some(content) = entry.content().filter(|_| entry.is_here()) {
            self.count += 1;
            self.bytes += content.size;
            self.cached_bytes += if entry.keep == Keep::Cached { content.size } else { 0 };
            if entry.health == Health::Damaged {
                self.damaged.insert(self.path(row));
            }
        }
    }

    /// The same entries without the rows of paths that have gone, if most rows are such.
    pub(super) fn repacked(&self) -> Option<Self> {
        (self.paths.len() / 2 > self.occupied + SPARE_ROWS).then(|| {
            let mut files = Self::default();
            self.iter().for_each(|(row, entry)| _ = files.put(&self.path(row), Some(entry.clone())));
            files
        })
    }

    pub fn take_changed(&self) -> anyhow::Result<Vec<Page>> {
        let mut pages = vec![summary(self)?];
        self.paths.take_changed(&mut pages)?;
        self.entries.take_changed(Part::Entries, &mut pages).map(|()| pages)
    }

    pub fn load(shelf: &dyn Shelf) -> anyhow::Result<Self> {
        let mut files: Self = load_summary(shelf)?;
        files.paths.load(shelf)?;
        files.entries.load(Part::Entries, shelf)?;
        (0..files.entries.len()).for_each(|row| files.tally(PathIdx(row)));
        Ok(files)
    }
}
