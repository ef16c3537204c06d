//! Lines of TLS over TCP, for the calls that move files. They cost far less CPU than QUIC.
//!
//! A line carries one call at a time: a length and a request, then a length and a response.
//! No call waits for one to be dialled, so a peer with no open TCP port is only slower.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use surety_proto::{batch::Identity, ids::HolderId};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use super::{
    Buffers, Tasks,
    bulk_tls::{Keys, proved},
    link::{HANDSHAKES, Incoming, PATIENCE, REQUEST_BYTES, RESPONSE_BYTES, SENDING_PATIENCE},
};
use crate::error::{Doing, Result};

const LINES_PER_PEER: usize = 32;
const LINES_ANSWERED: usize = 256;
/// The caller gives a line up well before the other end closes it.
const IDLE: Duration = Duration::from_secs(20);
/// After a failed dial or a stalled call, a peer's calls go by QUIC for this long.
const REST: Duration = Duration::from_secs(60);
const STALL: Duration = Duration::from_secs(1);
/// By itself rustls reads a few kilobytes at a time.
const READ_BYTES: usize = 128 << 10;

pub(super) struct BulkLink {
    keys: Keys,
    acceptor: TlsAcceptor,
    tasks: Tasks,
    buffers: Buffers,
    pools: Mutex<HashMap<HolderId, Pool>>,
}

struct Pool {
    idle: Vec<Line>,
    places: Arc<Semaphore>,
    rests_until: Instant,
}

struct Line {
    stream: TlsStream<BufReader<TcpStream>>,
    used_at: Instant,
    _place: OwnedSemaphorePermit,
}

/// A path may let a handshake through and lose large packets, which shows only as a call that is given up.
struct StallGuard<'a> {
    link: &'a BulkLink,
    peer: HolderId,
    began_at: Option<Instant>,
}

impl Drop for StallGuard<'_> {
    fn drop(&mut self) {
        if self.began_at.is_some_and(|began_at| began_at.elapsed() >= STALL) {
            self.link.drop_lines(self.peer, REST);
        }
    }
}

fn tuned(socket: TcpStream) -> io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true).map(|()| BufReader::with_capacity(READ_BYTES, socket))
}

async fn send(line: &mut (impl AsyncWrite + Unpin), message: Bytes) -> io::Result<()> {
    let length = (message.len() as u32).to_be_bytes();
    line.write_all_buf(&mut bytes::Buf::chain(&length[..], message)).await?;
    line.flush().await
}

async fn receive(
    line: &mut (impl AsyncRead + Unpin),
    most_bytes: usize,
    buffers: &Buffers,
) -> io::Result<Bytes> {
    let length = line.read_u32().await? as usize;
    (length <= most_bytes).ok_or(io::ErrorKind::InvalidData)?;
    let mut message = buffers.empty(length);
    line.take(length as u64).read_to_end(&mut message).await?;
    (message.len() == length).ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(message.into())
}

impl BulkLink {
    pub fn new(identity: &Identity, tasks: Tasks) -> Result<Arc<Self>> {
        let keys = Keys::new(identity).doing("set up TLS for peers")?;
        let acceptor = Arc::new(keys.to_answer().doing("set up TLS for peers")?).into();
        Ok(Arc::new(Self { keys, acceptor, buffers: Buffers::start(&tasks), tasks, pools: Mutex::default() }))
    }

