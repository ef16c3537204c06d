//! The memory of uploads' parts. It is used again, since the system would clear each new part page by page.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

/// Never more than were in use at one time. They go with the last upload.
#[derive(Default)]
pub struct Buffers(Mutex<Vec<Vec<u8>>>);

struct Lent {
    buffer: Vec<u8>,
    home: Weak<Buffers>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.home.upgrade().inspect(|home| home.0.lock().push(std::mem::take(&mut self.buffer)));
    }
}

impl Buffers {
    /// Those of the uploads that are under way, or else new ones.
    pub fn shared(current: &Mutex<Weak<Self>>) -> Arc<Self> {
        let current = &mut *current.lock();
        let buffers = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&buffers);
        buffers
    }

    pub fn take(&self, capacity: usize) -> Vec<u8> {
        let mut buffer = self.0.lock().pop().unwrap_or_default();
        buffer.clear();
        buffer.reserve_exact(capacity);
        buffer
    }

    /// The buffer comes back when the last copy of these bytes has gone.
    pub fn lend(self: &Arc<Self>, buffer: Vec<u8>) -> Bytes {
        Bytes::from_owner(Lent { buffer, home: Arc::downgrade(self) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_once_nothing_reads_it_and_goes_with_the_last_upload() {
        let current = Mutex::default();
        let buffers = Buffers::shared(&current);
        let sent = buffers.lend(vec![7; 1000]);
        let resent = sent.clone();
        drop(sent);
        assert_eq!(buffers.take(0).capacity(), 0);
        drop(resent);
        let again = Buffers::shared(&current).take(0);
        assert_eq!((again.len(), again.capacity()), (0, 1000));

        drop((buffers.lend(again), buffers));
        assert_eq!(Buffers::shared(&current).take(0).capacity(), 0);
    }
}
