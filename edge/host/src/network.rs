//! Keeps the Node's address, and a route to each cluster IP, on a device that has lost its own.
//!
//! The kubelet probes a pod on the host's network at the Node's address. And the kernel refuses a connection that has no
//! route before kube-proxy's rules can see it. Both go on `lo`, and only while they are missing: another device may get
//! that address, and this one would answer for it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Context;
use holdfast_agent::host_api::{Addresses, Needs};
use ipnet::IpNet;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::system::{self, blocking};

/// The metric of the addresses and routes that are added here, by which they are known again.
const MARK: u32 = 10443;
/// Netlink's groups for links, and for the addresses and the routes of both families.
const CHANGES: u32 = 0x1 | 0x10 | 0x40 | 0x100 | 0x400;
/// How the names of cables, radios and their bundles begin. The address of a VPN or of containers stays without a network.
const PHYSICAL_INTERFACES: [&str; 8] = ["en", "eth", "wl", "ww", "usb", "lan", "bond", "br0"];

/// As `ip -json address` prints it.
#[derive(Deserialize)]
struct Interface {
    ifname: String,
    #[serde(default)]
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: IpAddr,
    scope: String,
    metric: Option<u32>,
}

/// As `ip -json route` prints it.
#[derive(Deserialize)]
struct Route {
    dst: String,
    #[serde(default)]
    dev: String,
    metric: Option<u32>,
}

/// What the kernel has.
struct State {
    interfaces: Vec<Interface>,
    ipv4_routes: Vec<Route>,
    ipv6_routes: Vec<Route>,
}

fn ask<T: DeserializeOwned>(words: &[&str]) -> anyhow::Result<T> {
    serde_json::from_str(&system::ask(words)).with_context(|| format!("`{}` gives no list", words.join(" ")))
}

impl State {
    fn read() -> anyhow::Result<Self> {
        Ok(Self {
            interfaces: ask(&["ip", "-json", "address"])?,
            ipv4_routes: ask(&["ip", "-json", "-4", "route"])?,
            // A kernel may have no IPv6.
            ipv6_routes: ask(&["ip", "-json", "-6", "route"]).unwrap_or_default(),
        })
    }

    fn default_route(&self, is_ipv4: bool) -> Option<&Route> {
        let routes = if is_ipv4 { &self.ipv4_routes } else { &self.ipv6_routes };
        routes.iter().find(|route| route.dst == "default")
    }

    /// The first address of the default route's interface, or else of a physical one.
    fn primary(&self, is_ipv4: bool) -> Option<IpAddr> {
        let route = self.default_route(is_ipv4);
        let routed = self.interfaces.iter().filter(|it| route.is_some_and(|route| route.dev == it.ifname));
        let is_physical = |it: &&Interface| PHYSICAL_INTERFACES.iter().any(|prefix| it.ifname.starts_with(prefix));
        let addresses = routed.chain(self.interfaces.iter().filter(is_physical)).flat_map(|it| &it.addr_info);
        let mut global = addresses.filter(|it| it.scope == "global" && it.metric != Some(MARK)).map(|it| it.local);
        global.find(|ip| ip.is_ipv4() == is_ipv4 && !matches!(ip, IpAddr::V4(ip) if ip.is_link_local()))
    }

    /// The addresses that were added here, and the others.
    fn added_and_own(&self) -> (BTreeSet<IpAddr>, BTreeSet<IpAddr>) {
        let addresses = self.interfaces.iter().flat_map(|it| &it.addr_info);
        let with = |is_added| addresses.clone().filter(move |it| (it.metric == Some(MARK)) == is_added);
        (with(true).map(|it| it.local).collect(), with(false).map(|it| it.local).collect())
    }

    fn addresses(&self) -> Addresses {
        let primary = [true, false].into_iter().filter_map(|is_ipv4| self.primary(is_ipv4)).collect();
        Addresses { own: self.added_and_own().1, primary }
    }

    /// The lines for `ip -batch` after which the device has what it needs, and nothing else of ours.
    fn changes(&self, needs: &Needs) -> Vec<String> {
        let (added, own) = self.added_and_own();
        let is_lost = |ip: &IpAddr| !own.contains(ip) && self.primary(ip.is_ipv4()).is_none();
        let lost: BTreeSet<_> = needs.node_addresses.iter().copied().filter(is_lost).collect();
        // The kernel would choose 127.0.0.1, which no pod can answer.
        let source = |to: &IpAddr| {
            let mut present = needs.node_addresses.iter().filter(|ip| own.contains(ip) || lost.contains(ip));
            present.find(|ip| ip.is_ipv4() == to.is_ipv4())
        };
        let is_unrouted = |ip: &IpAddr| self.default_route(ip.is_ipv4()).is_none() && source(ip).is_some();
        let unrouted: BTreeSet<_> = needs.cluster_ips.iter().copied().filter(is_unrouted).collect();
        let routes = self.ipv4_routes.iter().chain(&self.ipv6_routes);
        let routes = routes.filter(|it| it.dev == "lo" && it.metric == Some(MARK));
        // The kernel adds a route for each of our IPv6 addresses, and removes it with that.
        let routed: BTreeSet<_> =
            routes.filter_map(|it| it.dst.parse().ok()).filter(|ip| !added.contains(ip)).collect();

        let line = |verb, ip: &IpAddr| format!("{verb} {} dev lo metric {MARK}", IpNet::from(*ip));
        let mut lines: Vec<_> = routed.difference(&unrouted).map(|ip| line("route delete", ip)).collect();
        lines.extend(added.difference(&lost).map(|ip| line("address delete", ip)));
        lines.extend(lost.difference(&added).map(|ip| line("address add", ip)));
        let add_route = |ip| Some(format!("{} src {}", line("route add", ip), source(ip)?));
        lines.extend(unrouted.difference(&routed).filter_map(add_route));
        lines
    }

