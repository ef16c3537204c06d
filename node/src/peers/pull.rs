//! The asking side of the exchange: learn a peer's heads, then fetch what is missing.
//!
//! Nothing here trusts the peer. A batch is taken on its author's signature, and
//! only where it continues a chain that is known.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};

use futures::future::{join, join_all};
use itertools::Itertools;
use rayon::prelude::*;
use surety_proto::{
    Invalid,
    batch::{Batch, Signed},
    ids::{BatchHash, HolderId, OrgId},
    peer::{self, request, response},
    record::{FeedId, Topic},
};
use tokio::{sync::OwnedMutexGuard, time::timeout};

use super::{CALL_TIMEOUT, Peers, session::contacts, unexpected};
use crate::{
    env::link::REQUEST_BYTES,
    error::{Error, Result},
    feeds::Outline,
};

/// With their landmarks, this many fit in a request.
const WANTS_PER_FETCH: usize = 100;
const FETCH_TIMEOUT: Duration = Duration::from_secs(120);
/// A peer that has far to catch up may take long. One that dies fails the call at once.
const CATCH_UP_TIMEOUT: Duration = Duration::from_mins(30);
/// How often a pull looks whether the one that it waits for is stuck.
const TURN_TIMEOUT: Duration = Duration::from_secs(1);

pub type Heads = BTreeMap<FeedId, Vec<BatchHash>>;

/// How much of a peer's news has been heard.
#[derive(Default)]
pub struct Cursors {
    run: u64,
    positions: BTreeMap<OrgId, u64>,
}

/// What a peer sent, with the signatures checked.
struct Opened {
    batches: Vec<Result<(Batch, Duration), Invalid>>,
    excuses: Vec<Outline>,
}

impl Opened {
    fn of(sent: peer::Batches) -> Self {
        let open = |relayed: peer::Relayed| {
            let batch = Signed { bytes: relayed.batch, signature: relayed.signature }.open()?;
            Ok((batch, Duration::from_millis(relayed.age_ms)))
        };
        let excuses = sent.checkpoints.into_iter().flat_map(open).map(|(batch, _)| Outline::of(&batch));
        Self { batches: sent.batches.into_par_iter().map(open).collect(), excuses: excuses.collect() }
    }
}

impl Peers {
    /// The peer's heads that changed since `cursors`, which are moved on.
    pub(super) async fn poll(
        &self,
        peer: HolderId,
        orgs: &BTreeSet<OrgId>,
        cursors: &mut Cursors,
        wait: bool,
    ) -> Result<Heads> {
        let cursor = |org: &OrgId| peer::Cursor {
            org: org.to_bytes(),
            position: cursors.positions.get(org).copied().unwrap_or(0),
            unheard: self.unheard(*org).into_iter().map(HolderId::to_bytes).collect(),
        };
        let poll = peer::Poll {
            run: cursors.run,
            cursors: orgs.iter().map(cursor).collect(),
            wait,
            caller_run: self.run,
        };
        let news = match self.call(peer, request::Kind::Poll(poll), CALL_TIMEOUT).await {
            Ok(response::Kind::News(news)) => Ok(news),
            other => Err(other.err().unwrap_or_else(unexpected)),
        };
        let news = news.inspect_err(|why| self.note_silence(peer, why))?;
        if !news.revocations.is_empty() {
            self.take(peer::Batches { batches: news.revocations, ..Default::default() }).await?;
        }
        let positions =
            news.cursors.iter().filter_map(|cursor| Some((cursor.org[..].try_into().ok()?, cursor.position)));
        let positions: BTreeMap<_, _> = positions.collect();
        for &org in orgs.iter().filter(|org| !positions.contains_key(*org)) {
            self.introduce(peer, org).await?;
        }
        // Only now, since the poll may be dropped at any wait, and its heads with it.
        *cursors = Cursors { run: news.run, positions };
        let heads = news.heads.iter().filter_map(|head| {
            Some((FeedId::try_from(head.feed.as_ref()).ok()?, BatchHash::try_from(&head.hash[..]).ok()?))
        });
        Ok(heads.filter(|(feed, _)| orgs.contains(&feed.org)).fold(
            Heads::new(),
            |mut heads, (feed, hash)| {
                heads.entry(feed).or_default().push(hash);
                heads
            },
        ))
    }

