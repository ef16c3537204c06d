//! The other members: whether they answer, and the exchange of feeds with them.
//!
//! Each node pulls. It keeps one poll open to each peer, which the peer answers as
//! soon as it has urgent news, or else after a few seconds. That one call is thus the push,
//! the heartbeat and the clock check, and at rest its size does not depend on the files.

mod profile;
mod pull;
mod serve;
mod session;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use surety_proto::{
    ids::{HolderId, OrgId},
    peer::{Request, Response, request, response},
    text::printable,
    time::Moment,
};

pub use self::profile::Announcer;
use self::session::Session;
use crate::{
    activity::Activity,
    env::{Env, Tasks, link::Link},
    error::{Error, Result},
    ledger::Ledger,
};

/// How long a poll is held when there is no news.
const POLL_HOLD: Duration = Duration::from_secs(3);
/// How long a poll, or any quick call, may take before the peer counts as silent.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(7);
/// A stopped peer must show as unreachable within ten seconds.
const FRESH: Duration = Duration::from_secs(8);
const _: () =
    assert!(POLL_HOLD.as_secs() < CALL_TIMEOUT.as_secs() && CALL_TIMEOUT.as_secs() < FRESH.as_secs());

/// What this node's calls have shown of a peer.
#[derive(Debug, Clone, Default)]
pub struct Presence {
    pub heard_at: Option<Moment>,
    /// Why the latest poll failed.
    silence: Option<String>,
    pub clock_skew_ms: Option<i64>,
    /// When polls last showed two running nodes to have its key.
    pub twin_seen_at: Option<Moment>,
}

impl Presence {
    /// Why the peer counts as unreachable, if it does.
    pub fn unreachable(&self, now: Moment) -> Option<String> {
        let quiet =
            if self.heard_at.is_some() { "it has stopped answering" } else { "it has not answered yet" };
        (!self.is_reachable(now)).then(|| self.silence.clone().unwrap_or_else(|| quiet.to_owned()))
    }

    pub fn is_reachable(&self, now: Moment) -> bool {
        self.silence.is_none() && self.heard_at.is_some_and(|heard_at| now < heard_at + FRESH)
    }

    /// Whether a call is worth its wait: the peer answers, or has not been tried yet.
    pub fn is_worth_calling(&self) -> bool {
        self.silence.is_none()
    }
}

pub struct Peers {
    ledger: Arc<Ledger>,
    link: Arc<dyn Link>,
    tasks: Tasks,
    activity: Arc<Activity>,
    /// Tells this start of the node from others, whose cursors are void.
    run: u64,
    presences: Mutex<BTreeMap<HolderId, Presence>>,
    sessions: Mutex<BTreeMap<HolderId, Arc<Session>>>,
    /// Keeps several peers from sending the same news at once.
    pulling: Mutex<BTreeMap<OrgId, Arc<tokio::sync::Mutex<()>>>>,
}

impl Peers {
    pub async fn start(env: &Env, ledger: Arc<Ledger>, activity: Arc<Activity>) -> Arc<Self> {
        let (link, tasks, run) = (env.link.clone(), env.tasks.clone(), env.random.id());
        let (presences, sessions, pulling) = Default::default();
        let peers = Arc::new(Self { ledger, link, tasks, activity, run, presences, sessions, pulling });
        peers.update_sessions().await;
        env.tasks.spawn(peers.clone().follow_membership());
        peers
    }

    pub fn presences(&self) -> BTreeMap<HolderId, Presence> {
        self.presences.lock().clone()
    }

    pub fn presence(&self, peer: HolderId) -> Presence {
        self.presences.lock().get(&peer).cloned().unwrap_or_default()
    }

    /// Silence is [`Error::Unreachable`], and a refusal is [`Error::Denied`].
    pub async fn call(
        &self,
        peer: HolderId,
        request: request::Kind,
        patience: Duration,
    ) -> Result<response::Kind> {
        let is_bulk =
            matches!(request, request::Kind::Read(_) | request::Kind::Lease(_) | request::Kind::Prove(_));
        let request = Request { kind: Some(request) }.encode_to_vec().into();
        let call =
            if is_bulk { self.link.call_in_bulk(peer, request) } else { self.link.call(peer, request) };
        let response = tokio::time::timeout(patience, call).await;
        let silence = || Err(format!("no answer within {}", humantime::format_duration(patience)));
        let response =
            response.unwrap_or_else(|_| silence()).map_err(|why| Error::Unreachable(printable(why)))?;
        let response =
            Response::decode(response).ok().and_then(|response| response.kind).ok_or_else(unexpected)?;

        let mut presences = self.presences.lock();
        let (presence, now) = (presences.entry(peer).or_default(), self.ledger.now());
        (presence.heard_at, presence.silence) = (Some(now.moment), None);
        match response {
            response::Kind::Refused(why) => Err(Error::Denied(peer_text(&why))),
            response::Kind::News(ref news) => {
                presence.clock_skew_ms = Some(news.clock.saturating_sub(now.wall.0));
                Ok(response)
            }
            _ => Ok(response),
        }
    }

    fn note_silence(&self, peer: HolderId, why: &Error) {
        self.presences.lock().entry(peer).or_default().silence = Some(why.to_string());
    }
}

pub fn unexpected() -> Error {
    Error::Unreachable("its answer made no sense; it may be stopping, or run another version".to_owned())
}

/// A peer's words, made safe to show.
pub fn peer_text(text: &str) -> String {
    printable(&text[..text.floor_char_boundary(500)])
}
