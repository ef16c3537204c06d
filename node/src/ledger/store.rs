//! The layout of `db.redb`.
//!
//! Batches are appended under rising keys, and all else that is large is saved in
//! pages, so no path writes a row per blob or holder. Local values are encoded with postcard.

use std::{collections::BTreeMap, ops::RangeInclusive};

use bytes::Bytes;
use itertools::Itertools;
use redb::{
    CompactionMode, Database, DatabaseError, ReadableDatabase, ReadableTable, StorageError, TableDefinition,
};
use serde::de::DeserializeOwned;
use surety_proto::{
    batch::{Batch, Signed},
    ids::{HolderId, MerkleHash, OrgId},
    merkle,
    time::{BatchDates, Moment},
};

use super::{
    registry::Edition,
    shelves::{Book, PIECE_BYTES, ShelfReader, ShelfWriter},
};
use crate::{
    env::OpenDatabase,
    error::{Doing, Error, Result},
    feeds::{Feeds, Outline, Slot},
    inventory::{FolderId, Inventory},
    tables::Page,
};

pub const FORMAT_VERSION: u32 = 1;

const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");
const FORMAT: &str = "format";
const HOLDER: &str = "holder";
const NEXT_SLOT: &str = "next_slot";
pub const TIME: &str = "time";
pub const SETUP: &str = "setup";
pub const UNDERWAY: &str = "underway";
pub const EDITIONS: &str = "editions";

/// By org, the editions in `registry.redb` that go with this database: the last save's, and the one before
/// in case that was cut short.
pub type Editions = BTreeMap<OrgId, Vec<Edition>>;

/// A batch's two dates, its signature, and what is left of its bytes after the whole pieces.
type BatchRow<'a> = (i64, i64, &'a [u8], &'a [u8]);
const BATCHES: TableDefinition<u64, BatchRow<'_>> = TableDefinition::new("batches");
/// By slot and number.
const BATCH_PIECES: TableDefinition<(u64, u32), &[u8]> = TableDefinition::new("batch_pieces");
/// Under the same keys as the batches, so that a start need not read the batches.
const OUTLINES: TableDefinition<u64, &[u8]> = TableDefinition::new("outlines");
/// The leaves under a Merkle root.
const LEAVES: TableDefinition<[u8; 32], &[u8]> = TableDefinition::new("leaves");

pub struct Store(Database);

/// What one transaction writes. It is encoded while the state is locked, and written once it is not.
#[derive(Default)]
pub struct Change {
    values: BTreeMap<&'static str, Vec<u8>>,
    batches: Vec<(Slot, Vec<u8>, Signed, BatchDates)>,
    leaves: BTreeMap<MerkleHash, Option<Vec<MerkleHash>>>,
    pub discarded: Vec<Slot>,
    wiped: Vec<Book>,
    pages: Vec<(Book, Vec<Page>)>,
}

fn pieces_of(slot: Slot) -> RangeInclusive<(u64, u32)> {
    (slot.0, 0)..=(slot.0, u32::MAX)
}

fn encode(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    postcard::to_vec(value).doing("encode a value for the database")
}

impl Change {
    pub fn set(&mut self, key: &'static str, value: &impl serde::Serialize) -> Result<()> {
        encode(value).map(|bytes| _ = self.values.insert(key, bytes))
    }

    pub fn has_setup(&self) -> bool {
        self.values.contains_key(SETUP)
    }

    pub fn add_inventory(&mut self, inventory: &mut Inventory) -> Result<()> {
        let unsaved = inventory.take_unsaved();
        if unsaved.setup {
            self.set(SETUP, inventory.setup())?;
        }
        if unsaved.underway {
            self.set(UNDERWAY, inventory.underway())?;
        }
        self.leaves = unsaved.leaves;
        self.wiped.extend(unsaved.wiped_folders.into_iter().map(Book::Folder));
        for (id, (_, files)) in
            unsaved.changed_folders.into_iter().filter_map(|id| Some((id, inventory.folder(id)?)))
        {
            self.pages.push((Book::Folder(id), files.take_changed().doing("encode a folder's entries")?));
        }
        Ok(())
    }

