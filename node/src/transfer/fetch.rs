//! Gets a blob's chunks from whoever has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};

use parking_lot::Mutex;
use surety_proto::{
    digest::Running,
    ids::{Content, HolderId, MerkleHash, OrgId},
    merkle,
    peer::{self, request, response},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Store, Suppliers,
    trust::{Conduct, Trust},
    vet::{Arrival, Round},
};
use crate::{
    activity::{Activity, Counter, Meter},
    env::Tasks,
    error::{Error, Result},
    evidence::{Piece, Prover},
    home::Rate,
    ledger::{Caller, Ledger},
    peers::{Peers, peer_text, unexpected},
};

const TRIES: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// A round is one call to one peer. With those under way, it bounds a fetch's memory.
const ROUND_CHUNKS: u64 = 2;
const ROUNDS_AT_ONCE: usize = 4;
/// A reader that stalls keeps what was fetched ahead for it. Past this many, each gets one chunk at a time.
const READS_AHEAD: usize = 8;

/// Chunks of another blob that need no peer, by their leaves.
pub(super) type Basis = Arc<BTreeMap<MerkleHash, Piece>>;

/// What the blobs of one fetch have in common.
pub struct Job {
    pub org: OrgId,
    pub suppliers: Suppliers,
    /// Nobody waits for it, so it keeps to the rate limit.
    pub is_paced: bool,
    pub meter: Arc<Meter>,
    pub written_bytes: Counter,
    /// Peers that have sent other bytes. They are asked last, and raced against no other.
    pub(super) liars: Mutex<BTreeSet<HolderId>>,
}

impl Job {
    pub fn new(org: OrgId, suppliers: Suppliers, is_paced: bool, meter: Arc<Meter>) -> Arc<Self> {
        Arc::new(Self {
            org,
            suppliers,
            is_paced,
            meter,
            written_bytes: Counter::default(),
            liars: Mutex::default(),
        })
    }
}

pub struct Fetcher {
    ledger: Arc<Ledger>,
    peers: Arc<Peers>,
    prover: Arc<Prover>,
    pub(super) store: Arc<Store>,
    pub(super) activity: Arc<Activity>,
    pub(super) tasks: Tasks,
    rate: Rate,
    /// When the rate limit next lets a round start.
    free_at: Mutex<Instant>,
    pub(super) trust: Mutex<Trust>,
    reads_ahead: Arc<Semaphore>,
}

pub(super) fn blame(peer: HolderId, fault: impl Display) -> Error {
    Error::Unreachable(format!("holder {}: {fault}", peer.short()))
}

impl Fetcher {
    pub fn new(
        tasks: Tasks,
        ledger: Arc<Ledger>,
        peers: Arc<Peers>,
        prover: Arc<Prover>,
        store: Arc<Store>,
        activity: Arc<Activity>,
        rate: Rate,
    ) -> Arc<Self> {
        Arc::new(Self {
            ledger,
            peers,
            prover,
            store,
            activity,
            tasks,
            rate,
            free_at: Instant::now().into(),
            trust: Mutex::default(),
            reads_ahead: Semaphore::new(READS_AHEAD).into(),
        })
    }

    fn nobody(&self) -> Error {
        let why = if self.store.bucket.is_some() {
            "neither the bucket nor any holder that answers has a good copy"
        } else {
            "no holder that answers has a good copy"
        };
        Error::Unreachable(why.to_owned())
    }

    pub fn trust_in(&self, peer: HolderId) -> u32 {
        self.trust.lock().score(peer)
    }

    fn worth_asking(&self, job: &Job, turn: usize) -> Vec<HolderId> {
        let trust = self.trust.lock();
        let mut peers = trust.rank(&job.suppliers, turn);
        peers.retain(|&peer| {
            self.peers.presence(peer).is_worth_calling() && !(job.is_paced && trust.is_resting(peer, TRIES))
        });
        peers
    }

    async fn call(
        &self,
        peer: HolderId,
        request: request::Kind,
        patience: Duration,
    ) -> Result<response::Kind> {
        let (asked_at, answer) = (Instant::now(), self.peers.call(peer, request, patience).await);
        self.trust.lock().note(
            peer,
            match answer {
                Err(Error::Unreachable(_)) => Conduct::Silent,
                _ => Conduct::Answered(asked_at.elapsed()),
            },
        );
        answer
    }

