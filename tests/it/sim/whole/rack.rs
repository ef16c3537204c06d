//! The rack that a seed gets: its hosts, what each is for, and its policy.

use std::{fmt::Display, ops::Deref, sync::Arc, time::Duration};

use surety_node::{Caller::Operator, activity::Meter, env::Random, home::Options};
use surety_proto::{api, policy::Count, record::HolderKind};

use super::{
    Tally,
    oracle::{Oracle, SECRET},
    users::Act,
};
use crate::sim::{
    bucket::SimBucket,
    disk::TOP,
    network::Network,
    world::{Host, MINUTE},
};

pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);
pub const HELD: &str = "secret-held";
pub const PINNED: &str = "secret-pinned";
pub const UPLOADS: &str = "secret-uploads";
/// The only root that a guest has.
pub const OPEN: &str = "open";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Holder,
    Mirror,
    Pin,
    Store,
    Bucket,
    Guest,
}

pub struct Machine {
    pub host: Host,
    pub role: Role,
    /// The last backup of its database.
    pub backup: Option<Vec<u8>>,
    pub is_clone: bool,
    /// A clone that was switched off for good.
    pub is_retired: bool,
}

impl Deref for Machine {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Machine {
    pub fn name(&self) -> String {
        format!("{}{}", self.settings.name, if self.is_clone { "'s clone" } else { "" })
    }

    pub fn is_up(&self) -> bool {
        self.is_running() && !self.power.is_out()
    }
}

pub struct Rack {
    /// The first owns the org.
    pub machines: Vec<Machine>,
    pub network: Arc<Network>,
    pub random: Random,
    pub oracle: Arc<Oracle>,
    pub window: Duration,
    pub has_large_files: bool,
    narrates: bool,
}

pub fn pin_request() -> api::PinRequest {
    api::PinRequest { scope: format!("home/{PINNED}"), dir: TOP.into(), ..Default::default() }
}

fn machine(number: usize, role: Role, network: &Arc<Network>, random: &Random) -> Machine {
    let is_roomy =
        matches!(role, Role::Store | Role::Bucket) || (role != Role::Guest && random.below(2) == 0);
    let options = Options {
        site: random.pick(["rack", "garage", "cloud"]).unwrap().parse().ok(),

        replicate: "1 GB".parse().ok().filter(|_| is_roomy),
        backup: Some(is_roomy && random.below(2) == 0),
        cache_size: random.pick(["4 kB", "1 GB"]).unwrap().parse().ok(),
        challenge_interval: random.pick([MINUTE / 6, MINUTE]),
        walk_interval: random.pick([MINUTE, HOUR]),
        ..Default::default()
    };
    let mut host = Host::new(&format!("{role:?}{number}").to_lowercase(), &options, network, random);
    host.port.machine = number;
    host.disk.contents().announces_folders = true;
    if role == Role::Pin && random.below(2) == 0 {
        host.settings.kind = HolderKind::Device;
    } else if role == Role::Bucket {
        host.make_manager_of(SimBucket::new(host.store.clone(), Random::from_seed(random.id())));
    }
    Machine { host, role, backup: None, is_clone: false, is_retired: false }
}

impl Rack {
    pub async fn new(seed: u64, narrates: bool) -> Self {
        let random = Random::from_seed(seed);
        let network = Network::new(Random::from_seed(random.id()));
        let (size, first) = (
            random.pick([3, 3, 4, 4, 4, 5, 5, 5, 6, 7, 8, 9]).unwrap(),
            random.pick([Role::Holder, Role::Pin]).unwrap(),
        );
        let others = [
            Role::Pin,
            Role::Pin,
            Role::Store,
            if first == Role::Holder { Role::Mirror } else { Role::Store },
        ];
        let role = |number| match number {
            0 => first,
            1 => Role::Bucket,
            4 if random.below(2) == 0 => Role::Guest,
            _ => random.pick(others).unwrap(),
        };
        let machines = (0..size).map(|number| machine(number, role(number), &network, &random)).collect();
        let verified = if size > 4 { 1 + random.below(3) } else { 1 + random.below(2) } as u32;
        let need = Count { verified, sites: verified.min(1 + random.below(2) as u32) };
        let rack = Self {
            machines,
            oracle: Oracle::new(need, random.below(5) > 0, &network),
            window: random.pick([4 * MINUTE, DAY, 30 * DAY, 30 * DAY]).unwrap(),
            has_large_files: random.below(4) == 0,
            network,
            random,
            narrates,
        };
        rack.found_org().await;
        rack
    }

