//! Calls between nodes. The link proves who is at the other end, and keeps the
//! bytes private; what a caller may ask is decided above it.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use surety_proto::{ids::HolderId, limits, name::Address};
use tokio::sync::oneshot;

/// Anyone who can reach the port can send a request, so requests are small.
pub const REQUEST_BYTES: usize = 256 << 10;
/// The largest batch, and room for what goes round it.
pub const RESPONSE_BYTES: usize = limits::BATCH_BYTES + (1 << 20);
/// How long a stranger has to become a member, and anyone to send a request.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const SENDING_PATIENCE: Duration = Duration::from_mins(5);
pub(super) const HANDSHAKES: usize = 128;

#[async_trait]
pub trait Link: Send + Sync {
    /// Where peers can reach this node now.
    fn addresses(&self) -> Vec<Address>;

    /// Says that `peer` is no stranger, and where to dial it.
    fn expect(&self, peer: HolderId, addresses: Vec<Address>);

    /// Makes `peer` a stranger again.
    fn forget(&self, peer: HolderId);

    /// Sends a request, over a connection that either side made, and waits for the
    /// response. It fails within seconds if the peer dies, with a reason for people.
    async fn call(&self, peer: HolderId, request: Bytes) -> Result<Bytes, String>;

    /// A call that moves the bytes of files, and does no harm if it is heard twice.
    async fn call_in_bulk(&self, peer: HolderId, request: Bytes) -> Result<Bytes, String> {
        self.call(peer, request).await
    }

    /// Waits for a request.
    async fn accept(&self) -> Option<Incoming>;
}

pub struct Incoming {
    pub from: HolderId,
    pub request: Bytes,
    pub respond: oneshot::Sender<Bytes>,
}
