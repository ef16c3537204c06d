//! What goes wrong.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use surety_node::Caller::Operator;
use surety_proto::{api, ids::HolderId, removal::LEASE};
use tokio::time::{advance, sleep};

use super::{
    checks::verified,
    oracle::is_in_place,
    rack::{DAY, HOUR, Machine, Rack, Role},
    users::{Act, scope_of},
};
use crate::sim::{
    disk::{self, SimDisk},
    network::{Port, Weather},
    world::YEAR_MS,
};

/// A node saves a step of its clock within this time.
const NOTICES_STEP: Duration = Duration::from_secs(6);
/// A call for news stays open for less than this.
const POLL: Duration = Duration::from_millis(3100);

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// Ends some of the faults that last.
    Mend,
    /// Hours or weeks pass with no code running.
    Pause,
    Partition,
    BadNetwork,
    Outsider,
    Kill,
    PowerCut,
    /// The power goes out between two writes.
    FailingPower,
    /// A remover dies, and the holders that it relied on restart and evict.
    CrashInRemoval,
    Rot,
    /// A holder gives a wrong proof, does not hear of its failure, and is challenged again.
    WrongProof,
    BadRead,
    LostBlob,
    Unplug,
    FullDisk,
    BadBucket,
    ClockJump,
    BackUp,
    Restore,
    Clone,
    Revoke,
}

impl Fault {
    pub const WEIGHTS: [(Self, usize); 21] = [
        (Self::Mend, 14),
        (Self::Pause, 5),
        (Self::Partition, 3),
        (Self::BadNetwork, 3),
        (Self::Outsider, 1),
        (Self::Kill, 1),
        (Self::PowerCut, 2),
        (Self::FailingPower, 5),
        (Self::CrashInRemoval, 2),
        (Self::Rot, 4),
        (Self::WrongProof, 2),
        (Self::BadRead, 1),
        (Self::LostBlob, 1),
        (Self::Unplug, 1),
        (Self::FullDisk, 2),
        (Self::BadBucket, 1),
        (Self::ClockJump, 2),
        (Self::BackUp, 3),
        (Self::Restore, 2),
        (Self::Clone, 1),
        (Self::Revoke, 1),
    ];
}

/// A file that its node counts as a copy.
struct Counted<'a> {
    machine: &'a Machine,
    disk: &'a SimDisk,
    path: String,
    file: api::Hit,
}

