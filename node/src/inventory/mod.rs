//! What only this node knows: its orgs, invitations and folders, and what it last
//! saw of each file in them. Attestations are derived from this.
//!
//! Every change is noted in [`Unsaved`], which the ledger writes in the same commit
//! as the batches that follow from it.

mod by_blob;
mod files;
mod setup;
mod stirred;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use surety_proto::{
    budget::Spending,
    ids::{BlobHash, Content, MerkleHash, OrgId},
    merkle,
    path::RelPath,
    time::Moment,
};

use self::{
    by_blob::{ByBlob, Key},
    stirred::Stirred,
};
pub use self::{
    files::{Entry, Fate, Files, Health, Keep, NEVER_READ},
    setup::{FolderId, FolderSetup, Holding, Invitation, Inviter, SecretHash, Setup, Token, TokenRole},
};
use crate::{
    env::disk::Signs,
    storage::{Place, disk_of},
    tables::PathIdx,
};

/// How far the background scrub has come in a large file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub content: Content,
    pub signs: Signs,
    pub began_at: Moment,
    pub next_chunk: u64,
}

/// A large blob that is partly in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partial {
    pub folder: FolderId,
    pub bytes: u64,
    pub touched_at: Moment,
}

/// Work that must outlive a restart. It is stored as one value.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Underway {
    pub bookmark: Option<Bookmark>,
    pub partials: BTreeMap<(OrgId, Content), Partial>,
    /// Some lease that this node granted may still run.
    pub has_leases: bool,
    /// What verifying the bucket has cost lately.
    pub spending: Spending,
    /// When the feeds in the bucket were last read back.
    pub packs_read_at: Moment,
}

/// A file, folder or symlink in one of this node's folders.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Local {
    pub folder: FolderId,
    pub path: RelPath,
}

/// A file that was found by its bytes.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub folder: FolderId,
    pub entry: &'a Entry,
    pub is_stored: bool,
    files: &'a Files,
    row: PathIdx,
}

impl Held<'_> {
    pub fn local(&self) -> Local {
        Local { folder: self.folder, path: self.files.path(self.row) }
    }
}

#[derive(Default)]
pub struct Unsaved {
    pub setup: bool,
    pub underway: bool,
    /// Folders whose saved pages are all out of date.
    pub wiped_folders: BTreeSet<FolderId>,
    pub changed_folders: BTreeSet<FolderId>,
    /// By Merkle root; none removes them.
    pub leaves: BTreeMap<MerkleHash, Option<Vec<MerkleHash>>>,
}

#[derive(Default)]
pub struct Inventory {
    setup: Setup,
    underway: Underway,
    files: BTreeMap<FolderId, Files>,
    by_blob: ByBlob,
    /// Blobs whose attestation may no longer say what is here.
    pub unattested: BTreeSet<(OrgId, Content)>,
    pub stirred: Stirred,
    unsaved: Unsaved,
}

fn keys_of(id: FolderId, files: &Files) -> impl Iterator<Item = Key> {
    files.iter().filter_map(move |(row, entry)| Some((entry.content()?.hash.lead(), id, row)))
}

impl Inventory {
    pub fn load(setup: Setup, underway: Underway, files: BTreeMap<FolderId, Files>) -> Self {
        let mut by_blob = ByBlob::default();
        by_blob.extend(files.iter().flat_map(|(&id, files)| keys_of(id, files)));
        Self { setup, underway, by_blob, files, ..Default::default() }
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    pub fn edit_setup(&mut self) -> &mut Setup {
        self.unsaved.setup = true;
        &mut self.setup
    }

    pub fn underway(&self) -> &Underway {
        &self.underway
    }

    pub fn edit_underway(&mut self, change: impl FnOnce(&mut Underway)) {
        let before = self.underway.clone();
        change(&mut self.underway);
        self.unsaved.underway |= self.underway != before;
    }

    pub fn set_partial(&mut self, blob: (OrgId, Content), partial: Option<Partial>) {
        let before = match partial {
            Some(partial) => self.underway.partials.insert(blob, partial),
            None => self.underway.partials.remove(&blob),
        };
        if before != partial {
            self.unsaved.underway = true;
            self.unattested.insert(blob);
        }
    }

    pub fn folder(&self, id: FolderId) -> Option<(&FolderSetup, &Files)> {
        self.setup.folders.get(&id).zip(self.files.get(&id))
    }

    pub fn place(&self, id: FolderId) -> Option<&Arc<Place>> {
        self.setup.folders.get(&id).map(|setup| &setup.place)
    }

    pub fn folders(&self) -> impl Iterator<Item = (FolderId, &FolderSetup, &Files)> {
        self.setup.folders.iter().filter_map(|(&id, setup)| Some((id, setup, self.files.get(&id)?)))
    }

    pub fn add_folder(&mut self, folder: FolderSetup) -> FolderId {
        let setup = self.edit_setup();
        let id = FolderId(setup.next_folder);
        setup.next_folder += 1;
        setup.folders.insert(id, folder);
        self.files.insert(id, Files::default());
        self.unsaved.changed_folders.insert(id);
        id
    }

    /// Drops folders at the user's word. A store's disk then stays out of use, although the settings name it.
    pub fn release(&mut self, folders: &[FolderId]) {
        for &id in folders {
            let store = self
                .setup
                .folders
                .get(&id)
                .filter(|folder| folder.place.is_store)
                .map(|folder| disk_of(&folder.place).as_os_str().as_encoded_bytes().to_vec());
            self.edit_setup().released_stores.extend(store);
            self.drop_folder(id);
        }
    }

    pub fn drop_folder(&mut self, id: FolderId) {
        let Some(folder) = self.edit_setup().folders.remove(&id) else { return };
        self.unsaved.wiped_folders.insert(id);
        self.by_blob.remove_folder(id);
        for (row, entry) in self.files.remove(&id).unwrap_or_default().iter() {
            self.unlist(folder.org, id, row, entry);
        }
    }

    pub fn entry(&self, local: &Local) -> Option<&Entry> {
        self.files.get(&local.folder)?.get(local.path.as_bytes())
    }

    /// Where an entry is kept. Neighbours share a page.
    pub fn row_of(&self, local: &Local) -> Option<(FolderId, PathIdx)> {
        Some((local.folder, self.files.get(&local.folder)?.find(local.path.as_bytes())?.0))
    }

    /// The files, in any org's folders, that have or should have the blob.
    pub fn all_with(&self, hash: BlobHash) -> impl Iterator<Item = Held<'_>> {
        self.by_blob.with(hash.lead()).filter_map(move |&(_, folder, row)| {
            let files = self.files.get(&folder)?;
            let entry = files.at(row).filter(|entry| entry.content().is_some_and(|own| own.hash == hash))?;
            Some(Held { folder, entry, is_stored: self.is_store(folder), files, row })
        })
    }

