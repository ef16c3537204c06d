//! An org's blobs, and the files that have each.
//!
//! A row is one whole [`Content`]. An attestation whose size or Merkle root differs
//! from the manifest's thus lands in a row that no file uses, and cannot count.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashTable;
use itertools::Either;
use serde::{Deserialize, Serialize};
use surety_proto::ids::{BlobHash, Content};

use super::{FileRef, RootIdx};
use crate::tables::{Column, Page, Part, PathIdx, Shelf};

/// A blob, in few bytes. It has meaning within one org on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlobIdx(pub u32);

#[derive(Serialize, Deserialize)]
pub struct Blob {
    pub content: Content,
    uses: Uses,
}

/// Nearly every blob is one file's, which takes no more room than this.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Uses {
    Unnamed,
    /// Only versions of this root named it, and none is live.
    Past(RootIdx),
    Live(RootIdx, PathIdx),
    Shared,
}

impl Blob {
    /// Whether some version names it, live or not.
    pub fn is_named(&self) -> bool {
        self.uses != Uses::Unnamed
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Blobs {
    rows: Column<Blob>,
    /// For shared blobs, each root that ever named one, and its live files that do.
    shared_roots: BTreeMap<(BlobIdx, RootIdx), u32>,
    shared_files: BTreeSet<(BlobIdx, RootIdx, PathIdx)>,
    /// Keyed by a hash's first four bytes, so that eight hex digits find a blob.
    #[serde(skip)]
    by_hash: HashTable<BlobIdx>,
}

/// The table looks at both ends of its 64 bits.
fn spread(lead: u32) -> u64 {
    u64::from(lead) << 32 | u64::from(lead)
}

impl Blobs {
    pub fn len(&self) -> u32 {
        self.rows.len()
    }

    fn leading_with(&self, lead: u32) -> impl Iterator<Item = BlobIdx> {
        self.by_hash
            .iter_hash(spread(lead))
            .copied()
            .filter(move |&blob| self[blob].content.hash.lead() == lead)
    }

    /// The named blobs whose SHA-256 begins with eight or more lower-case hex digits.
    pub fn with_prefix(&self, digits: &str) -> impl Iterator<Item = BlobIdx> {
        let lead = digits.get(..8).and_then(|lead| u32::from_str_radix(lead, 16).ok()).unwrap_or_default();
        let fits = move |blob: &Blob| {
            blob.is_named() && (digits.len() == 8 || blob.content.hash.to_string().starts_with(digits))
        };
        self.leading_with(lead).filter(move |&blob| fits(&self[blob]))
    }

    /// More than one only if members disagree on the blob's size or Merkle root.
    pub fn with_hash(&self, hash: BlobHash) -> impl Iterator<Item = BlobIdx> {
        self.leading_with(hash.lead()).filter(move |&index| self[index].content.hash == hash)
    }

    pub fn find(&self, content: &Content) -> Option<BlobIdx> {
        self.leading_with(content.hash.lead()).find(|&index| self[index].content == *content)
    }

    pub fn find_named(&self, content: &Content) -> Option<BlobIdx> {
        self.find(content).filter(|&index| self[index].is_named())
    }

    /// Each root that ever named the blob, in order, with how many of its live files do.
    pub fn named_in(&self, blob: BlobIdx) -> impl Iterator<Item = (RootIdx, u32)> {
        let only = match self[blob].uses {
            Uses::Unnamed => None,
            Uses::Past(root) => Some((root, 0)),
            Uses::Live(root, _) => Some((root, 1)),
            Uses::Shared => {
                let roots = self.shared_roots.range((blob, RootIdx(0))..=(blob, RootIdx(u16::MAX)));
                return Either::Right(roots.map(|(&(_, root), &files)| (root, files)));
            }
        };
        Either::Left(only.into_iter())
    }

    pub fn live_in(&self, blob: BlobIdx) -> impl Iterator<Item = (RootIdx, u32)> {
        self.named_in(blob).filter(|&(_, files)| files > 0)
    }

    /// The live files that have these bytes, in order.
    pub fn files_with(&self, blob: BlobIdx) -> impl Iterator<Item = FileRef> {
        let files = match self[blob].uses {
            Uses::Unnamed | Uses::Past(_) => Either::Left(None.into_iter()),
            Uses::Live(root, path) => Either::Left(Some((blob, root, path)).into_iter()),
            Uses::Shared => {
                Either::Right(self.shared_files.range((blob, RootIdx(0), PathIdx::TOP)..).copied())
            }
        };
        files.take_while(move |file| file.0 == blob).map(|(blob, root, path)| FileRef { root, path, blob })
    }

    pub(super) fn intern(&mut self, content: Content) -> BlobIdx {
        self.find(&content).unwrap_or_else(|| {
            let index = BlobIdx(self.rows.push(Blob { content, uses: Uses::Unnamed }));
            self.list(index);
            index
        })
    }

    fn list(&mut self, blob: BlobIdx) {
        let hash = |blob: &BlobIdx| spread(self.rows[blob.0].content.hash.lead());
        self.by_hash.insert_unique(hash(&blob), blob, hash);
    }

    pub(super) fn name(&mut self, blob: BlobIdx, root: RootIdx) {
        match self[blob].uses {
            Uses::Unnamed => self.rows[blob.0].uses = Uses::Past(root),
            Uses::Past(only) | Uses::Live(only, _) if only == root => {}
            _ => _ = self.share(blob).shared_roots.entry((blob, root)).or_default(),
        }
    }

    /// Notes that a live file has the blob, or no longer has it.
    pub(super) fn set_live(&mut self, FileRef { root, path, blob }: FileRef, is_live: bool) {
        match (self[blob].uses, is_live) {
            (Uses::Past(only), true) if only == root => self.rows[blob.0].uses = Uses::Live(root, path),
            (Uses::Live(..), false) => self.rows[blob.0].uses = Uses::Past(root),
            _ => {
                let (Self { shared_files, shared_roots, .. }, file) = (self.share(blob), (blob, root, path));
                let files = shared_roots.entry((blob, root)).or_default();
                if is_live {
                    *files += u32::from(shared_files.insert(file));
                } else {
                    *files -= u32::from(shared_files.remove(&file));
                }
            }
        }
    }

    fn share(&mut self, blob: BlobIdx) -> &mut Self {
        match self[blob].uses {
            Uses::Shared => return self,
            Uses::Unnamed => {}
            Uses::Past(root) => _ = self.shared_roots.insert((blob, root), 0),
            Uses::Live(root, path) => {
                self.shared_roots.insert((blob, root), 1);
                self.shared_files.insert((blob, root, path));
            }
        }
        self.rows[blob.0].uses = Uses::Shared;
        self
    }

    pub(super) fn take_changed(&self, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.rows.take_changed(Part::Blobs, into)
    }

    pub(super) fn load(&mut self, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.rows.load(Part::Blobs, shelf)?;
        self.by_hash = HashTable::with_capacity(self.len() as usize);
        (0..self.len()).for_each(|blob| self.list(BlobIdx(blob)));
        Ok(())
    }
}

impl std::ops::Index<BlobIdx> for Blobs {
    type Output = Blob;

    fn index(&self, index: BlobIdx) -> &Blob {
        &self.rows[index.0]
    }
}
