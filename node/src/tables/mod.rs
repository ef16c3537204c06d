//! Containers for millions of rows. They take few bytes a row and few allocations, and
//! are saved in pages, so that a change rewrites only the pages that it touched.

mod column;
mod pages;
mod paths;

pub use self::{
    column::Column,
    pages::{Page, Pages, Part, Shelf, load_summary, summary},
    paths::{PathIdx, PathTable},
};

/// The room to add to a long list that has too little for `more` rows. Doubling would leave a
/// third of it unused.
pub fn growth(length: usize, capacity: usize, more: usize) -> usize {
    if length + more > capacity { more + length / 16 + 4 } else { 0 }
}
