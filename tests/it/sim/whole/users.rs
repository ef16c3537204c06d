//! What users do. Their commands run on while the next steps are taken.

use std::sync::Arc;

use futures::TryStreamExt;
use itertools::Itertools;
use surety_node::{Caller::Operator, activity::Meter, ops::Ops};
use surety_proto::{api, merkle::CHUNK_BYTES};

use super::{
    oracle::{SECRET, Saved, is_in_place},
    rack::{Machine, OPEN, PINNED, Rack, Role, UPLOADS, pin_request},
};
use crate::{bytes_of, sha256};

const NAMES: [&str; 5] = ["secret0", "secret1", "secret2.txt", "d/secret0", "d/e/secret3"];

#[derive(Debug, Clone, Copy)]
pub enum Act {
    Save,
    /// Two devices save one name at once.
    SaveTwice,
    Delete,
    Rename,
    Rsync,
    Put,
    Read,
    Evict,
    /// Every holder evicts one file at once.
    EvictEverywhere,
    Drain,
    Prune,
    Unpin,
    Pin,
    Scrub,
    Challenge,
    Repair,
    SetPolicy,
}

impl Act {
    pub const WEIGHTS: [(Self, usize); 17] = [
        (Self::Save, 6),
        (Self::SaveTwice, 2),
        (Self::Delete, 1),
        (Self::Rename, 2),
        (Self::Rsync, 1),
        (Self::Put, 3),
        (Self::Read, 3),
        (Self::Evict, 3),
        (Self::EvictEverywhere, 3),
        (Self::Drain, 1),
        (Self::Prune, 1),
        (Self::Unpin, 1),
        (Self::Pin, 1),
        (Self::Scrub, 2),
        (Self::Challenge, 2),
        (Self::Repair, 1),
        (Self::SetPolicy, 1),
    ];
}

impl Machine {
    fn is_edited(&self) -> bool {
        matches!(self.role, Role::Holder | Role::Pin) && !self.disk.contents().is_unplugged
    }

    fn names(&self) -> Vec<String> {
        self.disk.contents().files.keys().filter(|name| is_in_place(name)).cloned().collect()
    }

    pub fn evict(&self, scope: String) {
        let request = api::EvictRequest { scope, ..Default::default() };
        self.spawn(async |ops| _ = ops.removals.evict(Operator, request, Arc::default()).await);
    }
}

pub fn scope_of(hit: &api::Hit) -> String {
    format!("home/{}/{}", hit.root, hit.path)
}

impl Rack {
    fn new_bytes(&self, machine: &Machine, is_in_folder: bool) -> (Vec<u8>, String) {
        let is_first = self.oracle.truth().saved.is_empty();
        let is_large = self.has_large_files && (is_first || self.random.below(8) == 0);
        let (seed, mut size) = (self.random.id(), 20 + self.random.below(3000) as usize);
        // Other bytes with the size and mtime of a version look like rot, and are left to the user.
        size += usize::from(size == self.oracle.truth().last_saved_bytes);
        self.oracle.truth().last_saved_bytes = size;
        let mut bytes = bytes_of(seed, size);
        if machine.role != Role::Guest {
            bytes[..SECRET.len()].copy_from_slice(SECRET.as_bytes());
        }
        if is_large {
            bytes = bytes.repeat(CHUNK_BYTES / bytes.len() + 1);
        }
        let (hash, chunks) = (sha256(&bytes), bytes.len().div_ceil(CHUNK_BYTES));
        let saved =
            Saved { author: machine.port.machine, chunks, is_entrusted: is_in_folder, ..Default::default() };
        self.oracle.truth().saved.insert(hash.clone(), saved);
        (bytes, hash)
    }

    /// Notes that a user is about to replace, move or delete a file.
    fn let_go(&self, machine: &Machine, name: &str) {
        let mut truth = self.oracle.truth();
        if let Some(file) = machine.disk.contents().files.get_mut(name) {
            file.faults.clear();
            truth.harm(machine.port.machine, &file.meant);
            if machine.role != Role::Mirror {
                truth.supersede(&file.meant);
            }
        } else if let Some(earlier) =
            truth.unpinning.get(&machine.port.machine).and_then(|taken| taken.get(name).cloned())
        {
            truth.supersede(&earlier);
        }
    }

