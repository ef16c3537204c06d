//! What is true, whatever the nodes believe, and the promises that are checked at the instant of a write.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};
use surety_proto::{ids::HolderId, name::Name, policy::Count, removal::LEASE};
use tokio::time::Instant;

use super::{
    Tally,
    rack::{Machine, Role},
    wiretap::Heard,
};
use crate::sim::{
    disk::{Deed, SimDisk, SimFile, TOP, Witness},
    network::{Network, Tap},
};

/// It is in every name and file that a guest may not have.
pub const SECRET: &str = "secret";

/// A machine, as the oracle sees it.
#[derive(Clone)]
pub struct Watched {
    pub number: usize,
    pub id: HolderId,
    pub name: String,
    pub site: Name,
    pub role: Role,
    pub disks: [SimDisk; 2],
}

/// Bytes that a user gave to the rack.
#[derive(Default)]
pub struct Saved {
    pub author: usize,
    pub chunks: usize,
    /// They were saved in a folder, or some node has named them.
    pub is_entrusted: bool,
    /// A user has replaced, moved or deleted a file that had them.
    pub is_superseded: bool,
    /// The machines that have named them, and have not been restored since.
    pub listed_by: BTreeSet<usize>,
}

#[derive(Default)]
pub struct Truth {
    pub machines: Vec<Watched>,
    /// By SHA-256.
    pub saved: BTreeMap<String, Saved>,
    /// When a fault or a user last harmed a machine's copy of a blob.
    pub harmed: BTreeMap<(usize, String), Instant>,
    /// Rot that a restored node cannot tell from an edit.
    pub unknowable: BTreeSet<String>,
    /// The owner was told to revoke these.
    pub suspects: BTreeSet<HolderId>,
    /// Machines whose user has asked for a repair.
    pub repairing: BTreeSet<usize>,
    /// The paths that were put to, each with its bytes and whether that call has ended.
    pub puts: BTreeMap<String, (String, bool)>,
    /// What each machine has had under each name of the held root.
    pub held: BTreeMap<String, Vec<(usize, String)>>,
    /// What each node has deleted from its working folder.
    pub unpinned: BTreeSet<(usize, String)>,
    /// By machine, what an unpin that has not finished took from under each name.
    /// A save there is an edit of that.
    pub unpinning: BTreeMap<usize, BTreeMap<String, String>>,
    pub last_saved_bytes: usize,
    pub heard: Heard,
    pub tally: Tally,
}

pub struct Oracle {
    /// The policy is never lower than this.
    pub need: Count,
    pub keeps_history: bool,
    truth: Mutex<Truth>,
}

/// Drafts and the bytes in `corrupt/` are no copies.
pub fn is_in_place(path: &str) -> bool {
    !path.contains(".surety-") && !path.starts_with("corrupt/")
}

impl Watched {
    fn has(&self, fits: impl Fn(&str, &SimFile) -> bool) -> bool {
        self.disks.iter().any(|disk| disk.contents().files.iter().any(|(path, file)| fits(path, file)))
    }

    pub fn has_good(&self, sha256: &str) -> bool {
        self.has(|path, file| file.sha256 == sha256 && is_in_place(path))
    }
}

impl Truth {
    pub fn is_from_suspect(&self, saved: &Saved) -> bool {
        self.suspects.contains(&self.machines[saved.author].id)
    }

    /// Nothing that a user did may take its name out of the org.
    pub fn is_surely_live(&self, saved: &Saved) -> bool {
        !saved.is_superseded && !self.is_from_suspect(saved)
    }

    pub fn harm(&mut self, machine: usize, sha256: &str) {
        self.harmed.insert((machine, sha256.to_owned()), Instant::now());
    }

    pub fn supersede(&mut self, sha256: &str) {
        self.saved.get_mut(sha256).into_iter().for_each(|saved| saved.is_superseded = true);
    }
}

impl Oracle {
    pub fn new(need: Count, keeps_history: bool, network: &Network) -> Arc<Self> {
        let oracle = Arc::new(Self { need, keeps_history, truth: Mutex::default() });
        network.state().tap = Some(Arc::downgrade(&oracle) as Weak<dyn Tap>);
        oracle
    }

