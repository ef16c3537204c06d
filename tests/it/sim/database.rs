//! A database file in memory, which outlives its node, can be made to fail, and loses unsynced writes.

use std::{io, sync::Arc};

use parking_lot::Mutex;
use redb::{BackendError, Database, DatabaseError, StorageBackend, StorageError};
use surety_node::env::Random;

use super::power::Power;

#[derive(Debug, Clone, Default)]
pub struct SimFile(pub Arc<Mutex<Contents>>, pub Arc<Power>);

#[derive(Debug, Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    pub is_disk_full: bool,
    /// What each write since the last sync covered, by its offset.
    overwritten: Vec<(usize, Vec<u8>)>,
}

impl SimFile {
    fn change(&self, change: impl FnOnce(&mut Contents)) -> Result<(), BackendError> {
        let mut contents = self.0.lock();
        if contents.is_disk_full {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        self.1.draw()?;
        change(&mut contents);
        Ok(())
    }

    pub fn open(&self) -> Result<Database, DatabaseError> {
        redb::Builder::new().create_with_backend(self.clone())
    }

    /// A power cut can leave a file half made.
    pub fn open_or_begin_anew(&self) -> Result<Database, DatabaseError> {
        match self.open() {
            Err(DatabaseError::Storage(StorageError::Io(cause)))
                if cause.kind() == io::ErrorKind::InvalidData =>
            {
                self.replace(Vec::new());
                self.open()
            }
            opened => opened,
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.lock().bytes.clone()
    }

    pub fn replace(&self, bytes: Vec<u8>) {
        let contents = &mut *self.0.lock();
        contents.bytes = bytes;
        contents.overwritten.clear();
    }

    /// Each unsynced write is kept, lost or torn. Gives how many were not kept.
    pub fn cut_power(&self, random: &Random) -> u64 {
        let Contents { bytes, overwritten, .. } = &mut *self.0.lock();
        let mut lost = 0;
        for (offset, old) in overwritten.drain(..).rev() {
            let kept = [0, old.len() / 2, old.len()][random.below(3) as usize];
            if let Some(rest) = bytes.get_mut(offset + kept..offset + old.len()) {
                rest.copy_from_slice(&old[kept..]);
                lost += u64::from(kept < old.len());
            }
        }
        lost
    }
}

impl StorageBackend for SimFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().bytes.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let contents = self.0.lock();
        let bytes = contents.bytes.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(bytes.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.change(|Contents { bytes, .. }| {
            bytes.truncate(length as usize);
            // Unoptimised, `resize` is far slower.
            bytes.extend_from_slice(&vec![0; length as usize - bytes.len()]);
        })
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.change(|contents| contents.overwritten.clear())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.change(|contents| {
            let covered = &mut contents.bytes[offset as usize..][..data.len()];
            contents.overwritten.push((offset as usize, covered.to_vec()));
            covered.copy_from_slice(data);
        })
    }
}