    pub fn add_batches(&mut self, first: Slot, batches: &[(Batch, BatchDates)]) -> Result<()> {
        for (slot, (batch, dates)) in (first.0..).zip(batches) {
            self.batches.push((Slot(slot), encode(&Outline::of(batch))?, batch.signed.clone(), *dates));
        }
        self.set(NEXT_SLOT, &Slot(first.0 + batches.len() as u64))
    }
}

impl Store {
    pub fn open(database: &OpenDatabase, me: HolderId) -> Result<Self> {
        let store = Self(match database() {
            // The data directory's own words, which name the file and the way back.
            Err(DatabaseError::Storage(StorageError::Backend(advice))) => {
                return Err(Error::Failed(advice.to_string()));
            }
            opened => opened.doing("open db.redb")?,
        });
        if store.read(|tables| Ok(tables.list_tables()?.next().is_none()))? {
            let mut change = Change::default();
            change.set(FORMAT, &FORMAT_VERSION)?;
            change.set(HOLDER, &me)?;
            store.write(change)?;
        }
        match store.value::<u32>(FORMAT)? {
            Some(FORMAT_VERSION) => {}
            other => {
                let found = other.map_or("no".to_owned(), |version| version.to_string());
                return Err(Error::Failed(format!(
                    "db.redb has format version {found}, and this program reads {FORMAT_VERSION}; run the version that wrote it"
                )));
            }
        }
        if store.value(HOLDER)? != Some(me) {
            let fault =
                "identity.key is not the key that db.redb was written with; restore the key from a backup";
            return Err(Error::Failed(fault.to_owned()));
        }
        Ok(store)
    }

    fn read<T>(&self, look: impl FnOnce(redb::ReadTransaction) -> anyhow::Result<T>) -> Result<T> {
        self.0.begin_read().map_err(Into::into).and_then(look).doing("read db.redb")
    }

