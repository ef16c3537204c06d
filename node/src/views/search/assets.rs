//! Which files each of a root's notes describes.

use std::collections::HashMap;

use itertools::Itertools;
use memchr::memmem::Finder;
use rayon::prelude::*;
use surety_proto::{
    note::{Note, is_note, stem},
    text::fold,
};

use super::haystack::{END, Haystack};
use crate::{
    tables::PathIdx,
    views::{BlobIdx, OrgView, Root, names::Names},
};

/// What a search needs of a root besides its paths. All text is folded.
#[derive(Default)]
pub struct Assets {
    pub root_name: String,
    /// Each note's values, as one text.
    values: Haystack,
    notes: Vec<Asset>,
    /// Each described path with the number of a note that describes it, in order.
    by_path: Vec<(PathIdx, usize)>,
}

struct Asset {
    note: BlobIdx,
    kinds: Vec<String>,
    /// The note itself and its media.
    paths: Vec<PathIdx>,
}

/// Finds what lies in a folder whatever the letter case or Unicode form that it is named in.
struct Listings<'a> {
    names: &'a Names,
    sorted: HashMap<PathIdx, Vec<(String, PathIdx)>>,
}

impl Listings<'_> {
    fn starting_with<'a>(
        &'a mut self,
        folder: PathIdx,
        start: &'a str,
    ) -> impl Iterator<Item = &'a (String, PathIdx)> {
        let list = || {
            self.names
                .paths
                .children(folder)
                .map(|path| (fold(self.names.paths.name(path)), path))
                .sorted_unstable()
                .collect()
        };
        let names: &Vec<_> = self.sorted.entry(folder).or_insert_with(list);
        names[names.partition_point(|(name, _)| name.as_str() < start)..]
            .iter()
            .take_while(move |(name, _)| name.starts_with(start))
    }

    fn follow(&mut self, top: PathIdx, from: PathIdx, link: &str) -> Vec<PathIdx> {
        let mut found = vec![from];
        for part in link.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")) {
            for folder in std::mem::take(&mut found) {
                if part == ".." {
                    found.extend((folder != top).then(|| self.names.paths.parent(folder)));
                } else {
                    let same = self.starting_with(folder, part).take_while(|(name, _)| name == part);
                    found.extend(same.map(|&(_, path)| path));
                }
            }
            found.sort();
            found.dedup();
        }
        found.retain(|&path| !self.names.live(path).1.is_empty());
        found
    }

    /// The files beside a note that have its stem, and those that it names. A name is taken
    /// from the note's folder, or else from the top of the root.
    fn described_by(&mut self, top: PathIdx, path: PathIdx, note: &Note) -> Vec<PathIdx> {
        let (folder, own) = (self.names.paths.parent(path), fold(stem(self.names.paths.name(path))));
        let beside = self
            .starting_with(folder, &own)
            .filter(|(name, _)| *name == own || stem(name.as_bytes()) == own.as_bytes());
        let mut paths = beside.map(|&(_, path)| path).chain([path]).collect_vec();
        for link in note.links().map(fold) {
            let near = if link.starts_with('/') { Vec::new() } else { self.follow(top, folder, &link) };
            paths.extend(if near.is_empty() { self.follow(top, top, &link) } else { near });
        }
        paths.into_iter().sorted().dedup().collect()
    }
}

impl Assets {
    fn of(org: &OrgView, root: &Root) -> Self {
        let mut assets = Self { root_name: fold(root.name()), ..Default::default() };
        let mut listings = Listings { names: &org.names, sorted: HashMap::new() };
        for (&blob, note) in &root.notes {
            let files = org
                .blobs
                .files_with(blob)
                .filter(|file| file.root == root.index && is_note(org.names.paths.name(file.path)));
            let paths = files.flat_map(|file| listings.described_by(root.top, file.path, note)).collect_vec();
            if !paths.is_empty() {
                assets.by_path.extend(paths.iter().map(|&path| (path, assets.notes.len())));
                assets
                    .values
                    .push(&note.values.iter().map(|value| fold(value).into_bytes()).collect_vec().join(&END));
                assets.notes.push(Asset { note: blob, kinds: note.kinds.iter().map(fold).collect(), paths });
            }
        }
        assets.by_path.sort();
        assets
    }

    pub fn may_have(&self, word: &str) -> bool {
        self.root_name.contains(word) || self.values.may_contain(word.as_bytes())
    }

    /// The paths that have the word in a property.
    pub fn with_word(&self, word: &Finder<'_>) -> impl Iterator<Item = PathIdx> {
        self.values.containing(word).flat_map(|number| self.notes[number].paths.iter().copied())
    }

    pub fn of_kind(&self, kinds: &[String]) -> impl Iterator<Item = PathIdx> {
        let notes = self.notes.iter().filter(|asset| asset.kinds.iter().any(|kind| kinds.contains(kind)));
        notes.flat_map(|asset| asset.paths.iter().copied())
    }
}

impl OrgView {
    pub(super) fn assets<'a>(&self, root: &'a Root) -> &'a Assets {
        root.assets.get_or_init(|| Assets::of(self, root))
    }

    /// Works out side by side those that are out of date.
    pub(super) fn find_assets(&self) {
        let changed = self.roots.iter().filter(|root| root.assets.get().is_none()).collect_vec();
        changed.into_par_iter().for_each(|root| _ = self.assets(root));
    }

    /// The notes that describe a path.
    pub fn notes_on<'a>(&self, root: &'a Root, path: PathIdx) -> impl Iterator<Item = &'a Note> + use<'a> {
        let Assets { by_path, notes, .. } = self.assets(root);
        let own = by_path[by_path.partition_point(|&(other, _)| other < path)..]
            .iter()
            .take_while(move |&&(other, _)| other == path);
        own.filter_map(|&(_, number)| root.notes.get(&notes[number].note))
    }
}
