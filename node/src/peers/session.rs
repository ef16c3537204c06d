//! Keeps one poll open to every peer, and fetches the news that it brings.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use surety_proto::{
    ids::{HolderId, OrgId},
    name::Address,
};
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Peers,
    pull::{Cursors, Heads},
};
use crate::{backoff::Backoff, ledger::State};

const FIRST_RETRY: Duration = Duration::from_millis(250);
/// A peer that comes back calls first, so this only bounds the end of a partition.
const POLL_RETRIES: Backoff = Backoff::new(FIRST_RETRY, Duration::from_secs(5));
const PULL_RETRIES: Backoff = Backoff::new(FIRST_RETRY, Duration::from_secs(30));
const WORKER: &str = "exchange";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Contact {
    pub orgs: BTreeSet<OrgId>,
    addresses: BTreeSet<Address>,
}

#[derive(Default)]
pub struct Session {
    contact: Mutex<Contact>,
    /// The runs that the peer's latest polls came from, newest first, each unlike the one before.
    peer_runs: Mutex<VecDeque<u64>>,
    /// The peer is no longer in any of this node's orgs.
    ended: CancellationToken,
    /// The open poll is out of date.
    restart: Notify,
    /// The peer showed a sign of life, so waiting to retry is pointless.
    retry: Notify,
    wanted: Mutex<Heads>,
    has_wants: Notify,
}

/// Every other member of this node's orgs.
pub fn contacts(state: &State) -> BTreeMap<HolderId, Contact> {
    let mut contacts = BTreeMap::<_, Contact>::new();
    for (&org, inviter) in &state.inventory.setup().orgs {
        let members = state.views.org(org).into_iter().flat_map(|org| org.members.iter());
        let mut known: BTreeMap<_, _> = members
            .map(|(_, member)| (member.id, member.profile.as_ref().map(|own| &own.addresses)))
            .collect();
        if state.views.org(org).is_none_or(|org| org.roster.grant(inviter.id).is_some()) {
            known.entry(inviter.id).or_default().get_or_insert(&inviter.addresses);
        }
        for (id, addresses) in known.into_iter().filter(|&(id, _)| id != state.me) {
            let contact = contacts.entry(id).or_default();
            contact.orgs.insert(org);
            contact.addresses.extend(addresses.into_iter().flatten().cloned());
        }
    }
    contacts
}

impl Peers {
    pub(super) async fn follow_membership(self: Arc<Self>) {
        loop {
            let reshaped = self.ledger.reshaped();
            self.update_sessions().await;
            reshaped.await;
        }
    }

    pub(super) async fn update_sessions(self: &Arc<Self>) {
        self.activity.doing(WORKER, "waiting for news");
        let contacts = self.ledger.read(|state, _| contacts(state)).await;
        for (peer, session) in self.sessions.lock().extract_if(.., |peer, _| !contacts.contains_key(peer)) {
            session.ended.cancel();
            self.link.forget(peer);
        }
        for (peer, contact) in contacts {
            self.update_session(peer, contact);
        }
    }

    /// The members of an org whose news must come by way of others.
    pub(super) fn unheard(&self, org: OrgId) -> Vec<HolderId> {
        let now = self.ledger.now().moment;
        let sessions = self.sessions.lock().clone().into_iter();
        let members = sessions.filter(|(_, session)| session.contact.lock().orgs.contains(&org));
        members.map(|(peer, _)| peer).filter(|&peer| self.presence(peer).unreachable(now).is_some()).collect()
    }

    /// Adds addresses from a ticket, until the peer's own records say otherwise.
    pub fn expect_also(&self, peer: HolderId, addresses: &[Address]) {
        let known = self.sessions.lock().get(&peer).map(|session| session.contact.lock().addresses.clone());
        self.link.expect(peer, addresses.iter().cloned().chain(known.unwrap_or_default()).collect());
    }

    fn update_session(self: &Arc<Self>, peer: HolderId, contact: Contact) {
        let mut sessions = self.sessions.lock();
        let is_new = !sessions.contains_key(&peer);
        let session = sessions.entry(peer).or_default().clone();
        let mut known = session.contact.lock();
        if *known != contact {
            self.link.expect(peer, contact.addresses.iter().cloned().collect());
            *known = contact;
            session.restart.notify_one();
        }
        drop(known);
        if is_new {
            // The open polls do not list it among the unheard, so its addresses would come late.
            sessions.values().for_each(|session| session.restart.notify_one());
            let until_ended = || session.ended.clone();
            self.tasks.spawn(
                until_ended()
                    .run_until_cancelled_owned(self.clone().keep_polling(peer, session.clone()))
                    .map(drop),
            );
            self.tasks.spawn(
                until_ended()
                    .run_until_cancelled_owned(self.clone().keep_pulling(peer, session.clone()))
                    .map(drop),
            );
        }
    }

    /// A peer that polls is alive, and if it has restarted, the poll to it is dead.
    pub(super) fn note_poll_from(&self, peer: HolderId, run: u64) {
        let Some(session) = self.sessions.lock().get(&peer).cloned() else { return };
        let mut runs = session.peer_runs.lock();
        if runs.front() == Some(&run) {
            session.retry.notify_waiters();
            return;
        }
        runs.push_front(run);
        runs.truncate(5);
        // One late poll of a run that has ended is possible. A run that keeps coming back has not ended.
        if runs.iter().filter(|&&earlier| earlier == run).count() > 2 {
            self.presences.lock().entry(peer).or_default().twin_seen_at = Some(self.ledger.now().moment);
        } else {
            session.restart.notify_one();
        }
    }

    async fn keep_polling(self: Arc<Self>, peer: HolderId, session: Arc<Session>) {
        let (mut cursors, mut retries, mut is_in_touch) = (Cursors::default(), POLL_RETRIES, false);
        loop {
            let orgs = session.contact.lock().orgs.clone();
            let round = async {
                match self.poll(peer, &orgs, &mut cursors, is_in_touch).await {
                    Ok(heads) => {
                        retries = POLL_RETRIES;
                        if !heads.is_empty() {
                            session.wanted.lock().extend(heads);
                            session.has_wants.notify_one();
                        }
                        true
                    }
                    Err(_) => {
                        let _ = timeout(retries.step(), session.retry.notified()).await;
                        false
                    }
                }
            };
            is_in_touch = tokio::select! {
                biased;
                () = session.restart.notified() => false,
                answered = round => answered,
            };
        }
    }

    /// Apart from the poll, so that a long fetch does not look like silence.
    async fn keep_pulling(self: Arc<Self>, peer: HolderId, session: Arc<Session>) {
        let mut retries = PULL_RETRIES;
        loop {
            session.has_wants.notified().await;
            let heads = std::mem::take(&mut *session.wanted.lock());
            if self.activity.ended(WORKER, self.pull(peer, &heads).await).is_some() {
                retries = PULL_RETRIES;
                continue;
            }
            // Heads that have come since are newer.
            for (feed, hashes) in heads {
                session.wanted.lock().entry(feed).or_insert(hashes);
            }
            let _ = timeout(retries.step(), session.has_wants.notified()).await;
            session.has_wants.notify_one();
        }
    }
}
