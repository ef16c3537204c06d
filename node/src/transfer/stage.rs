//! Fetches a lot of blobs into a sink's drafts, from where an earlier try had come.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::StreamExt;
use surety_proto::{
    digest::Running,
    ids::{Content, MerkleHash},
    merkle::{self, CHUNK_BYTES},
};

use super::{Fetcher, Job};
use crate::{
    error::{Error, Result},
    evidence::{Piece, groups},
    storage::{Parcel, Sink, Upload},
};

/// With its last blob, a lot stays within the limits of one call.
const LOT_FILES: usize = 256;
const LOT_BYTES: u64 = 4 << 20;
/// An earlier try is read back in steps of this many chunks, so that a stop need not wait for it.
const RESUMED_AT_ONCE: usize = 64;

/// Cuts blobs into lots: many of one chunk, or one of many.
pub fn lots<T>(blobs: Vec<T>, size: fn(&T) -> u64) -> impl Iterator<Item = Vec<T>> {
    let (small, large): (_, Vec<_>) = blobs.into_iter().partition(|blob| size(blob) <= CHUNK_BYTES as u64);
    groups(small, size, LOT_FILES, LOT_BYTES).chain(large.into_iter().map(|blob| vec![blob]))
}

pub(super) fn unwritten(cause: io::Error) -> Error {
    let hint = if cause.kind() == io::ErrorKind::ReadOnlyFilesystem {
        "; under systemd, allow the folder with ReadWritePaths"
    } else {
        ""
    };
    Error::Failed(format!("cannot write it: {cause}{hint}"))
}

/// Leaves prove the chunks, but only this proves the SHA-256 that names them.
struct Writing {
    upload: Box<dyn Upload>,
    whole: Running,
    chunks: usize,
}

impl Writing {
    fn begin(sink: &dyn Sink, parcel: &Parcel) -> Result<Self> {
        Ok(Self { upload: sink.begin(parcel).map_err(unwritten)?, whole: Running::default(), chunks: 0 })
    }

    /// Gives whether there may be more to keep.
    fn resume(&mut self, content: &Content, leaves: &[MerkleHash]) -> bool {
        leaves.len() > self.chunks
            && leaves[self.chunks..].iter().take(RESUMED_AT_ONCE).all(|leaf| {
                let length = merkle::chunk_bytes(content.size, self.chunks as u64) as usize;
                let is_kept = self.upload.resume(length, &mut |chunk| {
                    let mut whole = self.whole.clone();
                    (whole.add_with_leaf(chunk) == *leaf).then(|| self.whole = whole).is_some()
                });
                self.chunks += usize::from(is_kept);
                is_kept
            })
    }

    /// `whole` has the chunks in it already.
    fn write(mut self, chunks: &[Bytes], whole: Running) -> Result<Self> {
        chunks.iter().try_for_each(|chunk| self.upload.write(chunk)).map_err(unwritten)?;
        Ok(Self { whole, ..self })
    }

    fn finish(self, content: &Content, leaves: &[MerkleHash]) -> Result<()> {
        if self.whole.finish() != content.hash {
            return Err(Error::Lost("its chunks do not have the SHA-256 that its author signed".to_owned()));
        }
        self.upload.finish(leaves).map_err(unwritten)
    }
}

impl Fetcher {
    /// Gives the leaves of each blob that is ready to be committed. `lot` is one of [`lots`].
    pub(super) async fn stage(
        self: &Arc<Self>,
        job: &Arc<Job>,
        sink: Arc<dyn Sink>,
        lot: Vec<(Parcel, Content)>,
    ) -> Vec<Result<Vec<MerkleHash>>> {
        if let [(parcel, content)] = &lot[..]
            && merkle::chunk_count(content.size) > 1
        {
            return vec![self.stage_large(job, sink, parcel.clone(), *content).await];
        }
        let pieces = lot.iter().map(|(_, content)| {
            (Piece { hash: content.hash, chunk: 0, leaf: content.merkle_root }, content.size)
        });
        let turn = lot.first().map_or(0, |(_, content)| content.hash.lead() as usize);
        let round = self.round(job, &Arc::default(), pieces.collect(), turn).await;
        let (chunks, job) = (self.vet(job, round, None).await, job.clone());
        let write = move |((parcel, content), chunk): ((Parcel, Content), Result<Bytes>)| {
            let (chunk, mut whole) = (chunk?, Running::default());
            whole.add(&chunk);
            Writing::begin(&*sink, &parcel)?
                .write(&[chunk], whole)?
                .finish(&content, &[content.merkle_root])?;
            job.meter.bytes_done.add(content.size);
            Ok(vec![content.merkle_root])
        };
        self.tasks.blocking(move || lot.into_iter().zip(chunks).map(write).collect()).await
    }

    async fn stage_large(
        self: &Arc<Self>,
        job: &Arc<Job>,
        sink: Arc<dyn Sink>,
        parcel: Parcel,
        content: Content,
    ) -> Result<Vec<MerkleHash>> {
        let leaves: Arc<[_]> = self.leaves(job, content).await?.into();
        let (mut writing, mut has_more) =
            (self.tasks.blocking(move || Writing::begin(&*sink, &parcel)).await?, true);
        while has_more {
            let leaves = leaves.clone();
            (has_more, writing) =
                self.tasks.blocking(move || (writing.resume(&content, &leaves), writing)).await;
        }
        let count = |bytes| {
            job.written_bytes.add(bytes);
            job.meter.bytes_done.add(bytes)
        };
        count(merkle::byte_range(content.size, &(0..writing.chunks as u64)).end);

        let basis = self.basis(job.org, content).await;
        let kept = (writing.chunks as u64, writing.whole.clone());
        let mut rounds = self.rest_of(basis, job.clone(), (content, leaves.clone()), kept);
        while let Some((chunks, whole)) = rounds.next().await.transpose()? {
            let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
            writing = self.tasks.blocking(move || writing.write(&chunks, whole)).await?;
            count(bytes);
        }
        self.tasks.blocking(move || writing.finish(&content, &leaves).map(|()| leaves.to_vec())).await
    }
}
