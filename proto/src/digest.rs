//! All of a blob's hashes from one pass over its bytes.

use crate::{
    ids::{BlobHash, Content, MerkleHash},
    merkle::{self, CHUNK_BYTES, LEAF_TAG},
    sha_pair::Lane,
};

/// Computes the SHA-256 and the Merkle leaves together, which binds one to the other.
pub struct Digester {
    whole: Lane,
    leaf: Lane,
    leaves: Vec<MerkleHash>,
    size: u64,
}

impl Default for Digester {
    fn default() -> Self {
        Self { whole: Lane::new(&[]), leaf: Lane::new(&LEAF_TAG), leaves: Vec::new(), size: 0 }
    }
}

impl Digester {
    pub fn update(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let room = CHUNK_BYTES - (self.size % CHUNK_BYTES as u64) as usize;
            let (piece, rest) = data.split_at(room.min(data.len()));
            Lane::update_both(&mut self.whole, piece, &mut self.leaf, piece);
            self.size += piece.len() as u64;
            if piece.len() == room {
                let full = std::mem::replace(&mut self.leaf, Lane::new(&LEAF_TAG));
                self.leaves.push(MerkleHash(full.finish()));
            }
            data = rest;
        }
    }

    pub fn finish(mut self) -> (Content, Vec<MerkleHash>) {
        if (self.leaves.len() as u64) < merkle::chunk_count(self.size) {
            self.leaves.push(MerkleHash(self.leaf.finish()));
        }
        let (hash, merkle_root) = (BlobHash(self.whole.finish()), merkle::root(&self.leaves));
        (Content { hash, size: self.size, merkle_root }, self.leaves)
    }
}

/// The SHA-256 of a blob's chunks so far.
#[derive(Clone)]
pub struct Running(Lane);

impl Default for Running {
    fn default() -> Self {
        Self(Lane::new(&[]))
    }
}

impl Running {
    pub fn add(&mut self, chunk: &[u8]) {
        self.0.update(chunk);
    }

    /// Also gives the chunk's leaf, which costs little more.
    pub fn add_with_leaf(&mut self, chunk: &[u8]) -> MerkleHash {
        let mut leaf = Lane::new(&LEAF_TAG);
        Lane::update_both(&mut self.0, chunk, &mut leaf, chunk);
        MerkleHash(leaf.finish())
    }

    pub fn finish(self) -> BlobHash {
        BlobHash(self.0.finish())
    }
}

/// The leaves of consecutive chunks, hashed two at a time. `data` starts at a
/// chunk's start; if it is empty, it is the empty blob's one chunk.
pub fn leaves_of(data: &[u8]) -> Vec<MerkleHash> {
    if data.len() <= CHUNK_BYTES {
        return vec![merkle::leaf(data)];
    }
    leaves_of_each(data.chunks(CHUNK_BYTES))
}

/// The leaf of each chunk, hashed two at a time.
pub fn leaves_of_each<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<MerkleHash> {
    let (mut chunks, mut leaves) = (chunks.into_iter().fuse(), Vec::new());
    while let Some(left) = chunks.next() {
        let (right, mut first, mut second) = (chunks.next(), Lane::new(&LEAF_TAG), Lane::new(&LEAF_TAG));
        Lane::update_both(&mut first, left, &mut second, right.unwrap_or_default());
        leaves.push(MerkleHash(first.finish()));
        leaves.extend(right.map(|_| MerkleHash(second.finish())));
    }
    leaves
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sha2::{Digest, Sha256};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(48))]

        #[test]
        fn one_pass_equals_hashing_each_thing_alone(
            chunks in 0..5usize,
            off_by in -70..70isize,
            step in 1000..3 * CHUNK_BYTES,
        ) {
            let size = (chunks * CHUNK_BYTES).saturating_add_signed(off_by);
            let bytes: Vec<u8> = (0..size).map(|index| (index % 253) as u8).collect();
            let mut digester = Digester::default();
            bytes.chunks(step).for_each(|piece| digester.update(piece));
            let (content, leaves) = digester.finish();

            let mut expected: Vec<_> = bytes.chunks(CHUNK_BYTES).map(merkle::leaf).collect();
            expected.resize(expected.len().max(1), merkle::leaf(&[]));
            prop_assert_eq!(content.hash.0, <[u8; 32]>::from(Sha256::digest(&bytes)));
            prop_assert_eq!(&leaves, &expected);
            prop_assert_eq!(&leaves_of(&bytes), &expected);

            let mut running = Running::default();
            for (number, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
                match (number + step) % 3 {
                    0 => running.add(chunk),
                    _ => prop_assert_eq!(running.add_with_leaf(chunk), expected[number]),
                }
            }
            prop_assert_eq!(running.finish(), content.hash);
        }
    }
}
