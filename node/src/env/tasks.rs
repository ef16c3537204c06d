//! Runs the node's tasks and blocking work, and stops them.
//!
//! Stopping drops every task where it waits. That is safe because each change is
//! one database commit, so a clean stop and a crash leave the same kind of state.

use std::num::NonZero;

use futures::{Stream, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone)]
pub struct Tasks {
    tracker: TaskTracker,
    stop: CancellationToken,
    /// None runs blocking work in line, which a simulator needs.
    cores: Option<NonZero<usize>>,
}

impl Tasks {
    pub fn on_threads() -> Self {
        Self {
            cores: Some(std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN)),
            ..Self::in_line()
        }
    }

    pub fn in_line() -> Self {
        Self { tracker: TaskTracker::new(), stop: CancellationToken::new(), cores: None }
    }

    pub fn cores(&self) -> usize {
        self.cores.map_or(1, NonZero::get)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.tracker.spawn(async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// Runs `work` off the async runtime. Once begun, it runs to its end.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if self.cores.is_none() {
            tokio::task::yield_now().await;
            return work();
        }
        match self.tracker.spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(value) => value,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this task.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    /// Does two pieces of blocking work at once, or for a simulator in turn.
    pub fn side_by_side<A: Send, B: Send>(
        &self,
        first: impl FnOnce() -> A + Send,
        second: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        if self.cores.is_some() { rayon::join(first, second) } else { (first(), second()) }
    }

    /// Lets blocking work wait for `work`. Gives none if the node stops first.
    pub fn wait_for<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::runtime::Handle::current().block_on(self.stop.run_until_cancelled(work))
    }

    /// Runs `work` to its end even if the caller stops waiting.
    pub async fn detached<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        let (sender, outcome) = oneshot::channel();
        self.spawn(async move { _ = sender.send(work.await) });
        match outcome.await {
            Ok(value) => value,
            // The node is stopping, and is about to drop this task.
            Err(_) => std::future::pending().await,
        }
    }

    /// Works on a stream while its reader is busy, at most `room` items ahead, until that has gone.
    pub fn ahead<T: Send + 'static>(
        &self,
        room: usize,
        items: impl Stream<Item = T> + Send + 'static,
    ) -> ReceiverStream<T> {
        let (sender, receiver) = mpsc::channel(room);
        self.spawn(async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                () = items.for_each(|item| async { _ = sender.send(item).await }) => {}
            }
        });
        ReceiverStream::new(receiver)
    }

    /// Drops every task, and waits for blocking work that has begun.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