    pub async fn listen(
        self: Arc<Self>,
        listener: TcpListener,
        is_member: impl Fn(HolderId) -> bool + Clone + Send + 'static,
        requests: mpsc::Sender<Incoming>,
    ) {
        let [handshakes, lines] = [HANDSHAKES, LINES_ANSWERED].map(|most| Arc::new(Semaphore::new(most)));
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                sleep(STALL).await;
                continue;
            };
            let Ok(handshake) = handshakes.clone().try_acquire_owned() else { continue };
            let (this, lines, is_member, requests) =
                (self.clone(), lines.clone(), is_member.clone(), requests.clone());
            let serve = async move {
                let mut line =
                    timeout(PATIENCE, this.acceptor.accept(tuned(socket).ok()?)).await.ok()?.ok()?;
                drop(handshake);
                let from = proved(line.get_ref().1).filter(|&from| is_member(from))?;
                let _place = lines.try_acquire_owned().ok()?;
                while is_member(from) {
                    let request = timeout(2 * IDLE, receive(&mut line, REQUEST_BYTES, &this.buffers))
                        .await
                        .ok()?
                        .ok()?;
                    let (respond, response) = oneshot::channel();
                    requests.send(Incoming { from, request, respond }).await.ok()?;
                    // A caller sends nothing while it waits, so any read that ends says that it has gone.
                    let response = tokio::select! {
                        biased;
                        response = response => response.ok()?,
                        _ = line.read_u8() => return None,
                    };
                    timeout(SENDING_PATIENCE, send(&mut line, response)).await.ok()?.ok()?;
                }
                Some(())
            };
            self.tasks.spawn(async { _ = serve.await });
        }
    }

    /// None if the call must be made in another way. It may have been heard all the same.
    pub async fn call(
        self: &Arc<Self>,
        peer: HolderId,
        address: SocketAddr,
        request: Bytes,
    ) -> Option<Bytes> {
        let mut line = self.idle_line(peer, address)?;
        let mut guard = StallGuard { link: self, peer, began_at: Some(Instant::now()) };
        let exchange = async {
            send(&mut line.stream, request).await?;
            receive(&mut line.stream, RESPONSE_BYTES, &self.buffers).await
        };
        let response = exchange.await.inspect_err(|_| self.drop_lines(peer, Duration::ZERO)).ok()?;
        guard.began_at = None;
        self.keep(peer, line);
        Some(response)
    }

    /// If there is none, it begins to dial one for a later call.
    fn idle_line(self: &Arc<Self>, peer: HolderId, address: SocketAddr) -> Option<Line> {
        let pools = &mut *self.pools.lock();
        pools.values_mut().for_each(|pool| pool.idle.retain(|line| line.used_at.elapsed() < IDLE));
        let pool = pools.entry(peer).or_insert_with(|| Pool {
            idle: Vec::new(),
            places: Semaphore::new(LINES_PER_PEER).into(),
            rests_until: Instant::now(),
        });
        if Instant::now() < pool.rests_until {
            return None;
        }
        pool.idle.pop().or_else(|| {
            let (this, place) = (self.clone(), pool.places.clone().try_acquire_owned().ok()?);
            self.tasks.spawn(async move {
                match timeout(PATIENCE, this.dial(peer, address)).await {
                    Ok(Ok(stream)) => {
                        this.keep(peer, Line { stream, used_at: Instant::now(), _place: place })
                    }
                    _ => this.drop_lines(peer, REST),
                }
            });
            None
        })
    }

    async fn dial(
        &self,
        peer: HolderId,
        address: SocketAddr,
    ) -> anyhow::Result<TlsStream<BufReader<TcpStream>>> {
        let (connector, socket) =
            (TlsConnector::from(Arc::new(self.keys.to_call(peer)?)), TcpStream::connect(address).await?);
        Ok(connector.connect(address.ip().into(), tuned(socket)?).await?)
    }

    fn keep(&self, peer: HolderId, line: Line) {
        if let Some(pool) = self.pools.lock().get_mut(&peer) {
            pool.idle.push(Line { used_at: Instant::now(), ..line });
        }
    }

    pub fn drop_lines(&self, peer: HolderId, rest: Duration) {
        if let Some(pool) = self.pools.lock().get_mut(&peer) {
            pool.idle.clear();
            pool.rests_until = pool.rests_until.max(Instant::now() + rest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Ends {
        caller: Arc<BulkLink>,
        answerer: HolderId,
        address: SocketAddr,
        requests: mpsc::Receiver<Incoming>,
    }

    const MEMBER: u8 = 1;

    impl Ends {
        /// The caller has one idle line by the end.
        async fn new(caller: u8) -> Self {
            let identity = |number| Identity::from_secret(&[number; 32]);
            let link = |number| BulkLink::new(&identity(number), Tasks::in_line()).unwrap();
            let (listener, (sender, requests)) =
                (TcpListener::bind("127.0.0.1:0").await.unwrap(), mpsc::channel(1));
            let (address, member) = (listener.local_addr().unwrap(), identity(MEMBER).id());
            tokio::spawn(link(9).listen(listener, move |from| from == member, sender));
            let (caller, answerer) = (link(caller), identity(9).id());
            assert_eq!(caller.call(answerer, address, Bytes::new()).await, None);
            while caller.pools.lock()[&answerer].idle.is_empty() {
                tokio::task::yield_now().await;
            }
            Self { caller, answerer, address, requests }
        }

        async fn call(&mut self, request_bytes: usize, response_bytes: usize) -> Option<usize> {
            let answer = async {
                let incoming = self.requests.recv().await.unwrap();
                assert_eq!(incoming.request.len(), request_bytes);
                incoming.respond.send(vec![7; response_bytes].into()).unwrap();
                std::future::pending().await
            };
            let call = self.caller.call(self.answerer, self.address, vec![1; request_bytes].into());
            tokio::select! { biased; response = call => response.map(|response| response.len()), never = answer => never }
        }
    }

    #[tokio::test]
    async fn a_line_carries_a_members_calls_up_to_the_limits_and_no_others() {
        let mut ends = Ends::new(MEMBER).await;
        assert_eq!(ends.call(0, 0).await, Some(0));
        assert_eq!(ends.call(REQUEST_BYTES, RESPONSE_BYTES).await, Some(RESPONSE_BYTES));
        assert_eq!(ends.call(REQUEST_BYTES + 1, 1).await, None);
        assert_eq!(Ends::new(MEMBER).await.call(1, RESPONSE_BYTES + 1).await, None);
        assert_eq!(Ends::new(MEMBER + 1).await.call(1, 1).await, None);
    }

    #[tokio::test]
    async fn a_call_that_is_given_up_is_called_off_at_the_other_end() {
        let Ends { caller, answerer, address, mut requests } = Ends::new(MEMBER).await;
        let mut incoming = tokio::select! {
            incoming = requests.recv() => incoming.unwrap(),
            _ = caller.call(answerer, address, Bytes::new()) => panic!("nothing has answered"),
        };
        timeout(Duration::from_secs(60), incoming.respond.closed()).await.unwrap();
    }

    #[tokio::test]
    async fn after_a_stalled_call_no_line_is_dialled() {
        let Ends { caller, answerer, address, requests: _unanswered } = Ends::new(MEMBER).await;
        assert!(timeout(2 * STALL, caller.call(answerer, address, Bytes::new())).await.is_err());
        assert_eq!(caller.call(answerer, address, Bytes::new()).await, None);
        assert_eq!(caller.pools.lock()[&answerer].places.available_permits(), LINES_PER_PEER);
    }
}
