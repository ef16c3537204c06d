//! An org's roots, and the files in them under the names that people see.

use std::{collections::BTreeMap, sync::OnceLock};

use serde::{Deserialize, Serialize};
use surety_proto::{
    ids::{HolderId, RootId, Stamp},
    manifest::{PathState, Version, conflict_path, may_name_a_conflict},
    name::Name,
    note::Note,
    path::RelPath,
    ranking::{Ranking, SHARDS_ROOT},
    record::Tenure,
    time::WallTime,
};

use super::{BlobIdx, OrgView, search::Assets};
use crate::tables::PathIdx;

/// A root, in few bytes. It has meaning within one org on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RootIdx(pub(super) u16);

/// A live file. In a conflict, several have the same path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileRef {
    pub root: RootIdx,
    pub path: PathIdx,
    pub blob: BlobIdx,
}

#[derive(Serialize, Deserialize)]
pub struct Root {
    pub id: RootId,
    pub index: RootIdx,
    /// The folder that its paths lie under.
    pub top: PathIdx,
    pub given_name: Option<Name>,
    /// It comes with the name, and only members with the root have it.
    pub salt: [u8; 32],
    /// The winning claim.
    pub(super) claim: Option<(Stamp, Tenure)>,
    /// See [`Record::Pruned`](surety_proto::record::Record::Pruned).
    pub pruned_before: Option<WallTime>,
    /// Edits and deletions, but for renames. Nodes that heard them in another order can differ a little.
    pub changes: u64,
    /// The properties of Markdown files, by their bytes.
    pub notes: BTreeMap<BlobIdx, Note>,
    /// For a blob of several chunks, one that its path had before, and that may share some.
    pub forerunners: BTreeMap<BlobIdx, BlobIdx>,
    /// The latest word of each author on shard sets, with its clock.
    pub(super) rankings: BTreeMap<HolderId, (u64, Ranking)>,
    /// Worked out by the first search after the root has changed.
    #[serde(skip)]
    pub(super) assets: OnceLock<Assets>,
}

impl Root {
    pub(super) fn new(id: RootId, index: RootIdx, top: PathIdx) -> Self {
        let (given_name, salt, claim, pruned_before, changes, notes, forerunners, rankings, assets) =
            Default::default();
        Self {
            id,
            index,
            top,
            given_name,
            salt,
            claim,
            pruned_before,
            changes,
            notes,
            forerunners,
            rankings,
            assets,
        }
    }

    pub fn name(&self) -> String {
        self.given_name.as_ref().map_or_else(|| self.id.short(), |name| (**name).to_owned())
    }

    pub fn holder(&self) -> Option<HolderId> {
        self.claim.filter(|&(_, tenure)| tenure == Tenure::Held).map(|(stamp, _)| stamp.author)
    }
}

impl OrgView {
    pub fn root(&self, index: RootIdx) -> &Root {
        &self.roots[usize::from(index.0)]
    }

    pub fn find_root(&self, id: RootId) -> Option<&Root> {
        self.root_by_id.get(&id).map(|&index| self.root(index))
    }

    pub fn root_named(&self, name: &Name) -> Option<&Root> {
        self.roots.iter().find(|root| root.given_name.as_ref() == Some(name))
    }

    pub fn shards_root(&self) -> Option<&Root> {
        self.roots.iter().find(|root| root.given_name.as_deref() == Some(SHARDS_ROOT))
    }

    pub fn ranking(&self) -> Ranking {
        let owners = self.shards_root().and_then(|root| root.rankings.get(&self.roster.owner));
        owners.map_or_default(|(_, ranking)| ranking.clone())
    }

    /// The root that a path lies in.
    pub(super) fn root_of(&self, path: PathIdx) -> Option<&Root> {
        let top = self.names.paths.climb(PathIdx::TOP, path).last()?;
        self.find_root(self.names.paths.name(top).try_into().ok()?)
    }

    pub fn state_at(&self, root: &Root, path: &RelPath) -> PathState<BlobIdx> {
        let found = self.names.paths.find(root.top, path.as_bytes());
        found.map(|path| self.names.state(path, &self.members)).unwrap_or_default()
    }

    pub fn files_at(&self, root: RootIdx, path: PathIdx) -> impl Iterator<Item = FileRef> + use<> {
        self.names.live(path).1.into_iter().map(move |blob| FileRef { root, path, blob })
    }

    pub fn files_under(&self, root: RootIdx, folder: PathIdx) -> impl Iterator<Item = FileRef> {
        self.names.paths.under(folder).flat_map(move |path| self.files_at(root, path))
    }