    async fn found_org(&self) {
        self.say(format!("{:?}, a window of {:?}", self.oracle.need, self.window));
        for machine in &self.machines {
            let (site, store) = (&machine.settings.site, &machine.settings.store);
            self.say(format!(
                "{} at {site} offers {}, backup: {}",
                machine.name(),
                store.offered_bytes,
                store.is_backup
            ));
            self.oracle.watch(machine);
            machine.start().await;
        }
        let owner = &self.machines[0];
        owner.ops().orgs.create(Operator, api::CreateOrgRequest { slug: "home".into() }).await.unwrap();
        let policy = api::SetPolicyRequest {
            scope: "home".into(),
            min_verified: Some(self.oracle.need.verified),
            min_sites: Some(self.oracle.need.sites),
            window: self.window.try_into().ok(),
            keep_history: MINUTE.try_into().ok().filter(|_| !self.oracle.keeps_history),
            ..Default::default()
        };
        owner.ops().policies.set(Operator, policy).await.unwrap();
        for machine in &self.machines[1..] {
            machine
                .join_roots(owner, Vec::from_iter((machine.role == Role::Guest).then(|| OPEN.into())))
                .await;
        }
        for machine in &self.machines {
            let folders = machine.ops().folders;
            match machine.role {
                Role::Holder => {
                    (0..3).for_each(|file| self.save(machine, &format!("{SECRET}{file}")));
                    machine.hold(HELD).await
                }
                Role::Mirror => {
                    self.copy_to_mirror(machine);
                    let mirror =
                        api::MirrorRequest { org: "home".into(), dir: TOP.into(), ..Default::default() };
                    folders.mirror(Operator, mirror, &Meter::default()).await.unwrap();
                }
                Role::Pin => _ = folders.pin(Operator, pin_request(), &Meter::default()).await.unwrap(),
                Role::Store | Role::Bucket | Role::Guest => {}
            }
        }
        for act in [Act::Put, Act::Put, Act::Save] {
            self.act(act).await;
        }
    }

    /// Tells the story of a seed that is run alone.
    pub fn say(&self, what: impl Display) {
        if self.narrates {
            println!("{:>14.3} {what}", self.network.began.elapsed().as_secs_f64());
        }
    }

    pub fn did(&self, what: &str, detail: impl Display) {
        self.say(format_args!("{what}: {detail}"));
        self.oracle.count(what, 1);
    }

    pub fn any(&self, fits: impl Fn(&Machine) -> bool) -> Option<&Machine> {
        self.random.pick(self.machines.iter().filter(|machine| !machine.is_retired && fits(machine)))
    }

    pub fn tally(&self) -> Tally {
        let suffered = self.network.state().suffered;
        let buckets = self.machines.iter().flat_map(|machine| &machine.bucket);
        [
            ("seeds", 1),
            ("days", self.network.began.elapsed().as_secs() / DAY.as_secs()),
            ("fault: lost message", suffered.lost),
            ("fault: repeated message", suffered.repeated),
            ("fault: delayed message", suffered.delayed),
            ("fault: altered message", suffered.altered),
            (
                "fault: late deletion in the bucket",
                buckets.map(|bucket| bucket.server.lock().late_deletions).sum(),
            ),
        ]
        .into_iter()
        .for_each(|(what, count)| self.oracle.count(what, count));
        self.oracle.truth().tally.clone()
    }
}