    pub fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read(|tables| {
            let values = tables.open_table(VALUES)?;
            Ok(values.get(key)?.map(|value| postcard::from_bytes(value.value())).transpose()?)
        })
    }

    pub fn editions(&self) -> Result<Editions> {
        Ok(self.value(EDITIONS)?.unwrap_or_default())
    }

    pub fn shelf(&self, folder: FolderId) -> Result<ShelfReader> {
        self.read(|tables| ShelfReader::open(&tables, Book::Folder(folder)))
    }

    pub fn feeds(&self) -> Result<Feeds> {
        let mut feeds = Feeds::default();
        feeds.next_slot = self.value(NEXT_SLOT)?.unwrap_or_default();
        self.read(|tables| {
            for row in tables.open_table(OUTLINES)?.iter()? {
                let (slot, outline) = row?;
                feeds.add(postcard::from_bytes(outline.value())?, Slot(slot.value()));
            }
            Ok(feeds)
        })
    }

    /// None if it has been retired.
    pub fn batch(&self, slot: Slot) -> Result<Option<(Signed, BatchDates)>> {
        self.read(|tables| {
            let batches = tables.open_table(BATCHES)?;
            let Some(row) = batches.get(slot.0)? else { return Ok(None) };
            let (first_seen_at, dated_at, signature, rest) = row.value();
            let pieces = tables.open_table(BATCH_PIECES)?;
            let pieces: Vec<_> = pieces.range(pieces_of(slot))?.collect::<Result<_, _>>()?;
            let bytes = pieces.iter().map(|(_, piece)| piece.value()).chain([rest]).collect_vec().concat();
            let signed = Signed { bytes: bytes.into(), signature: Bytes::copy_from_slice(signature) };
            Ok(Some((
                signed,
                BatchDates { first_seen_at: Moment(first_seen_at), dated_at: Moment(dated_at) },
            )))
        })
    }

    pub fn leaves(&self, root: MerkleHash) -> Result<Option<Vec<MerkleHash>>> {
        self.read(|tables| {
            Ok(tables.open_table(LEAVES)?.get(root.0)?.and_then(|leaves| merkle::unpack(leaves.value())))
        })
    }

    pub fn write(&self, change: Change) -> Result<()> {
        let commit = || -> anyhow::Result<()> {
            let mut tables = self.0.begin_write()?;
            tables.set_quick_repair(true);
            {
                let mut values = tables.open_table(VALUES)?;
                for (key, value) in change.values {
                    values.insert(key, &value[..])?;
                }
                let (mut batches, mut outlines) = (tables.open_table(BATCHES)?, tables.open_table(OUTLINES)?);
                let mut pieces = tables.open_table(BATCH_PIECES)?;
                for (slot, outline, Signed { bytes, signature }, dates) in change.batches {
                    let (whole, rest) = bytes.as_chunks::<PIECE_BYTES>();
                    for (number, piece) in (0..).zip(whole) {
                        pieces.insert((slot.0, number), &piece[..])?;
                    }
                    batches
                        .insert(slot.0, (dates.first_seen_at.0, dates.dated_at.0, &signature[..], rest))?;
                    outlines.insert(slot.0, &outline[..])?;
                }
                for slot in change.discarded {
                    batches.remove(slot.0)?;
                    pieces.retain_in(pieces_of(slot), |_, _| false)?;
                    outlines.remove(slot.0)?;
                }
                let mut shelves = ShelfWriter::open(&tables)?;
                change.wiped.into_iter().try_for_each(|book| shelves.wipe(book))?;
                for (book, pages) in change.pages {
                    pages.into_iter().try_for_each(|page| shelves.put(book, page))?;
                }
                let mut table = tables.open_table(LEAVES)?;
                for (root, leaves) in change.leaves {
                    match leaves {
                        Some(leaves) => table.insert(root.0, &merkle::pack(&leaves)[..])?,
                        None => table.remove(root.0)?,
                    };
                }
            }
            Ok(tables.commit()?)
        };
        commit().doing("write to db.redb")
    }

    /// Gives the file's unused room back to the disk.
    pub fn shrink(&mut self) -> Result<()> {
        self.0.compact(CompactionMode::Balanced).map(drop).doing("shrink db.redb")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use redb::{ReadableTableMetadata, backends::InMemoryBackend};

    use super::*;

    #[test]
    fn a_batch_of_any_length_comes_back_whole_and_leaves_no_piece() {
        let in_memory: OpenDatabase =
            Arc::new(|| Database::builder().create_with_backend(InMemoryBackend::new()));
        let store = Store::open(&in_memory, HolderId([1; 32])).unwrap();
        let dates = BatchDates { first_seen_at: Moment(1), dated_at: Moment(2) };
        let batches = [0, PIECE_BYTES - 1, PIECE_BYTES, 3 * PIECE_BYTES + 1].into_iter().zip(0..).map(
            |(length, slot)| {
                let bytes = (0..length).map(|index| (index % 251) as u8).collect();
                (Slot(slot), Vec::new(), Signed { bytes, signature: Bytes::from_static(b"signed") }, dates)
            },
        );
        store.write(Change { batches: batches.clone().collect(), ..Default::default() }).unwrap();
        for (slot, _, signed, _) in batches {
            assert_eq!(store.batch(slot).unwrap().unwrap().0, signed);
            store.write(Change { discarded: vec![slot], ..Default::default() }).unwrap();
            assert!(store.batch(slot).unwrap().is_none());
        }
        assert!(store.read(|tables| Ok(tables.open_table(BATCH_PIECES)?.is_empty()?)).unwrap());
    }
}
