//! Every path of an org's roots, with its versions and the words in its name.

use std::collections::{BTreeMap, BTreeSet};

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use surety_proto::{
    ids::{RootId, Stamp, VersionId},
    manifest::{Body, PathState, Version},
    path::RelPath,
    time::FileTime,
};

use super::{BlobIdx, HolderIdx, members::Members, search::Lexicon};
use crate::tables::{Column, Page, Part, PathIdx, PathTable, Shelf};

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    /// The path has no version, or its state is among the tangled ones.
    #[default]
    Elsewhere,
    File,
    Executable,
    Folder,
    Deleted,
}

/// The state of a path that has one version, with a clock and an mtime that fit, as nearly all have.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Head {
    #[serde(with = "postcard::fixint::le")]
    id: u64,
    clock: u32,
    /// In nanoseconds.
    #[serde(with = "postcard::fixint::le")]
    mtime: i64,
    author: HolderIdx,
    kind: Kind,
    blob: BlobIdx,
    /// How many versions the path has had, not counting deletions.
    versions: u32,
}

/// Each root is a folder at the top of `paths`, named by its id.
#[derive(Default, Serialize, Deserialize)]
pub struct Names {
    pub paths: PathTable,
    heads: Column<Head>,
    /// Conflicts, symlinks, versions that fit no head, and paths that wait for a version which was
    /// already replaced.
    tangled: BTreeMap<PathIdx, PathState<BlobIdx>>,
    pub(super) words: Lexicon,
    /// Paths with a live file that may show under another name.
    pub(super) contested: BTreeSet<PathIdx>,
    /// The other paths with a live file.
    #[serde(skip)]
    pub(super) plain_files: FixedBitSet,
    /// Paths that others lie, or lay, under.
    #[serde(skip)]
    pub(super) folders: FixedBitSet,
}

impl Names {
    pub fn state(&self, path: PathIdx, members: &Members) -> PathState<BlobIdx> {
        let Head { id, clock, mtime, author, kind, blob, .. } = self.heads[path.0];
        let body = match kind {
            Kind::Elsewhere => return self.tangled.get(&path).cloned().unwrap_or_default(),
            Kind::File | Kind::Executable => {
                Body::File { content: blob, executable: kind == Kind::Executable }
            }
            Kind::Folder => Body::Folder,
            Kind::Deleted => Body::Deleted,
        };
        let (mut state, stamp) =
            (PathState::default(), Stamp { clock: clock.into(), author: members[author].id });
        state.merge(Version { id: VersionId(id), stamp, mtime: FileTime::from_nanos(mtime), body }, &[]);
        state
    }

    pub fn versions(&self, path: PathIdx) -> u32 {
        self.heads[path.0].versions
    }

    /// How many versions of the path people see, and the blobs of those that are files.
    pub fn live(&self, path: PathIdx) -> (usize, SmallVec<BlobIdx, 2>) {
        let head = &self.heads[path.0];
        match head.kind {
            Kind::File | Kind::Executable => (1, SmallVec::from([head.blob])),
            Kind::Folder => (1, SmallVec::new()),
            Kind::Deleted => Default::default(),
            Kind::Elsewhere => {
                let shown = || self.tangled.get(&path).into_iter().flat_map(PathState::shown);
                (shown().count(), shown().filter_map(|version| version.body.content().copied()).collect())
            }
        }
    }

    /// The blob and the executable bit of a path whose one version is a file that keeps its name.
    pub fn plain_file(&self, path: PathIdx) -> Option<Body<BlobIdx>> {
        let Head { kind, blob, .. } = self.heads[path.0];
        let is_plain = self.plain_files[path.bit()] && kind != Kind::Elsewhere;
        is_plain.then_some(Body::File { content: blob, executable: kind == Kind::Executable })
    }

    pub fn is_live(&self, path: PathIdx) -> bool {
        self.live(path).0 > 0
    }

    /// Whether the path has at most one version that nothing replaces.
    pub fn is_undisputed(&self, path: PathIdx) -> bool {
        self.heads[path.0].kind != Kind::Elsewhere
            || self.tangled.get(&path).is_none_or(|state| state.heads().len() < 2)
    }

    pub fn has_live_children(&self, path: PathIdx) -> bool {
        self.paths.under(path).any(|inside| self.is_live(inside))
    }

    pub(super) fn intern_root(&mut self, id: RootId) -> PathIdx {
        let top = self.paths.intern_child(PathIdx::TOP, &id.0);
        self.add_rows();
        top
    }

    pub(super) fn intern(&mut self, top: PathIdx, path: &RelPath) -> PathIdx {
        let path = self.paths.intern(top, path);
        self.add_rows();
        path
    }

    fn add_rows(&mut self) {
        for path in (self.heads.len()..self.paths.len()).map(PathIdx) {
            let folder = self.paths.parent(path);
            self.heads.push(Head::default());
            self.words.push(if folder == PathIdx::TOP { b"" } else { self.paths.name(path) });
            [&mut self.plain_files, &mut self.folders].into_iter().for_each(|set| set.grow(path.bit() + 1));
            if !self.folders.put(folder.bit()) {
                self.classify(folder);
            }
        }
    }

    pub(super) fn merge(
        &mut self,
        path: PathIdx,
        version: Version<BlobIdx>,
        replaces: &[VersionId],
        members: &Members,
    ) {
        let versions = self.versions(path).saturating_add(u32::from(version.body != Body::Deleted));
        let mut state = self.tangled.remove(&path).unwrap_or_else(|| self.state(path, members));
        state.merge_once(version, replaces);
        let packed = state.only().and_then(|Version { id, stamp, mtime, body }| {
            let (kind, blob) = match *body {
                Body::File { content, executable } => {
                    (if executable { Kind::Executable } else { Kind::File }, content)
                }
                Body::Folder => (Kind::Folder, BlobIdx(0)),
                Body::Deleted => (Kind::Deleted, BlobIdx(0)),
                Body::Symlink(_) => return None,
            };
            Some(Head {
                id: id.0,
                clock: stamp.clock.try_into().ok()?,
                mtime: mtime.as_nanos()?,
                author: members.find(stamp.author)?,
                kind,
                blob,
                versions,
            })
        });
        self.heads[path.0] = packed.unwrap_or_else(|| {
            self.tangled.insert(path, state);
            Head { versions, ..Default::default() }
        });
        self.classify(path);
    }

    fn classify(&mut self, path: PathIdx) {
        let (shown, files) = self.live(path);
        let is_contested = !files.is_empty() && (shown > 1 || self.folders[path.bit()]);
        self.plain_files.set(path.bit(), !files.is_empty() && !is_contested);
        _ = if is_contested { self.contested.insert(path) } else { self.contested.remove(&path) };
    }

    pub(super) fn take_changed(&self, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.paths.take_changed(into)?;
        self.heads.take_changed(Part::Versions, into)?;
        self.words.take_changed(into)
    }

    pub(super) fn load(&mut self, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.paths.load(shelf)?;
        self.heads.load(Part::Versions, shelf)?;
        self.words.load(shelf)?;
        let paths = (0..self.heads.len()).map(PathIdx);
        [&mut self.plain_files, &mut self.folders].into_iter().for_each(|set| set.grow(paths.len()));
        self.folders.extend(paths.clone().map(|path| self.paths.parent(path).bit()));
        paths.for_each(|path| self.classify(path));
        Ok(())
    }
}
