//! Reads one file and says what it found. A file that moved while it was read gives
//! no finding, and neither does one bad read: damage takes two (P4).

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use surety_proto::{
    Invalid,
    digest::{Digester, leaves_of},
    ids::{Content, MerkleHash},
    merkle::{self, CHUNK_BYTES},
    note::{self, Note},
    path::RelPath,
};
use tokio_util::sync::CancellationToken;

use super::Budget;
use crate::{
    activity::Meter,
    env::{
        Buffers,
        disk::{ALIGNMENT, Kind, OpenFile, ReadBuffer, ReadFrom, Signs, aligned_start, rounded},
    },
    storage::{Absent, Place, Source, Wanted, blob_at},
};

/// Small enough to stay in the processor's cache between the read and the hash.
const CACHED_BLOCK: usize = 256 << 10;
/// With no read-ahead, each read must be long to keep a disk busy. Whole pairs of chunks.
const DIRECT_BLOCK: usize = 4 * CHUNK_BYTES;
/// A long read looks this often whether it is still worth finishing.
const RECHECK_BYTES: u64 = 64 << 20;

/// A file, as it was last seen.
pub struct Subject<'a> {
    pub path: &'a RelPath,
    pub signs: Signs,
    /// Whether a moved ctime or inode, too, means that it is no longer that file.
    pub is_exact: bool,
}

/// Why a file was not judged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Unread {
    Missing,
    Changed,
    Unavailable(String),
    /// It opened, and then failed to give its bytes.
    Failed(String),
}

impl Unread {
    pub fn reason(&self) -> String {
        match self {
            Self::Missing => "it is missing".to_owned(),
            Self::Changed => "it is being changed".to_owned(),
            Self::Unavailable(why) => why.clone(),
            Self::Failed(why) => format!("it cannot be read: {why}"),
        }
    }
}

pub struct Digest {
    pub content: Content,
    pub leaves: Vec<MerkleHash>,
    /// The file's properties, if it is a note that has some.
    pub note: Result<Option<Box<Note>>, Invalid>,
}

pub enum Finding {
    /// The bytes are these. `flaky` says how a first read went wrong.
    Sound {
        digest: Digest,
        flaky: Option<String>,
    },
    /// The bytes are the expected ones.
    Confirmed,
    /// They are not the expected ones; they are `found`, if they could be read.
    Damaged {
        found: Option<Digest>,
        reason: String,
    },
    Unread(Unread),
}

pub struct Reader {
    source: Box<dyn Source>,
    place: Arc<Place>,
    budget: Option<Arc<Budget>>,
    buffer: ReadBuffer,
    stop: CancellationToken,
    meter: Arc<Meter>,
    pub bytes_read: u64,
}

impl Reader {
    pub fn new(
        source: Box<dyn Source>,
        place: Arc<Place>,
        budget: Option<Arc<Budget>>,
        stop: CancellationToken,
        meter: Arc<Meter>,
    ) -> Self {
        Self { source, place, budget, buffer: ReadBuffer::default(), stop, meter, bytes_read: 0 }
    }

    /// A blob's leaves, if its storage keeps the right ones beside it.
    pub fn stored_leaves(&mut self, content: &Content) -> Option<Vec<MerkleHash>> {
        self.source.leaves(content).filter(|leaves| merkle::are_leaves_of(content, leaves))
    }

    fn open(&mut self, path: &RelPath, wanted: &Wanted) -> Result<Box<dyn OpenFile>, Unread> {
        let bytes = wanted.range.end - wanted.range.start;
        self.budget.iter().try_for_each(|budget| budget.spend(bytes)).map_err(Unread::Unavailable)?;
        self.source.open(path, wanted).map_err(|absent| {
            self.budget.iter().for_each(|budget| budget.refund(bytes));
            match absent {
                Absent::Missing => Unread::Missing,
                Absent::Unavailable(why) => Unread::Unavailable(why),
            }
        })
    }

    /// Hands over a range of the file in blocks: at least one, even if it is empty.
    fn stream(
        &mut self,
        file: &Subject<'_>,
        from: ReadFrom,
        range: Range<u64>,
        take: impl FnMut(&[u8]),
    ) -> Result<(), Unread> {
        let block = match from {
            // A sealed chunk that does not open then fails alone.
            _ if self.place.is_remote => CHUNK_BYTES,
            ReadFrom::Cache => CACHED_BLOCK,
            ReadFrom::Medium => DIRECT_BLOCK,
        };
        let mut buffer = std::mem::take(&mut self.buffer);
        let room = buffer.room((range.end - range.start).min(block as u64) as usize);
        let read = self.stream_through(room, file, from, range, take);
        self.buffer = buffer;
        read
    }

