//! Finds files, and says of each where it can be had.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use rayon::prelude::*;
use smallvec::SmallVec;
use surety_proto::{
    api,
    confidence::Confidence,
    query::Query,
    text::to_fields,
    time::{Now, WallTime},
};

use super::describe::{self, Presences};
use crate::{
    env::Clock,
    error::Result,
    ledger::{Caller, Ledger, State},
    peers::Peers,
    views::{Hit, Member, OrgView, Tier},
};

const DEFAULT_HITS: u32 = 50;
const LARGEST_PAGE: u32 = 10_000;
const PAGE_BYTES: usize = 3 << 20;

pub struct Search {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) clock: Arc<dyn Clock>,
}

fn describe_hit(
    state: &State,
    (label, org): (&str, &OrgView),
    Hit { file, path }: Hit,
    presences: &Presences,
    now: Now,
) -> api::Hit {
    let (root, content, standing) =
        (org.root(file.root), org.blobs[file.blob].content, org.standing_of(file.blob, now.moment));
    let verdict = org.judge(&standing, &[]);
    let usable = standing.marks.iter().filter(|mark| org.confidence(&standing, mark) >= Confidence::Stale);
    let mut holders: SmallVec<_, 8> = usable.map(|mark| &org.members[mark.holder]).collect();
    holders.sort_by_key(|member| member.profile.as_ref());
    let answers = |member: &&Member| {
        member.id == state.me || presences.get(&member.id).is_some_and(|peer| peer.is_reachable(now.moment))
    };
    let reachable = holders.iter().any(answers);
    let whereabouts = |member: &&Member| api::Whereabouts {
        name: member.name(),
        site: member.site().unwrap_or_default().to_owned(),
        last_heard_at: describe::time(
            now,
            presences.get(&member.id).and_then(|peer| peer.heard_at).max(member.last_signed_at),
        ),
    };
    let (path, path_raw) = to_fields(path.as_bytes());
    let versions = org.names.state(file.path, &org.members);
    let version = versions.shown().find(|version| version.body.content() == Some(&file.blob));
    api::Hit {
        org: label.to_owned(),
        root: root.name(),
        path,
        path_raw,
        size: content.size,
        sha256: content.hash.to_string(),
        verified: verdict.count.verified,
        min_verified: verdict.policy.min_verified,
        reachable,
        holders: holders.iter().map(|member| member.name()).collect(),
        get_from: holders.iter().filter(|_| !reachable).map(whereabouts).collect(),
        versions: org.names.versions(file.path),
        kinds: org.notes_on(root, file.path).flat_map(|note| &note.kinds).sorted().dedup().cloned().collect(),
        modified_at: version.map(|version| WallTime::from(version.mtime).into()),
        ..Default::default()
    }
}

struct Question {
    caller: Caller,
    query: Query,
    /// The place of the page's first hit.
    first: usize,
    limit: usize,
    presences: Presences,
}

impl Question {
    fn is_at_hand(&self, state: &State) -> bool {
        self.caller.orgs(state).all(|org| org.has_at_hand(&self.query))
    }

    fn answer(&self, state: &State, now: Now) -> api::SearchResponse {
        let &Self { caller, ref query, first, limit, ref presences } = self;
        let search = |org| {
            let label = (!query.orgs.is_empty()).then(|| caller.label(state, org));
            let matches = OrgView::search(org, label.as_deref().unwrap_or_default(), query);
            (!matches.is_empty()).then(|| (matches, label.unwrap_or_else(|| caller.label(state, org)), org))
        };
        // Without words, a search is over before another thread would wake.
        let mut found: Vec<_> = if query.words.is_empty() {
            caller.orgs(state).filter_map(search).collect()
        } else {
            caller.orgs(state).collect_vec().into_par_iter().filter_map(search).collect()
        };
        found.sort_by(|left, right| left.1.cmp(&right.1));
        let tiers = || Tier::IN_ORDER.into_iter().flat_map(|tier| found.iter().map(move |org| (tier, org)));
        let counts: SmallVec<_, 24> = tiers().map(|(tier, (matches, ..))| matches.count(tier)).collect();
        let total: usize = counts.iter().sum();
        let (mut before, mut hits) = (0, Vec::with_capacity(limit.min(total.saturating_sub(first))));
        for ((tier, (matches, label, org)), count) in tiers().zip(counts) {
            let skipped = first.saturating_sub(before);
            before += count;
            if skipped < count && hits.len() < limit {
                let listed = matches.first(tier, skipped + limit - hits.len()).into_iter().skip(skipped);
                hits.extend(listed.map(|hit| api::Hit {
                    rank: tier as u32,
                    ..describe_hit(state, (label, org), hit, presences, now)
                }));
            }
        }
        let mut leaves_room = describe::leaves_room::<api::Hit>(PAGE_BYTES);
        hits.truncate(hits.iter().take_while_inclusive(|hit| leaves_room(hit)).count());
        let next = Some(first + hits.len()).filter(|&next| next < total);
        api::SearchResponse {
            total: total as u64,
            hits,
            next_page_token: next.map(|next| next.to_string()).unwrap_or_default(),
            took: None,
        }
    }
}

fn timed(clock: &dyn Clock, began: Duration, answer: api::SearchResponse) -> api::SearchResponse {
    api::SearchResponse { took: clock.uptime().saturating_sub(began).try_into().ok(), ..answer }
}

impl Search {
    pub async fn search(&self, caller: Caller, request: api::SearchRequest) -> Result<api::SearchResponse> {
        let question = Question {
            caller,
            query: Query::parse(&request.query)?.within(&request.roots),
            first: describe::page_start(&request.page_token)? as usize,
            limit: request.limit.unwrap_or(DEFAULT_HITS).min(LARGEST_PAGE) as usize,
            presences: self.peers.presences(),
        };
        let clock = self.clock.clone();
        let at_hand = self.ledger.glance(|state, now| {
            let began = clock.uptime();
            question.is_at_hand(state).then(|| timed(&*clock, began, question.answer(state, now)))
        });
        if let Some(answer) = at_hand {
            return Ok(answer);
        }
        Ok(self
            .ledger
            .read(move |state, now| timed(&*clock, clock.uptime(), question.answer(state, now)))
            .await)
    }
}
