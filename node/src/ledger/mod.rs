//! The database's only writer.
//!
//! A change is drafted against the state, signed, committed, and only then applied
//! to the feeds and views. So no reader and no peer ever sees a batch that a crash
//! could take back, which would fork its feed.

mod access;
mod draft;
mod load;
mod past;
mod registry;
mod shelves;
mod state;
mod store;
mod upkeep;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use surety_proto::{
    batch::{Batch, Identity, Signed},
    ids::{Content, HolderId, MerkleHash},
    merkle,
    record::Topic,
    time::{BatchDates, Now},
};
use tokio::sync::{Notify, futures::Notified};

pub use self::{access::Caller, draft::Draft, past::PastVersion, state::State, upkeep::keep_saving};
use self::{
    load::Stores,
    store::{Change, Store},
};
use crate::{
    env::{Clock, Databases, Env, Random, Tasks, Timeline},
    error::{Doing, Error, Result},
    feeds::Slot,
    inventory::{SecretHash, TokenRole},
};

pub struct Ledger {
    identity: Identity,
    me: HolderId,
    clock: Arc<dyn Clock>,
    timeline: Mutex<Timeline>,
    random: Random,
    tasks: Tasks,
    databases: Databases,
    /// None from a failed write until the databases have been opened again.
    stores: RwLock<Option<Stores>>,
    state: RwLock<State>,
    /// A copy that the API can consult while the state is locked.
    tokens: RwLock<BTreeMap<SecretHash, TokenRole>>,
    /// The batches since the start, by their [`State::herald`].
    applied: Mutex<BTreeMap<HolderId, u64>>,
    /// Writers wait their turn here, without holding a thread.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// The inventory in memory may be ahead of the one on disk.
    needs_reload: AtomicBool,
    changed: Notify,
    reshaped: Notify,
}

fn tokens_in(state: &State) -> BTreeMap<SecretHash, TokenRole> {
    state.inventory.setup().tokens.iter().map(|(&hash, token)| (hash, token.role)).collect()
}

impl Ledger {
    /// Opens the database and rebuilds the views from it.
    pub async fn open(env: &Env, identity: Identity) -> Result<Arc<Self>> {
        let Env { clock, random, tasks, databases, .. } = env.clone();
        let open = move || {
            let me = identity.id();
            let (mut stores, loaded) = load::pages(&databases, &tasks, me)?;
            let mut timeline =
                Timeline::resume(stores.store.value(store::TIME)?, clock.wall(), clock.uptime());
            let state =
                State::load(&mut stores, loaded, me, timeline.read(clock.wall(), clock.uptime()).moment)?;
            let (applied, turn, needs_reload, changed, reshaped) = Default::default();
            let tokens = tokens_in(&state).into();
            let (timeline, stores, state) = (timeline.into(), Some(stores).into(), state.into());
            Ok(Self {
                identity,
                me,
                clock,
                timeline,
                random,
                tasks,
                databases,
                stores,
                state,
                tokens,
                applied,
                turn,
                needs_reload,
                changed,
                reshaped,
            })
        };
        env.tasks.blocking(open).await.map(Arc::new)
    }

    pub fn me(&self) -> HolderId {
        self.me
    }

    pub fn now(&self) -> Now {
        let mut timeline = self.timeline.lock();
        timeline.read(self.clock.wall(), self.clock.uptime())
    }

    /// Whose token this is. It never waits long.
    pub fn identify(&self, token: &[u8]) -> Option<Caller> {
        let hash = SecretHash::of(token);
        self.tokens.read().get(&hash).map(|&role| Caller::Token(hash, role))
    }

    /// False once a caller's token was revoked. It never waits long.
    pub fn still_knows(&self, caller: Caller) -> bool {
        !matches!(caller, Caller::Token(hash, _) | Caller::Within(_, Some(hash), _) if !self.tokens.read().contains_key(&hash))
    }