impl Rack {
    pub async fn suffer(&mut self, fault: Fault) -> Option<()> {
        match fault {
            Fault::Mend => self.mend(|rack| rack.random.below(3) > 0).await,
            Fault::Pause => {
                let length = Duration::from_millis(
                    self.random.below(self.random.pick([HOUR, 10 * DAY, 70 * DAY])?.as_millis() as u64),
                );
                self.pause(length).await
            }
            Fault::Partition => {
                let sides =
                    self.machines.iter().map(|machine| (machine, self.random.below(3) / 2)).collect_vec();
                self.network.state().sides =
                    sides.iter().map(|(machine, side)| (machine.port.id, *side)).collect();
                self.did(
                    "fault: partition",
                    sides.iter().filter(|(_, side)| *side > 0).map(|(machine, _)| machine.name()).join(" "),
                );
            }
            Fault::BadNetwork => {
                let [lost, repeated, delayed, altered] =
                    [(); 4].map(|()| self.random.pick([0, 3, 20]).unwrap());
                let weather = Weather { lost, repeated, delayed, altered };
                self.network.state().weather = weather;
                self.say(format_args!("{weather:?}"));
            }
            Fault::Outsider => self.repeat_calls_as_outsider(),
            Fault::Kill | Fault::PowerCut => {
                let machine = self.any(Machine::is_up)?;
                self.stop(machine, matches!(fault, Fault::PowerCut)).await;
                if self.random.below(2) == 0 {
                    self.start(machine).await;
                }
            }
            Fault::FailingPower => {
                let (machine, writes) = (self.any(Machine::is_up)?, self.random.below(80));
                machine.power.fail_after(writes);
                self.say(format_args!("{} has power for {writes} writes", machine.name()));
            }
            Fault::CrashInRemoval => self.crash_in_removal().await?,
            Fault::Rot => self.rot(&self.counted_copy().await?),
            Fault::WrongProof => self.garble_proof().await?,
            Fault::BadRead => {
                let Counted { machine, disk, path, file } = self.counted_copy().await?;
                let times = 1 + self.random.below(2) as usize;
                disk.plan(&path, vec![self.random.pick([disk::Fault::Error, disk::Fault::Garbled])?; times]);
                self.did(
                    "fault: bad read",
                    format_args!("{times} of {path} ({:.8}) on {}", file.sha256, machine.name()),
                );
            }
            Fault::LostBlob => {
                let Counted { machine, path, file, .. } =
                    self.counted_copy().await.filter(|copy| copy.path.starts_with("blobs/"))?;
                self.oracle.truth().harm(machine.port.machine, &file.sha256);
                machine.store.remove(&path);
                self.did(
                    "fault: blob deleted from a store",
                    format_args!("{:.8} on {}", file.sha256, machine.name()),
                );
            }
            Fault::Unplug => {
                let machine =
                    self.any(|machine| matches!(machine.role, Role::Holder | Role::Mirror | Role::Pin))?;
                machine.disk.contents().unplug_after_visits = Some(self.random.below(4) as usize);
                machine.disk.contents().is_unplugged |= self.random.below(2) == 0;
                self.did("fault: disk unplugged", machine.name());
            }
            Fault::FullDisk => {
                let (machine, which) = (self.any(|_| true)?, self.random.below(4));
                match [&machine.disk, &machine.store].get(which as usize) {
                    Some(disk) => disk.contents().fills_at = Some(self.random.below(8000) as usize),
                    None => machine.databases()[which as usize - 2].0.lock().is_disk_full = true,
                }
                self.did(
                    "fault: full disk",
                    format_args!(
                        "{} of {}",
                        ["folder", "store", "database", "registry"][which as usize],
                        machine.name()
                    ),
                );
            }
            Fault::BadBucket => {
                let (manager, is_down) =
                    (self.any(|machine| machine.role == Role::Bucket)?, self.random.below(3) == 0);
                manager.store.contents().is_unplugged = is_down;
                manager.bucket.as_ref()?.server.lock().loses_answers = true;
                self.did("fault: bucket down, or losing answers", is_down);
                if manager.is_up() {
                    let file = self.random.pick(manager.listing().await)?;
                    manager.evict(scope_of(&file));
                }
            }
            Fault::ClockJump => {
                let number = self.any(|_| true)?.port.machine;
                let millis = self.random.pick([
                    YEAR_MS,
                    -YEAR_MS,
                    100_000,
                    -100_000,
                    self.window.as_millis() as i64 / 2,
                ])?;
                self.step_clock(number, millis).await?;
                self.did(
                    "fault: clock jump",
                    format_args!("{millis} ms on {}", self.machines[number].name()),
                );
            }
            Fault::BackUp => {
                let number = self.any(Machine::is_up)?.port.machine;
                self.machines[number].backup = Some(self.machines[number].back_up());
                self.say(format_args!("backup of {}", self.machines[number].name()));
            }
            Fault::Restore => self.restore().await?,
            Fault::Clone => self.clone_machine().await?,
            Fault::Revoke => {
                let (owner, member) =
                    (&self.machines[0], self.any(|machine| machine.port.id != self.machines[0].port.id)?);
                (owner.is_up() && self.oracle.truth().suspects.is_empty() && self.random.below(2) == 0)
                    .then_some(())?;
                self.oracle.truth().suspects.insert(member.port.id);
                let request = api::RevokeRequest { org: "home".into(), holder: member.port.id.to_string() };
                owner.spawn(async |ops| _ = ops.members.revoke(Operator, request).await);
                self.did("fault: revocation", member.name());
            }
        }
        Some(())
    }

    pub async fn pause(&self, length: Duration) {
        self.say(format_args!("a pause of {length:?}"));
        advance(length).await;
    }

    async fn stop(&self, machine: &Machine, cuts_power: bool) {
        let what = match (cuts_power, machine.power.is_out()) {
            (true, true) => "fault: power cut between two writes",
            (true, false) => "fault: power cut",
            (false, _) => "fault: kill",
        };
        self.did(what, machine.name());
        if cuts_power {
            self.oracle.count("fault: unsynced write lost or torn", machine.crash().await)
        } else {
            machine.kill().await
        }
        self.oracle.truth().repairing.remove(&machine.port.machine);
    }