    /// A blob's leaves, which fold to the root that its author signed.
    pub async fn leaves(&self, job: &Job, content: Content) -> Result<Vec<MerkleHash>> {
        let ledger = self.ledger.clone();
        if let Some(leaves) = self.tasks.blocking(move || ledger.leaves(&content)).await {
            return Ok(leaves);
        }
        if job.suppliers.has_own && !job.suppliers.has_peers() {
            return self.prover.supply_leaves(Caller::Operator, job.org, content.hash).await;
        }
        let mut fault = self.nobody();
        for attempt in 0..TRIES {
            for peer in self.worth_asking(job, 0) {
                let patience =
                    if attempt == 0 { self.trust.lock().patience() } else { self.trust.lock().timeout(peer) };
                match self.leaves_from(peer, job.org, content, patience).await {
                    Ok(leaves) => return Ok(leaves),
                    Err(error) => fault = blame(peer, error),
                }
            }
            sleep(FIRST_RETRY * attempt).await;
        }
        Err(fault)
    }

    async fn leaves_from(
        &self,
        peer: HolderId,
        org: OrgId,
        content: Content,
        patience: Duration,
    ) -> Result<Vec<MerkleHash>> {
        let mut leaves = Vec::new();
        while (leaves.len() as u64) < merkle::chunk_count(content.size) {
            let request = peer::ReadLeaves {
                org: org.to_bytes(),
                sha256: content.hash.to_bytes(),
                first: leaves.len() as u64,
            };
            let response::Kind::Leaves(page) =
                self.call(peer, request::Kind::ReadLeaves(request), patience).await?
            else {
                return Err(unexpected());
            };
            leaves
                .extend(merkle::unpack(&page.leaves).filter(|page| !page.is_empty()).ok_or_else(unexpected)?);
        }
        let checked =
            self.tasks.blocking(move || merkle::are_leaves_of(&content, &leaves).then_some(leaves)).await;
        checked.ok_or_else(|| {
            self.trust.lock().note(peer, Conduct::SentBadBytes);
            Error::Lost("it sent leaves that are not the blob's".to_owned())
        })
    }

    /// The chunks of an earlier version of a blob's file that this node has.
    pub(super) async fn basis(&self, org: OrgId, content: Content) -> Basis {
        if self.store.bucket.is_some() {
            return Basis::default();
        }
        let ledger = self.ledger.clone();
        let find = move || {
            let earlier = ledger.read_blocking(|state, _| {
                let view = state.views.org(org)?;
                let blob = view.blobs.find(&content)?;
                let lines = view.blobs.named_in(blob).map(|(root, _)| &view.root(root).forerunners);
                lines
                    .flat_map(|line| {
                        std::iter::successors(Some(blob), |blob| line.get(blob).copied()).take(line.len() + 1)
                    })
                    .map(|blob| view.blobs[blob].content)
                    .find(|earlier| {
                        *earlier != content && state.inventory.with_blob(org, earlier.hash).next().is_some()
                    })
            })?;
            let leaves = (0..).zip(ledger.leaves(&earlier)?);
            Some(Arc::new(
                leaves.map(|(chunk, leaf)| (leaf, Piece { hash: earlier.hash, chunk, leaf })).collect(),
            ))
        };
        self.tasks.blocking(find).await.unwrap_or_default()
    }