    /// A new file in a held folder stands for whatever its path did, also if a clone published that.
    fn note_held(&self, machine: &Machine, name: &str) {
        let truth = &mut *self.oracle.truth();
        let (hash, number) = (machine.disk.contents().files[name].meant.clone(), machine.port.machine);
        let writes = truth.held.entry(name.to_owned()).or_default();
        writes.extend((machine.role == Role::Holder).then_some((number, hash)));
        if !writes.iter().map(|(number, _)| number).all_equal() {
            writes.clone().iter().for_each(|(_, hash)| truth.supersede(hash));
        }
    }

    pub fn save(&self, machine: &Machine, name: &str) {
        let (bytes, hash) = self.new_bytes(machine, true);
        self.let_go(machine, name);
        machine.disk.write(name, bytes);
        self.note_held(machine, name);
        self.did("user: save", format_args!("{name} ({hash:.8}) on {}", machine.name()));
    }

    pub fn copy_to_mirror(&self, mirror: &Machine) {
        let originals = self.machines[0].disk.contents().files.clone();
        for name in mirror.names().into_iter().chain(originals.keys().cloned()).unique() {
            let copied = mirror.disk.contents().files.get(&name).map(|file| file.meant.clone());
            if copied.as_ref() != originals.get(&name).map(|file| &file.sha256) {
                self.let_go(mirror, &name);
                match originals.get(&name) {
                    Some(file) => mirror.disk.write(&name, file.bytes.to_vec()),
                    None => mirror.disk.remove(&name),
                }
            }
        }
    }

    pub async fn act(&self, act: Act) {
        match act {
            Act::Save | Act::SaveTwice | Act::Delete | Act::Rename | Act::Rsync => self.edit(act),
            _ => self.command(act).await,
        };
    }

    fn edit(&self, act: Act) -> Option<()> {
        let machine = self.any(Machine::is_edited)?;
        let (there, new) = (self.random.pick(machine.names()), self.random.pick(NAMES)?);
        match act {
            Act::Save => {
                self.save(machine, there.as_deref().filter(|_| self.random.below(3) == 0).unwrap_or(new))
            }
            Act::SaveTwice => {
                let other = self.any(|other| {
                    other.is_edited() && other.role == machine.role && other.port != machine.port
                })?;
                [machine, other].into_iter().for_each(|machine| self.save(machine, new));
            }
            Act::Delete => {
                self.let_go(machine, there.as_ref()?);
                machine.disk.shift(there.as_ref()?, None);
                self.did("user: delete", format_args!("{} on {}", there?, machine.name()));
            }
            Act::Rename => {
                let old = there.filter(|old| old != new)?;
                [&old, new].into_iter().for_each(|name| self.let_go(machine, name));
                machine.disk.shift(&old, Some(new));
                self.note_held(machine, new);
                self.did("user: rename", format_args!("{old} to {new} on {}", machine.name()));
            }
            _ => {
                let mirror = self
                    .any(|machine| machine.role == Role::Mirror && !machine.disk.contents().is_unplugged)?;
                self.copy_to_mirror(mirror);
                self.did("user: rsync", mirror.name());
            }
        }
        Some(())
    }

