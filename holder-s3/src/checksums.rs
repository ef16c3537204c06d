//! Which checksum the parts of large blobs go with. With MD5, it is two fifths of an upload's CPU.

use std::sync::Arc;

use surety_node::error::Result;
use tokio::sync::Mutex;

use crate::{
    janitor::{Janitor, Parts},
    objects::{Checksum, Objects},
};

/// Servers may refuse a CRC, or take it and not look at it, so the first upload tries that out.
#[derive(Default)]
pub struct Checksums(Mutex<Option<Checksum>>);

impl Checksums {
    pub async fn begin(&self, objects: &Objects, janitor: &Arc<Janitor>, key: &str) -> Result<Parts> {
        let mut known = self.0.lock().await;
        if let Some(checksum) = *known {
            drop(known);
            return janitor.begin(key, checksum).await;
        }
        if let Ok(parts) = janitor.begin(key, Checksum::Crc32c).await
            && let Ok(true) = objects.checks_crcs(key, &parts.id).await
        {
            *known = Some(Checksum::Crc32c);
            return Ok(parts);
        }
        // If this fails too, the trial has shown nothing about CRCs.
        janitor.begin(key, Checksum::Md5).await.inspect(|_| *known = Some(Checksum::Md5))
    }

    /// A server that passed the trial may still be unable to join such parts.
    pub async fn note_refusal(&self) {
        *self.0.lock().await = Some(Checksum::Md5);
    }
}