    /// Each block is as long as `room`, and is read into it.
    fn stream_through(
        &mut self,
        room: &mut [u8],
        file: &Subject<'_>,
        from: ReadFrom,
        range: Range<u64>,
        mut take: impl FnMut(&[u8]),
    ) -> Result<(), Unread> {
        let open = self.open(file.path, &Wanted { from, size: file.signs.size, range: range.clone() })?;
        let stat = || open.stat().map_err(|error| Unread::Unavailable(error.to_string()));
        let before = stat()?;
        let is_same =
            if file.is_exact { before.signs == file.signs } else { before.signs.look_unedited(&file.signs) };
        // Nobody edits a stored blob, so one chunk of a replaced one is worth reading: other bytes are damage.
        let is_read_anyway =
            self.place.is_store && !file.is_exact && range.end - range.start <= CHUNK_BYTES as u64;
        if before.kind != Kind::File || !(is_same || is_read_anyway) {
            return Err(Unread::Changed);
        }
        let held_still =
            || if stat()?.signs == before.signs && is_same { Ok(()) } else { Err(Unread::Changed) };
        let mut offset = range.start;
        loop {
            if self.stop.is_cancelled() {
                return Err(Unread::Unavailable("the read was called off".to_owned()));
            }
            let wanted = (range.end - offset).min(room.len() as u64) as usize;
            match open.read_at(&mut room[..rounded(wanted)], offset) {
                Ok(count) if count >= wanted => take(&room[..wanted]),
                Ok(_) => return held_still().and(Err(Unread::Failed("it ends before its size".to_owned()))),
                Err(error) => return held_still().and(Err(Unread::Failed(error.to_string()))),
            }
            offset += wanted as u64;
            self.bytes_read += wanted as u64;
            self.meter.bytes_done.add(wanted as u64);
            if offset == range.end {
                return held_still();
            } else if offset.is_multiple_of(RECHECK_BYTES) {
                held_still()?;
            }
        }
    }

    fn digest(&mut self, file: &Subject<'_>, from: ReadFrom) -> Result<Digest, Unread> {
        let (mut digester, mut head) = (Digester::default(), Vec::new());
        let head_bytes = if note::is_note(file.path.split().1) { note::HEAD_BYTES } else { 0 };
        self.stream(file, from, 0..file.signs.size, |block| {
            digester.update(block);
            head.extend_from_slice(&block[..block.len().min(head_bytes - head.len())]);
        })?;
        let (content, leaves) = digester.finish();
        let note = if head.is_empty() { Ok(None) } else { Note::parse(&head) };
        Ok(Digest { content, leaves, note: note.map(|note| note.map(Box::new)) })
    }

    /// Reads a file in full. `expected` is what it must be, if it looks unedited.
    ///
    /// A long write sets the mtime as it begins, so it can still be under way in a file
    /// that looks still. `is_young` has such a file read until two reads agree.
    pub fn examine(
        &mut self,
        file: &Subject<'_>,
        from: ReadFrom,
        expected: Option<&Content>,
        is_young: bool,
    ) -> Finding {
        let named = self.place.is_store.then(|| blob_at(file.path.as_bytes())).flatten();
        match (self.digest(file, from), expected) {
            // A blob that is new to the inventory has only its name to be held against.
            (Ok(first), None) if named.is_some_and(|named| named != first.content.hash) => {
                match self.digest(file, ReadFrom::Medium) {
                    Ok(digest) => {
                        let flaky = (digest.content != first.content)
                            .then(|| "two reads differ; check the disk".to_owned());
                        Finding::Sound { digest, flaky }
                    }
                    Err(unread) => Finding::Unread(unread),
                }
            }
            (Ok(first), None) if is_young => match self.digest(file, from) {
                Ok(digest) if digest.content == first.content => Finding::Sound { digest, flaky: None },
                _ => Finding::Unread(Unread::Changed),
            },
            (Ok(digest), _) if expected.is_none_or(|expected| *expected == digest.content) => {
                Finding::Sound { digest, flaky: None }
            }
            (Ok(_), _) => self.second_opinion(file, expected, "other bytes"),
            (Err(Unread::Failed(why)), _) => self.second_opinion(file, expected, &why),
            (Err(unread), _) => Finding::Unread(unread),
        }
    }