    async fn command(&self, act: Act) -> Option<()> {
        let needs_pin = matches!(act, Act::Pin | Act::Unpin);
        let machine = self.any(|machine| machine.is_up() && (!needs_pin || machine.role == Role::Pin))?;
        let (file, meter) = (self.random.pick(machine.listing().await), Arc::<Meter>::default());
        let scope = file.as_ref().filter(|_| self.random.below(4) > 0).map_or("home".to_owned(), scope_of);
        match act {
            Act::Put => return self.put(machine),
            Act::Read => return self.read(machine, file?),
            Act::Evict => machine.evict(scope.clone()),
            Act::EvictEverywhere => self
                .machines
                .iter()
                .filter(|other| other.is_up())
                .for_each(|other| other.evict(scope.clone())),
            Act::Drain => {
                machine.spawn(async |ops| _ = ops.drains.drain(Operator, Default::default(), meter).await)
            }
            Act::Prune => {
                machine.spawn(async |ops| _ = ops.history.prune(Operator, Default::default(), meter).await)
            }
            Act::Unpin => {
                let keep_cached = self.random.below(2) == 0;
                let request =
                    api::UnpinRequest { scope: format!("home/{PINNED}"), keep_cached, ..Default::default() };
                let (oracle, number) = (self.oracle.clone(), machine.port.machine);
                oracle.truth().unpinning.entry(number).or_default();
                machine.spawn(async move |ops| {
                    let is_done = ops
                        .folders
                        .unpin(Operator, request, meter)
                        .await
                        .is_ok_and(|result| result.refused_files == 0);
                    oracle
                        .truth()
                        .unpinning
                        .retain(|&remover, taken| remover != number || !(is_done || taken.is_empty()));
                })
            }
            Act::Pin => {
                machine.spawn(async move |ops| _ = ops.folders.pin(Operator, pin_request(), &meter).await)
            }
            // Many in a row bring a checkpoint about.
            Act::Scrub => {
                let times = self.random.pick([1, 1, 1, 12])?;
                machine.spawn(async move |ops| scrub(ops, times).await)
            }
            Act::Challenge => {
                let request = api::ChallengeRequest {
                    scope: scope.clone(),
                    all_chunks: self.random.below(2) == 0,
                    ..Default::default()
                };
                machine.spawn(async |ops| _ = ops.checks.challenge(Operator, request, meter).await)
            }
            Act::Repair => {
                let (oracle, number) = (self.oracle.clone(), machine.port.machine);
                oracle.truth().repairing.insert(number).then_some(())?;
                machine.spawn(async move |ops| {
                    let request = api::RepairRequest { scope: "home".into(), ..Default::default() };
                    let _ = ops.trees.repair(Operator, request, meter).await;
                    oracle.truth().repairing.remove(&number);
                })
            }
            _ => {
                let min_verified = Some(self.oracle.need.verified + self.random.below(2) as u32);
                let request =
                    api::SetPolicyRequest { scope: "home".into(), min_verified, ..Default::default() };
                machine.spawn(async |ops| _ = ops.policies.set(Operator, request).await)
            }
        }
        self.did(&format!("user: {act:?}").to_lowercase(), format_args!("{scope} on {}", machine.name()));
        Some(())
    }

    fn put(&self, machine: &Machine) -> Option<()> {
        let (root, stem) = if machine.role == Role::Guest { (OPEN, "gift") } else { (UPLOADS, SECRET) };
        let file = format!("home/{root}/{stem}{}", self.random.below(6));
        // Of two puts at once, either may replace the other.
        let earlier = self.oracle.truth().puts.get(&file).cloned();
        let ((bytes, hash), oracle, number) =
            (self.new_bytes(machine, false), self.oracle.clone(), machine.port.machine);
        if let Some((earlier, has_ended)) = earlier {
            oracle.truth().supersede(&earlier);
            if !has_ended {
                oracle.truth().supersede(&hash);
            }
        }
        let is_alone = oracle.truth().puts.get(&file).is_none_or(|(_, has_ended)| *has_ended);
        oracle.truth().puts.insert(file.clone(), (hash.clone(), false));
        self.did("user: put", format_args!("{file} ({hash:.8}) on {}", machine.name()));
        machine.spawn(async move |ops| {
            let part = api::WriteRequest {
                file: file.clone(),
                data: bytes.into(),
                last: true,
                ..Default::default()
            };
            let is_done = ops.puts.write(Operator, futures::stream::iter([Ok(part)])).await.is_ok();
            let truth = &mut *oracle.truth();
            truth
                .puts
                .entry(file)
                .and_modify(|(latest, has_ended)| *has_ended |= is_alone && *latest == hash);
            if let Some(saved) = truth.saved.get_mut(&hash).filter(|_| is_done) {
                (saved.is_entrusted, _) = (true, saved.listed_by.insert(number));
            }
        });
        Some(())
    }

    pub fn read(&self, machine: &Machine, file: api::Hit) -> Option<()> {
        let (oracle, name) = (self.oracle.clone(), machine.name());
        self.did("user: read", format_args!("{} on {name}", scope_of(&file)));
        machine.spawn(async move |ops| {
            let request =
                api::ReadRequest { org: "home".into(), sha256: file.sha256.clone(), ..Default::default() };
            let Ok(blocks) = ops.blobs.read(Operator, request).await else { return };
            let Ok(blocks) = blocks.try_collect::<Vec<_>>().await else { return };
            assert_eq!(sha256(&blocks.concat()), file.sha256, "P4: {name} handed out wrong bytes");
            oracle.count("checked: read", 1);
        });
        Some(())
    }
}

async fn scrub(ops: Ops, times: usize) {
    for _ in 0..times {
        let _ = ops.checks.scrub(Operator, Default::default(), Arc::default()).await;
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
}