    /// Shows this node's admission to a peer that was off when it happened.
    async fn introduce(&self, peer: HolderId, org: OrgId) -> Result<()> {
        let chain = self.ledger.read(move |state, _| {
            let heads =
                state.feeds.heads_since(org, 0, peer).filter(|(feed, _)| feed.topic == Topic::Members);
            let chains = heads
                .flat_map(|(feed, head)| state.feeds.chain(&feed).leading_to(&head.hash, &BTreeSet::new()));
            chains.map(|known| known.slot).collect_vec()
        });
        let mut slots = &chain.await[..];
        while !slots.is_empty() {
            let batches = self.load(slots.to_vec(), REQUEST_BYTES / 2).await?;
            slots = &slots[batches.len().max(1)..];
            self.call(
                peer,
                request::Kind::Introduce(peer::Batches { batches, ..Default::default() }),
                CALL_TIMEOUT,
            )
            .await?;
        }
        Ok(())
    }

    /// Fetches until this node has all of `heads`. One bad feed holds up no other.
    pub(super) async fn pull(&self, peer: HolderId, heads: &Heads) -> Result<()> {
        // Members come in a commit of their own, since the other feeds are checked against them.
        let stage = |feed: &FeedId| (feed.org, feed.topic != Topic::Members);
        let heads =
            heads.iter().flat_map(|(feed, hashes)| hashes.iter().map(|hash| (*feed, *hash))).collect_vec();
        let mut outcome = Ok(());
        for heads in heads.chunk_by(|left, right| stage(&left.0) == stage(&right.0)).collect_vec() {
            outcome = match self.pull_stage(peer, heads[0].0.org, heads.to_vec()).await {
                Err(silence @ Error::Unreachable(_)) => return Err(silence),
                result => outcome.and(result),
            };
        }
        outcome
    }

    /// Another peer's pull keeps its turn for as long as it brings batches.
    async fn turn(&self, org: OrgId) -> Option<OwnedMutexGuard<()>> {
        let turn = self.pulling.lock().entry(org).or_default().clone();
        let (mut turn, mut position) = (pin!(turn.lock_owned()), None);
        loop {
            if let Ok(turn) = timeout(TURN_TIMEOUT, &mut turn).await {
                return Some(turn);
            }
            let latest = self.ledger.read(move |state, _| state.feeds.position(org)).await;
            if position.replace(latest) == Some(latest) {
                return None;
            }
        }
    }

    async fn pull_stage(&self, peer: HolderId, org: OrgId, heads: Vec<(FeedId, BatchHash)>) -> Result<()> {
        if self.wants(heads.clone(), BTreeMap::new()).await.is_empty() {
            return Ok(());
        }
        let _turn = self.turn(org).await;
        let (mut seen, mut reached, mut was_idle, mut fetched) =
            (BTreeSet::new(), BTreeMap::new(), false, None);
        loop {
            if fetched.is_none() {
                fetched = self.fetch(peer, self.wants(heads.clone(), reached.clone()).await).await?;
            }
            let Some(opened) = fetched else { return Ok(()) };

            // The next lot travels while this one is committed.
            let mut ahead = reached.clone();
            ahead.extend(opened.batches.iter().flatten().map(|(batch, _)| (batch.feed, batch.link.hash)));
            let left = heads.iter().copied().filter(|(feed, hash)| ahead.get(feed) != Some(hash)).collect();
            let wants = self.wants(left, ahead).await;
            let (outcome, next) = join(self.commit(opened), self.fetch(peer, wants)).await;
            let (taken, refusal) = outcome?;
            fetched = next?.filter(|_| refusal.is_none());

            let seen_before = seen.len();
            seen.extend(taken.iter().map(|&(_, hash)| hash));
            reached.extend(taken);
            // The peer may have compacted a feed in the middle of its answer, so it gets one more try.
            if std::mem::replace(&mut was_idle, seen.len() == seen_before) && was_idle {
                let why =
                    refusal.map_or("it does not have batches that it announced".to_owned(), |fault| fault.0);
                return Err(Error::Failed(format!("refused what holder {} sent: {why}", peer.short())));
            }
        }
    }

