//! Spreads reading over all cores, and hands back the results in lots that are
//! worth a commit.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{Budget, Errand, reader::Reader, stagger::Stagger};
use crate::{
    activity::Meter,
    env::{Buffers, Env, Tasks},
    storage::{Place, Source, Sources},
};

/// Files are read in groups, since a hop to a thread costs as much as a small file.
const GROUP_FILES: usize = 64;
const GROUP_BYTES: u64 = 8 << 20;
/// Small files wait on the disk, so many are read at once. Large ones wait on the
/// hash, and more of them than cores would only make a disk seek.
const SMALL_FILE_READERS: usize = 16;
const LARGE_FILE_BYTES: u64 = 1 << 20;
const GROUPS_PER_COMMIT: usize = 128;
const COMMIT_WITHIN: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Readers {
    tasks: Tasks,
    sources: Sources,
    /// A bucket's.
    pub budget: Option<Arc<Budget>>,
    /// Twice what one job takes, so that a long job never shuts out a short one.
    turns: Arc<Semaphore>,
    pub(super) walks: Arc<Stagger>,
    pub(super) buffers: Buffers,
}

/// What blocking work needs to read. It stops soon after its caller has gone.
#[derive(Clone)]
pub struct Desk {
    sources: Sources,
    budget: Option<Arc<Budget>>,
    stop: CancellationToken,
    pub meter: Arc<Meter>,
}

impl Desk {
    pub fn source(&self, place: Arc<Place>) -> Box<dyn Source> {
        (self.sources)(place)
    }

    pub fn reader(&self, place: Arc<Place>, errand: Errand) -> Reader {
        let budget = self.budget.clone().filter(|_| errand == Errand::Verify);
        Reader::new(self.source(place.clone()), place, budget, self.stop.clone(), self.meter.clone())
    }
}

/// Cuts jobs into runs of at most `most_files`, that end once they have `most_bytes`.
pub fn groups<J>(
    jobs: Vec<J>,
    size: fn(&J) -> u64,
    most_files: usize,
    most_bytes: u64,
) -> impl Iterator<Item = Vec<J>> {
    let mut jobs = jobs.into_iter();
    std::iter::from_fn(move || {
        let (mut group, mut bytes) = (Vec::new(), 0);
        while group.len() < most_files
            && bytes < most_bytes
            && let Some(job) = jobs.next()
        {
            bytes += size(&job);
            group.push(job);
        }
        (!group.is_empty()).then_some(group)
    })
}

impl Readers {
    pub fn new(env: &Env, sources: Sources, budget: Option<Arc<Budget>>) -> Self {
        let turns = Arc::new(Semaphore::new(2 * SMALL_FILE_READERS.max(2 * env.tasks.cores())));
        Self {
            tasks: env.tasks.clone(),
            sources,
            budget,
            turns,
            walks: Arc::new(Stagger::new(env.tasks.cores())),
            buffers: Buffers::start(&env.tasks),
        }
    }

    pub fn cores(&self) -> usize {
        self.tasks.cores()
    }

    pub async fn one<T: Send + 'static>(
        &self,
        meter: Arc<Meter>,
        work: impl FnOnce(&Desk) -> T + Send + 'static,
    ) -> T {
        let turn = self.turns.clone().acquire_owned().await;
        let desk = Desk {
            sources: self.sources.clone(),
            budget: self.budget.clone(),
            stop: CancellationToken::new(),
            meter,
        };
        let _stop_if_dropped = desk.stop.clone().drop_guard();
        self.tasks.blocking(move || (work(&desk), turn).0).await
    }

    /// Reading goes on while a lot is committed, and stops when the stream is dropped.
    pub fn many<J, R, F>(
        &self,
        jobs: Vec<J>,
        size: fn(&J) -> u64,
        large_readers: usize,
        meter: Arc<Meter>,
        read: F,
    ) -> impl Stream<Item = Vec<R>> + Unpin + use<J, R, F>
    where
        J: Send + 'static,
        R: Send + 'static,
        F: Fn(&Desk, Vec<J>) -> Vec<R> + Send + Sync + 'static,
    {
        let (results, lots) = mpsc::channel(GROUPS_PER_COMMIT);
        let (readers, read) = (self.clone(), Arc::new(read));
        self.tasks.spawn(async move {
            let (large, small) = jobs.into_iter().partition(|job| size(job) >= LARGE_FILE_BYTES);
            let lane = |jobs: Vec<J>, width: usize| {
                // A bucket's answers take long, so even a few reads are worth spreading.
                let files = if readers.budget.is_some() {
                    GROUP_FILES.min(jobs.len().div_ceil(width))
                } else {
                    GROUP_FILES
                };
                let reads = groups(jobs, size, files, GROUP_BYTES).map(|group| {
                    let read = read.clone();
                    readers.one(meter.clone(), move |desk| read(desk, group))
                });
                stream::iter(reads).buffer_unordered(width).boxed()
            };
            let reads = lane(small, SMALL_FILE_READERS).chain(lane(large, large_readers));
            tokio::select! {
                biased;
                () = results.closed() => {}
                () = reads.for_each(|group| async { _ = results.send(group).await }) => {}
            }
        });
        let lots = tokio_stream::StreamExt::chunks_timeout(
            ReceiverStream::new(lots),
            GROUPS_PER_COMMIT,
            COMMIT_WITHIN,
        );
        lots.map(|groups| groups.into_iter().flatten().collect()).boxed()
    }
}