    pub fn truth(&self) -> MutexGuard<'_, Truth> {
        self.truth.lock()
    }

    pub fn count(&self, what: &str, count: u64) {
        *self.truth().tally.entry(what.to_owned()).or_default() += count;
    }

    pub fn watch(self: &Arc<Self>, machine: &Machine) {
        let disks = [machine.disk.clone(), machine.store.clone()];
        disks.iter().for_each(|disk| _ = disk.witness.set(Arc::downgrade(self) as Weak<dyn Witness>));
        self.truth().machines.push(Watched {
            number: machine.port.machine,
            id: machine.port.id,
            name: machine.name(),
            site: machine.settings.site.clone(),
            role: machine.role,
            disks,
        });
    }

    fn check_deletion(&self, truth: &Truth, remover: &Watched, path: &str, sha256: &str) {
        let (name, saved) = (&remover.name, &truth.saved[sha256]);
        // It may have counted on a second copy of its own, which a fault then took.
        if truth.harmed.get(&(remover.number, sha256.to_owned())).is_some_and(|at| at.elapsed() < LEASE) {
            return;
        }
        assert!(
            !truth.heard.is_leased(remover.number, sha256),
            "P2: {name} deleted {path}, which it had promised to keep"
        );
        let need = match truth.is_surely_live(saved) {
            _ if !saved.is_entrusted || truth.is_from_suspect(saved) => return,
            true => self.need,
            false if self.keeps_history => Count::ONE,
            false => return,
        };
        // A proof is of one chunk at one moment: it shows neither rot in another, nor later harm.
        let proved_at = truth.heard.first_lease_of_latest_removal(remover.number, sha256);
        let was_there = |other: &&Watched| {
            let harmed_at = truth.harmed.get(&(other.number, sha256.to_owned()));
            let is_copy = |path: &str, file: &SimFile| {
                file.meant == sha256
                    && file.rotten_chunks.len() < saved.chunks
                    && (is_in_place(path) || path.ends_with(".aside"))
            };
            other.has(is_copy)
                || harmed_at.zip(proved_at).is_some_and(|(&harmed_at, proved_at)| harmed_at >= proved_at)
        };
        let left = truth.machines.iter().filter(was_there).collect_vec();
        let [verified, sites] = [
            left.iter().map(|other| other.id).unique().count(),
            left.iter().map(|other| &other.site).unique().count(),
        ]
        .map(|count| count as u32);
        assert!(
            Count { verified, sites }.meets(need),
            "P2: {name} deleted {path} ({sha256:.8}), which needs {need:?} and is left on {:?}",
            left.iter().map(|other| &other.name).collect_vec()
        );
    }
}

impl Witness for Oracle {
    fn saw(&self, disk: &SimDisk, deed: Deed<'_>) {
        let truth = &mut *self.truth();
        let machine =
            truth.machines.iter().find(|machine| Arc::ptr_eq(&machine.disks[0].power, &disk.power)).unwrap();
        match deed {
            Deed::Touched(path) => assert!(
                disk.top != TOP || machine.role == Role::Pin || truth.repairing.contains(&machine.number),
                "P3: {} wrote to {path}",
                machine.name
            ),
            Deed::Named(path, file) => assert!(
                (truth.saved.contains_key(&file.sha256) || truth.unknowable.contains(&file.sha256))
                    && (disk.top == TOP || path.ends_with(&file.sha256)),
                "P4: {} stored wrong bytes as {path}",
                machine.name
            ),
            Deed::Deleted(path, SimFile { sha256, meant, .. }) => {
                let was_copy =
                    truth.saved.contains_key(sha256) && (is_in_place(path) || path.ends_with(".aside"));
                if was_copy && !machine.has_good(sha256) {
                    self.check_deletion(truth, machine, path, sha256);
                    *truth.tally.entry("checked: deletion of a copy".to_owned()).or_default() += 1;
                }
                truth
                    .unpinned
                    .extend((disk.top == TOP && is_in_place(path)).then(|| (machine.number, meant.clone())));
            }
            Deed::TakenAway(path, file) => {
                if let Some(taken) = truth.unpinning.get_mut(&machine.number) {
                    taken.insert(path.to_owned(), file.meant.clone());
                }
            }
        }
    }
}
