//! Paths as a tree, in which each stores only its last part. A path keeps its number for good.

use std::{hash::BuildHasher, num::NonZero, sync::OnceLock};

use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use surety_proto::path::RelPath;

use super::{Page, Pages, Part, Shelf, growth};

const PAGE_ROWS: usize = 1024;

/// A path's number. It is higher than its folder's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PathIdx(pub u32);

impl PathIdx {
    /// The empty path, which is in every table.
    pub const TOP: Self = Self(0);

    pub fn bit(self) -> usize {
        self.0 as usize
    }
}

#[derive(Default, Serialize, Deserialize)]
struct NamePage {
    parents: Vec<PathIdx>,
    /// Where each name ends in `names`.
    ends: Vec<u32>,
    #[serde(with = "serde_bytes")]
    names: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
struct Links {
    first_child: Option<NonZero<u32>>,
    next_sibling: Option<NonZero<u32>>,
}

#[derive(Serialize, Deserialize)]
pub struct PathTable {
    pages: Pages<NamePage>,
    #[serde(skip)]
    links: Vec<Links>,
    /// Made by the first look-up, since a search and a report need none.
    #[serde(skip)]
    by_name: OnceLock<HashTable<PathIdx>>,
    #[serde(skip)]
    hasher: foldhash::fast::RandomState,
}

fn row(pages: &[NamePage], path: PathIdx) -> (PathIdx, &[u8]) {
    let (page, row) = (&pages[path.bit() / PAGE_ROWS], path.bit() % PAGE_ROWS);
    let start = row.checked_sub(1).map_or(0, |before| page.ends[before]);
    (page.parents[row], &page.names[start as usize..page.ends[row] as usize])
}

fn list(by_name: &mut HashTable<PathIdx>, hasher: &impl BuildHasher, pages: &[NamePage], path: PathIdx) {
    let hash = |&path: &PathIdx| hasher.hash_one(row(pages, path));
    by_name.insert_unique(hash(&path), path, hash);
}

fn parts(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|part| !part.is_empty())
}

fn linked(link: Option<NonZero<u32>>) -> Option<PathIdx> {
    link.map(|number| PathIdx(number.get()))
}

fn link_next(links: &mut Vec<Links>, folder: PathIdx) -> PathIdx {
    let path = PathIdx(links.len() as u32);
    links.reserve_exact(growth(links.len(), links.capacity(), 1));
    links.push(Links::default());
    if let Some(number) = NonZero::new(path.0) {
        links[path.bit()].next_sibling = links[folder.bit()].first_child.replace(number);
    }
    path
}

impl Default for PathTable {
    fn default() -> Self {
        let (pages, links, by_name, hasher) = Default::default();
        let mut table = Self { pages, links, by_name, hasher };
        table.push(PathIdx::TOP, b"");
        table
    }
}

impl PathTable {
    pub fn len(&self) -> u32 {
        self.links.len() as u32
    }

    pub fn name(&self, path: PathIdx) -> &[u8] {
        row(&self.pages, path).1
    }

    pub fn parent(&self, path: PathIdx) -> PathIdx {
        self.pages[path.bit() / PAGE_ROWS].parents[path.bit() % PAGE_ROWS]
    }

    /// The path itself, and then each folder above it, short of `top`.
    pub fn climb(&self, top: PathIdx, path: PathIdx) -> impl Iterator<Item = PathIdx> {
        std::iter::successors(Some(path), |&path| Some(self.parent(path))).take_while(move |&path| path > top)
    }

    /// The whole path, from under `top`.
    pub fn path(&self, top: PathIdx, path: PathIdx) -> RelPath {
        let parts: SmallVec<_, 8> = self.climb(top, path).map(|part| self.name(part)).collect();
        RelPath::from_parts(parts.into_iter().rev())
    }

    pub fn child(&self, folder: PathIdx, name: &[u8]) -> Option<PathIdx> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = HashTable::with_capacity(self.links.len());
            (1..self.len()).for_each(|path| list(&mut by_name, &self.hasher, &self.pages, PathIdx(path)));
            by_name
        });
        let key = (folder, name);
        by_name.find(self.hasher.hash_one(key), |&path| row(&self.pages, path) == key).copied()
    }

    pub fn find(&self, top: PathIdx, path: &[u8]) -> Option<PathIdx> {
        parts(path).try_fold(top, |folder, name| self.child(folder, name))
    }

    pub fn intern_child(&mut self, folder: PathIdx, name: &[u8]) -> PathIdx {
        self.child(folder, name).unwrap_or_else(|| self.push(folder, name))
    }

    /// Adds the path and the folders above it, where they are new.
    pub fn intern(&mut self, top: PathIdx, path: &RelPath) -> PathIdx {
        parts(path.as_bytes()).fold(top, |folder, name| self.intern_child(folder, name))
    }

    /// What lies directly in a folder, newest first.
    pub fn children(&self, folder: PathIdx) -> impl Iterator<Item = PathIdx> {
        let first = linked(self.links[folder.bit()].first_child);
        std::iter::successors(first, |child| linked(self.links[child.bit()].next_sibling))
    }

    /// All that lies under a folder, each folder before what is in it.
    pub fn under(&self, folder: PathIdx) -> impl Iterator<Item = PathIdx> {
        std::iter::successors(self.children(folder).next(), move |&path| {
            let beside = || self.climb(folder, path).find_map(|up| self.links[up.bit()].next_sibling);
            linked(self.links[path.bit()].first_child.or_else(beside))
        })
    }

    fn push(&mut self, folder: PathIdx, name: &[u8]) -> PathIdx {
        let page =
            self.pages.last_with_room(|page| page.ends.len() == PAGE_ROWS, |page| page.names.shrink_to_fit());
        page.names.extend_from_slice(name);
        page.ends.push(page.names.len() as u32);
        page.parents.push(folder);
        let path = link_next(&mut self.links, folder);
        if let Some(by_name) = self.by_name.get_mut() {
            list(by_name, &self.hasher, &self.pages, path);
        }
        path
    }

    pub fn take_changed(&self, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.pages.take_changed(Part::Paths, into)
    }

    pub fn load(&mut self, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.pages.load(Part::Paths, shelf)?;
        let count = self.pages.iter().map(|page| page.ends.len()).sum();
        self.links = Vec::with_capacity(count);
        self.pages
            .iter()
            .flat_map(|page| &page.parents)
            .for_each(|&folder| _ = link_next(&mut self.links, folder));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use surety_proto::path::is_within;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(24))]

        #[test]
        fn the_tree_finds_what_a_scan_finds(
            paths in prop::collection::vec("[a0 ]{1,2}(/[a0 ]{1,2}){0,3}", 0..1500),
            folder in "([a0 ]{1,2}(/[a0 ])?)?",
        ) {
            let (mut table, mut all) = (PathTable::default(), BTreeSet::new());
            for path in paths {
                let index = table.intern(PathIdx::TOP, &RelPath::new(path.as_bytes()).unwrap());
                prop_assert_eq!(table.find(PathIdx::TOP, path.as_bytes()), Some(index));
                all.extend(path.match_indices('/').map(|(slash, _)| path[..slash].to_owned()).chain([path.clone()]));
            }
            all.retain(|path| *path != folder && is_within(path.as_bytes(), folder.as_bytes()));
            let under = table.find(PathIdx::TOP, folder.as_bytes()).into_iter().flat_map(|top| table.under(top));
            let mut found: Vec<_> = under.map(|path| table.path(PathIdx::TOP, path).to_string()).collect();
            found.sort();
            prop_assert_eq!(found, Vec::from_iter(all));
        }
    }
}
