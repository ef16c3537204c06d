//! A network with seeded delays and partitions, which can lose, repeat and alter messages.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use surety_node::env::{
    Random,
    link::{Incoming, Link},
};
use surety_proto::{
    ids::HolderId,
    name::Address,
    peer::{Response, response},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};

use super::power::Power;

/// A message that is on its way for longer, as across a pause of the rack, finds its connection gone.
pub const LONGEST_TRIP: Duration = Duration::from_secs(5);

/// Where a node is attached. Clones share an id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub id: HolderId,
    pub machine: usize,
}

/// Sees every call.
pub trait Tap: Send + Sync {
    fn asked(&self, from: Port, to: HolderId, request: &Bytes);
    fn answered(&self, call: Call<'_>);
}

pub struct Call<'a> {
    pub from: Port,
    pub to: Port,
    pub asked_at: Instant,
    pub request: &'a Bytes,
    pub response: &'a Bytes,
    pub is_altered: bool,
}

/// How many messages in a hundred meet each fault, or how many have met it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Weather {
    pub lost: u64,
    pub repeated: u64,
    pub delayed: u64,
    pub altered: u64,
}

pub struct Network {
    random: Random,
    pub began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Hosts reach only those on their own side.
    pub sides: BTreeMap<HolderId, u64>,
    /// These answer calls, and their own get through to nobody.
    pub behind_firewall: BTreeSet<HolderId>,
    /// The calls of the first do not reach the second.
    pub deaf_to: BTreeSet<(HolderId, HolderId)>,
    pub weather: Weather,
    pub suffered: Weather,
    pub tap: Option<Weak<dyn Tap>>,
    inboxes: BTreeMap<Port, (mpsc::Sender<Incoming>, Arc<Power>)>,
    cut_off: BTreeSet<HolderId>,
    sources: BTreeMap<HolderId, Source>,
    trace: blake3::Hasher,
    bytes: u64,
}

/// How a host answers calls for chunks, while all its other calls go well.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Garbling,
    Stalling,
}

fn inverted(bytes: &Bytes) -> Bytes {
    let mut bytes = bytes.to_vec();
    bytes.last_mut().into_iter().for_each(|byte| *byte = !*byte);
    bytes.into()
}

/// What a peer with bad memory, or a relay that forges, makes of an answer that has chunks or batches.
fn altered(response: &Bytes) -> Option<Bytes> {
    let mut kind = Response::decode(response.clone()).unwrap().kind?;
    match &mut kind {
        response::Kind::Chunks(answer) => {
            answer.chunks.iter_mut().for_each(|chunk| chunk.data = inverted(&chunk.data))
        }
        response::Kind::Proof(proof) => proof.data = inverted(&proof.data),
        response::Kind::Batches(answer) => {
            let last = answer.batches.last_mut()?;
            last.batch = inverted(&last.batch);
        }
        _ => return None,
    }
    Some(Response { kind: Some(kind) }.encode_to_vec().into())
}

