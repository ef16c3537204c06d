//! The faults stop, and the rack must return to the truth and to its policy with no command.

use std::{collections::BTreeSet, time::Duration};

use itertools::Itertools;
use surety_node::{Caller::Operator, activity::Meter};
use surety_proto::api;
use tokio::time::sleep;

use super::{
    checks::verified,
    oracle::is_in_place,
    rack::{HOUR, Machine, OPEN, PINNED, Rack, Role, pin_request},
};
use crate::sim::world::require_no_panic;

/// Each lets the rack work for a while, and then lets retries and scrubs fall due.
const ROUNDS: u32 = 12;

type Verdict = Result<(), String>;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Verdict {
    holds.ok_or_else(otherwise)
}

fn names_in(listing: &[api::Hit], has_root: impl Fn(&str) -> bool) -> BTreeSet<(&str, &str, &str)> {
    listing
        .iter()
        .filter(|hit| has_root(&hit.root))
        .map(|hit| (&*hit.root, &*hit.path, &*hit.sha256))
        .collect()
}

impl Rack {
    pub async fn heal(&mut self) {
        self.end_faults().await;
        let mut verdict = Ok(());
        for round in 1..=ROUNDS {
            let least = if round.is_multiple_of(4) { 2 * HOUR } else { Duration::ZERO };
            self.pause(least.max(self.window / 4) * u32::from(round > 1)).await;
            self.pin_again().await;
            sleep(Duration::from_secs(4 * u64::from(round))).await;
            self.check_promises().await;
            require_no_panic();
            verdict = self.is_well().await;
            self.say(format_args!("{verdict:?}"));
            if verdict.is_ok() {
                return;
            }
        }
        for machine in self.machines.iter().filter(|machine| machine.is_up()) {
            let api::StatusResponse { folders, workers, .. } = machine.status().await;
            let faults = workers.iter().filter(|worker| !worker.error.is_empty()).collect_vec();
            let folders =
                folders.iter().map(|folder| (folder.state(), &folder.damaged, &folder.problems, &folder.pin));
            self.say(format_args!("{}: {:?} {faults:?}", machine.name(), folders.collect_vec()));
        }
        panic!("the rack does not heal: {}", verdict.unwrap_err());
    }

    async fn end_faults(&mut self) {
        self.say("the faults stop");
        self.stop_the_powerless().await;
        for machine in &mut self.machines {
            machine.power.restore();
            machine.store.contents().before_setting_aside = None;
            if machine.is_clone {
                machine.kill().await;
                machine.is_retired = true;
            }
        }
        self.mend(|_| true).await;
        for number in 0..self.machines.len() {
            self.step_clock(number, -self.machines[number].clock.skew_ms()).await;
        }
    }

    /// An unpinned folder has no node to publish its edits, and one whose unpin was cut short lacks files.
    async fn pin_again(&self) {
        for machine in self.machines.iter().filter(|machine| machine.is_up() && machine.role == Role::Pin) {
            let taken = self.oracle.truth().unpinning.remove(&machine.port.machine).unwrap_or_default();
            if machine.status().await.folders.iter().all(|folder| folder.pin.is_none()) || !taken.is_empty() {
                machine
                    .spawn(async |ops| _ = ops.folders.pin(Operator, pin_request(), &Meter::default()).await);
            }
        }
    }

    async fn is_well(&self) -> Verdict {
        let mut revoked = self.machines[0].revoked().await;
        // A restored owner has lost a revocation that only its subject had heard.
        for machine in self.machines.iter().filter(|machine| machine.is_up()) {
            revoked.extend(
                (!machine.status().await.revoked_from.is_empty()).then(|| machine.port.id.to_string()),
            );
        }
        let is_member =
            |machine: &&Machine| !machine.is_retired && !revoked.contains(&machine.port.id.to_string());
        let (members, listing) =
            (self.machines.iter().filter(is_member).collect_vec(), self.machines[0].listing().await);
        for machine in &members {
            let (own, has_root) =
                (machine.listing().await, |root: &str| machine.role != Role::Guest || root == OPEN);
            let (own, owners) = (names_in(&own, |_| true), names_in(&listing, has_root));
            require(own == owners, || {
                format!("{} and the owner differ in {:?}", machine.name(), own.symmetric_difference(&owners))
            })?;
        }
        self.has_every_edit(&members, &listing)?;
        for file in &listing {
            self.is_at_policy(&members, file).await?;
        }
        for machine in members.iter().filter(|machine| machine.role == Role::Pin) {
            self.shows_its_root(machine, &members, &listing)?;
        }
        Ok(())
    }

