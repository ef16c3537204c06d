//! What a pin shows of its root, and how a change in its folder is published.
//!
//! Unlike a held folder, a pin can lag behind its root. So a change replaces only the versions
//! that the file showed, and all others stay, as conflicts (P5).

use std::sync::Arc;

use itertools::Itertools;
use surety_proto::{
    ids::{Content, HolderId, VersionId},
    manifest::{Body, Version, conflict_path, may_name_a_conflict},
    path::{self, RelPath},
    time::FileTime,
};

use super::{
    compare::is_mass_loss,
    publish::{Publisher, published_root, shows_as},
};
use crate::{
    inventory::{Entry, Files, FolderSetup, Health, Keep},
    tables::PathIdx,
    views::{FileRef, OrgView, Root, Views},
};

#[derive(Clone)]
pub struct Pinned<'a> {
    pub org: &'a OrgView,
    pub root: &'a Root,
    /// The folder of the root that the pin is a copy of.
    pub inside: Arc<[u8]>,
    pub is_writable: bool,
}

pub fn pinned_root<'a>(views: &'a Views, me: HolderId, folder: &FolderSetup) -> Option<Pinned<'a>> {
    let (inside, org) = (folder.pin.clone()?, views.org(folder.org)?);
    let root = org.find_root(folder.root?)?;
    let is_writer = org.roster.grant(me).is_some_and(|grant| grant.writes(Some(root.id)));
    Some(Pinned { org, root, inside, is_writable: is_writer && root.holder().is_none() })
}

impl Pinned<'_> {
    /// None if that would be too long a path.
    pub fn in_root(&self, name: &RelPath) -> Option<RelPath> {
        RelPath::new(&path::join(&self.inside, name.as_bytes())).ok()
    }

    /// The pinned folder among the root's paths, if any path was ever in it.
    pub fn top(&self) -> Option<PathIdx> {
        self.org.names.paths.find(self.root.top, &self.inside)
    }

    /// What belongs under a name in the pin, and the path of the root that it is a version of.
    fn resolve(&self, name: &RelPath) -> Option<(PathIdx, Body<Content>)> {
        let (names, name) = (&self.org.names, self.in_root(name)?);
        match self.org.resolve(self.root, &name) {
            Some((path, version)) => Some((path, version.body.map(|blob| self.org.blobs[blob].content))),
            None => {
                let path = names.paths.find(self.root.top, name.as_bytes())?;
                names.has_live_children(path).then_some((path, Body::Folder))
            }
        }
    }

    /// What belongs under a name in the pin.
    pub fn shows(&self, name: &RelPath) -> Option<Body<Content>> {
        self.resolve(name).map(|(_, body)| body)
    }

    /// The entries that went missing with much else, and whose names are still live.
    pub fn missing<'f>(&self, files: &'f Files) -> impl Iterator<Item = (RelPath, &'f Entry)> {
        let given_up = files.iter().filter(|(_, entry)| entry.went_missing());
        given_up
            .map(|(row, entry)| (files.path(row), entry))
            .filter(|(name, entry)| self.shows(name).is_some_and(|body| body.shows_as(&entry.body)))
    }

    /// The paths of the root whose version a name may have shown as `body`, when it was written.
    fn origins(&self, name: &RelPath, body: &Body<Content>) -> Vec<PathIdx> {
        let (Self { org, root, .. }, Some(whole)) = (self, self.in_root(name)) else { return Vec::new() };
        let was_named_so = |file: &FileRef| {
            let path = org.names.paths.path(root.top, file.path);
            let name_of =
                |head: &Version<_>| conflict_path(&path, &org.members.name_of(head.stamp.author), |_| false);
            org.names
                .state(file.path, &org.members)
                .heads()
                .iter()
                .any(|head| name_of(head).as_ref() == Some(&whole))
        };
        let blob = body
            .content()
            .filter(|_| may_name_a_conflict(name.split().1))
            .and_then(|content| org.blobs.find(content));
        let files = blob
            .into_iter()
            .flat_map(|blob| org.blobs.files_with(blob))
            .filter(|file| file.root == root.index);
        let now =
            [org.names.paths.find(root.top, whole.as_bytes()), self.resolve(name).map(|(path, _)| path)];
        now.into_iter().flatten().chain(files.filter(was_named_so).map(|file| file.path)).unique().collect()
    }

    /// Whether the pin has put a path's version under another name than `name`. That it lost this name
    /// may then be the pin's own doing, just before a crash, and nothing that the user did to it.
    fn has_moved(&self, path: PathIdx, name: &RelPath, body: &Body<Content>, files: &Files) -> bool {
        let is_there = |shown: &RelPath| {
            let other = path::below(shown.as_bytes(), &self.inside).filter(|other| *other != name.as_bytes());
            other
                .and_then(|other| files.get(other))
                .is_some_and(|entry| entry.is_here() && entry.body.shows_as(body))
        };
        self.org
            .shown(self.root, path)
            .iter()
            .any(|(shown, version)| shows_as(self.org, version, body) && is_there(shown))
    }

    /// The versions that a name showed as `body`, by path, except those that have moved.
    fn versions_behind(
        &self,
        name: &RelPath,
        body: &Body<Content>,
        files: &Files,
    ) -> Vec<(RelPath, Vec<VersionId>)> {
        let Self { org, root, .. } = self;
        let versions_at = |path: PathIdx| {
            let state = org.names.state(path, &org.members);
            let versions = state
                .heads()
                .iter()
                .filter(|head| shows_as(org, head, body))
                .map(|head| head.id)
                .collect_vec();
            (!versions.is_empty()).then(|| (org.names.paths.path(root.top, path), versions))
        };
        self.origins(name, body)
            .into_iter()
            .filter(|&path| !self.has_moved(path, name, body, files))
            .filter_map(versions_at)
            .collect()
    }
}