    /// Checks some chunks against their leaves, which takes half the hashing of a full digest.
    pub fn scrub(
        &mut self,
        file: &Subject<'_>,
        content: &Content,
        leaves: &[MerkleHash],
        chunks: Range<u64>,
    ) -> Finding {
        let mut found = Vec::new();
        let range = merkle::byte_range(content.size, &chunks);
        let read = self.stream(file, ReadFrom::Medium, range, |block| found.extend(leaves_of(block)));
        let expected = leaves.get(chunks.start as usize..chunks.end as usize).unwrap_or_default();
        let right = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        let chunk = chunks.start + right as u64;
        let first = match read {
            Ok(()) if found == expected => return Finding::Confirmed,
            Ok(()) => format!("other bytes in chunk {chunk}"),
            Err(Unread::Failed(why)) => why,
            Err(unread) => return Finding::Unread(unread),
        };
        match expected.get(right).filter(|_| self.place.is_remote) {
            Some(&leaf) => self.second_opinion_of_chunk(file, chunk, leaf, &first),
            None => self.second_opinion(file, Some(content), &first),
        }
    }

    /// Spares a bucket a second read of it all. If the chunk is right now, the rest is still in doubt.
    fn second_opinion_of_chunk(
        &mut self,
        file: &Subject<'_>,
        chunk: u64,
        leaf: MerkleHash,
        first: &str,
    ) -> Finding {
        match self.read_chunk(file, ReadFrom::Medium, chunk, leaf) {
            Ok(None) | Err(Unread::Failed(_)) => {
                Finding::Damaged { found: None, reason: format!("two reads gave {first}") }
            }
            Ok(Some(_)) => {
                Finding::Unread(Unread::Unavailable(format!("one read gave {first}, and the next was right")))
            }
            Err(unread) => Finding::Unread(unread),
        }
    }

    fn second_opinion(&mut self, file: &Subject<'_>, expected: Option<&Content>, first: &str) -> Finding {
        self.source.doubt();
        match self.digest(file, ReadFrom::Medium) {
            Ok(digest) if expected.is_none_or(|expected| *expected == digest.content) => Finding::Sound {
                digest,
                flaky: Some(format!("one read gave {first}, and the next was right; check the disk")),
            },
            Ok(found) => Finding::Damaged {
                found: Some(found),
                reason: format!("it has {first} under the same size and mtime"),
            },
            // File systems with checksums report rot as an error.
            Err(unread @ Unread::Failed(_)) if expected.is_some() => {
                Finding::Damaged { found: None, reason: unread.reason() }
            }
            Err(unread) => Finding::Unread(unread),
        }
    }

    /// One chunk, if it is the one that `leaf` says. A bad read is repeated, from the disk itself.
    pub fn chunk(
        &mut self,
        file: &Subject<'_>,
        from: ReadFrom,
        chunk: u64,
        leaf: MerkleHash,
    ) -> Result<Option<Vec<u8>>, Unread> {
        match self.read_chunk(file, from, chunk, leaf) {
            Ok(None) | Err(Unread::Failed(_)) => self.read_chunk(file, ReadFrom::Medium, chunk, leaf),
            first => first,
        }
    }

    /// Chunks in a row, if all are the ones that `leaves` say. Two are hashed in the time of one.
    pub fn run_of_chunks(
        &mut self,
        file: &Subject<'_>,
        first: u64,
        leaves: &[MerkleHash],
        buffers: &Buffers,
    ) -> Option<Bytes> {
        let end = first
            .checked_add(leaves.len() as u64)
            .filter(|&end| end <= merkle::chunk_count(file.signs.size))?;
        let range = merkle::byte_range(file.signs.size, &(first..end));
        let length = (range.end - range.start) as usize;
        let mut memory = buffers.to_overwrite(rounded(length) + ALIGNMENT);
        let start = aligned_start(&memory);
        self.stream_through(&mut memory[start..][..rounded(length)], file, ReadFrom::Cache, range, |_| ())
            .ok()?;
        let data = Bytes::from(memory).slice(start..start + length);
        (leaves_of(&data) == leaves).then_some(data)
    }

    fn read_chunk(
        &mut self,
        file: &Subject<'_>,
        from: ReadFrom,
        chunk: u64,
        leaf: MerkleHash,
    ) -> Result<Option<Vec<u8>>, Unread> {
        let mut data = Vec::with_capacity(merkle::chunk_bytes(file.signs.size, chunk) as usize);
        let range = merkle::byte_range(file.signs.size, &(chunk..chunk + 1));
        let read = self.stream(file, from, range, |block| data.extend_from_slice(block));
        let is_right = merkle::leaf(&data) == leaf;
        match read {
            Err(Unread::Changed) if self.place.is_store && !is_right => Ok(None),
            read => read.map(|()| is_right.then_some(data)),
        }
    }
}