    fn holders_of<'a>(&self, sha256: &str, members: &[&'a Machine]) -> Vec<&'a Machine> {
        let truth = self.oracle.truth();
        members
            .iter()
            .copied()
            .filter(|machine| truth.machines[machine.port.machine].has_good(sha256))
            .collect()
    }

    fn has_every_edit(&self, members: &[&Machine], listing: &[api::Hit]) -> Verdict {
        let truth = self.oracle.truth();
        for (sha256, saved) in truth.saved.iter().filter(|(_, saved)| truth.is_surely_live(saved)) {
            let keeps_it = |machine: &&Machine| {
                let is_author = saved.author == machine.port.machine;
                saved.listed_by.contains(&machine.port.machine)
                    || (is_author
                        && machine.disk.contents().files.values().any(|file| file.sha256 == *sha256))
            };
            let is_listed = listing.iter().any(|hit| hit.sha256 == *sha256);
            require(is_listed || !members.iter().any(keeps_it), || format!("P5: {sha256:.8} is not live"))?;
        }
        Ok(())
    }

    /// Every member counts exactly the good copies, and they are as many as the rack can make of those needed.
    async fn is_at_policy(&self, members: &[&Machine], file: &api::Hit) -> Verdict {
        let (holders, what) = (
            self.holders_of(&file.sha256, members),
            format!("{}/{} ({:.8})", file.root, file.path, file.sha256),
        );
        let names = holders.iter().map(|holder| holder.name()).sorted().collect_vec();
        let is_roomy = |machine: &&&Machine| machine.settings.store.offered_bytes > 0 && !holders.is_empty();
        let possible = holders
            .iter()
            .chain(members.iter().filter(is_roomy))
            .unique_by(|machine| machine.port.id)
            .collect_vec();
        let possible_sites = possible.iter().unique_by(|machine| &machine.settings.site).count();
        for machine in members.iter().filter(|machine| machine.role != Role::Guest) {
            let found = machine
                .copies_of(&file.sha256)
                .await
                .ok_or_else(|| format!("{} lacks {what}", machine.name()))?;
            let counted = verified(&found).map(|copy| copy.name.clone()).collect_vec();
            require(counted == names, || {
                let copies = found
                    .copies
                    .iter()
                    .map(|copy| (&copy.name, copy.state(), copy.confidence(), &copy.reason));
                holders.iter().for_each(|holder| {
                    self.say(format_args!(
                        "{}: {:?}",
                        holder.name(),
                        [&holder.disk, &holder.store].map(|disk| disk
                            .contents()
                            .files
                            .iter()
                            .filter(|(_, there)| there.sha256 == file.sha256)
                            .map(|(path, _)| path.clone())
                            .collect_vec())
                    ))
                });
                format!("{what} is on {names:?}, and {} has {:?}", machine.name(), copies.collect_vec())
            })?;
            require(
                found.verified >= found.min_verified.min(possible.len() as u32)
                    && found.sites >= found.min_sites.min(possible_sites as u32),
                || {
                    format!(
                        "{what} needs {} copies at {} sites, and is on {names:?}",
                        found.min_verified, found.min_sites
                    )
                },
            )?;
        }
        Ok(())
    }

    /// Only a file with no good copy left may be missing, and only a damaged one may differ.
    fn shows_its_root(&self, machine: &Machine, members: &[&Machine], listing: &[api::Hit]) -> Verdict {
        let mut folder = machine.disk.contents().files.clone();
        for file in listing.iter().filter(|file| file.root == PINNED) {
            let there = folder.remove(&file.path);
            let is_right =
                there.is_some_and(|there| there.sha256 == file.sha256 || there.sha256 != there.meant);
            require(is_right || self.holders_of(&file.sha256, members).is_empty(), || {
                format!("P5: {} does not show {} ({:.8})", machine.name(), file.path, file.sha256)
            })?;
        }
        folder.retain(|path, file| is_in_place(path) && file.sha256 == file.meant);
        require(folder.is_empty(), || {
            format!("P5: {} has {:?}, which its root lacks", machine.name(), folder.keys())
        })
    }
}
