//! For each blob, a short list with at most one row for each holder.

use std::num::NonZero;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{BlobIdx, HolderIdx};
use crate::tables::{Column, Page, Part, Shelf};

/// A row of a column, counted from one so that none takes no room.
pub type Row = Option<NonZero<u32>>;

/// A row has its own link, which thus takes room that would be padding.
pub trait Linked: Serialize + DeserializeOwned + Send {
    /// Where the first rows are saved, and where the rows are.
    const PARTS: [Part; 2];

    fn blank(holder: HolderIdx, next: Row) -> Self;
    fn holder(&self) -> HolderIdx;
    fn next(&self) -> Row;
    fn next_mut(&mut self) -> &mut Row;
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct ByHolder<T> {
    /// For each blob, the row of its holder with the lowest index.
    firsts: Column<Row>,
    rows: Column<T>,
}

impl<T> Default for ByHolder<T> {
    fn default() -> Self {
        Self { firsts: Column::default(), rows: Column::default() }
    }
}

impl<T: Linked> ByHolder<T> {
    fn numbered(&self, blob: BlobIdx) -> impl Iterator<Item = (u32, &T)> + Clone {
        let row = |row: Row| row.map(|row| (row.get() - 1, &self.rows[row.get() - 1]));
        std::iter::successors(self.firsts.get(blob.0).copied().and_then(row), move |(_, before)| {
            row(before.next())
        })
    }

    /// In the order of their holders.
    pub fn on(&self, blob: BlobIdx) -> impl Iterator<Item = &T> + Clone {
        self.numbered(blob).map(|(_, row)| row)
    }

    pub fn get(&self, blob: BlobIdx, holder: HolderIdx) -> Option<&T> {
        self.on(blob).find(|row| row.holder() == holder)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.rows.iter().map(|(_, row)| row)
    }

    /// A blank row is added if there is none.
    pub fn edit(&mut self, blob: BlobIdx, holder: HolderIdx) -> &mut T {
        while self.firsts.len() <= blob.0 {
            self.firsts.push(None);
        }
        let before = self.numbered(blob).take_while(|(_, row)| row.holder() <= holder).last();
        let number = match before.map(|(number, row)| (number, row.holder())) {
            Some((number, found)) if found == holder => number,
            before => {
                let new = NonZero::new(self.rows.len() + 1);
                let link = match before {
                    Some((number, _)) => self.rows[number].next_mut(),
                    None => &mut self.firsts[blob.0],
                };
                let next = std::mem::replace(link, new);
                self.rows.push(T::blank(holder, next))
            }
        };
        &mut self.rows[number]
    }

    pub fn edit_each(&mut self, is_wanted: impl Fn(&T) -> bool, mut edit: impl FnMut(BlobIdx, &mut T)) {
        for blob in (0..self.firsts.len()).map(BlobIdx) {
            let mut next = self.firsts[blob.0];
            while let Some(number) = next.map(|row| row.get() - 1) {
                next = self.rows[number].next();
                if is_wanted(&self.rows[number]) {
                    edit(blob, &mut self.rows[number]);
                }
            }
        }
    }

    pub fn take_changed(&self, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.firsts.take_changed(T::PARTS[0], into)?;
        self.rows.take_changed(T::PARTS[1], into)
    }

    pub fn load(&mut self, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.firsts.load(T::PARTS[0], shelf)?;
        self.rows.load(T::PARTS[1], shelf)
    }
}
