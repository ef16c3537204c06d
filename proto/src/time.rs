//! Points in time, and how a holder's signed times are dated on another's clock.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// A reading of some machine's wall clock, in milliseconds since the Unix epoch.
/// It may be wrong, and may go back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WallTime(pub i64);

/// A point on one node's own time line, in milliseconds. That line never goes
/// back, so an age measured on it never shrinks. It means nothing to another node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub i64);

/// A file's modification or change time. It is packed, since a node keeps millions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(C, packed(4))]
pub struct FileTime {
    pub seconds: i64,
    pub nanos: u32,
}

impl FileTime {
    const SECOND: i64 = 1_000_000_000;

    pub fn from_nanos(nanos: i64) -> Self {
        Self { seconds: nanos.div_euclid(Self::SECOND), nanos: nanos.rem_euclid(Self::SECOND) as u32 }
    }

    /// None unless [`FileTime::from_nanos`] gives it back, as it does from 1678 to 2261.
    pub fn as_nanos(self) -> Option<i64> {
        let nanos = self.seconds.checked_mul(Self::SECOND)?.checked_add(self.nanos.into())?;
        (Self::from_nanos(nanos) == self).then_some(nanos)
    }
}

#[inline]
fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

macro_rules! millisecond_arithmetic {
    ($name:ident) => {
        impl $name {
            /// How long after `earlier` this is; zero if it is not after it.
            pub fn since(self, earlier: Self) -> Duration {
                Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
            }
        }

        impl Add<Duration> for $name {
            type Output = Self;

            #[inline]
            fn add(self, duration: Duration) -> Self {
                Self(self.0.saturating_add(millis(duration)))
            }
        }

        impl Sub<Duration> for $name {
            type Output = Self;

            #[inline]
            fn sub(self, duration: Duration) -> Self {
                Self(self.0.saturating_sub(millis(duration)))
            }
        }
    };
}

millisecond_arithmetic!(WallTime);
millisecond_arithmetic!(Moment);

impl From<WallTime> for prost_types::Timestamp {
    fn from(time: WallTime) -> Self {
        // The well-known type only runs from the year 1 to 9999.
        let millis = time.0.clamp(-62_135_596_800_000, 253_370_764_800_000);
        Self { seconds: millis.div_euclid(1000), nanos: millis.rem_euclid(1000) as i32 * 1_000_000 }
    }
}

impl From<FileTime> for WallTime {
    fn from(time: FileTime) -> Self {
        Self(time.seconds.saturating_mul(1000).saturating_add(i64::from(time.nanos / 1_000_000)))
    }
}

/// The present, on a node's time line and on its wall clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Now {
    pub moment: Moment,
    pub wall: WallTime,
}

impl Now {
    /// What the wall clock, as it is set now, reads at `moment`.
    pub fn wall_at(self, moment: Moment) -> WallTime {
        WallTime(self.wall.0.saturating_add(moment.0.saturating_sub(self.moment.0)))
    }

    /// Dates a batch as it arrives. It is as old as its signed time says, or as
    /// its sender knows it to be, whichever is older, and never from the future.
    pub fn date_batch(self, signed_at: WallTime, age_at_sender: Duration) -> BatchDates {
        let first_seen_at = self.moment - age_at_sender;
        BatchDates { first_seen_at, dated_at: first_seen_at.min(self.moment - self.wall.since(signed_at)) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchDates {
    /// When some node on its way first had it. Only this is passed on, so that one
    /// node's wrong clock does not age the evidence that it relays.
    pub first_seen_at: Moment,
    /// When it was signed, at the latest.
    pub dated_at: Moment,
}

/// Ties the times inside one batch to the receiver's time line.
#[derive(Debug, Clone, Copy)]
pub struct Dating {
    pub signed_at: WallTime,
    pub dated_at: Moment,
}

impl Dating {
    /// Evidence keeps the age that it had when it was signed, so restating it in a
    /// new batch renews nothing. A time after the signature is no evidence.
    pub fn date(self, evidence_at: WallTime) -> Option<Moment> {
        (evidence_at <= self.signed_at).then(|| self.dated_at - self.signed_at.since(evidence_at))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const YEAR: i64 = 365 * 24 * 3600 * 1000;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn evidence_is_never_dated_after_it_was_made_whatever_the_clocks(
            author_skew in -YEAR..YEAR,
            receiver_skew in -YEAR..YEAR,
            until_signed in 0..YEAR,
            until_sent in 0..YEAR,
        ) {
            // The evidence is made at moment 0.
            let signed_at = WallTime(until_signed + author_skew);
            let arrival = until_signed + until_sent;
            let now = Now { moment: Moment(arrival), wall: WallTime(arrival + receiver_skew) };
            let dated_at = now.date_batch(signed_at, Duration::from_millis(until_sent as u64)).dated_at;
            let date = Dating { signed_at, dated_at }.date(WallTime(author_skew)).unwrap();
            prop_assert_eq!(date, Moment((author_skew - receiver_skew).min(0)));
        }

        #[test]
        fn a_relay_can_only_make_a_batch_older(signed_at: i64, age: u64, now: i64) {
            let now = Now { moment: Moment(now), wall: WallTime(now) };
            let unaided = now.date_batch(WallTime(signed_at), Duration::ZERO).dated_at;
            prop_assert!(unaided <= now.moment);
            prop_assert!(now.date_batch(WallTime(signed_at), Duration::from_millis(age)).dated_at <= unaided);
        }
    }

    #[test]
    fn a_time_after_its_own_signature_is_no_evidence() {
        let dating = Dating { signed_at: WallTime(10), dated_at: Moment(10) };
        assert_eq!(dating.date(WallTime(11)), None);
    }
}
