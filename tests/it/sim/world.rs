//! A simulated rack: hosts that run the real node, and the commands that tests give them.

use std::{
    cell::RefCell,
    path::PathBuf,
    sync::{
        Arc, Once,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use surety_node::{
    Caller::Operator,
    activity::Meter,
    assemble,
    env::{Clock, Databases, Env, Random, Tasks},
    error::Result,
    home::{Options, RecoveryKeys, Settings},
    ops::Ops,
    storage::Remote,
};
use surety_proto::{api, batch::Identity, charter::RecoveryKey, name::Slug, time::WallTime};
use tokio::time::{Instant, sleep};

use super::{
    bucket::SimBucket,
    database::SimFile,
    disk::{DATA, Disks, SimDisk, TOP},
    network::{Network, Port},
    power::Power,
};

pub const MINUTE: Duration = Duration::from_secs(60);
pub const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;

thread_local! {
    /// tokio hides the panic of a task, so the first on each thread is noted here.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs a test in one thread. Time passes only when every task waits, and then at once.
pub fn simulate<T>(test: impl Future<Output = T>) -> T {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| panic.to_string()));
            print(panic);
        }));
    });
    PANIC.take();
    // This fails, and does no harm, on a thread that has its pool already.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build().map(std::mem::forget);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let outcome = runtime.unwrap().block_on(test);
    require_no_panic();
    outcome
}

pub fn require_no_panic() {
    if let Some(panic) = PANIC.take() {
        std::panic::resume_unwind(Box::new(panic));
    }
}

/// Waits, in simulated time, until `check` holds.
pub async fn until(what: &str, within: Duration, check: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + within;
    while !check().await {
        assert!(Instant::now() < deadline, "it did not happen within {within:?}: {what}");
        sleep(within / 100).await;
    }
}

pub struct SimClock {
    began: Instant,
    skew_ms: AtomicI64,
    suspended: Mutex<Duration>,
}

impl SimClock {
    /// Time that passes for this host with none of its code running.
    pub fn suspend(&self, time: Duration) {
        *self.suspended.lock() += time;
    }

    pub fn step(&self, millis: i64) {
        self.skew_ms.fetch_add(millis, Ordering::Relaxed);
    }

    pub fn skew_ms(&self) -> i64 {
        self.skew_ms.load(Ordering::Relaxed)
    }
}

impl Clock for SimClock {
    fn wall(&self) -> WallTime {
        WallTime(1_800_000_000_000 + self.skew_ms.load(Ordering::Relaxed)) + self.uptime()
    }

    fn uptime(&self) -> Duration {
        self.began.elapsed() + *self.suspended.lock()
    }
}

/// The recovery key of the org that a host founded.
#[derive(Default)]
pub struct KeptKey(pub Mutex<String>);

impl RecoveryKeys for KeptKey {
    fn save(&self, _: &Slug, key: &RecoveryKey) -> Result<PathBuf> {
        *self.0.lock() = key.to_string();
        Ok(PathBuf::new())
    }
}

pub struct Host {
    pub identity: Identity,
    pub port: Port,
    pub power: Arc<Power>,
    /// With one, the host is its manager, and `store` has its objects.
    pub bucket: Option<SimBucket>,
    pub clock: Arc<SimClock>,
    pub disk: SimDisk,
    pub store: SimDisk,
    pub database: SimFile,
    /// No backup has it, so after a restore it is ahead of the database.
    pub registry: SimFile,
    pub settings: Settings,
    pub recovery_key: Arc<KeptKey>,
    network: Arc<Network>,
    random: Random,
    running: Mutex<Option<(Tasks, Ops)>>,
}

pub struct World {
    /// `nas` owns the org `home`, and `backup` and `laptop` have joined it.
    pub hosts: [Host; 3],
    pub network: Arc<Network>,
    pub random: Random,
}

impl World {
    pub async fn new(seed: u64, window: Duration, options: Options) -> Self {
        let random = Random::from_seed(seed);
        let network = Network::new(Random::from_seed(random.id()));
        let hosts = ["nas", "backup", "laptop"].map(|name| Host::new(name, &options, &network, &random));
        for host in &hosts {
            host.start().await;
        }
        let owner = hosts[0].ops();
        owner.orgs.create(Operator, api::CreateOrgRequest { slug: "home".into() }).await.unwrap();
        let policy = api::SetPolicyRequest {
            scope: "home".into(),
            window: window.try_into().ok(),
            ..Default::default()
        };
        owner.policies.set(Operator, policy).await.unwrap();
        for joiner in &hosts[1..] {
            joiner.join(&hosts[0]).await;
        }
        Self { hosts, network, random }
    }

    /// One more host, which `owner` lets into the org.
    pub async fn add(&self, name: &str, owner: &Host) -> Host {
        self.add_with(name, owner, Self::quiet()).await
    }

    pub async fn add_with(&self, name: &str, owner: &Host, options: Options) -> Host {
        let host = Host::new(name, &options, &self.network, &self.random);
        host.start().await;
        host.join(owner).await;
        host
    }