    /// The files in the org's folders that have or should have the blob. A folder
    /// serves one org, so that naming a hash in another cannot draw out its bytes (P6).
    pub fn with_blob(&self, org: OrgId, hash: BlobHash) -> impl Iterator<Item = Held<'_>> {
        self.all_with(hash).filter(move |held| {
            held.entry.is_here()
                && self.setup.folders.get(&held.folder).is_some_and(|folder| folder.org == org)
        })
    }

    /// Those of [`Inventory::with_blob`] that are in the store.
    pub fn stored(&self, org: OrgId, content: Content) -> impl Iterator<Item = Held<'_>> {
        self.with_blob(org, content.hash)
            .filter(move |held| held.is_stored && held.entry.content() == Some(&content))
    }

    /// Whether the store has a copy that can count.
    pub fn has_stored(&self, org: OrgId, content: Content) -> bool {
        self.stored(org, content).any(|held| held.entry.is_sound())
    }

    fn is_store(&self, folder: FolderId) -> bool {
        self.setup.folders.get(&folder).is_some_and(|folder| folder.place.is_store)
    }

    /// Whether the user has evicted the blob from the store.
    pub fn was_evicted(&self, org: OrgId, hash: BlobHash) -> bool {
        let mut given_up =
            self.all_with(hash).filter(|held| held.is_stored && held.entry.keep == Keep::GivenUp);
        given_up.any(|held| self.setup.folders.get(&held.folder).is_some_and(|folder| folder.org == org))
    }

    pub fn stores(&self) -> impl Iterator<Item = (FolderId, &FolderSetup, &Files)> {
        self.folders().filter(|(_, setup, _)| setup.place.is_store)
    }

    /// Changes or removes an entry, if there is one.
    pub fn amend(&mut self, local: Local, change: impl FnOnce(Entry) -> Option<Entry>) {
        if let Some(entry) = self.entry(&local).cloned() {
            self.put(local, change(entry));
        }
    }

    /// Sets or removes an entry, and gives the one before.
    pub fn put(&mut self, Local { folder, path }: Local, entry: Option<Entry>) -> Option<Entry> {
        let org = self.setup.folders.get(&folder)?.org;
        let content = entry.as_ref().and_then(Entry::content).copied();
        let (row, before) = self.files.get_mut(&folder)?.put(&path, entry);
        if let Some(before) = before.as_ref().filter(|before| before.content() != content.as_ref()) {
            self.unlist(org, folder, row, before);
        }
        if let Some(content) = content {
            self.by_blob.insert((content.hash.lead(), folder, row));
            self.unattested.insert((org, content));
        }
        self.stirred.note(folder, path.as_bytes());
        self.unsaved.changed_folders.insert(folder);
        before
    }

    fn unlist(&mut self, org: OrgId, folder: FolderId, row: PathIdx, entry: &Entry) {
        let Some(&content) = entry.content() else { return };
        self.by_blob.remove(&(content.hash.lead(), folder, row));
        self.unattested.insert((org, content));
        if merkle::chunk_count(content.size) > 1
            && self.all_with(content.hash).all(|held| held.entry.keep == Keep::GivenUp)
        {
            self.unsaved.leaves.insert(content.merkle_root, None);
        }
    }

    pub fn has_unsaved(&self) -> bool {
        let Unsaved { setup, underway, changed_folders, leaves, .. } = &self.unsaved;
        *setup || *underway || !changed_folders.is_empty() || !leaves.is_empty()
    }

    /// Gives what must be saved. Folders in which most paths have gone are repacked first.
    pub fn take_unsaved(&mut self) -> Unsaved {
        let mut unsaved = std::mem::take(&mut self.unsaved);
        for &id in &unsaved.changed_folders {
            if let Some(files) = self.files.get(&id).and_then(Files::repacked) {
                self.by_blob.remove_folder(id);
                self.by_blob.extend(keys_of(id, &files));
                self.files.insert(id, files);
                unsaved.wiped_folders.insert(id);
            }
        }
        unsaved
    }

    /// A blob of one chunk needs none kept, since its root is its leaf.
    pub fn keep_leaves(&mut self, content: &Content, leaves: Vec<MerkleHash>) {
        if leaves.len() > 1 {
            self.unsaved.leaves.insert(content.merkle_root, Some(leaves));
        }
    }
}
