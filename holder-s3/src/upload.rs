//! One blob on its way into the bucket: sealed in memory, sent in parts, and then read back.

use std::{io, sync::Arc};

use futures::{FutureExt, StreamExt, TryStreamExt, stream::FuturesOrdered};
use surety_node::{
    env::Buffer,
    error::{Error, Result},
    storage::{Landed, Upload},
};
use surety_proto::{
    ids::{Content, MerkleHash},
    merkle,
};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::{
    fault::{Fault, Kind},
    janitor::Parts,
    layout::{BLOBS, LEAVES},
    objects::{Payload, REQUESTS_AT_ONCE, SentPart},
    seal::{Cipher, Position},
    store::{Shelf, Store, UPLOAD_BYTES, wait},
};

const LEAST_PART_CHUNKS: u64 = 8;
const MOST_PARTS: u64 = 10_000;

/// All parts but the last are this long, as some servers require.
fn chunks_per_part(size: u64) -> u64 {
    merkle::chunk_count(size).div_ceil(MOST_PARTS).max(LEAST_PART_CHUNKS)
}

/// Bytes to be sent, and the right to hold them.
struct Part {
    bytes: Buffer,
    room: OwnedSemaphorePermit,
}

pub struct Sending {
    shelf: Shelf,
    key: String,
    content: Content,
    cipher: Option<Cipher>,
    chunks: u64,
    filling: Option<Part>,
    /// None if the blob is one request.
    parts: Option<Arc<Parts>>,
    sending: FuturesOrdered<oneshot::Receiver<Result<SentPart, Fault>>>,
    sent: Vec<SentPart>,
}

fn stopping<T>(_: T) -> Error {
    Error::Failed("the manager is stopping".to_owned())
}

fn spawn<T: Send + 'static>(
    store: &Store,
    work: impl Future<Output = T> + Send + 'static,
) -> oneshot::Receiver<T> {
    let (sender, outcome) = oneshot::channel();
    store.tasks.spawn(async move { _ = sender.send(work.await) });
    outcome
}

impl Sending {
    pub fn begin(shelf: Shelf, content: Content) -> io::Result<Self> {
        let (store, key) = (&shelf.store, shelf.key(BLOBS, content.hash));
        let janitor =
            store.janitor.as_ref().ok_or_else(|| io::Error::other("a restore only reads the bucket"))?;
        store.tenure.require().map_err(io::Error::other)?;
        let has_parts = merkle::chunk_count(content.size) > chunks_per_part(content.size);
        let begin = || wait(&store.tasks, store.checksums.begin(&store.objects, janitor, &key));
        let parts = has_parts.then(begin).transpose()?.map(Arc::new);
        let cipher = store.layout.cipher(&key);
        Ok(Self {
            shelf,
            key,
            content,
            cipher,
            chunks: 0,
            filling: None,
            parts,
            sending: FuturesOrdered::new(),
            sent: Vec::new(),
        })
    }

    /// Waits for memory. A small part takes as much as keeps the number of requests down.
    fn new_part(&self) -> io::Result<Part> {
        let (store, size) = (&self.shelf.store, self.content.size);
        let range = merkle::byte_range(size, &(self.chunks..self.chunks + chunks_per_part(size)));
        let share =
            ((range.end - range.start) as usize).clamp(UPLOAD_BYTES / REQUESTS_AT_ONCE, UPLOAD_BYTES / 2);
        let room = wait(&store.tasks, store.memory.clone().acquire_many_owned(share as u32))?;
        let stored = store.layout.framing().stored_range(size, &range);
        Ok(Part { bytes: store.buffers.empty((stored.end - stored.start) as usize), room })
    }

    fn send_part(&mut self, parts: Arc<Parts>, Part { bytes, room }: Part) -> Result<()> {
        while let Some(Some(sent)) = self.sending.next().now_or_never() {
            self.sent.push(sent.map_err(stopping)??);
        }
        let (store, number) = (self.shelf.store.clone(), (self.sent.len() + self.sending.len() + 1) as i32);
        let checksum = parts.checksum;
        let send = async move {
            let (payload, _room) = (store.tasks.blocking(move || Payload::new(bytes, checksum)).await, room);
            store.objects.put_part(&parts.key, &parts.id, number, payload).await
        };
        self.sending.push_back(spawn(&self.shelf.store, send));
        Ok(())
    }

