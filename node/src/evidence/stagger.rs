//! Spaces out walks. All folders are due at once, and hundreds of walks would leave no core for a call.

use std::{pin::pin, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

/// A walk that takes longer waits on its disk or is large, and must not keep the others waiting.
const HEAD_START: Duration = Duration::from_millis(100);

pub struct Stagger(Semaphore);

impl Stagger {
    pub fn new(at_once: usize) -> Self {
        Self(Semaphore::new(at_once))
    }

    /// Begins `work` once an earlier one has ended, or has had its head start.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let (turn, mut work) = (self.0.acquire().await, pin!(work));
        if let Ok(done) = timeout(HEAD_START, &mut work).await {
            return done;
        }
        drop(turn);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn quick_walks_take_turns_and_a_stuck_one_holds_up_no_other_for_long() {
        let (stagger, start) = (Stagger::new(1), Instant::now());
        let walk = async |millis| {
            let began = start.elapsed().as_millis();
            sleep(Duration::from_millis(millis)).await;
            began
        };
        let began = join_all([10, 60_000, 10, 10].map(|millis| stagger.run(walk(millis)))).await;
        assert_eq!(began, [0, 10, 110, 120]);
    }
}
