//! The real link: QUIC through iroh, one stream per call. It has no discovery or port mapping, and
//! no relay but the user's, so it sends only to the addresses it is given (P7).

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use iroh::{
    Endpoint, EndpointAddr, EndpointId, NetReportConfig, RelayMode, RelayUrl, SecretKey, TransportAddr,
    Watcher,
    dns::DnsResolver,
    endpoint::{BindOpts, Connection, QuicTransportConfig, RecvStream, SendStream, VarInt, presets},
};
use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::{batch::Identity, ids::HolderId, limits, name::Address};
use tokio::{
    net::TcpListener,
    sync::{Notify, Semaphore, mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{Tasks, bulk_link::BulkLink, link::*};
use crate::error::{Doing, Result};

const PROTOCOL: &[u8] = b"surety/peer/1";
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT_MS: u32 = 6000;

/// With the limits on a request and on handshakes, these bound the memory that outsiders can take.
const STRANGERS: usize = 16;

const STREAMS: u32 = 64;

pub struct IrohLink {
    this: Weak<Self>,
    endpoint: Endpoint,
    bulk: Arc<BulkLink>,
    advertised: Vec<Address>,
    relay: Option<RelayUrl>,
    tasks: Tasks,
    book: Mutex<HashMap<HolderId, Contact>>,
    expected: Notify,
    connections: Mutex<HashMap<HolderId, Connection>>,
    requests: mpsc::Sender<Incoming>,
    inbox: tokio::sync::Mutex<mpsc::Receiver<Incoming>>,
}

#[derive(Clone, Default)]
struct Contact {
    addresses: Vec<Address>,
    dialling: Arc<tokio::sync::Mutex<()>>,
}

impl IrohLink {
    /// Listens on `address`, or else on the default port of every interface.
    pub async fn bind(
        identity: &Identity,
        address: Option<SocketAddr>,
        default_port: u16,
        advertised: Vec<Address>,
        relay: Option<RelayUrl>,
        tasks: Tasks,
    ) -> Result<Arc<Self>> {
        let transport = QuicTransportConfig::builder()
            .keep_alive_interval(KEEP_ALIVE)
            .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
            .max_concurrent_bidi_streams(STREAMS.into())
            .max_concurrent_uni_streams(0u32.into())
            .datagram_receive_buffer_size(None);
        let main = address.unwrap_or((Ipv4Addr::UNSPECIFIED, default_port).into());
        let listening = format!("listen for peers on {main} (choose another address with --peer)");
        let mut probes = NetReportConfig::minimal();
        // A relay is found by these, unless it also has QUIC.
        probes.https_probes = relay.is_some();
        let mut builder = Endpoint::builder(presets::Minimal)
            .secret_key(SecretKey::from_bytes(&identity.secret()))
            .alpns(vec![PROTOCOL.to_vec()])
            .transport_config(transport.build())
            .net_report_config(probes)
            .relay_mode(relay.clone().map_or(RelayMode::Disabled, |relay| RelayMode::custom([relay])))
            // By itself it turns to public resolvers when the system's fail.
            .dns_resolver(DnsResolver::builder().with_system_defaults().disable_fallback().build())
            .clear_ip_transports()
            .bind_addr(main)
            .doing(&listening)?;
        if address.is_none() {
            let optional = BindOpts::default().set_is_required(false);
            let ipv6 = SocketAddr::from((Ipv6Addr::UNSPECIFIED, default_port));
            builder = builder.bind_addr_with_opts(ipv6, optional).doing(&listening)?;
        }
        let endpoint = builder.bind().await.doing(&listening)?;
        // The interfaces are listed a moment later, and a first ticket needs them.
        let mut own = endpoint.watch_addr();
        let _ = timeout(DIAL_TIMEOUT, async { while own.get().is_empty() && own.updated().await.is_ok() {} })
            .await;

        let (requests, inbox) = mpsc::channel(STREAMS as usize);
        let bulk = BulkLink::new(identity, tasks.clone())?;
        let link = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            endpoint,
            bulk,
            advertised,
            relay,
            tasks: tasks.clone(),
            book: Mutex::default(),
            expected: Notify::new(),
            connections: Mutex::default(),
            requests,
            inbox: inbox.into(),
        });
        tasks.spawn(link.clone().listen());
        link.listen_in_bulk().await;
        Ok(link)
    }

    /// On the same addresses and port, where those are free. A TCP socket on all of IPv6 takes IPv4 too.
    async fn listen_in_bulk(self: &Arc<Self>) {
        let mut is_listening = false;
        for address in self.endpoint.bound_sockets().into_iter().sorted_by_key(SocketAddr::is_ipv4) {
            let Ok(listener) = TcpListener::bind(address).await else { continue };
            let link = self.clone();
            let is_member = move |peer| link.book.lock().contains_key(&peer);
            self.tasks.spawn(self.bulk.clone().listen(listener, is_member, self.requests.clone()));
            is_listening = true;
        }
        if !is_listening {
            tracing::info!("the peers' port is taken for TCP, so files go by QUIC, which is slower");
        }
    }

    pub fn port(&self) -> Option<u16> {
        self.endpoint.bound_sockets().first().map(SocketAddr::port)
    }

    /// Tells the peers, so that they need not wait for a time-out.
    pub async fn close(&self) {
        let _ = timeout(Duration::from_secs(1), self.endpoint.close()).await;
    }

    async fn listen(self: Arc<Self>) {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
        let strangers = Arc::new(Semaphore::new(STRANGERS));
        while let Some(incoming) = self.endpoint.accept().await {
            let Ok(handshake) = handshakes.clone().try_acquire_owned() else { continue };
            let (link, strangers) = (self.clone(), strangers.clone());
            self.tasks.spawn(async move {
                let Ok(Ok(connection)) = timeout(PATIENCE, incoming).await else { return };
                drop(handshake);
                if link.book.lock().contains_key(&holder_of(&connection)) {
                    link.adopt(connection);
                } else if let Ok(place) = strangers.try_acquire_owned() {
                    link.adopt(connection.clone());
                    link.put_up_with(connection).await;
                    drop(place);
                }
            });
        }
    }

    /// Returns as soon as the stranger is a member, so that it takes no other's place.
    async fn put_up_with(&self, connection: Connection) {
        let is_member = async {
            loop {
                let expected = self.expected.notified();
                if self.book.lock().contains_key(&holder_of(&connection)) {
                    break;
                }
                expected.await;
            }
        };
        tokio::select! {
            biased;
            () = is_member => {}
            _ = timeout(PATIENCE, connection.closed()) => connection.close(0u32.into(), b"not a member"),
        }
    }

    /// Serves a connection's calls, and makes it the one that calls to its peer use.
    fn adopt(&self, connection: Connection) {
        let Some(link) = self.this.upgrade() else { return };
        let peer = holder_of(&connection);
        self.connections.lock().insert(peer, connection.clone());
        self.tasks.spawn(async move {
            while let Ok((send, receive)) = connection.accept_bi().await {
                // Of two nodes with one key, each is thus called in turn, and neither goes unheard.
                link.connections.lock().insert(peer, connection.clone());
                let answer = answer(peer, send, receive, link.requests.clone());
                link.tasks.spawn(async { _ = answer.await });
            }
            link.connections.lock().retain(|_, kept| kept.stable_id() != connection.stable_id());
        });
    }

    fn relay_state(&self) -> String {
        let is_connected = self.endpoint.home_relay_status().get().iter().any(|relay| relay.is_connected());
        match &self.relay {
            Some(relay) if is_connected => format!(", nor through the relay {relay}"),
            Some(relay) => format!(", and the relay {relay} cannot be reached"),
            None => String::new(),
        }
    }

    fn open_connection(&self, peer: HolderId) -> Option<Connection> {
        self.connections.lock().get(&peer).filter(|connection| connection.close_reason().is_none()).cloned()
    }

    async fn connection(&self, peer: HolderId) -> Result<Connection, String> {
        if let Some(connection) = self.open_connection(peer) {
            return Ok(connection);
        }
        let contact = self.book.lock().get(&peer).cloned().unwrap_or_default();
        if contact.addresses.is_empty() && self.relay.is_none() {
            return Err("it has not told its address yet".to_owned());
        }
        let dial = async {
            let _turn = contact.dialling.lock().await;
            match self.open_connection(peer) {
                Some(connection) => Ok(connection),
                None => self.dial(peer, &contact.addresses).await,
            }
        };
        let silence = || {
            format!(
                "no answer at {} (UDP){}",
                contact.addresses.iter().unique().join(", "),
                self.relay_state()
            )
        };
        // The peer may have dialled in meanwhile, from an address that is not known yet.
        timeout(DIAL_TIMEOUT, dial).await.unwrap_or_else(|_| self.open_connection(peer).ok_or_else(silence))
    }

    async fn dial(&self, peer: HolderId, addresses: &[Address]) -> Result<Connection, String> {
        let lookups =
            addresses.iter().map(|address| timeout(DIAL_TIMEOUT / 2, tokio::net::lookup_host(&**address)));
        let sockets = futures::future::join_all(lookups).await.into_iter().flatten().flatten().flatten();
        let id = EndpointId::from_bytes(&peer.0).map_err(|error| error.to_string())?;
        let target = EndpointAddr::from_parts(
            id,
            sockets.map(TransportAddr::Ip).chain(self.relay.clone().map(TransportAddr::Relay)),
        );
        if target.is_empty() {
            return Err(format!("cannot look up {}", addresses.iter().join(", ")));
        }
        let connection =
            self.endpoint.connect(target, PROTOCOL).await.map_err(|error| format!("{error:#}"))?;
        self.adopt(connection.clone());
        Ok(connection)
    }
}