    async fn land(
        mut self,
        payload: Option<(Payload, OwnedSemaphorePermit)>,
        leaves: Vec<MerkleHash>,
    ) -> Result<Landed> {
        let store = self.shelf.store.clone();
        if leaves.len() > 1 {
            store.put_whole(&self.shelf.key(LEAVES, self.content.hash), merkle::pack(&leaves)).await?;
        }
        let (mut etag, mut _room) = (None, None);
        if let Some((payload, room)) = payload {
            (etag, _room) = (store.objects.put(&self.key, payload).await?, Some(room));
        } else if let Some(parts) = self.parts.take() {
            while let Some(sent) = self.sending.try_next().await.map_err(stopping)? {
                self.sent.push(sent?);
            }
            let joined =
                store.objects.join_parts(&parts.key, &parts.id, std::mem::take(&mut self.sent)).await;
            if let Err(Fault { kind: Kind::Odd | Kind::Unsupported, .. }) = joined {
                store.checksums.note_refusal().await;
            }
            etag = joined?;
            parts.close().await?;
        }
        let chunk = store.random.below(leaves.len() as u64);
        self.read_back(etag, chunk, leaves[chunk as usize]).await
    }

    async fn read_back(self, etag: Option<String>, chunk: u64, leaf: MerkleHash) -> Result<Landed> {
        let Self { shelf: Shelf { store, .. }, key, cipher, content: Content { size, .. }, .. } = self;
        let (objects, framing) = (&store.objects, store.layout.framing());
        let mut reading = objects
            .get(&key, framing.stored_range(size, &merkle::byte_range(size, &(chunk..chunk + 1))))
            .await?;
        let version = reading.version.clone();
        if version.size == framing.stored_size(size) && etag.is_none_or(|etag| etag == version.etag) {
            let mut bytes = objects.drain(&mut reading).await?;
            let leaf_of = move || match cipher {
                Some(cipher) => cipher.open_chunk(Position::of(chunk, size), &mut bytes).map(merkle::leaf),
                None => Some(merkle::leaf(&bytes)),
            };
            if store.tasks.blocking(leaf_of).await == Some(leaf) {
                return Ok(Landed {
                    executable: false,
                    signs: store.signs(&version),
                    object: store.object(&key),
                    proved_chunk: Some(chunk),
                });
            }
        }
        Ok(objects
            .health()
            .note(Err(Fault::odd(&objects.at, "gives other bytes than were just uploaded")))?)
    }
}

impl Upload for Sending {
    fn resume(&mut self, _: usize, _: &mut dyn FnMut(&[u8]) -> bool) -> bool {
        false
    }

    fn write(&mut self, chunk: &[u8]) -> io::Result<()> {
        let (size, mut part) = (self.content.size, self.filling.take().map_or_else(|| self.new_part(), Ok)?);
        let position = Position::of(self.chunks, size);
        match &self.cipher {
            Some(cipher) => cipher.seal_chunk(position, chunk, &self.shelf.store.random, &mut part.bytes),
            None => part.bytes.extend_from_slice(chunk),
        }
        self.chunks += 1;
        match self
            .parts
            .clone()
            .filter(|_| position.is_last || self.chunks.is_multiple_of(chunks_per_part(size)))
        {
            Some(parts) => self.send_part(parts, part).map_err(io::Error::other)?,
            None => self.filling = Some(part),
        }
        Ok(())
    }

    /// The bytes are known to be the blob's by now, so its key may be written. It counts from the commit.
    fn finish(mut self: Box<Self>, leaves: &[MerkleHash]) -> io::Result<()> {
        if self.chunks != merkle::chunk_count(self.content.size) || self.chunks != leaves.len() as u64 {
            return Err(io::Error::other("it is not whole"));
        }
        let (store, key) = (self.shelf.store.clone(), self.key.clone());
        let payload = self.filling.take().map(|Part { bytes, room }| (Payload::of(bytes), room));
        let landing = {
            let landings = &mut store.landings.lock();
            let landing = spawn(&store, self.land(payload, leaves.to_vec())).shared();
            landings.insert(key, landing.clone());
            landing
        };
        // Small blobs are sent side by side. A large one is waited for here, where it holds up no commit.
        if leaves.len() > 1 {
            wait(&store.tasks, landing)?.map_err(io::Error::other)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use surety_proto::{limits::FILE_BYTES, merkle::CHUNK_BYTES};

    use super::*;

    #[test]
    fn no_blob_needs_more_parts_or_larger_ones_than_s3_allows() {
        let most_by_default = MOST_PARTS * LEAST_PART_CHUNKS * CHUNK_BYTES as u64;
        for size in [0, most_by_default, most_by_default + 1, 100 << 30, FILE_BYTES - 1, FILE_BYTES] {
            assert!(merkle::chunk_count(size).div_ceil(chunks_per_part(size)) <= 10_000, "{size}");
            assert!((5 << 20..5 << 30).contains(&(chunks_per_part(size) * CHUNK_BYTES as u64)), "{size}");
        }
    }
}