impl Network {
    pub fn new(random: Random) -> Arc<Self> {
        Arc::new(Self { random, began: Instant::now(), state: Mutex::default() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn attach(self: &Arc<Self>, me: Port, power: Arc<Power>) -> Arc<dyn Link> {
        let (sender, inbox) = mpsc::channel(64);
        self.state().inboxes.insert(me, (sender, power));
        Arc::new(SimLink { me, network: self.clone(), inbox: inbox.into() })
    }

    pub fn detach(&self, me: Port) {
        self.state().inboxes.remove(&me);
    }

    pub fn set_cut_off(&self, host: HolderId, is_cut_off: bool) {
        let cut_off = &mut self.state().cut_off;
        _ = if is_cut_off { cut_off.insert(host) } else { cut_off.remove(&host) };
    }

    pub fn set_source(&self, host: HolderId, source: Source) {
        self.state().sources.insert(host, source);
    }

    /// A hash of every message so far, with its time, sender and receiver.
    pub fn trace(&self) -> blake3::Hash {
        self.state().trace.finalize()
    }

    pub fn bytes_carried(&self) -> u64 {
        self.state().bytes
    }

    fn tap(&self) -> Option<Arc<dyn Tap>> {
        self.state().tap.as_ref()?.upgrade()
    }

    fn strikes(&self, fault: fn(&mut Weather) -> &mut u64) -> bool {
        let state = &mut *self.state();
        let percent = *fault(&mut state.weather);
        let strikes = percent > 0 && self.random.below(100) < percent;
        *fault(&mut state.suffered) += u64::from(strikes);
        strikes
    }

    fn inbox(&self, port: Port) -> Option<mpsc::Sender<Incoming>> {
        self.state().inboxes.get(&port).filter(|(_, power)| !power.is_out()).map(|(inbox, _)| inbox.clone())
    }

    /// Of two clones, either may answer.
    fn port_of(&self, id: HolderId) -> Option<Port> {
        let state = self.state();
        let ports = state.inboxes.range(Port { id, machine: 0 }..=Port { id, machine: usize::MAX });
        self.random.pick(ports.map(|(&port, _)| port))
    }

    async fn carry(&self, from: Port, to: Port, message: &Bytes) -> Option<mpsc::Sender<Incoming>> {
        self.inbox(from)?;
        let longest = if self.strikes(|weather| &mut weather.delayed) { 4000 } else { 20 };
        let sent_at = Instant::now();
        sleep(Duration::from_millis(1 + self.random.below(longest))).await;
        let is_apart = {
            let State { sides, cut_off, .. } = &*self.state();
            cut_off.contains(&from.id) || cut_off.contains(&to.id) || sides.get(&from.id) != sides.get(&to.id)
        };
        if is_apart || sent_at.elapsed() > LONGEST_TRIP || self.strikes(|weather| &mut weather.lost) {
            return None;
        }
        let (inbox, mut state) = (self.inbox(to)?, self.state());
        state.bytes += message.len() as u64;
        let time = self.began.elapsed().as_millis().to_le_bytes();
        state.trace.update(&time).update(&from.id.0).update(&to.id.0).update(message);
        Some(inbox)
    }

    async fn deliver(&self, from: Port, to: Port, request: Bytes) -> Option<Bytes> {
        let (respond, response) = oneshot::channel();
        self.carry(from, to, &request)
            .await?
            .send(Incoming { from: from.id, request, respond })
            .await
            .ok()?;
        response.await.ok()
    }

    async fn exchange(self: &Arc<Self>, from: Port, peer: HolderId, request: Bytes) -> Option<Bytes> {
        self.inbox(from)?;
        (!self.state().behind_firewall.contains(&from.id)).then_some(())?;
        (!self.state().deaf_to.contains(&(from.id, peer))).then_some(())?;
        self.tap().inspect(|tap| tap.asked(from, peer, &request));
        let (to, asked_at) = (self.port_of(peer)?, Instant::now());
        if self.strikes(|weather| &mut weather.repeated) {
            let (this, request, delay) = (self.clone(), request.clone(), self.random.below(10_000));
            tokio::spawn(async move {
                sleep(Duration::from_millis(delay)).await;
                this.deliver(from, to, request).await
            });
        }
        let mut response = self.deliver(from, to, request.clone()).await?;
        let source = self.state().sources.get(&peer).copied();
        let has_chunks =
            || matches!(Response::decode(response.clone()).unwrap().kind, Some(response::Kind::Chunks(_)));
        let sent = response.clone();
        let may_alter = self.state().weather.altered > 0;
        match source.filter(|_| has_chunks()) {
            Some(Source::Stalling) => std::future::pending().await,
            Some(Source::Garbling) => response = altered(&response)?,
            None if may_alter
                && let Some(altered) = altered(&response)
                && self.strikes(|weather| &mut weather.altered) =>
            {
                response = altered
            }
            None => {}
        }
        self.carry(to, from, &response).await?;
        self.tap().inspect(|tap| {
            tap.answered(Call {
                from,
                to,
                asked_at,
                request: &request,
                response: &response,
                is_altered: response != sent,
            })
        });
        Some(response)
    }
}

struct SimLink {
    me: Port,
    network: Arc<Network>,
    inbox: tokio::sync::Mutex<mpsc::Receiver<Incoming>>,
}

#[async_trait]
impl Link for SimLink {
    fn addresses(&self) -> Vec<Address> {
        vec![format!("{}.test:1", self.me.id.short()).parse().unwrap()]
    }

    fn expect(&self, _: HolderId, _: Vec<Address>) {}

    fn forget(&self, _: HolderId) {}

    async fn call(&self, peer: HolderId, request: Bytes) -> Result<Bytes, String> {
        if let Some(response) = self.network.exchange(self.me, peer, request).await {
            return Ok(response);
        }
        sleep(Duration::from_secs(3)).await;
        Err("no answer".to_owned())
    }

    async fn accept(&self) -> Option<Incoming> {
        self.inbox.lock().await.recv().await
    }
}
