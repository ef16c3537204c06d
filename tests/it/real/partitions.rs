//! Three nodes on a bad network, held against the bytes on their disks and the packets on their links.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::UdpSocket,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
    process::{Child, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use itertools::Itertools;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};

use super::{
    network::Network,
    rack::*,
    switch::{RESOLVER, Switch},
};
use crate::{bytes_of, sha256};

const NAMES: [&str; 3] = ["attic", "basement", "cabin"];
const SIZES: [usize; 8] = [1, 1000, 5000, 20_000, 1_100_000, 3000, 4000, 6000];
const MIN_VERIFIED: usize = 2;

fn bytes(file: usize) -> Vec<u8> {
    bytes_of(file as u64, SIZES[file])
}

/// Where each node would store each file.
struct Disks(Vec<[PathBuf; 3]>);

impl Disks {
    fn of(nodes: &[Node; 3], org: &str) -> Self {
        let places = |hash: String| {
            nodes.each_ref().map(|node| node.data.join(format!("blobs/home-{org:.16}/{hash:.2}/{hash}")))
        };
        Self((0..SIZES.len()).map(|file| places(sha256(&bytes(file)))).collect())
    }

    fn holders(&self, file: usize) -> BTreeSet<&'static str> {
        let is_good = |blob: &PathBuf| fs::read(blob).is_ok_and(|read| blob.ends_with(sha256(&read)));
        NAMES.into_iter().zip(&self.0[file]).filter(|(_, blob)| is_good(blob)).map(|(name, _)| name).collect()
    }

    /// Looks until the sender is dropped, and gives the files that have met their policy.
    fn watch(&self, stop: &mpsc::Receiver<()>) -> BTreeSet<usize> {
        let (mut met, mut seen) = (BTreeSet::new(), BTreeMap::new());
        loop {
            let is_last = stop.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Disconnected);
            for (file, blobs) in self.0.iter().enumerate() {
                let signs = |blob| fs::metadata(blob).ok().map(|at| (at.ino(), at.ctime(), at.ctime_nsec()));
                let before = blobs.each_ref().map(signs);
                if seen.get(&file) == Some(&before) {
                    continue;
                }
                // The disks are read one after another, which is one moment only if none changed meanwhile.
                let holders = self.holders(file);
                if blobs.each_ref().map(signs) == before {
                    seen.insert(file, before);
                    assert!(
                        holders.len() >= MIN_VERIFIED || !met.contains(&file),
                        "f{file} is on {holders:?}"
                    );
                    met.extend((holders.len() >= MIN_VERIFIED).then_some(file));
                }
            }
            if is_last {
                return met;
            }
        }
    }
}

/// Without the settings that keep other tests on loopback.
fn start(node: &mut Node, host: &Network) {
    let mut command = host.0.command(BINARY);
    LOOPBACK.iter().for_each(|(setting, _)| _ = command.env_remove(setting));
    node.start_as(command, &["--backup"]);
}

fn put(node: &Node, file: usize) {
    node.put(&format!("home/files/f{file}"), &bytes(file));
}

fn evict_everywhere(nodes: &[Node; 3], file: usize) -> [Child; 3] {
    nodes.each_ref().map(|node| {
        let mut eviction = node.command(&["evict", &format!("home/files/f{file}")]);
        eviction.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    })
}

fn codes(evictions: [Child; 3]) -> [i32; 3] {
    evictions.map(|mut eviction| eviction.wait().unwrap().code().unwrap())
}