    fn apply(&self, needs: &Needs) -> anyhow::Result<()> {
        let changes = self.changes(needs);
        if let Some(first) = changes.first() {
            tracing::info!(first, count = changes.len(), "the device's own addresses or routes have changed");
            system::run_with_input(&["ip", "-force", "-batch", "-"], &(changes.join("\n") + "\n"))?;
        }
        Ok(())
    }
}

/// Removes all addresses and routes that were added here.
pub fn clear() -> anyhow::Result<()> {
    State::read()?.apply(&Needs::default())
}

/// The keeper of the Node's address and of the routes to cluster IPs.
pub struct Network {
    /// It is readable when the kernel has changed something, so that an idle device runs no program.
    changes: OwnedFd,
    addresses: watch::Sender<Option<Addresses>>,
    /// What the last step went by, if it has worked.
    applied: Option<Option<Arc<Needs>>>,
}

impl Network {
    /// Starts to follow the kernel's changes. `keep` publishes the device's addresses in `addresses`.
    pub fn open(addresses: watch::Sender<Option<Addresses>>) -> anyhow::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let changes = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        rustix::net::bind(&changes, &SocketAddrNetlink::new(0, CHANGES)).context("cannot follow the network")?;
        Ok(Self { changes, addresses, applied: None })
    }

    fn take_changes(&self) -> bool {
        let mut has_changed = false;
        // A queue that has overflowed says so once.
        while let Ok(_) | Err(rustix::io::Errno::NOBUFS) = rustix::net::recv(&self.changes, &mut [0], RecvFlags::TRUNC)
        {
            has_changed = true;
        }
        has_changed
    }

    /// Brings our addresses and routes up to date, if the kernel's or the needs have changed. Until the agent has named
    /// its needs, what an earlier helper has added stays.
    pub async fn keep(&mut self, needs: Option<Arc<Needs>>) -> anyhow::Result<()> {
        if !self.take_changes() && self.applied.as_ref() == Some(&needs) {
            return Ok(());
        }
        self.applied = None;
        let state = blocking(State::read).await?;
        self.addresses.send_replace(Some(state.addresses()));
        if let Some(needs) = needs.clone() {
            blocking(move || state.apply(&needs)).await?;
        }
        self.applied = Some(needs);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn state(addresses: &[(&str, &str, Option<u32>)], routes: Value) -> State {
        let interface = |&(name, ip, metric): &(&str, &str, Option<u32>)| json!({ "ifname": name, "addr_info": [{ "local": ip, "scope": "global", "metric": metric }] });
        let inner = [
            ("lo", "169.254.20.1", None),
            ("docker0", "172.17.0.1", None),
            ("wg0", "10.7.0.2", None),
            ("veth1", "10.245.0.1", None),
        ];
        let interfaces = from_value(inner.iter().chain(addresses).map(interface).collect()).unwrap();
        State { interfaces, ipv4_routes: from_value(routes).unwrap(), ipv6_routes: Vec::new() }
    }

    fn changes(state: &State) -> Vec<String> {
        let node_addresses = vec!["192.168.1.5".parse().unwrap()];
        let needs = Needs { node_addresses, cluster_ips: ["10.96.0.1".parse().unwrap()].into(), ..Needs::default() };
        state.changes(&needs).iter().map(|line| line.replace("/32 dev lo metric 10443", "")).collect()
    }

    #[test]
    fn what_is_missing_is_added_and_goes_again_once_the_device_has_its_own() {
        assert_eq!(changes(&state(&[], json!([]))), ["address add 192.168.1.5", "route add 10.96.0.1 src 192.168.1.5"]);

        let added = ("lo", "192.168.1.5", Some(MARK));
        let route = json!({ "dst": "10.96.0.1", "dev": "lo", "metric": MARK });
        assert_eq!(changes(&state(&[added], json!([route]))), [""; 0]);
        assert_eq!(changes(&state(&[added, ("eth0", "169.254.7.7", None)], json!([route]))), [""; 0]);
        assert_eq!(
            changes(&state(&[added, ("eth0", "192.168.1.5", None)], json!([route]))),
            ["address delete 192.168.1.5"]
        );
        for own in ["192.168.1.5", "192.168.1.6"] {
            let addresses = [added, ("eth0", own, None)];
            let routes = json!([{ "dst": "default", "dev": "eth0" }, route]);
            assert_eq!(changes(&state(&addresses, routes)), ["route delete 10.96.0.1", "address delete 192.168.1.5"]);
        }
    }

    #[test]
    fn the_primary_address_is_that_of_the_default_route() {
        let addresses = [("eth0", "192.168.1.5", None), ("wwan0", "100.64.0.9", None)];
        let primary = |routes| state(&addresses, routes).addresses().primary[0].to_string();
        assert_eq!(primary(json!([{ "dst": "default", "dev": "wwan0" }])), "100.64.0.9");
        assert_eq!(primary(json!([])), "192.168.1.5");
    }
}
