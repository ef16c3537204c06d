//! When each of a bucket's copies is due, and whether it then gets a sample or a full read.
//!
//! Turns are fixed as on a disk, and follow the newest evidence, a peer's challenge included.

use std::time::Duration;

use itertools::Itertools;
use surety_proto::{
    api,
    budget::{Cost, Demand},
    merkle::CHUNK_BYTES,
    time::Moment,
};

use super::{
    Budget, Indexer, budget,
    schedule::{Plan, Turn, plan_length, rest, turn_after, window_of},
};
use crate::{
    inventory::{Entry, Files, FolderId, Health, Local, NEVER_READ},
    ledger::State,
    tables::PathIdx,
};

struct Copy<'a> {
    folder: FolderId,
    files: &'a Files,
    row: PathIdx,
    entry: &'a Entry,
    window: Duration,
    proved_at: Moment,
}

/// Of several objects with one blob, only the attested one is worth paying for.
fn copies(state: &State) -> impl Iterator<Item = Copy<'_>> {
    state.inventory.folders().flat_map(move |(folder, setup, files)| {
        let org = state.views.org(setup.org).and_then(|org| Some((org, org.members.find(state.me)?)));
        files.iter().filter_map(move |(row, entry)| {
            let ((org, me), content) = org.zip(entry.content())?;
            let (window, blob) = window_of(org, entry).zip(org.blobs.find(content))?;
            let claim = org
                .claims
                .get(blob, me)
                .filter(|claim| claim.object == entry.object && !entry.is_evicting)?;
            let sampled_at = org
                .claims
                .sample(blob, claim.holder)
                .filter(|_| entry.health == Health::Good)
                .map(|sample| sample.at);
            Some(Copy {
                folder,
                files,
                row,
                entry,
                window,
                proved_at: entry.read_at.max(sampled_at.unwrap_or(NEVER_READ)),
            })
        })
    })
}

fn demand(state: &State) -> Demand {
    let (mut demand, window) = (Demand::default(), budget::window_of(state));
    copies(state).for_each(|copy| demand.add(copy.entry.signs.size, copy.window, window));
    demand
}

/// This looks at every copy.
pub fn describe_budget(state: &State, budget: &Budget, unread_bytes: u64) -> api::Budget {
    let (demand, limit, spent) = (demand(state), budget.limit(), budget.spent());
    let forecast = demand.forecast(limit);
    api::Budget {
        window_seconds: budget::window_of(state).as_secs(),
        bytes: limit.bytes,
        requests: limit.requests,
        spent_bytes: spent.bytes,
        spent_requests: spent.requests,
        held_bytes: demand.held_bytes,
        kept_bytes: if forecast.kept < 1.0 {
            (demand.held_bytes as f64 * forecast.kept) as u64
        } else {
            demand.held_bytes
        },
        needed_bytes: forecast.needed.bytes,
        needed_requests: forecast.needed.requests,
        needed_bytes_in_full: forecast.needed.full_bytes,
        unread_bytes,
    }
}

pub fn plan(
    state: &State,
    indexer: &Indexer,
    budget: &Budget,
    now: Moment,
    allowed_bytes_per_second: u64,
) -> Plan {
    let (forecast, length) = (demand(state).forecast(budget.limit()), plan_length(state));
    budget.plan(budget::window_of(state), forecast.spare_bytes);

    // What is left goes to those that have waited longest for a full read.
    let mut spare = forecast.spare_bytes.saturating_sub(budget.spent().full_bytes);
    let large = copies(state)
        .map(|copy| (copy.entry.read_at, copy.entry.object, Cost::of_read(copy.entry.signs.size).full_bytes));
    let waiting = large.filter(|&(.., bytes)| (1..=forecast.spare_bytes).contains(&bytes)).sorted();
    let in_full = waiting.map_while(|(_, object, bytes)| {
        spare = spare.checked_sub(bytes)?;
        Some(object)
    });
    let in_full = in_full.sorted().collect_vec();

    let (mut turns, mut pace) =
        (Vec::new(), api::ScrubPace { allowed_bytes_per_second, ..Default::default() });
    for Copy { folder, files, row, entry, window, proved_at } in copies(state) {
        let (size, cycle) = (entry.signs.size, window.mul_f64(forecast.cycle));
        if proved_at + cycle + rest(window) < now {
            pace.overdue_files += 1;
            pace.overdue_bytes += size;
        }
        let due_at = turn_after(proved_at, entry.object, cycle, rest(window));
        if due_at >= now + length {
            continue;
        }
        let local = Local { folder, path: files.path(row) };
        // A copy that does not count yet should not wait for a long read.
        let is_sample = size > CHUNK_BYTES as u64
            && (proved_at == NEVER_READ || in_full.binary_search(&entry.object).is_err());
        // An archived object would only cost a request in every plan.
        let is_hopeless = indexer.outlook(folder, |outlook, _| {
            outlook.away.is_some() || outlook.problems.contains_key(local.path.as_bytes())
        });
        if !is_hopeless && (entry.health == Health::Good || !is_sample) {
            turns.push(Turn {
                due_at,
                read_at: proved_at,
                local,
                size: if is_sample { CHUNK_BYTES as u64 } else { size },
                is_sample,
            });
        }
    }
    turns.sort_by_key(|turn| (turn.due_at.max(now), turn.read_at));
    pace.behind = pace.overdue_files > 0 || forecast.kept < 1.0;
    Plan { turns, length, pace }
}
