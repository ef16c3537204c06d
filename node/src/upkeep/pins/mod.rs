//! Keeps each pinned folder equal to its root. Passes publish what the user changes, and this
//! writes what other devices have changed.

mod plan;
mod round;
mod spare;
mod write;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::{api, ids::HolderId, path::RelPath};
use tokio::time::{Instant, sleep, timeout};

use self::{plan::Step, round::Round};
use crate::{
    activity::{Activity, Meter},
    backoff::Backoff,
    env::{Tasks, disk::Disk},
    error::{Error, Result},
    evidence::Indexer,
    inventory::FolderId,
    ledger::Ledger,
    peers::Peers,
    removal::Remover,
    transfer::{Intake, Planter, Store},
};

/// No commit says that a peer or a disk is back.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
const RETRY_GAPS: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
const PROGRESS_EVERY: Duration = Duration::from_millis(100);
/// A round can clear the way for the next. A root that never holds still is left to the worker.
const ROUNDS_PER_REQUEST: usize = 4;

/// A step that failed, and why.
type Waiting = BTreeMap<RelPath, (Step, Error)>;

#[derive(Default)]
struct Working {
    /// A round has it, or else an unpin.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Set while a round has steps to take.
    meter: Mutex<Option<Arc<Meter>>>,
    waiting: Mutex<Waiting>,
}

pub struct Pins {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) indexer: Arc<Indexer>,
    pub(crate) planter: Arc<Planter>,
    pub(crate) intake: Arc<Intake>,
    pub(crate) remover: Arc<Remover>,
    pub(crate) store: Arc<Store>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) tasks: Tasks,
    pub(crate) workers: Workers,
}

#[derive(Default)]
pub struct Workers(Mutex<BTreeMap<FolderId, Arc<Working>>>);

impl Pins {
    const WORKER: &str = "pins";

    pub fn start(self) -> Arc<Self> {
        let pins = Arc::new(self);
        let this = pins.clone();
        pins.tasks.spawn(async move {
            loop {
                let reshaped = this.ledger.reshaped();
                this.folders().await.into_iter().for_each(|folder| drop(this.working(folder)));
                reshaped.await;
            }
        });
        pins
    }

    pub async fn folders(&self) -> Vec<FolderId> {
        let pinned = self.ledger.read(|state, _| {
            state
                .inventory
                .folders()
                .filter(|(_, setup, _)| setup.pin.is_some())
                .map(|(folder, ..)| folder)
                .collect()
        });
        pinned.await
    }

    /// Starts the folder's worker, if it has none.
    fn working(self: &Arc<Self>, folder: FolderId) -> Arc<Working> {
        let start = || {
            let working = Arc::<Working>::default();
            self.activity.doing(Self::WORKER, "waiting for changes");
            self.tasks.spawn(self.clone().run(folder, working.clone()));
            working
        };
        self.workers.0.lock().entry(folder).or_insert_with(start).clone()
    }

    fn answering(&self) -> Vec<HolderId> {
        let (presences, now) = (self.peers.presences().into_iter(), self.ledger.now().moment);
        presences.filter(|(_, presence)| presence.unreachable(now).is_none()).map(|(peer, _)| peer).collect()
    }

    async fn run(self: Arc<Self>, folder: FolderId, working: Arc<Working>) {
        let (mut gaps, mut retry_at, mut answering) = (RETRY_GAPS, Instant::now(), Vec::new());
        loop {
            let changed = self.ledger.changed();
            let before = std::mem::replace(&mut answering, self.answering());
            let retries = Instant::now() >= retry_at || answering.iter().any(|peer| !before.contains(peer));
            let round = self.activity.ended(Self::WORKER, self.round(folder, &working, retries).await);
            let is_waiting = !working.waiting.lock().is_empty();
            if !is_waiting {
                (gaps, retry_at) = (RETRY_GAPS, Instant::now() + LOOK_AGAIN);
            } else if retries {
                retry_at = Instant::now() + gaps.step();
            }
            match round {
                Some(Round::NoPin) => break,
                Some(Round::Changed | Round::Still) if !is_waiting => changed.await,
                Some(_) => _ = timeout(LOOK_AGAIN, changed).await,
                None => sleep(LOOK_AGAIN).await,
            }
        }
        self.workers.0.lock().remove(&folder);
    }

    /// Makes every change that can be made now. The work goes on even if the caller stops waiting.
    pub async fn settle(self: &Arc<Self>, folder: FolderId, meter: &Meter) -> Result<()> {
        let (this, working) = (self.clone(), self.working(folder));
        let settle = self.tasks.detached(async move {
            for number in 0..ROUNDS_PER_REQUEST {
                if this.round(folder, &working, number == 0).await? != Round::Changed {
                    break;
                }
            }
            Ok(())
        });
        let follow = async {
            loop {
                sleep(PROGRESS_EVERY).await;
                meter.follow(self.progress(folder));
            }
        };
        tokio::select! { biased; settled = settle => settled, never = follow => never }
    }

    pub fn progress(&self, folder: FolderId) -> Option<api::Progress> {
        self.workers.0.lock().get(&folder)?.meter.lock().as_ref().map(|meter| meter.progress())
    }

    /// How many changes could not be made yet, and the first of them with their reasons.
    pub fn waiting(&self, folder: FolderId, most: usize) -> (u64, Vec<(RelPath, Error)>) {
        let working = self.workers.0.lock().get(&folder).cloned().unwrap_or_default();
        let waiting = working.waiting.lock();
        let first = waiting.iter().take(most).map(|(name, (_, why))| (name.clone(), why.clone()));
        (waiting.len() as u64, first.collect_vec())
    }
}