    /// Settings with no background challenge, so that only the test makes evidence besides scrubs.
    pub fn quiet() -> Options {
        Options { challenge_interval: Some(MINUTE * 60 * 24 * 300), ..Default::default() }
    }

    /// The same, for a host at a site that offers room for copies.
    pub fn roomy(site: &str) -> Options {
        Options { replicate: "1 GB".parse().ok(), site: site.parse().ok(), ..Self::quiet() }
    }

    /// Puts files `f0`, `f1`… on the NAS, which holds them, and on the backup, which mirrors them.
    pub async fn fill(&self, files: u64, size: usize) {
        let [nas, backup, laptop] = &self.hosts;
        for (file, host) in (0..files).flat_map(|file| [(file, nas), (file, backup)]) {
            host.disk.write(&format!("f{file}"), crate::bytes_of(file, size));
        }
        nas.hold("files").await;
        let mirror = api::MirrorRequest { org: "home".into(), dir: TOP.into(), ..Default::default() };
        backup.ops().folders.mirror(Operator, mirror, &Meter::default()).await.unwrap();
        laptop.sync().await;
        assert_eq!(laptop.spread().await, [(2, files)]);
    }
}

impl Host {
    pub fn new(name: &str, options: &Options, network: &Arc<Network>, random: &Random) -> Self {
        let clock = Arc::new(SimClock {
            began: network.began,
            skew_ms: AtomicI64::new(0),
            suspended: Mutex::default(),
        });
        let (identity, volume, power) =
            (Identity::from_secret(&random.bytes()), random.id(), Arc::<Power>::default());
        Self {
            port: Port { id: identity.id(), machine: 0 },
            identity,
            bucket: None,
            disk: SimDisk::new(volume, TOP, clock.clone(), power.clone()),
            store: SimDisk::new(!volume, DATA, clock.clone(), power.clone()),
            clock,
            database: SimFile(Arc::default(), power.clone()),
            registry: SimFile(Arc::default(), power.clone()),
            power,
            settings: Options { name: name.parse().ok(), ..options.clone() }
                .over(Options::default(), DATA.as_ref())
                .unwrap(),
            recovery_key: Arc::default(),
            network: network.clone(),
            random: Random::from_seed(random.id()),
            running: Mutex::default(),
        }
    }

    /// A second machine with this one's key, database and disks.
    pub fn twin(&self, machine: usize) -> Self {
        let new = Self::new("twin", &Options::default(), &self.network, &self.random);
        new.clock.step(self.clock.skew_ms());
        new.database.replace(self.back_up());
        new.registry.replace(self.registry.bytes());
        let [disk, store] =
            [&self.disk, &self.store].map(|disk| disk.image(new.clock.clone(), new.power.clone()));
        let (identity, settings) = (self.identity.clone(), self.settings.clone());
        Self { identity, port: Port { machine, ..self.port }, disk, store, settings, ..new }
    }

    pub fn make_manager_of(&mut self, bucket: SimBucket) {
        self.bucket = Some(bucket);
        let settings = &mut self.settings;
        (settings.kind, settings.store.dirs, settings.store.cache_bytes) =
            (surety_proto::record::HolderKind::Bucket, Vec::new(), 0);
    }

    pub async fn join(&self, owner: &Self) {
        self.join_roots(owner, Vec::new()).await
    }

    pub async fn join_roots(&self, owner: &Self, roots: Vec<String>) {
        let request = api::InviteRequest { org: "home".into(), roots, ..Default::default() };
        let invitation = owner.ops().orgs.invite(Operator, request).await.unwrap();
        self.ops().orgs.join(Operator, invitation.ticket.parse().unwrap()).await.unwrap();
    }

    pub async fn hold(&self, root: &str) {
        let hold =
            api::HoldRequest { org: "home".into(), root: root.into(), dir: TOP.into(), ..Default::default() };
        self.ops().folders.hold(Operator, hold, &Meter::default()).await.unwrap();
    }

    pub fn databases(&self) -> [&SimFile; 2] {
        [&self.database, &self.registry]
    }

    /// The database as a backup would take it.
    pub fn back_up(&self) -> Vec<u8> {
        self.database.bytes()
    }

    /// Leaves the node stopped.
    pub async fn restore(&self, backup: Vec<u8>) {
        self.crash().await;
        self.database.replace(backup);
    }

    /// Each live file as `ROOT/PATH`, with its number of verified copies.
    pub async fn files(&self) -> Vec<(String, u32)> {
        let request =
            api::SearchRequest { query: "org:home".into(), limit: Some(10_000), ..Default::default() };
        let hits = self.ops().search.search(Operator, request).await.unwrap().hits;
        hits.into_iter().map(|hit| (format!("{}/{}", hit.root, hit.path), hit.verified)).collect()
    }

    pub async fn start(&self) {
        self.try_start().await.unwrap()
    }

