//! A switch that is a thread of the test, so that it can lose and record any packet.
//!
//! Each host's only link leads here, and so do its default routes and its resolver. A packet for anyone
//! but another host is noted, and goes nowhere.

use std::{
    fs::File,
    io::{Read, Write},
    net::IpAddr,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::network::Network;
use crate::bytes_of;

pub const RESOLVER: &str = "192.0.2.53";
const DEVICE: &str = "uplink";
const PEER_PORT: u16 = 7461;
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP6: u8 = 58;

#[derive(Debug, Default)]
pub struct Traffic {
    pub loses_in_256: u8,
    pub cut_off: Option<usize>,
    pub carried_bytes: usize,
    pub carried_tcp_bytes: usize,
    pub lost_packets: u64,
    pub blocked_packets: u64,
    /// Where each packet was bound that was no peer's.
    pub strays: Vec<(IpAddr, u16)>,
    packets: u64,
}

pub struct Switch<const N: usize> {
    pub hosts: [Network; N],
    pub traffic: Arc<Mutex<Traffic>>,
}

fn addresses_of(host: usize) -> [IpAddr; 2] {
    [[192, 0, 2, host as u8 + 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16 + 1].into()]
}

/// Makes a TUN device in the network, and gives its far end.
#[allow(unsafe_code)]
fn plug_into(network: &Network) -> File {
    let namespace = File::open(network.path()).unwrap();
    let plug = thread::spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let device = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
        let mut request = [0; size_of::<libc::ifreq>()];
        request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
        let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
        // SAFETY: the call reads and writes one `ifreq`, which the buffer has room for.
        assert_eq!(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
        device
    });
    plug.join().unwrap()
}

/// A packet's destination, protocol, and the ports that it goes from and to, if it has any.
fn heading(packet: &[u8]) -> (IpAddr, u8, [u16; 2]) {
    let (to, protocol, header) = match packet[0] >> 4 {
        4 => {
            (<[u8; 4]>::try_from(&packet[16..20]).unwrap().into(), packet[9], usize::from(packet[0] & 15) * 4)
        }
        _ => (<[u8; 16]>::try_from(&packet[24..40]).unwrap().into(), packet[6], 40),
    };
    (to, protocol, [header, header + 2].map(|at| u16::from_be_bytes([packet[at], packet[at + 1]])))
}

impl Traffic {
    /// The host that gets the packet, if any.
    fn route(&mut self, from: usize, packet: &[u8], hosts: usize) -> Option<usize> {
        let (to, protocol, ports @ [_, port]) = heading(packet);
        let to = match ((0..hosts).find(|&host| addresses_of(host).contains(&to)), protocol, port) {
            // The kernel says by ICMP that a killed node's port is closed.
            (Some(host), UDP, PEER_PORT) | (Some(host), ICMP | ICMP6, _) => host,
            (Some(host), TCP, _) if ports.contains(&PEER_PORT) => host,
            // It also asks for routers, and joins multicast groups, by itself.
            (None, ICMP6 | 0, _) if to.is_ipv6() && to.is_multicast() => return None,
            _ => {
                self.strays.push((to, port));
                return None;
            }
        };
        self.packets += 1;
        if self.cut_off.is_some_and(|host| host == from || host == to) {
            self.blocked_packets += 1;
        } else if bytes_of(self.packets, 1)[0] < self.loses_in_256 {
            self.lost_packets += 1;
        } else {
            self.carried_bytes += packet.len();
            self.carried_tcp_bytes += if protocol == TCP { packet.len() } else { 0 };
            return Some(to);
        }
        None
    }
}

impl<const N: usize> Switch<N> {
    pub fn new(names: [&str; N]) -> Self {
        let (hosts, traffic) = (names.map(Network::new), Arc::<Mutex<Traffic>>::default());
        let plugs = Arc::new(hosts.each_ref().map(plug_into));
        for (host, network) in hosts.iter().enumerate() {
            network.resolve_at(RESOLVER);
            network.0.ip(&format!("link set {DEVICE} addrgenmode none"));
            network.0.ip(&format!("link set {DEVICE} up"));
            for (family, address) in ["-4", "-6"].into_iter().zip(addresses_of(host)) {
                network.0.ip(&format!("address add {address} dev {DEVICE}"));
                network.0.ip(&format!("{family} route add default dev {DEVICE}"));
            }
            let (plugs, traffic) = (plugs.clone(), traffic.clone());
            thread::spawn(move || {
                let mut packet = [0; 2000];
                while let Ok(length) = (&plugs[host]).read(&mut packet) {
                    let to = traffic.lock().route(host, &packet[..length], N);
                    // A host that is being taken down refuses it.
                    let _ = to.map(|to| (&plugs[to]).write(&packet[..length]));
                }
            });
        }
        Self { hosts, traffic }
    }
}