    async fn fetch(&self, peer: HolderId, wants: Vec<peer::Want>) -> Result<Option<Opened>> {
        if wants.is_empty() {
            return Ok(None);
        }
        match self.call(peer, request::Kind::Fetch(peer::Fetch { wants }), FETCH_TIMEOUT).await? {
            response::Kind::Batches(batches) => Ok(Some(self.tasks.blocking(|| Opened::of(batches)).await)),
            _ => Err(unexpected()),
        }
    }

    /// `reached` has the last batch that came of each feed. After a fork the landmarks
    /// alone can lie so far back that every answer would repeat the one before.
    async fn wants(
        &self,
        heads: Vec<(FeedId, BatchHash)>,
        reached: BTreeMap<FeedId, BatchHash>,
    ) -> Vec<peer::Want> {
        let wants = self.ledger.read(move |state, _| {
            let missing = heads.iter().filter(|(feed, hash)| {
                state.inventory.setup().orgs.contains_key(&feed.org) && !state.feeds.chain(feed).has_had(hash)
            });
            let want = |&(feed, hash): &(FeedId, BatchHash)| {
                let have = state.feeds.chain(&feed).landmarks().chain(reached.get(&feed).copied());
                let head = Some(peer::Head { feed: Some(feed.into()), hash: hash.to_bytes() });
                peer::Want { head, have: have.map(BatchHash::to_bytes).collect() }
            };
            missing.take(WANTS_PER_FETCH).map(want).collect()
        });
        wants.await
    }

    pub(super) async fn take(&self, batches: peer::Batches) -> Result<()> {
        self.commit(self.tasks.blocking(|| Opened::of(batches)).await).await.map(drop)
    }

    /// Commits the batches that hold up, and gives them and the first reason why one did not.
    async fn commit(
        &self,
        Opened { batches, excuses }: Opened,
    ) -> Result<(Vec<(FeedId, BatchHash)>, Option<Invalid>)> {
        let outcomes = self.ledger.commit(move |draft| {
            let outcomes = batches.into_iter().map(|opened| {
                let (batch, age) = opened?;
                let name = (batch.feed, batch.link.hash);
                draft.receive(batch, age, &excuses).map(|()| name)
            });
            Ok(outcomes.collect_vec())
        });
        let (taken, refusals): (Vec<_>, Vec<_>) = outcomes.await?.into_iter().partition_result();
        self.activity.refused_batches.add(refusals.len() as u64);
        Ok((taken, refusals.into_iter().next()))
    }

    /// Takes all that the peer has now.
    pub async fn pull_from(&self, peer: HolderId) -> Result<()> {
        let contact = self.ledger.read(move |state, _| contacts(state).remove(&peer)).await;
        let Some(orgs) = contact.map(|contact| contact.orgs) else { return Ok(()) };
        let mut cursors = Cursors::default();
        let mut heads = self.poll(peer, &orgs, &mut cursors, false).await?;
        if cursors.positions.len() < orgs.len() {
            heads.extend(self.poll(peer, &orgs, &mut cursors, false).await?);
        }
        self.pull(peer, &heads).await?;
        let refusing = self.ledger.read(move |state, _| {
            let mut unanswered = orgs.iter().filter(|org| !cursors.positions.contains_key(org));
            unanswered.find_map(|&org| state.views.org(org)).map(|org| org.slug().clone())
        });
        refusing.await.map_or(Ok(()), |org| {
            Err(Error::Denied(format!("it does not take this node for a fellow member of {org}")))
        })
    }

    /// Waits until the peer has taken all that this node has, and takes what it made of that.
    pub async fn push_to(&self, peer: HolderId) -> Result<()> {
        self.call(peer, request::Kind::CatchUp(peer::Done {}), CATCH_UP_TIMEOUT).await?;
        self.pull_from(peer).await
    }

    pub async fn all(&self) -> Vec<HolderId> {
        self.ledger.read(|state, _| contacts(state).into_keys().collect()).await
    }

    /// Makes sure of the latest news before a command acts on it. Silent peers are passed over.
    pub async fn refresh(&self) {
        let peers = self.all().await.into_iter().filter(|&peer| self.presence(peer).is_worth_calling());
        join_all(peers.map(|peer| self.pull_from(peer))).await;
    }
}