    pub async fn try_start(&self) -> Result<()> {
        let (main, registry) = (self.database.clone(), self.registry.clone());
        let disks = Arc::new(Disks(self.disk.clone(), self.store.clone()));
        let env = Env {
            clock: self.clock.clone(),
            random: Random::from_seed(self.random.id()),
            tasks: Tasks::in_line(),
            disk: disks.clone(),
            writer: disks,
            link: self.network.attach(self.port, self.power.clone()),
            databases: Databases {
                main: Arc::new(move || main.open()),
                registry: Arc::new(move || registry.open_or_begin_anew()),
            },
        };
        let (identity, keys) = (self.identity.clone(), self.recovery_key.clone());
        let remote = self.bucket.clone().map(|bucket| Arc::new(bucket) as Arc<dyn Remote>);
        match assemble::start(&env, identity, &self.settings, keys, remote).await {
            Ok(ops) => {
                *self.running.lock() = Some((env.tasks, ops));
                Ok(())
            }
            Err(error) => {
                self.network.detach(self.port);
                env.tasks.stop().await;
                Err(error)
            }
        }
    }

    /// Stops the node where it is, with no chance to close anything.
    async fn halt(&self) {
        self.power.fail();
        self.network.detach(self.port);
        let running = self.running.lock().take();
        if let Some((tasks, _ops)) = running {
            tasks.stop().await;
        }
        self.power.restore();
    }

    /// A power cut. Gives how many unsynced writes it took.
    pub async fn crash(&self) -> u64 {
        self.halt().await;
        let on_disks: u64 =
            [&self.disk, &self.store].iter().map(|disk| disk.contents().cut_power(&self.random)).sum();
        on_disks + self.database.cut_power(&self.random) + self.registry.cut_power(&self.random)
    }

    /// Only the process dies, so all that it wrote reaches the disks.
    pub async fn kill(&self) {
        self.halt().await;
        [&self.disk, &self.store].iter().for_each(|disk| disk.contents().write_back());
        self.databases().iter().for_each(|file| file.replace(file.bytes()));
    }

    /// Gives the node a command that nobody waits for, and that ends with it.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(&self, command: impl FnOnce(Ops) -> F) {
        let (tasks, ops) = self.running.lock().clone().unwrap();
        tasks.spawn(command(ops));
    }

    pub async fn restart(&self) {
        self.crash().await;
        self.start().await;
    }

    pub fn is_running(&self) -> bool {
        self.running.lock().is_some()
    }

    pub fn set_cut_off(&self, is_cut_off: bool) {
        self.network.set_cut_off(self.identity.id(), is_cut_off);
    }

    pub fn ops(&self) -> Ops {
        self.running.lock().as_ref().unwrap().1.clone()
    }

    pub async fn sync(&self) -> api::SyncResult {
        self.ops().folders.sync(Operator, api::SyncRequest::default(), &Meter::default()).await.unwrap()
    }

    pub async fn status(&self) -> api::StatusResponse {
        self.ops().status.status(Operator).await.unwrap()
    }

    pub async fn report(&self) -> api::ReportResponse {
        self.ops().reports.report(Operator, api::ReportRequest::default()).await.unwrap()
    }

    /// How many files have each number of verified copies.
    pub async fn spread(&self) -> Vec<(u32, u64)> {
        self.report().await.files_by_copies.into_iter().collect()
    }

    pub async fn locate(&self, path: &str) -> Option<api::LocateResponse> {
        let request = api::LocateRequest { file: format!("home/files/{path}"), ..Default::default() };
        self.ops().reports.locate(Operator, request).await.ok()
    }

    pub async fn scrub(&self) -> api::ScrubResult {
        self.ops().checks.scrub(Operator, api::ScrubRequest::default(), Arc::default()).await.unwrap()
    }

    pub async fn set_policy(&self, min_verified: u32, min_sites: u32) {
        let request = api::SetPolicyRequest {
            scope: "home".into(),
            min_verified: Some(min_verified),
            min_sites: Some(min_sites),
            ..Default::default()
        };
        self.ops().policies.set(Operator, request).await.unwrap();
    }

    /// Gives the file's SHA-256.
    pub async fn put(&self, path: &str, bytes: Vec<u8>) -> String {
        let part = api::WriteRequest {
            file: format!("home/files/{path}"),
            data: bytes.into(),
            last: true,
            ..Default::default()
        };
        self.ops().puts.write(Operator, futures::stream::iter([Ok(part)])).await.unwrap().sha256
    }

    pub async fn evict(&self, scope: &str) -> api::RemovalResult {
        let request = api::EvictRequest { scope: scope.into(), ..Default::default() };
        self.ops().removals.evict(Operator, request, Arc::default()).await.unwrap()
    }

    /// Gives how many copies passed, failed and went unanswered.
    pub async fn challenge(&self, holder: &str) -> (u64, u64, u64) {
        let request = api::ChallengeRequest { holder: holder.into(), all_chunks: true, ..Default::default() };
        let result = self.ops().checks.challenge(Operator, request, Arc::default()).await.unwrap();
        (result.passed, result.failed, result.unanswered)
    }
}
