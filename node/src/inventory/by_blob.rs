//! Finds files by the first bytes of their SHA-256.
//!
//! It is a few sorted lists, which are smaller than a tree and quicker to build at a start.

use std::collections::VecDeque;

use rayon::prelude::*;

use super::FolderId;
use crate::tables::{PathIdx, growth};

const LIST_BITS: u32 = 9;

pub type Key = (u32, FolderId, PathIdx);

pub struct ByBlob(Vec<VecDeque<Key>>);

fn list_of(lead: u32) -> usize {
    (lead >> (u32::BITS - LIST_BITS)) as usize
}

impl Default for ByBlob {
    fn default() -> Self {
        Self(vec![VecDeque::new(); 1 << LIST_BITS])
    }
}

impl ByBlob {
    pub fn with(&self, lead: u32) -> impl Iterator<Item = &Key> {
        let list = &self.0[list_of(lead)];
        list.range(list.partition_point(|key| key.0 < lead)..).take_while(move |key| key.0 == lead)
    }

    pub fn insert(&mut self, key: Key) {
        let list = &mut self.0[list_of(key.0)];
        if let Err(place) = list.binary_search(&key) {
            list.reserve_exact(growth(list.len(), list.capacity(), 1));
            list.insert(place, key);
        }
    }

    pub fn remove(&mut self, key: &Key) {
        let list = &mut self.0[list_of(key.0)];
        if let Ok(place) = list.binary_search(key) {
            list.remove(place);
        }
    }

    pub fn remove_folder(&mut self, folder: FolderId) {
        self.0.iter_mut().for_each(|list| list.retain(|key| key.1 != folder));
    }

    /// None of the keys may be there already.
    pub fn extend(&mut self, keys: impl Iterator<Item = Key>) {
        keys.for_each(|key| self.0[list_of(key.0)].push_back(key));
        self.0.par_iter_mut().for_each(|list| {
            list.make_contiguous().sort_unstable();
            list.shrink_to_fit();
        });
    }
}
