//! Finds an org's live files by a [`Query`].
//!
//! Each word gives a set of paths, as one bit for each, and the hits are the paths in all
//! sets. The few files that the index cannot speak for, and those that a hash picks out,
//! are held against the query one by one.

mod assets;
mod haystack;
mod lexicon;
mod order;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use memchr::memmem::Finder;
use smallvec::SmallVec;
use surety_proto::{path::RelPath, query::Query, text::fold};

pub(super) use self::{assets::Assets, lexicon::Lexicon};
use super::{FileRef, OrgView};
use crate::tables::PathIdx;

/// With fewer hits than one in this many paths, climbing from each is quicker than going down from folders.
const FEW_HITS_IN: usize = 16;
const HITS_AT_HAND: usize = 8;

/// How many of the query's words are in a file's own name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    All,
    Some,
    None,
}

impl Tier {
    pub const IN_ORDER: [Self; 3] = [Self::All, Self::Some, Self::None];
}

#[derive(Clone)]
pub struct Hit {
    pub file: FileRef,
    /// The name that people see.
    pub path: RelPath,
}

pub struct Matches<'a> {
    org: &'a OrgView,
    /// For each tier, the hits that the index found.
    indexed: [FixedBitSet; 3],
    others: [Vec<Hit>; 3],
}

impl Matches<'_> {
    pub fn is_empty(&self) -> bool {
        self.indexed.iter().all(FixedBitSet::is_clear) && self.others.iter().all(Vec::is_empty)
    }

    pub fn count(&self, tier: Tier) -> usize {
        self.indexed[tier as usize].count_ones(..) + self.others[tier as usize].len()
    }
}

fn allows(filter: &[String], value: &str) -> bool {
    filter.is_empty() || filter.iter().any(|wanted| wanted == value)
}

impl OrgView {
    /// Whether a search, with the describing of its hits, is sure to take only microseconds.
    pub fn has_at_hand(&self, query: &Query) -> bool {
        let Some(digits) = query.only_hash() else { return false };
        let mut files = self.blobs.with_prefix(digits).flat_map(|blob| self.blobs.files_with(blob));
        let is_plain = |file: FileRef| {
            self.names.plain_files[file.path.bit()] && self.root(file.root).assets.get().is_some()
        };
        files.by_ref().take(HITS_AT_HAND).all(is_plain) && files.next().is_none()
    }