    /// The live versions of a path, each under the name that people see.
    pub fn shown(&self, root: &Root, path: PathIdx) -> Vec<(RelPath, Version<BlobIdx>)> {
        let (state, own) = (self.names.state(path, &self.members), self.names.paths.path(root.top, path));
        let keeper = state.keeper(self.names.has_live_children(path));
        let is_live = |name: &RelPath| {
            self.names
                .paths
                .find(root.top, name.as_bytes())
                .is_some_and(|path| self.names.is_live(path) || self.names.has_live_children(path))
        };
        let mut shown: Vec<(RelPath, _)> = Vec::new();
        for version in state.shown() {
            let is_taken = |name: &RelPath| is_live(name) || shown.iter().any(|(used, _)| used == name);
            let displaced = (Some(version) != keeper)
                .then(|| conflict_path(&own, &self.members.name_of(version.stamp.author), is_taken));
            shown.push((displaced.flatten().unwrap_or_else(|| own.clone()), version.clone()));
        }
        shown
    }

    /// Whether a member, present or past, could have a blob's bytes whichever root they came from.
    pub fn has_every_root_of(&self, member: HolderId, blob: BlobIdx) -> bool {
        self.roster.members.get(&member).is_some_and(|member| {
            self.blobs
                .named_in(blob)
                .all(|(root, _)| member.grant.role_in(Some(self.root(root).id)).is_some())
        })
    }

    /// Whether a root was forgotten, and has had no file since.
    pub fn is_forgotten(&self, root: &Root) -> bool {
        matches!(root.claim, Some((_, Tenure::Forgotten)))
            && !self.counts.groups().any(|group| group.standing.roots.contains(&root.index))
    }

    /// All that people see at and under a name, with the path that each belongs to.
    pub fn listing(&self, root: &Root, name: Option<&RelPath>) -> Vec<(PathIdx, RelPath, Version<BlobIdx>)> {
        let own = name
            .and_then(|name| self.resolve(root, name).map(|(path, version)| (path, name.clone(), version)));
        let folder = self.names.paths.find(root.top, name.map_or(b"", RelPath::as_bytes));
        let inside = folder.into_iter().flat_map(|folder| self.names.paths.under(folder));
        let shown = inside.flat_map(|path| {
            self.shown(root, path).into_iter().map(move |(name, version)| (path, name, version))
        });
        own.into_iter().chain(shown).collect()
    }

    /// The files at or under a folder that show under a conflict's name, each with the name's own path.
    pub fn conflicts_under(&self, root: &Root, folder: PathIdx) -> impl Iterator<Item = (RelPath, RelPath)> {
        let paths = &self.names.paths;
        let inside = self
            .names
            .contested
            .iter()
            .filter(move |&&path| paths.climb(PathIdx::TOP, path).any(|above| above == folder));
        inside.flat_map(move |&path| {
            let own = paths.path(root.top, path);
            self.shown(root, path)
                .into_iter()
                .filter_map(move |(name, _)| (name != own).then(|| (name, own.clone())))
        })
    }

    /// The name under which people see a file, and its version.
    pub fn shown_as(&self, file: FileRef) -> Option<(RelPath, Version<BlobIdx>)> {
        let mut shown = self.shown(self.root(file.root), file.path).into_iter();
        shown.find(|(_, version)| version.body.content() == Some(&file.blob))
    }

    pub fn shown_path(&self, file: FileRef) -> RelPath {
        let own = || self.names.paths.path(self.root(file.root).top, file.path);
        if self.names.plain_files[file.path.bit()] {
            own()
        } else {
            self.shown_as(file).map_or_else(own, |(name, _)| name)
        }
    }

    /// The version that people see under `name`, and the path that it belongs to.
    pub fn resolve(&self, root: &Root, name: &RelPath) -> Option<(PathIdx, Version<BlobIdx>)> {
        let (paths, (folder, last)) = (&self.names.paths, name.split());
        let folder = paths.find(root.top, folder)?;
        let neighbours = may_name_a_conflict(last).then(|| paths.children(folder)).into_iter().flatten();
        let neighbours = neighbours.filter(|path| !self.names.plain_files[path.bit()]);
        paths.child(folder, last).into_iter().chain(neighbours).find_map(|path| {
            let (_, version) = self.shown(root, path).into_iter().find(|(shown, _)| shown == name)?;
            Some((path, version))
        })
    }
}