fn go_through_faults(nodes: &mut [Node; 3], switch: &Switch<3>, disks: &Disks) {
    switch.traffic.lock().loses_in_256 = 13;
    (0..5).for_each(|file| put(&nodes[file % 3], file));
    nodes.iter().for_each(|node| node.wait_for(json!({ "3": 5 })));
    until("a spare copy goes", || {
        nodes[1].run(&["evict", "home/files/f0"]).status.success() && disks.holders(0).len() == 2
    });
    let raced = codes(evict_everywhere(nodes, 1));

    // Each side still counts the other's copies when it begins.
    switch.traffic.lock().cut_off = Some(2);
    let evictions = evict_everywhere(nodes, 2);
    thread::scope(|scope| {
        scope.spawn(|| put(&nodes[2], 5));
        put(&nodes[0], 6);
    });
    let apart = codes(evictions);
    until("the larger side copies", || disks.holders(6).len() == 2);
    until("the cabin is missed", || !nodes[0].reaches(&nodes[2]));
    assert_eq!((apart, disks.holders(2).len(), disks.holders(5).len()), ([4; 3], 3, 1));
    switch.traffic.lock().cut_off = None;
    until("the cabin is back", || {
        nodes[..2].iter().all(|node| node.reaches(&nodes[2]) && nodes[2].reaches(node))
    });

    put(&nodes[1], 7);
    let evictions = [3, 4].map(|file| evict_everywhere(nodes, file));
    let carried = || switch.traffic.lock().carried_bytes;
    let (before, mut evictions) = (carried(), evictions);
    until("proofs are on their way", || {
        carried() > before + 20_000
            || evictions[1].iter_mut().all(|eviction| eviction.try_wait().unwrap().is_some())
    });
    nodes[0].kill();
    start(&mut nodes[0], &switch.hosts[0]);
    let killed = evictions.map(codes);
    println!("evictions ended with {raced:?} in a race, and {killed:?} in a crash");
    switch.traffic.lock().loses_in_256 = 0;
}

fn counts_as_on_disk(node: &Node, disks: &Disks) -> bool {
    let on_disk = (0..SIZES.len()).map(|file| disks.holders(file)).collect_vec();
    let counted = |file| {
        let found = node.run(&["where", &format!("home/files/f{file}"), "--json"]);
        let found: Value = serde_json::from_slice(&found.stdout).unwrap_or_default();
        let copies = found["copies"].as_array().into_iter().flatten();
        let verified = copies.filter(|copy| copy["confidence"] == "verified");
        verified.map(|copy| copy["name"].as_str().unwrap().to_owned()).sorted().collect_vec()
    };
    on_disk.iter().all(|holders| holders.len() >= MIN_VERIFIED)
        && node.spread() == json!(on_disk.iter().counts_by(|holders| holders.len().to_string()))
        && on_disk.iter().enumerate().all(|(file, holders)| counted(file).iter().eq(holders))
}

/// Has a host send to an address outside, and look up a name.
fn stray_from(host: &Network) {
    let namespace = fs::File::open(host.path()).unwrap();
    let send = thread::spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"stray", "203.0.113.9:9").unwrap();
    });
    send.join().unwrap();
    let mut lookup = host.0.command("getent");
    lookup.env("RES_OPTIONS", "timeout:1 attempts:1").args(["ahostsv4", "stray.example."]).output().unwrap();
}

#[test]
#[ignore = "needs root and iproute2"]
fn through_loss_partition_and_kill_no_file_falls_below_policy_and_only_peers_are_sent_to() {
    let (switch, rack) = (Switch::new(NAMES), Rack::new());
    let mut nodes = [0, 1, 2].map(|host| rack.stopped(NAMES[host]).within(&switch.hosts[host]));
    nodes.iter_mut().zip(&switch.hosts).for_each(|(node, host)| start(node, host));
    let org = nodes[0].json(&["org", "create", "home"])["id"].take();
    nodes[1..].iter().for_each(|node| _ = node.json(&["join", &nodes[0].invite()]));
    let disks = &Disks::of(&nodes, org.as_str().unwrap());

    let met = thread::scope(|scope| {
        let (watching, stop) = mpsc::channel();
        let watcher = scope.spawn(move || disks.watch(&stop));
        go_through_faults(&mut nodes, &switch, disks);
        for node in &nodes {
            until(&format!("{} counts what the disks have", node.name), || counts_as_on_disk(node, disks));
        }
        drop(watching);
        watcher.join().unwrap()
    });
    assert_eq!(met.len(), SIZES.len());
    nodes.iter_mut().for_each(Node::stop);

    stray_from(&switch.hosts[0]);
    let planted =
        [("203.0.113.9", 9), (RESOLVER, 53)].map(|(address, port)| (address.parse().unwrap(), port));
    until("the switch sees strays", || {
        planted.iter().all(|stray| switch.traffic.lock().strays.contains(stray))
    });
    let traffic = switch.traffic.lock();
    println!("{traffic:?}");
    assert_eq!(traffic.strays.iter().copied().dedup().collect_vec(), planted);
    assert!(traffic.lost_packets > 20 && traffic.blocked_packets > 0 && traffic.carried_bytes > 2 * SIZES[4]);
    assert!(traffic.carried_tcp_bytes > 0);
}
