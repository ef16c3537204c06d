//! A list of pages that knows which of them changed since they were saved.

use fixedbitset::FixedBitSet;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Which list a page belongs to. The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// One page with all that is small, and the length of each other part.
    Summary = 0,
    Paths = 1,
    Versions = 2,
    Words = 3,
    Blobs = 4,
    FirstClaims = 5,
    Claims = 6,
    Samples = 7,
    FirstSamples = 8,
    Entries = 9,
}

pub struct Page {
    pub part: Part,
    pub number: u32,
    pub bytes: Vec<u8>,
}

/// The saved pages of one org or folder.
pub trait Shelf: Sync {
    /// The page as it was saved, or an error.
    fn page(&self, part: Part, number: u32) -> anyhow::Result<Vec<u8>>;
}

fn encode(part: Part, number: usize, value: &impl Serialize) -> anyhow::Result<Page> {
    Ok(Page { part, number: number as u32, bytes: postcard::to_vec(value)? })
}

pub fn summary(value: &impl Serialize) -> anyhow::Result<Page> {
    encode(Part::Summary, 0, value)
}

pub fn load_summary<T: DeserializeOwned>(shelf: &dyn Shelf) -> anyhow::Result<T> {
    Ok(postcard::from_bytes(&shelf.page(Part::Summary, 0)?)?)
}

/// In a summary this is only its length, and [`Pages::load`] fills it.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Pages<P> {
    count: u32,
    #[serde(skip)]
    pages: Vec<P>,
    /// Behind a lock so that saving holds up no reader.
    #[serde(skip)]
    changed: Mutex<FixedBitSet>,
}

impl<P> Default for Pages<P> {
    fn default() -> Self {
        Self { count: 0, pages: Vec::new(), changed: Mutex::default() }
    }
}

impl<P> std::ops::Deref for Pages<P> {
    type Target = [P];

    fn deref(&self) -> &[P] {
        &self.pages
    }
}

impl<P> Pages<P> {
    pub fn edit(&mut self, number: usize) -> &mut P {
        self.changed.get_mut().grow_and_insert(number);
        &mut self.pages[number]
    }

    /// The last page, or a new one if that is full. `seal` may trim the full one.
    pub fn last_with_room(&mut self, is_full: impl Fn(&P) -> bool, seal: impl FnOnce(&mut P)) -> &mut P
    where
        P: Default,
    {
        if self.pages.last().is_none_or(is_full) {
            self.pages.last_mut().map(seal);
            self.pages.push(P::default());
            self.count += 1;
        }
        self.edit(self.pages.len() - 1)
    }
}

impl<P: Serialize + DeserializeOwned + Send> Pages<P> {
    /// The pages count as saved from here on, so after a failed write they must be loaded anew.
    pub fn take_changed(&self, part: Part, into: &mut Vec<Page>) -> anyhow::Result<()> {
        for number in std::mem::take(&mut *self.changed.lock()).ones() {
            into.push(encode(part, number, &self.pages[number])?);
        }
        Ok(())
    }

    pub fn load(&mut self, part: Part, shelf: &dyn Shelf) -> anyhow::Result<()> {
        use rayon::prelude::*;
        let decode = |number| Ok(postcard::from_bytes(&shelf.page(part, number)?)?);
        self.pages = (0..self.count).into_par_iter().map(decode).collect::<anyhow::Result<_>>()?;
        Ok(())
    }
}