    /// A range of a blob's bytes.
    pub async fn read(
        self: &Arc<Self>,
        job: Arc<Job>,
        content: Content,
        range: Range<u64>,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Unpin + use<>> {
        let (leaves, chunk) = (self.leaves(&job, content).await?, merkle::CHUNK_BYTES as u64);
        let (this, leaves) = (self.clone(), Arc::<[_]>::from(leaves));
        let mut left = range.start / chunk..range.end.div_ceil(chunk);
        let stretches = std::iter::from_fn(move || {
            let (first, place) = (left.next()?, this.reads_ahead.clone().try_acquire_owned().ok());
            if place.is_some() {
                left.start = left.end;
            }
            let rounds =
                this.rounds(Basis::default(), job.clone(), content, leaves.clone(), first..left.start);
            let (fetcher, job) = (this.clone(), job.clone());
            let vetted =
                rounds.map(move |round| {
                    let (fetcher, job) = (fetcher.clone(), job.clone());
                    async move {
                        fetcher.vet(&job, round.await, None).await.into_iter().collect::<Result<Vec<_>>>()
                    }
                });
            let rounds = this.tasks.ahead(1, vetted.buffered(ROUNDS_AT_ONCE));
            Some(rounds.inspect(move |_| _ = &place))
        });
        let rounds = stream::iter(stretches).flatten();
        let mut start = range.start / chunk * chunk;
        Ok(rounds.map_ok(|chunks| stream::iter(chunks).map(Ok)).try_flatten().map_ok(move |data: Bytes| {
            let first = start;
            start += data.len() as u64;
            data.slice(range.start.saturating_sub(first) as usize..(range.end.min(start) - first) as usize)
        }))
    }

    /// A blob's chunks from the one at `first`, in order and a few at a time. `whole` is its SHA-256 before those,
    /// and each lot comes with that up to its end.
    pub(super) fn rest_of(
        self: &Arc<Self>,
        basis: Basis,
        job: Arc<Job>,
        (content, leaves): (Content, Arc<[MerkleHash]>),
        (first, whole): (u64, Running),
    ) -> impl Stream<Item = Result<(Vec<Bytes>, Running)>> + Unpin + use<> {
        let wanted = first..leaves.len() as u64;
        let rounds = self.rounds(basis, job.clone(), content, leaves, wanted).buffered(ROUNDS_AT_ONCE);
        let start = (self.clone(), job, self.tasks.ahead(1, rounds), whole);
        let vetted = stream::unfold(start, |(this, job, mut rounds, mut whole)| async move {
            let chunks = this.vet(&job, rounds.next().await?, Some(&mut whole)).await;
            let chunks: Result<_> = chunks.into_iter().collect();
            Some((chunks.map(|chunks| (chunks, whole.clone())), (this, job, rounds, whole)))
        });
        self.tasks.ahead(1, vetted)
    }

    fn rounds(
        self: &Arc<Self>,
        basis: Basis,
        job: Arc<Job>,
        content: Content,
        leaves: Arc<[MerkleHash]>,
        wanted: Range<u64>,
    ) -> impl Stream<Item = impl Future<Output = Round> + use<>> + use<> {
        let this = self.clone();
        stream::iter(wanted.clone().step_by(ROUND_CHUNKS as usize).enumerate()).map(move |(turn, first)| {
            let piece = |chunk| {
                (
                    Piece { hash: content.hash, chunk, leaf: leaves[chunk as usize] },
                    merkle::chunk_bytes(content.size, chunk),
                )
            };
            let pieces = (first..wanted.end.min(first + ROUND_CHUNKS)).map(piece).collect();
            let (this, job, basis) = (this.clone(), job.clone(), basis.clone());
            async move { this.round(&job, &basis, pieces, turn).await }
        })
    }

    /// Each piece comes with its length.
    pub(super) async fn round(
        &self,
        job: &Job,
        basis: &Basis,
        pieces: Vec<(Piece, u64)>,
        turn: usize,
    ) -> Round {
        let (pieces, lengths): (Vec<_>, Vec<_>) = pieces.into_iter().unzip();
        let empty = |(piece, &length): (&Piece, &u64)| {
            let is_empty = length == 0 && piece.leaf == merkle::leaf(&[]);
            is_empty.then(|| Arrival::own(Bytes::new())).ok_or_else(|| self.nobody())
        };
        let got = pieces.iter().zip(&lengths).map(empty).collect();
        let mut round = Round { pieces, turn, got, shunned: Vec::new() };
        let (places, same): (Vec<_>, Vec<_>) = round
            .pieces
            .iter()
            .enumerate()
            .filter_map(|(place, piece)| Some((place, *basis.get(&piece.leaf)?)))
            .unzip();
        if !same.is_empty() {
            let chunks = places.into_iter().zip(self.prover.supply(Caller::Operator, job.org, same).await);
            chunks
                .filter(|(_, chunk)| chunk.is_ok())
                .for_each(|(place, chunk)| round.got[place] = chunk.map(Arrival::own));
        }
        if !self.is_own_last(job) {
            self.ask_own(job, &mut round).await;
        }
        if job.is_paced && job.suppliers.has_peers() {
            self.keep_to_rate(round.missing().0.into_iter().map(|place| lengths[place]).sum()).await;
        }
        self.fill(job, &mut round).await;
        round
    }

    /// Reading a bucket costs money.
    fn is_own_last(&self, job: &Job) -> bool {
        self.store.bucket.is_some() && job.suppliers.has_peers()
    }

    /// A piece that a peer lacks is asked of the next, and a peer that is slow is raced against the next.
    pub(super) async fn fill(&self, job: &Job, round: &mut Round) {
        for attempt in 0..TRIES {
            if attempt > 0 {
                sleep(FIRST_RETRY * (1 << attempt)).await;
            }
            let (mut peers, liars) = (self.worth_asking(job, round.turn), job.liars.lock().clone());
            peers.retain(|peer| !round.shunned.contains(peer));
            peers.sort_by_key(|peer| liars.contains(peer));
            let (mut peers, mut asking, mut may_pass) = (peers.into_iter(), FuturesUnordered::new(), false);
            while !round.is_whole() {
                let next = peers.next();
                if let Some(peer) = next {
                    let (missing, asked) = round.missing();
                    asking.push(async move { (peer, missing, self.ask(peer, job.org, asked).await) });
                }
                let patience = self.trust.lock().patience();
                let has_rival = peers.as_slice().first().is_some_and(|rival| !liars.contains(rival));
                let answer = match next.filter(|_| has_rival) {
                    None => asking.next().await,
                    Some(peer) => match timeout(patience, asking.next()).await {
                        Ok(answer) => answer,
                        Err(_) => {
                            self.trust.lock().note(peer, Conduct::Slow);
                            continue;
                        }
                    },
                };
                let Some((peer, places, answer)) = answer else { break };
                may_pass |= answer.is_err();
                let chunks = answer.unwrap_or_else(|error| vec![Err(error); places.len()]);
                for (place, chunk) in places.into_iter().zip(chunks) {
                    if round.got[place].is_err() {
                        round.got[place] = chunk.map_err(|error| blame(peer, error));
                    }
                }
            }
            if !may_pass || round.is_whole() {
                break;
            }
        }
        if self.is_own_last(job) {
            self.ask_own(job, round).await;
        }
    }

    /// Fills in what this node's own copy has.
    async fn ask_own(&self, job: &Job, round: &mut Round) {
        let (missing, asked) = round.missing();
        if !job.suppliers.has_own || missing.is_empty() {
            return;
        }
        for (place, chunk) in
            missing.into_iter().zip(self.prover.supply(Caller::Operator, job.org, asked).await)
        {
            match chunk {
                Ok(chunk) => round.got[place] = Ok(Arrival::own(chunk)),
                Err(why) if self.store.bucket.is_some() => {
                    round.got[place] = Err(Error::Unreachable(format!("the bucket's copy: {why}")))
                }
                Err(_) => {}
            }
        }
    }

    async fn keep_to_rate(&self, bytes: u64) {
        let takes = Duration::from_secs_f64(bytes as f64 / self.rate.at(self.ledger.now().wall) as f64);
        let start = {
            let mut free_at = self.free_at.lock();
            let start = Instant::now().max(*free_at);
            *free_at = start + takes;
            start
        };
        if start > Instant::now() {
            sleep_until(start).await;
        }
    }

    async fn ask(&self, peer: HolderId, org: OrgId, pieces: Vec<Piece>) -> Result<Vec<Result<Arrival>>> {
        let encode = |piece: &Piece| peer::Piece {
            sha256: piece.hash.to_bytes(),
            chunk: piece.chunk,
            leaf: piece.leaf.to_bytes(),
        };
        let request = request::Kind::Read(peer::Read {
            org: org.to_bytes(),
            pieces: pieces.iter().map(encode).collect(),
        });
        let patience = self.trust.lock().timeout(peer);
        let chunks = match self.call(peer, request, patience).await? {
            response::Kind::Chunks(answer) if answer.chunks.len() == pieces.len() => answer.chunks,
            _ => return Err(unexpected()),
        };
        self.activity.fetched_bytes.add(chunks.iter().map(|chunk| chunk.data.len() as u64).sum());

        let arrival = |chunk: peer::Chunk| match &*chunk.refusal {
            "" => Ok(Arrival::sent_by(peer, chunk.data)),
            refusal => Err(Error::Lost(peer_text(refusal))),
        };
        Ok(chunks.into_iter().map(arrival).collect())
    }
}
