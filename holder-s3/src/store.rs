//! The part of a bucket that Surety writes, and what its readers and writers share.

use std::{collections::HashMap, io, sync::Arc};

use futures::future::Shared;
use parking_lot::Mutex;
use surety_node::{
    env::{
        Buffers, Random, Tasks,
        disk::{Signs, short_id},
    },
    storage::{Landed, blob_at},
};
use surety_proto::{
    ids::{BlobHash, ObjectId},
    path::RelPath,
    time::FileTime,
};
use tokio::{
    sync::{Semaphore, oneshot},
    time::Instant,
};

use crate::{
    checksums::Checksums,
    fault::Fault,
    janitor::Janitor,
    layout::Layout,
    location::Location,
    objects::{Objects, Payload, Version},
    seal::Framing,
    tenure::Tenure,
};

/// What uploads may hold in memory, unless a blob is so large that two of its parts take more.
pub const UPLOAD_BYTES: usize = 64 << 20;

pub type Landing = Shared<oneshot::Receiver<surety_node::error::Result<Landed>>>;

pub struct Store {
    pub objects: Arc<Objects>,
    pub layout: Layout,
    pub tenure: Arc<Tenure>,

    /// None in a restore, which writes nothing.
    pub janitor: Option<Arc<Janitor>>,
    pub checksums: Checksums,
    pub tasks: Tasks,
    pub random: Random,
    pub memory: Arc<Semaphore>,
    pub buffers: Buffers,
    /// Finished uploads that are yet to be committed, by key.
    pub landings: Mutex<HashMap<String, Landing>>,
    /// When deletions were sent that have had no answer, by key.
    pub unanswered: Mutex<HashMap<String, Instant>>,
    pub started_at: Instant,
}

/// One org's blobs.
#[derive(Clone)]
pub struct Shelf {
    pub store: Arc<Store>,
    pub org: String,
}

pub fn fingerprint(text: &str) -> u64 {
    let hash = blake3::hash(text.as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// Another ETag is an edit. Another location is not, but has the object read again.
pub fn signs_of(version: &Version, framing: Framing, at: &Location) -> Signs {
    Signs {
        size: framing.content_size(version.size),
        mtime: FileTime { seconds: (fingerprint(&version.etag) >> 2 | 1) as i64, nanos: 0 },
        inode: fingerprint(&at.to_string()),
        ..Default::default()
    }
}

/// Runs requests for a blocking call.
pub fn wait<T, E: ToString>(tasks: &Tasks, work: impl Future<Output = Result<T, E>>) -> io::Result<T> {
    let outcome = tasks.wait_for(work).ok_or_else(|| io::Error::other("the manager is stopping"))?;
    outcome.map_err(|fault| io::Error::other(fault.to_string()))
}

impl Store {
    /// The same for every manager of the bucket, so that its copy never counts twice.
    pub fn object(&self, key: &str) -> ObjectId {
        let inside = key.strip_prefix(&self.layout.base).unwrap_or(key);
        ObjectId(short_id(&[self.tenure.marker.id(), fingerprint(inside)]))
    }

    pub fn signs(&self, version: &Version) -> Signs {
        signs_of(version, self.layout.framing(), &self.objects.at)
    }

    /// Writes leaves or names.
    pub async fn put_whole(
        &self,
        key: &str,
        bytes: impl AsRef<[u8]> + Into<bytes::Bytes> + Send + 'static,
    ) -> Result<(), Fault> {
        let (cipher, random) = (self.layout.cipher(key), self.random.clone());
        let seal = move || match cipher {
            Some(cipher) => Payload::of(cipher.seal(bytes.as_ref(), &random)),
            None => Payload::of(bytes),
        };
        self.objects.put(key, self.tasks.blocking(seal).await).await.map(drop)
    }

    /// None if it is missing, or does not open.
    pub async fn get_whole(&self, key: &str, most: u64) -> Result<Option<(Version, Vec<u8>)>, Fault> {
        let found = self.objects.get_whole(key, self.layout.framing().stored_size(most)).await?;
        Ok(match (found, self.layout.cipher(key)) {
            (Some((version, sealed)), Some(cipher)) => {
                self.tasks.blocking(move || Some((version, cipher.open(sealed)?))).await
            }
            (found, _) => found,
        })
    }
}

impl Shelf {
    pub fn key(&self, kind: &str, hash: BlobHash) -> String {
        self.store.layout.key(kind, &self.org, hash)
    }

    pub fn key_at(&self, kind: &str, path: &RelPath) -> io::Result<String> {
        Ok(self.key(kind, blob_at(path.as_bytes()).ok_or_else(|| io::Error::other("it is no blob's path"))?))
    }
}