fn holder_of(connection: &Connection) -> HolderId {
    HolderId(*connection.remote_id().as_bytes())
}

/// Where the connection's packets go, unless that is a relay.
fn direct_address(connection: &Connection) -> Option<SocketAddr> {
    match connection.paths().iter().find(|path| path.is_selected())?.remote_addr() {
        TransportAddr::Ip(address) => Some(*address),
        _ => None,
    }
}

async fn answer(
    from: HolderId,
    mut send: SendStream,
    mut receive: RecvStream,
    requests: mpsc::Sender<Incoming>,
) -> anyhow::Result<()> {
    let request = timeout(PATIENCE, receive.read_to_end(REQUEST_BYTES)).await??.into();
    let (respond, response) = oneshot::channel();
    requests.send(Incoming { from, request, respond }).await?;
    let response = tokio::select! {
        biased;
        response = response => response?,
        _ = send.stopped() => return Ok(()),
    };
    tokio::select! {
        biased;
        sent = send.write_chunk(response) => sent?,
        // A dropped stream would count as finished, and pass for a whole response.
        () = sleep(SENDING_PATIENCE) => send.reset(0u32.into())?,
    }
    Ok(())
}

#[async_trait]
impl Link for IrohLink {
    fn addresses(&self) -> Vec<Address> {
        let own = self.endpoint.addr();
        // A link-local address means nothing without the interface that it is on.
        let usable =
            own.ip_addrs().filter(|own| !matches!(own.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
        let found = usable.filter_map(|socket| socket.to_string().parse().ok());
        self.advertised.iter().cloned().chain(found).unique().take(limits::ADDRESSES).collect()
    }

    fn expect(&self, peer: HolderId, addresses: Vec<Address>) {
        self.book.lock().entry(peer).or_default().addresses = addresses;
        self.expected.notify_waiters();
    }

    fn forget(&self, peer: HolderId) {
        self.book.lock().remove(&peer);
        self.bulk.drop_lines(peer, Duration::ZERO);
        // It may still ask why, as any stranger may.
        if let Some((link, connection)) = self.this.upgrade().zip(self.open_connection(peer)) {
            self.tasks.spawn(async move { link.put_up_with(connection).await });
        }
    }

    async fn call(&self, peer: HolderId, request: Bytes) -> Result<Bytes, String> {
        let connection = self.connection(peer).await?;
        let exchange = async {
            let (mut send, mut receive) = connection.open_bi().await?;
            send.write_chunk(request).await?;
            send.finish()?;
            anyhow::Ok(receive.read_to_end(RESPONSE_BYTES).await?.into())
        };
        exchange.await.map_err(|error| match connection.close_reason() {
            Some(iroh::endpoint::ConnectionError::ApplicationClosed(_)) => {
                "it closed the connection".to_owned()
            }
            Some(reason) => format!("the connection was lost: {reason}"),
            None => format!("{error:#}"),
        })
    }

    async fn call_in_bulk(&self, peer: HolderId, request: Bytes) -> Result<Bytes, String> {
        let connection = self.connection(peer).await?;
        let by_tcp = async { self.bulk.call(peer, direct_address(&connection)?, request.clone()).await };
        // QUIC is the first to know that the peer has died.
        match tokio::select! { biased; response = by_tcp => response, _ = connection.closed() => None } {
            Some(response) => Ok(response),
            None => self.call(peer, request).await,
        }
    }

    async fn accept(&self) -> Option<Incoming> {
        self.inbox.lock().await.recv().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn link(number: u8) -> (HolderId, Arc<IrohLink>) {
        let (identity, address) = (Identity::from_secret(&[number; 32]), (Ipv4Addr::LOCALHOST, 0).into());
        let link = IrohLink::bind(&identity, Some(address), 0, Vec::new(), None, Tasks::in_line());
        (identity.id(), link.await.unwrap())
    }

    #[tokio::test]
    async fn strangers_that_became_members_leave_their_places_to_others() {
        let (owner, answering) = link(0).await;
        let (addresses, mut members) = (answering.addresses(), Vec::new());
        tokio::spawn(async move {
            while let Some(Incoming { from, request, respond }) = answering.accept().await {
                answering.expect(from, Vec::new());
                let _ = respond.send(request);
            }
        });
        for number in 1..=STRANGERS as u8 + 1 {
            let (_, joining) = link(number).await;
            joining.expect(owner, addresses.clone());
            assert_eq!(joining.call(owner, "join".into()).await, Ok("join".into()), "{number}");
            members.push(joining);
        }
    }
}
