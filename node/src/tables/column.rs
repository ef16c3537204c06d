//! A growing list of rows, in pages.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Page, Pages, Part, Shelf};

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Column<T, const PAGE_ROWS: usize = 4096>(Pages<Vec<T>>);

impl<T, const PAGE_ROWS: usize> Default for Column<T, PAGE_ROWS> {
    fn default() -> Self {
        Self(Pages::default())
    }
}

impl<T, const PAGE_ROWS: usize> Column<T, PAGE_ROWS> {
    pub fn len(&self) -> u32 {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * PAGE_ROWS + last.len()) as u32
    }

    /// Gives the new row's number.
    pub fn push(&mut self, row: T) -> u32 {
        let number = self.len();
        let page = self.0.last_with_room(|page| page.len() == PAGE_ROWS, Vec::shrink_to_fit);
        if page.is_empty() && number > 0 {
            page.reserve_exact(PAGE_ROWS);
        }
        page.push(row);
        number
    }

    pub fn get(&self, row: u32) -> Option<&T> {
        self.0.get(row as usize / PAGE_ROWS)?.get(row as usize % PAGE_ROWS)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> + Clone {
        (0..).zip(self.0.iter().flatten())
    }
}

impl<T: Serialize + DeserializeOwned + Send, const PAGE_ROWS: usize> Column<T, PAGE_ROWS> {
    pub fn take_changed(&self, part: Part, into: &mut Vec<Page>) -> anyhow::Result<()> {
        self.0.take_changed(part, into)
    }

    pub fn load(&mut self, part: Part, shelf: &dyn Shelf) -> anyhow::Result<()> {
        self.0.load(part, shelf)
    }
}

impl<T, const PAGE_ROWS: usize> Index<u32> for Column<T, PAGE_ROWS> {
    type Output = T;

    fn index(&self, row: u32) -> &T {
        &self.0[row as usize / PAGE_ROWS][row as usize % PAGE_ROWS]
    }
}

impl<T, const PAGE_ROWS: usize> IndexMut<u32> for Column<T, PAGE_ROWS> {
    fn index_mut(&mut self, row: u32) -> &mut T {
        &mut self.0.edit(row as usize / PAGE_ROWS)[row as usize % PAGE_ROWS]
    }
}