    pub async fn stop_the_powerless(&self) {
        for machine in self.machines.iter().filter(|machine| machine.power.is_out()) {
            self.stop(machine, true).await;
        }
    }

    async fn start(&self, machine: &Machine) {
        let started = machine.try_start().await;
        let is_hindered = machine.database.0.lock().is_disk_full
            || machine.store.contents().is_unplugged
            || !machine.power.is_steady();
        assert!(started.is_ok() || is_hindered, "{} does not start: {started:?}", machine.name());
        self.say(format_args!("start of {}: {started:?}", machine.name()));
    }

    pub async fn mend(&self, is_mended: impl Fn(&Self) -> bool) {
        self.stop_the_powerless().await;
        if is_mended(self) {
            self.say("the partition ends");
            self.network.state().sides.clear();
            self.network.state().behind_firewall.clear();
        }
        if is_mended(self) {
            self.say("the network is good");
            self.network.state().weather = Weather::default();
        }
        for machine in self.machines.iter().filter(|machine| !machine.is_retired && is_mended(self)) {
            machine.databases().iter().for_each(|file| file.0.lock().is_disk_full = false);
            machine.bucket.iter().for_each(|bucket| bucket.server.lock().loses_answers = false);
            for disk in [&machine.disk, &machine.store] {
                let contents = &mut *disk.contents();
                if contents.is_unplugged || contents.fills_at.is_some() {
                    self.say(format_args!("{} of {} is well", disk.top, machine.name()));
                }
                (contents.is_unplugged, contents.unplug_after_visits, contents.fills_at) =
                    (false, None, None);
            }
            if !machine.is_running() {
                self.start(machine).await;
            }
        }
    }

    /// A node cannot see its clock being set back while it is off, or before a backup that it is restored from.
    pub async fn step_clock(&mut self, number: usize, millis: i64) -> Option<()> {
        let machine = &mut self.machines[number];
        if millis >= 0 {
            machine.clock.step(millis);
            return Some(());
        }
        (machine.is_up() && machine.power.is_steady() && !machine.database.0.lock().is_disk_full)
            .then_some(())?;
        machine.backup = None;
        machine.clock.step(millis);
        sleep(NOTICES_STEP).await;
        Some(())
    }

