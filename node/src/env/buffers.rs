//! Memory for bytes on their way. It is used again, since the system would clear each new buffer page by page.

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::Tasks;

/// The allocator has smaller ones at hand.
const LEAST_KEPT_BYTES: usize = 256 << 10;
const KEPT_FOR: Duration = Duration::from_secs(5);

type Spares = Mutex<Vec<Vec<u8>>>;

/// Never more than were in use at one time.
#[derive(Clone)]
pub struct Buffers(Arc<Spares>);

/// It goes back when it is dropped.
pub struct Buffer {
    bytes: Vec<u8>,
    home: Weak<Spares>,
}

impl Buffers {
    pub fn start(tasks: &Tasks) -> Self {
        let (buffers, on_threads) = (Self(Arc::default()), tasks.clone());
        let spares = buffers.0.clone();
        tasks.spawn(async move {
            loop {
                tokio::time::sleep(KEPT_FOR).await;
                let unused = std::mem::take(&mut *spares.lock());
                if !unused.is_empty() {
                    on_threads.blocking(|| drop(unused)).await;
                }
            }
        });
        buffers
    }

    /// One of this length, which may still hold what it was last used for.
    pub fn to_overwrite(&self, length: usize) -> Buffer {
        let mut buffer = self.take(length);
        buffer.resize(length, 0);
        buffer
    }

    pub fn empty(&self, capacity: usize) -> Buffer {
        let mut buffer = self.take(capacity);
        buffer.clear();
        buffer
    }

    fn take(&self, capacity: usize) -> Buffer {
        if capacity < LEAST_KEPT_BYTES {
            return Buffer { bytes: Vec::with_capacity(capacity), home: Weak::new() };
        }
        // A much larger one would be more than its taker may hold. If none fits, one gives way.
        let fits = |spare: &Vec<u8>| (capacity..=capacity + capacity / 8).contains(&spare.capacity());
        let spare = {
            let spares = &mut *self.0.lock();
            spares.iter().rposition(fits).map(|place| spares.swap_remove(place)).or_else(|| spares.pop())
        };
        let spare = spare.filter(fits);
        Buffer { bytes: spare.unwrap_or_else(|| Vec::with_capacity(capacity)), home: Arc::downgrade(&self.0) }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.home.upgrade().inspect(|home| home.lock().push(std::mem::take(&mut self.bytes)));
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_buffer_is_used_again_once_nothing_reads_it_and_is_not_kept_for_long() {
        let (buffers, large) = (Buffers::start(&Tasks::in_line()), 2 * LEAST_KEPT_BYTES);
        let sent = Bytes::from(buffers.to_overwrite(large));
        let resent = sent.clone();
        drop(sent);
        assert!(buffers.0.lock().is_empty());
        drop(resent);
        assert_eq!(buffers.empty(10).capacity(), 10);
        let again = buffers.empty(large - 1);
        assert_eq!((again.len(), again.capacity()), (0, large));

        drop(again);
        assert_eq!(buffers.empty(LEAST_KEPT_BYTES).capacity(), LEAST_KEPT_BYTES);
        assert_eq!(buffers.0.lock().len(), 1);
        tokio::time::sleep(2 * KEPT_FOR).await;
        assert!(buffers.0.lock().is_empty());
    }
}