    /// `label` is the org's name as the caller knows it.
    pub fn search(&self, label: &str, query: &Query) -> Matches<'_> {
        let mut matches = Matches { org: self, indexed: Default::default(), others: Default::default() };
        if !allows(&query.orgs, self.slug()) && !allows(&query.orgs, label) {
            return matches;
        }
        let candidates: SmallVec<_, 4> = if query.hashes.is_empty() {
            self.find_assets();
            matches.indexed = self.look_up(query);
            let contested = self
                .names
                .contested
                .iter()
                .filter_map(|&path| Some(self.files_at(self.root_of(path)?.index, path)));
            contested.flatten().collect()
        } else {
            let mut blobs: SmallVec<_, 4> =
                query.hashes.iter().flat_map(|digits| self.blobs.with_prefix(digits)).collect();
            blobs.sort();
            blobs.into_iter().dedup().flat_map(|blob| self.blobs.files_with(blob)).collect()
        };
        for hit in candidates.into_iter().map(|file| Hit { file, path: self.shown_path(file) }) {
            if let Some(tier) = self.examine(&hit, query) {
                matches.others[tier as usize].push(hit);
            }
        }
        matches
    }

    fn examine(&self, Hit { file, path }: &Hit, query: &Query) -> Option<Tier> {
        let root = self.root(file.root);
        if query.words.is_empty() && query.kinds.is_empty() && query.roots.is_empty() {
            return Some(Tier::All);
        }
        let (root_name, notes) = (&self.assets(root).root_name, || self.notes_on(root, file.path));
        let has_kind = query.kinds.is_empty()
            || notes().flat_map(|note| &note.kinds).any(|kind| query.kinds.contains(&fold(kind)));
        let has = |word: &String| {
            [&fold(path.as_bytes()), root_name, &**self.slug()].iter().any(|text| text.contains(word))
                || notes().flat_map(|note| &note.values).any(|value| fold(value).contains(word))
        };
        (has_kind && allows(&query.roots, root_name) && query.words.iter().all(has)).then(|| {
            match query.words.iter().filter(|word| fold(path.split().1).contains(*word)).count() {
                in_name if in_name == query.words.len() => Tier::All,
                0 => Tier::None,
                _ => Tier::Some,
            }
        })
    }

    /// False only if no file can have the word. It spares a miss the making of any set.
    fn may_have(&self, word: &str) -> bool {
        word.contains('/')
            || self.slug().contains(word)
            || lexicon::pieces(word.as_bytes()).all(|piece| self.names.words.may_have(piece))
            || self.roots.iter().any(|root| self.assets(root).may_have(word))
    }

    fn look_up(&self, query: &Query) -> [FixedBitSet; 3] {
        if !query.words.iter().all(|word| self.may_have(word)) {
            return Default::default();
        }
        let mut hits = self.names.plain_files.clone();
        if !query.roots.is_empty() {
            let roots = self.roots.iter().filter(|root| query.roots.contains(&self.assets(root).root_name));
            hits &= self.set_of(roots.flat_map(|root| self.names.paths.under(root.top)));
        }
        if !query.kinds.is_empty() {
            hits &= self.set_of(self.roots.iter().flat_map(|root| self.assets(root).of_kind(&query.kinds)));
        }
        let (mut all_in_name, mut some_in_name) = (hits.clone(), self.set_of([]));
        let is_one_piece = |word: &str| lexicon::pieces(word.as_bytes()).nth(1).is_none();
        let words =
            query.words.iter().map(|word| (word, is_one_piece(word).then(|| self.named_with(word, &hits))));
        // A word that names a folder, or has several pieces, costs less once few hits are left.
        let cost = |named: &Option<FixedBitSet>| {
            named.as_ref().map_or(2, |named| u8::from(!named.is_disjoint(&self.names.folders)))
        };
        for (word, named) in words.sorted_by_cached_key(|(_, named)| cost(named)) {
            let named = named.unwrap_or_else(|| self.named_with(word, &hits));
            all_in_name &= &named;
            some_in_name |= &named;
            if !self.slug().contains(word) {
                hits &= self.having(word, named, &hits);
            }
            if hits.is_clear() {
                return Default::default();
            }
        }
        hits.difference_with(&all_in_name);
        some_in_name &= &hits;
        hits.difference_with(&some_in_name);
        [all_in_name, some_in_name, hits]
    }

    fn set_of(&self, paths: impl IntoIterator<Item = PathIdx>) -> FixedBitSet {
        let mut set = FixedBitSet::with_capacity(self.names.plain_files.len());
        paths.into_iter().for_each(|path| set.insert(path.bit()));
        set
    }

    /// Paths whose own names contain the word: all such folders, and all such files in `among`.
    fn named_with(&self, word: &str, among: &FixedBitSet) -> FixedBitSet {
        let with_piece = |piece| {
            let mut found = self.set_of([]);
            self.names.words.find(piece, &mut found);
            found
        };
        let mut pieces = lexicon::pieces(word.as_bytes()).peekable();
        let found = pieces.next().map_or_else(|| self.set_of([]), with_piece);
        if pieces.peek().is_none() {
            return found;
        }
        // A name may have all the pieces, and not in a row.
        let found = pieces.fold(&found & &(among | &self.names.folders), |found, piece| {
            if found.is_clear() { found } else { &found & &with_piece(piece) }
        });
        let word = Finder::new(word);
        self.set_of(
            paths_in(found.ones())
                .filter(|&path| word.find(fold(self.names.paths.name(path)).as_bytes()).is_some()),
        )
    }

    /// Adds to some paths what lies under them: all of that in `among`, and perhaps more.
    fn with_contents(&self, mut paths: FixedBitSet, among: &FixedBitSet) -> FixedBitSet {
        let folders = &paths & &self.names.folders;
        if folders.is_clear() {
            return paths;
        } else if among.count_ones(..) < among.len() / FEW_HITS_IN {
            // Neighbours mostly share their folder.
            let mut last = (PathIdx::TOP, false);
            let is_inside = |&path: &PathIdx| {
                let folder = self.names.paths.parent(path);
                if folder != last.0 {
                    last = (
                        folder,
                        self.names.paths.climb(PathIdx::TOP, folder).any(|above| folders[above.bit()]),
                    );
                }
                last.1
            };
            paths.extend(paths_in(among.ones()).filter(is_inside).map(PathIdx::bit));
            return paths;
        }
        let mut covered = self.set_of([]);
        for folder in paths_in(folders.ones()) {
            if !covered[folder.bit()] {
                self.names.paths.under(folder).for_each(|path| covered.insert(path.bit()));
            }
        }
        paths |= covered;
        paths
    }

    /// Paths that have the word in their path, their root's name or a property. It has all
    /// such paths that are in `among`, and may lack others.
    fn having(&self, word: &str, mut named: FixedBitSet, among: &FixedBitSet) -> FixedBitSet {
        let finder = Finder::new(word);
        let roots =
            self.roots.iter().filter(|root| finder.find(self.assets(root).root_name.as_bytes()).is_some());
        named.extend(roots.map(|root| root.top.bit()));
        let mut found = self.with_contents(named, among);
        found.extend(
            self.roots.iter().flat_map(|root| self.assets(root).with_word(&finder)).map(PathIdx::bit),
        );
        if word.contains('/') {
            let parts = word.split('/').filter(|part| !part.is_empty());
            let candidates = parts.fold(among.clone(), |left, part| {
                &left & &self.with_contents(self.named_with(part, among), among)
            });
            let whole =
                |path| self.root_of(path).map(|root| fold(self.names.paths.path(root.top, path).as_bytes()));
            found |= self.set_of(
                paths_in(candidates.ones())
                    .filter(|&path| whole(path).is_some_and(|text| text.contains(word))),
            );
        }
        found
    }
}

fn paths_in(bits: impl Iterator<Item = usize>) -> impl Iterator<Item = PathIdx> {
    bits.map(|bit| PathIdx(bit as u32))
}

#[cfg(test)]
mod tests;
