//! Merkle trees over a blob's chunks, and proofs that one chunk belongs to it.
//!
//! A leaf is `sha256(0x00 ‖ chunk)` and an inner node `sha256(0x01 ‖ left ‖ right)`.
//! An odd node is carried up unchanged. The empty blob has one empty chunk.

use std::ops::Range;

use sha2::{Digest, Sha256};

use crate::ids::{Content, MerkleHash};

pub const CHUNK_BYTES: usize = 1 << 20;
pub(crate) const LEAF_TAG: [u8; 1] = [0];
const INNER_TAG: [u8; 1] = [1];

pub fn chunk_count(size: u64) -> u64 {
    size.div_ceil(CHUNK_BYTES as u64).max(1)
}

/// The bytes that a run of chunks covers in a blob of `size` bytes.
pub fn byte_range(size: u64, chunks: &Range<u64>) -> Range<u64> {
    let offset = |chunk: u64| chunk.saturating_mul(CHUNK_BYTES as u64).min(size);
    offset(chunks.start)..offset(chunks.end)
}

pub fn chunk_bytes(size: u64, chunk: u64) -> u64 {
    let range = byte_range(size, &(chunk..chunk.saturating_add(1)));
    range.end - range.start
}

pub fn leaf(chunk: &[u8]) -> MerkleHash {
    MerkleHash(Sha256::new_with_prefix(LEAF_TAG).chain_update(chunk).finalize().into())
}

fn inner(left: MerkleHash, right: MerkleHash) -> MerkleHash {
    let hasher = Sha256::new_with_prefix(INNER_TAG).chain_update(left.0).chain_update(right.0);
    MerkleHash(hasher.finalize().into())
}

/// Carrying odd nodes up makes the left subtree the largest full one that fits.
fn left_size(leaves: usize) -> usize {
    leaves.next_power_of_two() / 2
}

pub fn root(leaves: &[MerkleHash]) -> MerkleHash {
    match leaves {
        [] => leaf(&[]),
        [only] => *only,
        _ => {
            let (left, right) = leaves.split_at(left_size(leaves.len()));
            inner(root(left), root(right))
        }
    }
}

/// Whether these are all the leaves of `content`.
pub fn are_leaves_of(content: &Content, leaves: &[MerkleHash]) -> bool {
    leaves.len() as u64 == chunk_count(content.size) && root(leaves) == content.merkle_root
}

/// The siblings of leaf `index`, from the leaf up.
pub fn path(leaves: &[MerkleHash], index: usize) -> Vec<MerkleHash> {
    if leaves.len() < 2 {
        return Vec::new();
    }
    let (left, right) = leaves.split_at(left_size(leaves.len()));
    let (mut siblings, other) = match index.checked_sub(left.len()) {
        None => (path(left, index), right),
        Some(index) => (path(right, index), left),
    };
    siblings.push(root(other));
    siblings
}

/// Whether `data` is chunk number `chunk` of `content`. The chunk's length and the
/// shape of the path must both be what the size implies.
pub fn verify(content: &Content, chunk: u64, data: &[u8], path: &[MerkleHash]) -> bool {
    if chunk >= chunk_count(content.size) {
        return false;
    }
    data.len() as u64 == chunk_bytes(content.size, chunk) && verify_leaf(content, chunk, leaf(data), path)
}

/// [`verify`], with the path as a peer sends it.
pub fn verify_packed(content: &Content, chunk: u64, data: &[u8], path: &[u8]) -> bool {
    unpack(path).is_some_and(|path| verify(content, chunk, data, &path))
}

fn verify_leaf(content: &Content, chunk: u64, leaf: MerkleHash, path: &[MerkleHash]) -> bool {
    let (mut node, mut index, mut width) = (leaf, chunk, chunk_count(content.size));
    let mut siblings = path.iter();
    while width > 1 {
        if index ^ 1 < width {
            let Some(&sibling) = siblings.next() else { return false };
            node = if index % 2 == 0 { inner(node, sibling) } else { inner(sibling, node) };
        }
        (index, width) = (index / 2, width.div_ceil(2));
    }
    siblings.next().is_none() && node == content.merkle_root
}

/// Hashes joined end to end, as they are stored and sent.
pub fn pack(hashes: &[MerkleHash]) -> Vec<u8> {
    hashes.iter().flat_map(|hash| hash.0).collect()
}

pub fn unpack(bytes: &[u8]) -> Option<Vec<MerkleHash>> {
    let (hashes, rest) = bytes.as_chunks();
    rest.is_empty().then(|| hashes.iter().copied().map(MerkleHash).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{digest::Digester, ids::BlobHash};

    #[test]
    fn hashes_and_proofs_match_the_independent_vectors() {
        let vectors: serde_json::Value =
            serde_json::from_str(include_str!("../vectors/merkle.json")).unwrap();
        let cases = vectors["cases"].as_array().unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let size = case["size"].as_u64().unwrap();
            let bytes: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
            let mut digester = Digester::default();
            digester.update(&bytes);
            let (content, leaves) = digester.finish();
            assert_eq!(content.hash.to_string(), case["sha256"]);
            assert_eq!(content.merkle_root.to_string(), case["merkle_root"]);
            for proof in case["proofs"].as_array().unwrap() {
                let chunk = proof["chunk"].as_u64().unwrap();
                let siblings = path(&leaves, chunk as usize);
                let hex: Vec<_> = siblings.iter().map(ToString::to_string).collect();
                assert_eq!(serde_json::json!(hex), proof["path"]);
                let range = byte_range(size, &(chunk..chunk + 1));
                let data = &bytes[range.start as usize..range.end as usize];
                assert!(verify(&content, chunk, data, &siblings));
            }
        }
    }

    #[test]
    fn a_chunk_of_the_wrong_length_proves_nothing_even_under_its_own_root() {
        let content = Content { hash: BlobHash([0; 32]), size: 4, merkle_root: leaf(b"abc") };
        assert!(!verify(&content, 0, b"abc", &[]));
        assert!(verify(&Content { size: 3, ..content }, 0, b"abc", &[]));
        assert!(!verify(&Content { size: 3, ..content }, u64::MAX, b"abc", &[]));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn only_the_right_path_at_the_right_place_verifies(
            count in 1..200usize,
            pick: prop::sample::Index,
            other: prop::sample::Index,
        ) {
            let leaves: Vec<_> = (0..count).map(|index| leaf(&index.to_le_bytes())).collect();
            let size = (count * CHUNK_BYTES) as u64;
            let content = Content { hash: BlobHash([0; 32]), size, merkle_root: root(&leaves) };
            let (index, elsewhere) = (pick.index(count), other.index(count));
            let holds = |at: usize, path: &[_]| verify_leaf(&content, at as u64, leaves[index], path);
            let mut siblings = path(&leaves, index);

            prop_assert!(holds(index, &siblings));
            prop_assert_eq!(holds(elsewhere, &siblings), elsewhere == index);
            prop_assert!(!holds(index, &[&siblings[..], &[leaves[0]]].concat()));
            if count > 1 {
                prop_assert!(!holds(index, &siblings[1..]));
                other.get_mut(&mut siblings).0[0] ^= 1;
                prop_assert!(!holds(index, &siblings));
            }
        }
    }
}
