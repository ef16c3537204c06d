//! Everything that could differ between two runs: clock, randomness, threads, disk
//! and network. The rest of the node reaches these only through here, so the same
//! code runs on a real machine and, seed for seed, in a simulator.
//!
//! Two more rules keep a run repeatable: `select!` is always `biased`, and nothing
//! depends on the order of a hash map. Timers are tokio's, which a simulator pauses.

mod buffers;
mod bulk_link;
mod bulk_tls;
mod clock;
pub mod disk;
mod inotify;
mod iroh_link;
pub mod link;
mod linux_disk;
mod linux_writer;
mod random;
mod tasks;
pub mod writer;

use std::sync::Arc;

pub use self::{
    buffers::{Buffer, Buffers},
    clock::{Clock, SystemClock, Timeline},
    iroh_link::IrohLink,
    linux_disk::LinuxDisk,
    linux_writer::LinuxWriter,
    random::Random,
    tasks::Tasks,
};

/// Opens a database. It is called again after a failed write.
pub type OpenDatabase = Arc<dyn Fn() -> Result<redb::Database, redb::DatabaseError> + Send + Sync>;

#[derive(Clone)]
pub struct Databases {
    pub main: OpenDatabase,
    /// A cache. If it is lost or damaged, this gives an empty one.
    pub registry: OpenDatabase,
}

#[derive(Clone)]
pub struct Env {
    pub clock: Arc<dyn Clock>,
    pub random: Random,
    pub tasks: Tasks,
    pub disk: Arc<dyn disk::Disk>,
    pub writer: Arc<dyn writer::Writer>,
    pub link: Arc<dyn link::Link>,
    pub databases: Databases,
}

impl Env {
    /// This machine's clock and disks.
    pub fn real(random: Random, tasks: Tasks, link: Arc<dyn link::Link>, databases: Databases) -> Self {
        let (disk, writer) = (Arc::new(LinuxDisk::open_system()), Arc::new(LinuxWriter));
        Self { clock: Arc::new(SystemClock), random, tasks, disk, writer, link, databases }
    }
}
