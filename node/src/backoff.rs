//! The pauses of a worker that never gives up, and that news may wake sooner.

use std::time::Duration;

/// Each pause is twice the one before, up to the longest.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    pub fn peek(&self) -> Duration {
        self.next
    }

    pub fn step(&mut self) -> Duration {
        let pause = self.next;
        self.next = pause.saturating_mul(2).min(self.longest);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest() {
        let mut pauses = Backoff::new(Duration::from_secs(3), Duration::from_secs(20));
        assert_eq!([(); 5].map(|()| pauses.step().as_secs()), [3, 6, 12, 20, 20]);
    }
}
