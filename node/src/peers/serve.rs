//! The answering side of the exchange. A caller hears only of the orgs that it is in and the
//! roots that it has, and cannot tell any other from one that does not exist (P6).

use std::collections::BTreeSet;

use itertools::Itertools;
use surety_proto::{
    batch::Batch,
    ids::{BatchHash, HolderId, OrgId},
    peer,
    record::{FeedId, Record, to_millis},
};
use tokio::time::{Instant, timeout_at};

use super::{POLL_HOLD, Peers};
use crate::{
    error::Result,
    feeds::Slot,
    ledger::{Caller, State},
};

/// An answer is cut after about this much, to bound the memory of both sides.
const FETCH_BYTES: usize = 4 << 20;

/// The membership batches that show a revoked member its revocation, and none that came later.
fn notice(state: &State, org: OrgId, holder: HolderId) -> Option<Vec<Slot>> {
    let org = state.views.org(org).filter(|org| org.roster.is_revoked(holder))?;
    let revokes =
        |record: &Record| matches!(record, Record::Revocation { holder: revoked, .. } if *revoked == holder);
    // A new owner's charter repeats the revocation, among members that may have come since.
    let rank = |batch: &&Batch| {
        (!matches!(batch.records.first(), Some(Record::Charter(_))), batch.feed.author == org.roster.owner)
    };
    let batch = org.membership.iter().filter(|batch| batch.records.iter().any(revokes)).max_by_key(rank)?;
    Some(
        state
            .feeds
            .chain(&batch.feed)
            .leading_to(&batch.link.hash, &BTreeSet::new())
            .iter()
            .map(|known| known.slot)
            .collect(),
    )
}

/// What a caller has of one org.
#[derive(Clone)]
struct Heard {
    org: OrgId,
    position: u64,
    /// This node, and the members that the caller cannot hear.
    heralds: BTreeSet<HolderId>,
}

/// The news, the batches that revoke the caller, and whether any of it is urgent. What the caller hears from
/// its author can wait for the heartbeat, or else each batch would end a poll between every two members.
fn news(state: &State, from: HolderId, cursors: &[Heard]) -> (peer::News, Vec<Slot>, bool) {
    let (caller, mut news, mut is_urgent) = (Caller::Peer(from), peer::News::default(), false);
    for Heard { org, position, heralds } in
        cursors.iter().filter(|heard| caller.org(state, heard.org).is_some())
    {
        let latest = state.feeds.position(*org);
        news.cursors.push(peer::Cursor { org: org.to_bytes(), position: latest, unheard: Vec::new() });
        for (feed, head) in state.feeds.heads_since(*org, *position, from) {
            if caller.may_fetch(state, &feed) {
                is_urgent |= heralds.contains(&state.herald(&feed));
                news.heads.push(peer::Head { feed: Some(feed.into()), hash: head.hash.to_bytes() });
            }
        }
    }
    let notices = cursors.iter().filter_map(|heard| notice(state, heard.org, from)).flatten().collect_vec();
    is_urgent |= !notices.is_empty();
    (news, notices, is_urgent)
}

/// The batches that were asked for, and the checkpoints that excuse where their chains begin.
fn wanted(state: &State, from: HolderId, wants: &[peer::Want]) -> (Vec<Slot>, Vec<Slot>) {
    let (mut batches, mut excuses) = (Vec::new(), Vec::new());
    let mut add = |want: &peer::Want| {
        let head = want.head.as_ref()?;
        let feed = FeedId::try_from(head.feed.as_ref())
            .ok()
            .filter(|feed| Caller::Peer(from).may_fetch(state, feed))?;
        let have = want.have.iter().flat_map(|hash| BatchHash::try_from(&hash[..])).collect();
        let chain = state.feeds.chain(&feed);
        let missing = chain.leading_to(&head.hash[..].try_into().ok()?, &have);
        let start = missing.first()?.outline.previous.filter(|previous| chain.get(previous).is_none());
        excuses.extend(start.and_then(|previous| chain.excuse_for(previous)));
        batches.extend(missing.iter().map(|known| known.slot));
        // No batch is smaller than this, so more could not be sent anyway.
        Some(batches.len() > FETCH_BYTES / 128)
    };
    wants.iter().any(|want| add(want) == Some(true));
    (batches, excuses)
}

impl Peers {
    pub async fn answer_poll(&self, from: HolderId, poll: peer::Poll) -> Result<peer::News> {
        self.note_poll_from(from, poll.caller_run);
        let cursors = poll.cursors.iter().filter_map(|cursor| {
            Some(Heard {
                org: OrgId::try_from(&cursor.org[..]).ok()?,
                position: if poll.run == self.run { cursor.position } else { 0 },
                heralds: cursor
                    .unheard
                    .iter()
                    .flat_map(|id| HolderId::try_from(&id[..]))
                    .chain([self.ledger.me()])
                    .collect(),
            })
        });
        let cursors = cursors.unique_by(|heard| heard.org).collect_vec();
        let heralds = cursors.iter().flat_map(|heard| &heard.heralds).copied().collect();
        let deadline = Instant::now() + POLL_HOLD;
        loop {
            let (changed, cursors) = (self.ledger.news_from(&heralds), cursors.clone());
            let (news, notices, is_urgent) =
                self.ledger.read(move |state, _| news(state, from, &cursors)).await;
            if is_urgent
                || !poll.wait
                || Instant::now() >= deadline
                || timeout_at(deadline, changed).await.is_err()
            {
                let revocations = self.load(notices, FETCH_BYTES).await?;
                return Ok(peer::News {
                    run: self.run,
                    clock: self.ledger.now().wall.0,
                    revocations,
                    ..news
                });
            }
        }
    }

    pub async fn answer_fetch(&self, from: HolderId, fetch: peer::Fetch) -> Result<peer::Batches> {
        let (batches, excuses) = self.ledger.read(move |state, _| wanted(state, from, &fetch.wants)).await;
        Ok(peer::Batches {
            checkpoints: self.load(excuses, FETCH_BYTES).await?,
            batches: self.load(batches, FETCH_BYTES).await?,
        })
    }

    /// Takes signed membership from anyone, and says nothing of what became of it.
    pub async fn answer_introduce(&self, batches: peer::Batches) {
        let _ = self.take(batches).await;
    }

    /// The first of the batches: as many as fit in `room`, and at least one unless it was just retired.
    pub(super) async fn load(&self, slots: Vec<Slot>, room: usize) -> Result<Vec<peer::Relayed>> {
        if slots.is_empty() {
            return Ok(Vec::new());
        }
        let ledger = self.ledger.clone();
        let load = move || {
            let (mut batches, mut size) = (Vec::new(), 0);
            for slot in slots {
                let Some((signed, dates)) = ledger.batch(slot)? else { break };
                size += signed.bytes.len() + signed.signature.len();
                if size > room && !batches.is_empty() {
                    break;
                }
                let age_ms = to_millis(ledger.now().moment.since(dates.first_seen_at));
                batches.push(peer::Relayed { batch: signed.bytes, signature: signed.signature, age_ms });
            }
            Ok(batches)
        };
        self.tasks.blocking(load).await
    }
}