    /// Harm to bytes that no node has read yet is beyond any check.
    async fn counted_copy(&self) -> Option<Counted<'_>> {
        let machine = self.any(Machine::is_up)?;
        let mut counted = Vec::new();
        for file in machine.listing().await {
            let is_own =
                |found: api::LocateResponse| verified(&found).any(|copy| copy.name == *machine.settings.name);
            if !machine.copies_of(&file.sha256).await.is_some_and(is_own) {
                continue;
            }
            for disk in [&machine.disk, &machine.store] {
                let contents = disk.contents();
                let paths = contents.files.iter().filter(|(path, there)| {
                    there.sha256 == file.sha256
                        && is_in_place(path)
                        && (**path == file.path || path.starts_with("blobs/"))
                });
                counted.extend(paths.map(|(path, _)| Counted {
                    machine,
                    disk,
                    path: path.clone(),
                    file: file.clone(),
                }));
            }
        }
        let is_there = |copy: &Counted<'_>| {
            copy.disk.contents().files.get(&copy.path).is_some_and(|there| there.sha256 == copy.file.sha256)
        };
        counted.retain(is_there);
        let largest = counted.iter().map(|copy| copy.file.size >> 20).max()?;
        let is_any = self.random.below(2) == 0;
        self.random.pick(counted.into_iter().filter(|copy| is_any || copy.file.size >> 20 == largest))
    }

    fn rot(&self, Counted { machine, disk, path, file }: &Counted<'_>) {
        self.oracle.truth().harm(machine.port.machine, &file.sha256);
        disk.rot(path, self.random.pick([10, file.size as usize - 1, file.size as usize - 1]).unwrap());
        self.did("fault: rot", format_args!("{path} ({:.8}) on {}", file.sha256, machine.name()));
    }

    async fn garble_proof(&self) -> Option<()> {
        let copy = self.counted_copy().await?;
        let verifier = self.any(|machine| machine.is_up() && machine.port.id != copy.machine.port.id)?;
        self.network.state().behind_firewall.insert(copy.machine.port.id);
        self.did("fault: one-way partition", copy.machine.name());
        sleep(POLL).await;
        for altered in [100, 0, 0] {
            verifier.is_up().then_some(())?;
            self.network.state().weather.altered = altered;
            let (scope, holder) = (scope_of(&copy.file), copy.machine.port.id.to_string());
            let request = api::ChallengeRequest { scope, holder, ..Default::default() };
            verifier.spawn(async |ops| _ = ops.checks.challenge(Operator, request, Arc::default()).await);
            sleep(Duration::from_millis(200)).await;
            self.network.state().weather.altered = 0;
            self.check_promises().await;
        }
        Some(())
    }

    async fn crash_in_removal(&self) -> Option<()> {
        let Counted { machine: remover, file, .. } = self.counted_copy().await?;
        // Reads leave cached copies, so that there are some to spare.
        for machine in self.machines.iter().filter(|machine| machine.is_up()) {
            self.read(machine, file.clone());
        }
        sleep(Duration::from_millis(400)).await;
        remover.is_up().then_some(())?;
        let power = remover.power.clone();
        remover.store.contents().before_setting_aside = Some(Box::new(move || power.fail()));
        remover.evict(scope_of(&file));
        self.did("user: evict", format_args!("{} on {}", scope_of(&file), remover.name()));
        sleep(Duration::from_millis(300)).await;
        self.stop_the_powerless().await;
        for machine in self
            .machines
            .iter()
            .filter(|machine| machine.is_up() && !remover.is_up() && self.random.below(2) == 0)
        {
            self.stop(machine, true).await;
            self.start(machine).await;
            sleep(Duration::from_millis(500)).await;
            if machine.is_up() {
                machine.evict(scope_of(&file));
                self.did("user: evict", format_args!("{} on {}", scope_of(&file), machine.name()));
            }
        }
        Some(())
    }

    fn repeat_calls_as_outsider(&self) {
        let link = self.network.attach(Port { id: HolderId([7; 32]), machine: usize::MAX }, Arc::default());
        for (to, request) in self.oracle.truth().heard.calls.clone().into_values() {
            let link = link.clone();
            tokio::spawn(async move { link.call(to, request).await });
        }
        self.did("fault: calls repeated by an outsider", "");
    }

    /// An older database knows neither the leases nor the files that came after it.
    fn note_amnesia(&self, machine: &Machine) {
        let (truth, number) = (&mut *self.oracle.truth(), machine.port.machine);
        truth.saved.values_mut().for_each(|saved| _ = saved.listed_by.remove(&number));
        truth.heard.revocations.retain(|(knower, _), _| *knower != number);
        truth
            .heard
            .refuted
            .retain(|(verifier, holder, ..), _| *verifier != number && *holder != machine.port.id);
        // It takes what it has itself deleted since for the user's doing.
        for (_, sha256) in truth.unpinned.clone().iter().filter(|(remover, _)| *remover == number) {
            truth.supersede(sha256);
        }
        // Two reads that agree are believed.
        machine.store.contents().files.values_mut().for_each(|file| file.faults.truncate(1));
        for file in machine.disk.contents().files.values_mut() {
            file.faults.clear();
            if file.sha256 != file.meant {
                truth.unknowable.insert(file.sha256.clone());
                truth.supersede(&file.meant);
            }
        }
    }

    async fn restore(&self) -> Option<()> {
        let machine = self.any(|machine| machine.backup.is_some())?;
        machine.restore(machine.backup.clone()?).await;
        self.oracle.truth().repairing.remove(&machine.port.machine);
        self.note_amnesia(machine);
        self.did("fault: restored database", machine.name());
        self.pause(LEASE).await;
        self.act(Act::Save).await;
        self.start(machine).await;
        Some(())
    }

    async fn clone_machine(&mut self) -> Option<()> {
        self.machines.iter().all(|machine| !machine.is_clone).then_some(())?;
        let original =
            self.any(|machine| machine.is_up() && machine.role != Role::Bucket && self.random.below(2) == 0)?;
        let (host, role) = (original.twin(self.machines.len()), original.role);
        let clone = Machine { host, role, backup: None, is_clone: true, is_retired: false };
        self.oracle.watch(&clone);
        self.did("fault: cloned machine", original.name());
        self.start(&clone).await;
        self.machines.push(clone);
        Some(())
    }
}
