//! Every limit on input, with its reason.

use std::time::Duration;

/// Linux's own limit on a path.
pub const PATH_BYTES: usize = 4096;
/// Bounds the folders that a walk keeps open.
pub const PATH_LEVELS: usize = 255;
/// Linux's own limit on one part of a path.
pub const FILE_NAME_BYTES: usize = 255;
/// Names of orgs, roots, holders and sites must fit in tables and metric labels.
pub const NAME_BYTES: usize = 64;
/// A batch is checked and applied in one piece, so it must fit in memory.
pub const BATCH_RECORDS: usize = 100_000;
/// See [`BATCH_RECORDS`].
pub const BATCH_BYTES: usize = 16 << 20;
/// Batches are written well under the limit, so that one fits in a gRPC client's
/// default 4 MiB and is applied without a noticeable pause.
pub const BATCH_TARGET_BYTES: usize = 960 << 10;
/// Keeps a file's Merkle leaves, which are held in memory while it is read, at 32 MiB.
pub const FILE_BYTES: u64 = 1 << 40;
/// Each address of a holder is dialled, so a profile cannot be a list of targets.
pub const ADDRESSES: usize = 16;
/// A DNS name, a colon and a port.
pub const ADDRESS_BYTES: usize = 253 + 1 + 5;
/// An address, and the longest name that S3 allows a bucket.
pub const BUCKET_LABEL_BYTES: usize = "s3:/".len() + ADDRESS_BYTES + 63;
/// All are stored in one value, and listed in one answer.
pub const TOKENS: usize = 1000;
/// A search keeps one set of files for each word.
pub const QUERY_BYTES: usize = 1024;

/// A note's properties travel in one record, and stay in every member's memory.
pub const FRONTMATTER_BYTES: usize = 64 << 10;

/// Holders and roots are numbered in two bytes, of which a node keeps millions.
pub const MEMBERS: usize = 1000;

/// See [`MEMBERS`].
pub const ROOTS: usize = 10_000;

/// More copies or sites than a rack has holders can only be a typing mistake.
pub const POLICY_COPIES: u32 = 50;
/// Evidence needs time to be made and to travel.
pub const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
/// Evidence older than this says nothing about a disk.
pub const LONGEST_WINDOW: Duration = Duration::from_hours(3650 * 24);

/// One call between peers moves at most this many chunks, which bounds the memory of both.
pub const PIECES: usize = 512;
/// See [`PIECES`].
pub const PIECES_BYTES: u64 = 8 << 20;

/// All of a set's shards are described in one answer.
pub const SHARDS: usize = 10_000;
/// Every member reads each manifest, and keeps it in memory.
pub const SHARD_MANIFEST_BYTES: u64 = 8 << 20;
/// A model's header is read in memory. A large vocabulary takes a tenth of this.
pub const GGUF_HEADER_BYTES: u64 = 128 << 20;
/// Parsed, it takes several times its size.
pub const SAFETENSORS_HEADER_BYTES: u64 = 16 << 20;
/// The largest models have a tenth of this.
pub const TENSORS: u64 = 1_000_000;

const _: () = assert!(BATCH_TARGET_BYTES + 4 * FRONTMATTER_BYTES < BATCH_BYTES);
