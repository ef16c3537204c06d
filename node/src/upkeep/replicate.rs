//! Fetches what this node is to keep, and takes over from holders that do not act.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytesize::ByteSize;
use futures::{StreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::{
    ids::{BlobHash, Content, HolderId, OrgId},
    record::HolderKind,
    time::Moment,
};
use tokio::{
    sync::{Notify, Semaphore, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    Planner,
    duties::{Duties, is_own_duty},
    offer,
    planner::Prospect,
};
use crate::{
    activity::{Activity, Meter},
    backoff::Backoff,
    env::Tasks,
    error::{Error, Result},
    ledger::{Caller, Ledger, State},
    peers::{Announcer, Peers},
    transfer::{Intake, Lot, Purpose, Store, Suppliers, lots},
    views::OrgView,
};

const WORKER: &str = "replicate";
const LOTS_AT_ONCE: usize = 6;
/// Lets a burst of news arrive, and keeps planning to a small share of the time.
const SHORTEST_REST: Duration = Duration::from_millis(200);
const PLAN_REST: u32 = 20;
/// Room, silences and retries change with no commit.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const PLAN_LIFE: Duration = Duration::from_secs(30);
/// A holder that is silent for less may only be restarting.
const GRACE: Duration = Duration::from_secs(15);
/// A holder that gains no copy for this long, although it is to, is passed over for the second.
const IDLE: Duration = Duration::from_secs(120);
const PASSED_OVER: Duration = Duration::from_mins(30);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_hours(1));
const FAILURES_KEPT: usize = 200_000;

/// Since when a holder has had something to fetch, and gained nothing.
struct Watch {
    gains: u64,
    since: Instant,
}

struct Failure {
    retries: Backoff,
    retry_at: Instant,
}

#[derive(Default)]
struct Book {
    under_way: BTreeSet<(OrgId, Content)>,
    failures: BTreeMap<(OrgId, Content), Failure>,
    last_error: Option<Error>,
    watches: BTreeMap<(OrgId, HolderId), Watch>,
    waiters: Vec<oneshot::Sender<()>>,
}

pub struct Replicator {
    ledger: Arc<Ledger>,
    peers: Arc<Peers>,
    announcer: Arc<Announcer>,
    store: Arc<Store>,
    intake: Arc<Intake>,
    activity: Arc<Activity>,
    tasks: Tasks,
    started_at: Moment,
    book: Mutex<Book>,
    /// Somebody waits, or a lot has ended.
    is_wanted: Notify,
    meter: Arc<Meter>,
}

impl Replicator {
    pub fn start(
        tasks: Tasks,
        ledger: Arc<Ledger>,
        peers: Arc<Peers>,
        announcer: Arc<Announcer>,
        store: Arc<Store>,
        intake: Arc<Intake>,
        activity: Arc<Activity>,
    ) -> Arc<Self> {
        let (started_at, (book, is_wanted, meter)) = (ledger.now().moment, Default::default());
        let replicator = Arc::new(Self {
            ledger,
            peers,
            announcer,
            store,
            intake,
            activity,
            tasks: tasks.clone(),
            started_at,
            book,
            is_wanted,
            meter,
        });
        let this = replicator.clone();
        tasks.spawn(async move {
            loop {
                let reshaped = this.ledger.reshaped();
                this.activity.ended("store", this.store.adopt().await.and(this.announce().await));
                let _ = timeout(LOOK_EVERY, reshaped).await;
            }
        });
        tasks.spawn(replicator.clone().run());
        replicator
    }

    /// Measures the store, and tells the orgs of its room.
    pub async fn announce(&self) -> Result<()> {
        let (store, ledger) = (self.store.clone(), self.ledger.clone());
        let offers = self.tasks.blocking(move || {
            store.measure();
            ledger.read_blocking(|state, _| {
                state.views.orgs().filter_map(|org| Some((org.id, offer(&store, state, org)?))).collect()
            })
        });
        self.announcer.offer(offers.await).await
    }

    pub fn planner<'a>(&self, state: &State, org: &'a OrgView, now: Moment) -> Planner<'a> {
        let (presences, book) = (self.peers.presences(), self.book.lock());
        let (mut prospects, mut silences) = (Vec::new(), BTreeMap::new());
        for (holder, member) in org.members.iter().filter(|(_, member)| !member.superseded) {
            if member.id == state.me {
                prospects.extend(offer(&self.store, state, org).map(|offer| Prospect {
                    holder,
                    offer,
                    excuse: None,
                }));
                continue;
            }
            let presence = presences.get(&member.id).cloned().unwrap_or_default();
            // Its batches may come through others, and before this node had tried it, silence meant nothing.
            let silence = now.since(presence.heard_at.max(member.last_signed_at).unwrap_or(self.started_at));
            let silence =
                presence.unreachable(now).filter(|_| now >= self.started_at + GRACE).map(|_| silence);
            silences.extend(
                silence.filter(|_| member.kind() != HolderKind::Device).map(|silence| (holder, silence)),
            );
            let is_idle = book
                .watches
                .get(&(org.id, member.id))
                .is_some_and(|watch| watch.gains == member.gains && watch.since.elapsed() >= IDLE);
            let excuse = if silence >= Some(GRACE) {
                Some("does not answer")
            } else {
                is_idle.then_some("has not fetched what it was to")
            };
            prospects.extend(
                member.profile.as_ref().and_then(|profile| profile.offer.clone()).map(|offer| Prospect {
                    holder,
                    offer,
                    excuse,
                }),
            );
        }
        Planner { org, me: state.me, policies: org.policies.clone(), prospects, silences, presences }
    }

    async fn plan(self: &Arc<Self>) -> Vec<Lot> {
        let this = self.clone();
        let plan = self.ledger.read(move |state, now| {
            if this.store.settings.offered_bytes == 0
                && state.inventory.stores().all(|(.., files)| files.damaged.is_empty())
            {
                return Vec::new();
            }
            let planners = state.views.orgs().map(|org| this.planner(state, org, now.moment)).collect_vec();
            let (under_way, waiting) = {
                let book = this.book.lock();
                let waiting = book
                    .failures
                    .iter()
                    .filter(|(_, failure)| failure.retry_at > Instant::now())
                    .map(|(&blob, _)| blob);
                (
                    book.under_way.iter().map(|(_, content)| content.size).sum(),
                    waiting.chain(book.under_way.iter().copied()).collect::<BTreeSet<_>>(),
                )
            };
            let room = this.store.room(state).1.saturating_sub(under_way);
            let duties = Duties::find(
                state,
                &planners,
                room,
                |org, content| waiting.contains(&(org, *content)),
                now.moment,
            );
            this.watch(state, &duties.owed);
            duties.lots
        });
        plan.await
    }

    fn watch(&self, state: &State, owed: &BTreeSet<(OrgId, HolderId)>) {
        let gains =
            |&(org, holder): &(OrgId, HolderId)| Some(state.views.org(org)?.members.get(holder)?.gains);
        let watches = &mut self.book.lock().watches;
        watches.retain(|key, watch| {
            gains(key) == Some(watch.gains)
                && (owed.contains(key) || watch.since.elapsed() >= IDLE)
                && watch.since.elapsed() < IDLE + PASSED_OVER
        });
        for key in owed {
            watches.entry(*key).or_insert(Watch { gains: gains(key).unwrap_or(0), since: Instant::now() });
        }
    }

    async fn run(self: Arc<Self>) {
        let (slots, mut waiters, mut was_idle) = (Arc::new(Semaphore::new(LOTS_AT_ONCE)), Vec::new(), true);
        loop {
            let (changed, began) = (self.ledger.changed(), Instant::now());
            let is_idle = {
                let mut book = self.book.lock();
                waiters.append(&mut book.waiters);
                book.under_way.is_empty()
            };
            let mut lots = self.plan().await;
            let rest = SHORTEST_REST.max(began.elapsed().min(LOOK_EVERY) * PLAN_REST);
            if !lots.is_empty() && was_idle {
                // Another holder may have made the copies, or an offer, since this node last heard.
                self.peers.refresh().await;
                lots = self.plan().await;
            }
            was_idle = lots.is_empty() && is_idle;
            if was_idle {
                self.rest();
                waiters.drain(..).for_each(|waiter| _ = waiter.send(()));
            }
            if lots.is_empty() {
                let news = async {
                    sleep(rest).await;
                    let _ = timeout(LOOK_EVERY, changed).await;
                };
                tokio::select! { biased; () = self.is_wanted.notified() => {} () = news => {} }
                continue;
            }

            let contents = || lots.iter().flat_map(|lot| &lot.contents);
            let (files, bytes) = (contents().count() as u64, contents().map(|content| content.size).sum());
            self.meter.add_work("fetching", files, bytes);
            self.activity.doing(WORKER, format!("fetching {}", ByteSize(bytes).display().si()));
            let stale_at = Instant::now() + PLAN_LIFE;
            for lot in lots {
                let slot = slots.clone().acquire_owned().await;
                let (files, bytes) =
                    (lot.contents.len() as u64, lot.contents.iter().map(|content| content.size).sum());
                if Instant::now() >= stale_at {
                    self.meter.drop_work(files, bytes);
                    continue;
                }
                self.book.lock().under_way.extend(lot.contents.iter().map(|&content| (lot.org, content)));
                let this = self.clone();
                self.tasks.spawn(async move {
                    this.take(lot).await;
                    drop(slot);
                });
            }
        }
    }

    fn rest(&self) {
        self.meter.begin("", 0, 0);
        let mut book = self.book.lock();
        // One that is due and was not planned is no longer wanted, or has no source.
        book.failures.retain(|_, failure| failure.retry_at + LOOK_EVERY > Instant::now());
        let (waiting, error) = (book.failures.len(), book.last_error.clone());
        self.activity.doing(
            WORKER,
            if waiting == 0 {
                "nothing to fetch".to_owned()
            } else {
                format!("fetches to try again: {waiting}")
            },
        );
        self.activity.ended(WORKER, error.filter(|_| waiting > 0).map_or(Ok(()), Err));
    }

    async fn take(self: &Arc<Self>, lot: Lot) {
        let (this, org, planned) = (self.clone(), lot.org, lot.contents.clone());
        // A plan can be half a minute old.
        let check = self.ledger.read(move |state, now| {
            let Some(view) = state.views.org(org).filter(|_| lot.purpose == Purpose::Replica) else {
                return lot;
            };
            let planner = this.planner(state, view, now.moment);
            let is_wanted = |content: &Content| {
                let live =
                    view.blobs.find(content).and_then(|blob| Some((blob, view.counts.group_of(blob)?)));
                live.is_some_and(|(blob, group)| {
                    is_own_duty(state, &planner, blob, &planner.shortfall(&group.standing)).0
                })
            };
            Lot { contents: lot.contents.iter().copied().filter(is_wanted).collect(), ..lot }
        });
        let lot = check.await;
        let outcomes = self.intake.take(lot.clone(), self.meter.clone()).await;

        let book = &mut *self.book.lock();
        for (content, outcome) in lot.contents.into_iter().zip(outcomes) {
            let mut retries =
                book.failures.remove(&(org, content)).map_or(RETRIES, |failure| failure.retries);
            let Err(error) = outcome else { continue };
            if book.failures.len() >= FAILURES_KEPT {
                book.failures.pop_first();
            }
            let retry_at = Instant::now() + retries.step();
            book.failures.insert((org, content), Failure { retries, retry_at });
            book.last_error =
                Some(Error::Failed(format!("cannot copy sha:{}: {error}", content.hash.short())));
        }
        planned.into_iter().for_each(|content| _ = book.under_way.remove(&(org, content)));
        if book.under_way.is_empty() {
            self.is_wanted.notify_one();
        }
    }

    /// Tries all that this node is to fetch. Gives how many blobs failed, and why the last did.
    pub async fn finish(&self, meter: &Meter) -> (u64, Option<Error>) {
        let (waiter, done) = oneshot::channel();
        {
            let mut book = self.book.lock();
            book.failures.clear();
            book.waiters.retain(|waiter| !waiter.is_closed());
            book.waiters.push(waiter);
        }
        self.is_wanted.notify_one();
        let follow = async {
            loop {
                sleep(SHORTEST_REST).await;
                meter.show("fetching", self.meter.progress());
            }
        };
        tokio::select! { biased; _ = done => {} never = follow => never }
        let book = self.book.lock();
        (book.failures.len() as u64, book.last_error.clone().filter(|_| !book.failures.is_empty()))
    }

    /// Stores blobs that a draining member asks it to, as far as its offer goes.
    pub async fn keep(self: &Arc<Self>, caller: Caller, org: OrgId, hashes: Vec<BlobHash>) -> Result<()> {
        let this = self.clone();
        let find = self.ledger.read(move |state, now| {
            let refusal = || Error::Denied("it does not take that blob".to_owned());
            let view = caller.org(state, org).ok_or_else(refusal)?;
            let planner = this.planner(state, view, now.moment);
            let own = planner
                .prospects
                .iter()
                .find(|prospect| view.members[prospect.holder].id == state.me)
                .ok_or_else(refusal)?;
            let mut blobs = BTreeMap::<Suppliers, Vec<_>>::new();
            for hash in hashes {
                let is_callers = |&blob: &_| {
                    view.blobs.named_in(blob).any(|(root, _)| caller.has_root(view, view.root(root).id))
                };
                let blob = view
                    .blobs
                    .with_hash(hash)
                    .filter(is_callers)
                    .find(|&blob| planner.covers(own, blob))
                    .ok_or_else(refusal)?;
                blobs
                    .entry(planner.suppliers(&view.standing_of(blob, now.moment)))
                    .or_default()
                    .push(view.blobs[blob].content);
            }
            let lots = blobs.into_iter().flat_map(|(suppliers, contents)| {
                lots(contents, |content| content.size).map(move |contents| Lot {
                    org,
                    purpose: Purpose::Replica,
                    suppliers: suppliers.clone(),
                    contents,
                })
            });
            Ok::<_, Error>(lots.collect_vec())
        });
        let takes = find.await?.into_iter().map(|lot| {
            let intake = self.intake.clone();
            self.tasks.detached(async move { intake.take(lot, Arc::default()).await })
        });
        let outcomes = stream::iter(takes.collect_vec()).buffer_unordered(LOTS_AT_ONCE).concat().await;
        outcomes.into_iter().collect()
    }
}