    /// Ready after the next commit. Ask for it before reading, so as to miss none.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Ready once one of these heralds has a batch that was not there at this call. Other commits cost it no
    /// look at the state.
    pub fn news_from(&self, heralds: &BTreeSet<HolderId>) -> impl Future<Output = ()> {
        let count = move || {
            let applied = self.applied.lock();
            heralds.iter().filter_map(|herald| applied.get(herald)).sum::<u64>()
        };
        let before = count();
        async move {
            loop {
                let changed = self.changed();
                if count() != before {
                    break;
                }
                changed.await;
            }
        }
    }

    /// Like [`Ledger::changed`], for the rare changes: members, profiles, policy and folders.
    pub fn reshaped(&self) -> Notified<'_> {
        self.reshaped.notified()
    }

    pub fn announce_reshaping(&self) {
        self.reshaped.notify_waiters();
    }

    /// Looks at the state, with all evidence that has run out taken off the counts.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        look: impl FnOnce(&State, Now) -> T + Send + 'static,
    ) -> T {
        let ledger = self.clone();
        self.tasks.blocking(move || ledger.read_blocking(look)).await
    }

    /// For a look so short that a thread would take longer to wake. None if it would have to wait.
    pub fn glance<T>(&self, look: impl FnOnce(&State, Now) -> Option<T>) -> Option<T> {
        let (state, now) = (self.state.try_read()?, self.now());
        (!state.views.is_behind(now.moment)).then(|| look(&state, now))?
    }

    pub fn read_blocking<T>(&self, look: impl FnOnce(&State, Now) -> T) -> T {
        let state = self.state.read();
        let now = self.now();
        if !state.views.is_behind(now.moment) {
            return look(&state, now);
        }
        drop(state);
        let mut state = self.state.write();
        let now = self.now();
        state.views.settle(now.moment);
        look(&RwLockWriteGuard::downgrade(state), now)
    }

    /// Makes all that `plan` drafts durable and visible, or none of it.
    pub async fn commit<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl FnOnce(&mut Draft<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.in_turn(|ledger| ledger.commit_in_turn(plan)).await
    }

    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        write: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, ledger) = (self.turn.clone().lock_owned().await, self.clone());
        let work = move || {
            let _turn = turn;
            if ledger.needs_reload.load(Ordering::Relaxed) {
                ledger.reload()?;
            }
            let value = write(&ledger)?;
            // The change itself has landed, whatever becomes of this.
            if let Err(error) = ledger.follow_up() {
                tracing::warn!("{error}");
                ledger.needs_reload.store(true, Ordering::Relaxed);
            }
            Ok(value)
        };
        self.tasks.blocking(work).await
    }

    /// Undoes what a failed commit left in the inventory, before a worker relies on it.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        self.commit(|_| Ok(())).await
    }

    fn commit_in_turn<T>(&self, plan: impl FnOnce(&mut Draft<'_>) -> Result<T>) -> Result<T> {
        let mut state = self.state.write();
        let now = self.now();
        let mut draft = Draft::new(&mut state, now, &self.random);
        let value = plan(&mut draft);
        let (records, mut batches, saves_time) = draft.finish();
        let has_unsaved = state.inventory.has_unsaved();
        self.needs_reload.store(has_unsaved, Ordering::Relaxed);
        let value = value?;
        if records.is_empty() && batches.is_empty() && !has_unsaved && !saves_time {
            return Ok(value);
        }
        let mut change = Change::default();
        change.add_inventory(&mut state.inventory)?;
        let heads: Vec<_> = records.iter().map(|(feed, _)| state.feeds.chain(feed).last()).collect();
        let first_slot = state.feeds.next_slot;
        drop(state);

        let received = batches.len();
        for ((feed, records), head) in records.into_iter().zip(heads) {
            let signed = self.identity.sign(feed, head, now.wall, records);
            batches.extend(signed.into_iter().map(|batch| (batch, now.date_batch(now.wall, Duration::ZERO))));
        }
        change.add_batches(first_slot, &batches)?;
        change.set(store::TIME, &now)?;
        let reshapes = |(place, (batch, _)): (usize, &(Batch, _))| {
            let is_own_past = place < received && batch.feed.author == self.me;
            is_own_past || matches!(batch.feed.topic, Topic::Members | Topic::Profile | Topic::Policy)
        };
        let is_reshaped = change.has_setup() || batches.iter().enumerate().any(reshapes);
        self.write(change)?;
        self.apply(batches, received);
        if is_reshaped {
            self.announce_reshaping();
        }
        Ok(value)
    }

    fn write(&self, change: Change) -> Result<()> {
        self.write_with(|stores| stores.store.write(change))
    }

    /// After a failure, memory and disk may disagree.
    fn write_with(&self, write: impl FnOnce(&Stores) -> Result<()>) -> Result<()> {
        self.needs_reload.store(true, Ordering::Relaxed);
        self.with_stores(write)?;
        self.needs_reload.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// The first `received` batches came from peers.
    fn apply(&self, batches: Vec<(Batch, BatchDates)>, received: usize) {
        let mut state = self.state.write();
        let now = self.now().moment;
        for (place, (batch, dates)) in batches.into_iter().enumerate() {
            if place < received {
                state.note_news(&batch, dates.dated_at);
            }
            *self.applied.lock().entry(state.herald(&batch.feed)).or_default() += 1;
            state.apply(batch, dates.dated_at, now);
        }
        state.views.settle(now);
        *self.tokens.write() = tokens_in(&state);
        drop(state);
        self.changed.notify_waiters();
    }

    /// A commit that reported failure may still have landed, so only the disk can say
    /// how things stand.
    fn reload(&self) -> Result<()> {
        let mut slot = self.stores.write();
        drop(slot.take());
        let (mut stores, loaded) = load::pages(&self.databases, &self.tasks, self.me)?;
        let mut state = State::load(&mut stores, loaded, self.me, self.now().moment)?;
        *slot = Some(stores);
        drop(slot);
        let mut current = self.state.write();
        state.disturbances = current.disturbances + 1;
        state.feeds.go_on_from(&current.feeds);
        *self.tokens.write() = tokens_in(&state);
        *current = state;
        self.needs_reload.store(false, Ordering::Relaxed);
        self.changed.notify_waiters();
        self.announce_reshaping();
        Ok(())
    }

    fn with_store<T>(&self, action: impl FnOnce(&Store) -> Result<T>) -> Result<T> {
        self.with_stores(|stores| action(&stores.store))
    }

    fn with_stores<T>(&self, action: impl FnOnce(&Stores) -> Result<T>) -> Result<T> {
        let closed = || Error::Failed("the database is closed after a failed write".to_owned());
        action(self.stores.read().as_ref().ok_or_else(closed)?)
    }

    /// Saves the time line if the wall clock was stepped, so that a restart goes on from it.
    pub async fn save_clock_step(self: &Arc<Self>) -> Result<()> {
        self.now();
        if self.timeline.lock().take_step() { self.save_time().await } else { Ok(()) }
    }

    pub async fn save_time(self: &Arc<Self>) -> Result<()> {
        self.commit(|draft| {
            draft.save_time();
            Ok(())
        })
        .await
    }

    /// A stored batch and its dates, unless it has just been retired. This blocks.
    pub fn batch(&self, slot: Slot) -> Result<Option<(Signed, BatchDates)>> {
        self.with_store(|store| store.batch(slot))
    }

    /// A stored batch with its signature checked, unless it has just been retired or its bytes lack
    /// `mentioned`, which is far quicker to see. This blocks.
    pub fn opened(&self, slot: Slot, mentioned: &[u8]) -> Result<Option<(Batch, BatchDates)>> {
        self.batch(slot)?
            .filter(|(signed, _)| memchr::memmem::find(&signed.bytes, mentioned).is_some())
            .map(|(signed, dates)| Ok((signed.open().doing("read a stored batch")?, dates)))
            .transpose()
    }

    /// A blob's leaves, if they are kept and fold to its root. This blocks.
    pub fn leaves(&self, content: &Content) -> Option<Vec<MerkleHash>> {
        if merkle::chunk_count(content.size) == 1 {
            return Some(vec![content.merkle_root]);
        }
        let leaves = self.with_store(|store| store.leaves(content.merkle_root)).ok()??;
        merkle::are_leaves_of(content, &leaves).then_some(leaves)
    }
}