impl Publisher<'_, '_> {
    pub(super) fn enter_pinned(&mut self, pinned: &Pinned<'_>, name: RelPath, mut entry: Entry) {
        let before = self.entry(&name).cloned();
        let is_damaged = entry.health == Health::Damaged;
        // A new mtime alone is no edit: it would conflict with a real one, and undo a deletion.
        let is_unchanged = before.as_ref().is_some_and(|before| {
            before.body == entry.body
                && (!before.is_unpublished || before.is_ignored() || before.health == Health::Damaged)
        });
        let is_news = !is_unchanged && pinned.shows(&name).as_ref() != Some(&entry.body);
        let was_stranger = |content: &Content| {
            self.draft
                .inventory
                .all_with(content.hash)
                .any(|held| held.entry.is_stranger && held.entry.object == entry.object)
        };
        entry.is_stranger =
            is_damaged && ((before.is_none() && !is_news) || entry.content().is_some_and(was_stranger));
        // A damaged file that was renamed is published with the bytes that it should have.
        let has_sound_bytes = !is_damaged
            || (!entry.is_stranger
                && entry.content().is_some_and(|content| self.draft.names(self.org, content)));
        let path = pinned.in_root(&name).filter(|_| is_news && pinned.is_writable && has_sound_bytes);
        // Damage that a pass comes across has moved the ctime.
        entry.is_unpublished = is_damaged || (is_news && path.is_none());
        entry.keep = Keep::Full;
        let (body, mtime) = (entry.body.clone(), entry.signs.mtime);
        self.draft.inventory.put(self.local(&name), Some(entry));

        let showed = before.filter(|before| !before.is_stranger).map_or(Body::Deleted, |before| before.body);
        if showed == Body::Folder && body != Body::Folder {
            self.lose_contents(&name);
        }
        let Some(path) = path else {
            // The root has the new one already, and the old one may still be live beside it.
            if !is_news && showed != Body::Deleted && !showed.shows_as(&body) {
                self.delete_pinned(pinned, &name, &showed);
            }
            return;
        };
        let state = pinned.org.state_at(pinned.root, &path);
        let found =
            pinned.org.names.paths.find(pinned.root.top, path.as_bytes()).filter(|_| showed != Body::Deleted);
        let has_moved = found
            .zip(self.draft.inventory.folder(self.folder))
            .is_some_and(|(path, (_, files))| pinned.has_moved(path, &name, &showed, files));
        let replaced = state
            .heads()
            .iter()
            .filter(|head| head.body == Body::Deleted || (!has_moved && shows_as(pinned.org, head, &showed)));
        // An edited conflict file becomes a file of its own.
        if showed != Body::Deleted && may_name_a_conflict(name.split().1) {
            self.bury_behind(pinned, &name, &showed, Some(&path));
        }
        self.write(pinned.root.id, path, body, mtime, replaced.map(|head| head.id).collect());
    }

    /// While they are live, the file that has taken their folder's name would show as a conflict.
    fn lose_contents(&mut self, folder: &RelPath) {
        let Some((_, files)) = self.draft.inventory.folder(self.folder) else { return };
        let inside = files.within(folder.as_bytes()).skip(1).map(|(row, _)| files.path(row)).collect_vec();
        if !is_mass_loss(inside.len() as u64, files.count) {
            inside.iter().for_each(|name| self.delete(name));
        }
    }

    pub(super) fn delete_pinned(&mut self, pinned: &Pinned<'_>, name: &RelPath, showed: &Body<Content>) {
        if pinned.is_writable {
            self.bury_behind(pinned, name, showed, None);
        }
    }

    fn bury_behind(
        &mut self,
        pinned: &Pinned<'_>,
        name: &RelPath,
        showed: &Body<Content>,
        except: Option<&RelPath>,
    ) {
        let behind = self
            .draft
            .inventory
            .folder(self.folder)
            .map_or_default(|(_, files)| pinned.versions_behind(name, showed, files));
        for (path, versions) in behind.into_iter().filter(|(path, _)| Some(path) != except) {
            self.write(pinned.root.id, path, Body::Deleted, FileTime::default(), versions);
        }
    }
}

/// The root that a held or pinned folder has the names of, and a name's path in it.
pub fn name_in_root<'a>(
    views: &'a Views,
    me: HolderId,
    folder: &FolderSetup,
    name: &[u8],
) -> Option<(&'a Root, Vec<u8>)> {
    let held = || published_root(views, me, folder).map(|(_, root)| (root, name.to_vec()));
    let pinned = pinned_root(views, me, folder).map(|Pinned { root, inside, .. }| {
        (root, if name.is_empty() { inside.to_vec() } else { path::join(&inside, name) })
    });
    pinned.or_else(held)
}
