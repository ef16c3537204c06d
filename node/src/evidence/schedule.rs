//! When each file is due for a scrub.
//!
//! Each file has a fixed turn in a cycle a little shorter than half its window. The
//! turn comes from its object id, so turns are spread evenly; it needs no saved state,
//! so no restart can lose or postpone it; and once a cycle has passed, the next file
//! in turn is always the stalest.

use std::time::Duration;

use itertools::Itertools;
use surety_proto::{api, ids::ObjectId, record::to_millis, time::Moment};

use crate::{
    inventory::{Entry, FolderId, Health, Local},
    ledger::{Ledger, State},
    views::OrgView,
};

/// The rest of the half window is for lateness and the read itself.
fn cycle(window: Duration) -> Duration {
    window.mul_f64(surety_proto::budget::USUAL_CYCLE)
}

/// No file is due sooner than this after a read, so a plan this long misses none.
pub fn rest(window: Duration) -> Duration {
    cycle(window) / 16
}

pub fn due_at(read_at: Moment, object: ObjectId, window: Duration) -> Moment {
    turn_after(read_at, object, cycle(window), rest(window))
}

pub(super) fn turn_after(read_at: Moment, object: ObjectId, cycle: Duration, rest: Duration) -> Moment {
    let cycle = i128::from(to_millis(cycle).max(1));
    let until_turn = (i128::from(object.0) - i128::from(read_at.0) - 1).rem_euclid(cycle) + 1;
    let wait = Duration::from_millis(until_turn as u64);
    read_at + if wait < rest { wait + rest } else { wait }
}

/// The window of a file that is worth scrubbing: one whose bytes the org names.
pub(super) fn window_of(org: &OrgView, entry: &Entry) -> Option<Duration> {
    let content = entry.content().filter(|_| entry.is_here() && entry.health != Health::Changing)?;
    Some(org.window_of(org.blobs.find_named(content)?))
}

/// Of some files, those whose turn has come.
pub fn due_files(state: &State, mut files: Vec<(Local, u64)>, now: Moment) -> Vec<(Local, u64)> {
    files.retain(|(local, _)| {
        let due = || {
            let (entry, (setup, _)) =
                state.inventory.entry(local).zip(state.inventory.folder(local.folder))?;
            Some(due_at(entry.read_at, entry.object, window_of(state.views.org(setup.org)?, entry)?))
        };
        due().is_some_and(|due| due <= now)
    });
    files
}

pub struct Turn {
    pub due_at: Moment,
    pub read_at: Moment,
    pub local: Local,
    /// How much is read.
    pub size: u64,
    /// One chunk is read, and not all.
    pub is_sample: bool,
}

pub struct Plan {
    /// The turns until the plan ends, earliest first.
    pub turns: Vec<Turn>,
    pub length: Duration,
    pub pace: api::ScrubPace,
}

/// A long window does not mean a long blindness to files that have since been named.
const LONGEST_PLAN: Duration = Duration::from_hours(1);

pub(super) fn plan_length(state: &State) -> Duration {
    state.views.orgs().flat_map(|org| org.policies.windows()).map(rest).fold(LONGEST_PLAN, Duration::min)
}

/// This blocks. It looks at one folder at a time, since a commit that waits for it holds up every call.
pub fn plan(
    ledger: &Ledger,
    is_away: impl Fn(FolderId) -> bool,
    now: Moment,
    allowed_bytes_per_second: u64,
) -> Plan {
    let (length, folders) = ledger.read_blocking(|state, _| {
        (plan_length(state), state.inventory.setup().folders.keys().copied().collect_vec())
    });
    let (mut turns, mut needed) = (Vec::new(), 0.0);
    let mut pace = api::ScrubPace { allowed_bytes_per_second, ..Default::default() };
    for folder in folders.into_iter().filter(|&folder| !is_away(folder)) {
        ledger.read_blocking(|state, _| {
            let Some((setup, files)) = state.inventory.folder(folder) else { return };
            let Some(org) = state.views.org(setup.org) else { return };
            for (row, entry) in files.iter() {
                let Some(window) = window_of(org, entry) else { continue };
                let (size, read_at) = (entry.signs.size, entry.read_at);
                needed += size as f64 / cycle(window).as_secs_f64();
                if read_at + window / 2 < now {
                    pace.overdue_files += 1;
                    pace.overdue_bytes += size;
                }
                let due_at = due_at(read_at, entry.object, window);
                if due_at < now + length {
                    turns.push(Turn {
                        due_at,
                        read_at,
                        local: Local { folder, path: files.path(row) },
                        size,
                        is_sample: false,
                    });
                }
            }
        });
    }
    // Of those that are late, the stalest go first.
    turns.sort_by_key(|turn| (turn.due_at.max(now), turn.read_at));
    pace.needed_bytes_per_second = needed.ceil() as u64;
    pace.behind = pace.overdue_files > 0 || pace.needed_bytes_per_second > allowed_bytes_per_second;
    Plan { turns, length, pace }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::env::disk::short_id;

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn a_file_is_due_within_half_its_window_and_not_at_once(
            read_at in -(1i64 << 50)..1 << 50,
            object: u64,
            seconds in 1..100_000_000u64,
        ) {
            let window = Duration::from_secs(seconds);
            let wait = due_at(Moment(read_at), ObjectId(object), window).since(Moment(read_at));
            prop_assert!(wait + rest(window) < window / 2);
            prop_assert!(wait + Duration::from_millis(1) >= rest(window));
        }
    }

    #[test]
    fn files_that_were_indexed_together_are_scrubbed_at_an_even_pace() {
        let window = Duration::from_hours(30 * 24);
        let (cycle, mut parts) = (to_millis(cycle(window)) as i64, [0; 20]);
        for file in 0..10_000 {
            let next = |read_at| due_at(read_at, ObjectId(short_id(&[file])), window);
            for due in std::iter::successors(Some(next(Moment(0))), |&read_at| Some(next(read_at))).take(6) {
                if let Some(count) = parts.get_mut((due.0 * 4 / cycle) as usize) {
                    *count += 1;
                }
            }
        }
        assert!(parts.iter().all(|count| (2300..2700).contains(count)), "{parts:?}");
    }
}
