//! The saved pages of orgs and folders, each compressed and with a checksum.

use anyhow::Context;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction};
use surety_proto::ids::OrgId;

use crate::{
    inventory::FolderId,
    tables::{Page, Part, Shelf},
};

/// The database rounds a value's room up to a power of two, so long ones are cut just under one.
pub const PIECE_BYTES: usize = (32 << 10) - 256;

/// A book, a part and a page's number.
type PageKey<'a> = (&'a [u8], u8, u32);
/// A page's stored length and its checksum.
const PAGES: TableDefinition<PageKey<'_>, (u64, u64)> = TableDefinition::new("pages");
type PieceKey<'a> = (&'a [u8], u8, u32, u32);
const PIECES: TableDefinition<PieceKey<'_>, &[u8]> = TableDefinition::new("pieces");

fn checksum(stored: &[u8]) -> u64 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, stored)
}

/// Whose pages they are.
#[derive(Debug, Clone, Copy)]
pub enum Book {
    Org(OrgId),
    Folder(FolderId),
}

impl Book {
    fn key(self) -> Vec<u8> {
        match self {
            Self::Org(org) => org.0.to_vec(),
            Self::Folder(folder) => folder.0.to_be_bytes().to_vec(),
        }
    }
}

pub struct ShelfReader {
    book: Vec<u8>,
    pages: ReadOnlyTable<PageKey<'static>, (u64, u64)>,
    pieces: ReadOnlyTable<PieceKey<'static>, &'static [u8]>,
}

impl ShelfReader {
    pub fn open(tables: &ReadTransaction, book: Book) -> anyhow::Result<Self> {
        Ok(Self { book: book.key(), pages: tables.open_table(PAGES)?, pieces: tables.open_table(PIECES)? })
    }

    /// The stored size of some parts.
    pub fn bytes(&self, first: Part, last: Part) -> anyhow::Result<u64> {
        let rows =
            self.pages.range((&self.book[..], first as u8, 0)..=(&self.book[..], last as u8, u32::MAX))?;
        rows.map(|row| Ok(row?.1.value().0)).sum()
    }
}

impl Shelf for ShelfReader {
    fn page(&self, part: Part, number: u32) -> anyhow::Result<Vec<u8>> {
        let (book, name) = (&self.book[..], || format!("page {number} of {part:?}"));
        let (length, expected) =
            self.pages.get((book, part as u8, number))?.with_context(|| name() + " is missing")?.value();
        let mut stored = Vec::new();
        stored.try_reserve_exact(length as usize).with_context(name)?;
        for piece in
            self.pieces.range((book, part as u8, number, 0)..=(book, part as u8, number, u32::MAX))?
        {
            stored.extend_from_slice(piece?.1.value());
        }
        anyhow::ensure!(checksum(&stored) == expected, name() + " is damaged");
        Ok(lz4_flex::block::decompress_size_prepended(&stored)?)
    }
}

pub struct ShelfWriter<'t> {
    pages: Table<'t, PageKey<'static>, (u64, u64)>,
    pieces: Table<'t, PieceKey<'static>, &'static [u8]>,
}

impl<'t> ShelfWriter<'t> {
    pub fn open(tables: &'t WriteTransaction) -> anyhow::Result<Self> {
        Ok(Self { pages: tables.open_table(PAGES)?, pieces: tables.open_table(PIECES)? })
    }

    pub fn wipe(&mut self, book: Book) -> anyhow::Result<()> {
        let book = &book.key()[..];
        self.pages.retain_in((book, 0, 0)..=(book, u8::MAX, u32::MAX), |_, _| false)?;
        Ok(self.pieces.retain_in((book, 0, 0, 0)..=(book, u8::MAX, u32::MAX, u32::MAX), |_, _| false)?)
    }

    pub fn put(&mut self, book: Book, Page { part, number, bytes }: Page) -> anyhow::Result<()> {
        let (book, part, stored) =
            (&book.key()[..], part as u8, lz4_flex::block::compress_prepend_size(&bytes));
        let before = self.pages.insert((book, part, number), (stored.len() as u64, checksum(&stored)))?;
        let before = before.map_or(0, |before| before.value().0 as usize);
        for (piece, bytes) in (0..).zip(stored.chunks(PIECE_BYTES)) {
            self.pieces.insert((book, part, number, piece), bytes)?;
        }
        for piece in stored.len().div_ceil(PIECE_BYTES)..before.div_ceil(PIECE_BYTES) {
            self.pieces.remove((book, part, number, piece as u32))?;
        }
        Ok(())
    }
}
