//! What the hub has last said of this node's site. It holds offline too, so it is a file.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Range;

use holdfast_proto::api::object::key;
use holdfast_proto::sync::digest::hash;
use holdfast_proto::wire;
use serde::{Deserialize, Serialize};

use crate::data_dir::DataDir;

const FILE: &str = "site.json";
/// Below the ports of NodePorts, and those that the kernel gives to clients.
const PORTS: Range<u16> = 20_000..30_000;
/// Each takes a socket.
const MAX_PORTS: usize = 1024;

/// This node's site. The default is that of a hub without sites. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Site {
    pub name: String,
    pub nodes: BTreeSet<String>,
    /// False if the hub gives every site all endpoints.
    pub keeps_traffic: bool,
    /// As `NAMESPACE/NAME`, the Services for which it does so all the same.
    pub open_services: BTreeSet<String>,
    /// There is another site.
    pub has_neighbours: bool,
    /// By `NAMESPACE/NAME`.
    pub exports: BTreeMap<String, Export>,
}

/// A Service that the agent carries to the cloud. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Export {
    /// Empty if there is a problem.
    pub ports: Vec<Port>,
    pub problem: String,
}

/// One port of such a Service. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub app_protocol: String,
    /// Its number in the Service.
    pub service_port: u16,
    /// Where the agent listens for it. It stays the same, since kube-proxy may lead there for a while after any change.
    pub number: u16,
}

impl Site {
    /// Reads the file. If it is missing or damaged, the hub tells the node again.
    pub fn load(data: &DataDir) -> Self {
        data.read(FILE).ok().flatten().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    /// Writes the file, and waits for the disk. The default needs none.
    pub fn save(&self, data: &DataDir) -> anyhow::Result<()> {
        if *self == Self::default() {
            Self::erase(data);
            return Ok(());
        }
        data.write(FILE, &serde_json::to_vec(self)?)
    }

    /// Removes the file.
    pub fn erase(data: &DataDir) {
        data.erase(FILE);
    }

    /// Gives the site as the hub now describes it. The agent listens at `address`, where others have the `busy` ports.
    pub fn updated(&self, told: &wire::Site, address: IpAddr, busy: &BTreeSet<u16>) -> Self {
        let mut taken: BTreeSet<_> = self.ports().map(|(_, port)| port.number).chain(busy.iter().copied()).collect();
        let (mut exports, mut count) = (BTreeMap::new(), 0);
        for export in &told.exports {
            let (service, family) = (key(&export.namespace, &export.name), family(address));
            count += export.ports.len();
            let problem = match &export.problem {
                problem if !problem.is_empty() => problem.clone(),
                _ if !export.ip_families.iter().any(|it| it == family) => format!("it has no {family} address"),
                _ if count > MAX_PORTS => format!("this node has {MAX_PORTS} exported ports, its limit"),
                _ => String::new(),
            };
            let port = |told: &wire::ExportedPort| {
                let before =
                    self.exports.get(&service).into_iter().flat_map(|it| &it.ports).find(|it| it.name == told.name);
                let kept = before.map(|it| it.number).filter(|number| !busy.contains(number));
                let number = kept.or_else(|| take_port(&service, &told.name, &mut taken))?;
                Some(Port {
                    name: told.name.clone(),
                    app_protocol: told.app_protocol.clone(),
                    service_port: told.number.try_into().ok()?,
                    number,
                })
            };
            let ports = export.ports.iter().filter(|_| problem.is_empty()).filter_map(port).collect();
            exports.insert(service, Export { ports, problem });
        }
        Self {
            exports,
            name: told.name.clone(),
            nodes: told.nodes.iter().cloned().collect(),
            keeps_traffic: told.keeps_traffic,
            open_services: told.open_services.iter().cloned().collect(),
            has_neighbours: told.has_neighbours,
        }
    }

    /// Gives each exported port, with the key of its Service.
    pub fn ports(&self) -> impl Iterator<Item = (&str, &Port)> {
        self.exports.iter().flat_map(|(service, export)| export.ports.iter().map(move |port| (&**service, port)))
    }

    /// Gives the ports of the Service with this key, if it is exported.
    pub fn ports_of(&self, service: &str) -> Option<&[Port]> {
        self.exports.get(service).map(|export| &export.ports[..]).filter(|ports| !ports.is_empty())
    }

    /// Whether this site's endpoints come first for the Service with this key.
    pub fn comes_first_for(&self, service: &str) -> bool {
        self.ports_of(service).is_some() || (self.keeps_traffic && !self.open_services.contains(service))
    }

    /// Whether the cluster's own slices would lead this node's traffic astray.
    pub fn needs_view(&self) -> bool {
        (self.keeps_traffic && self.has_neighbours) || self.ports().next().is_some()
    }
}

/// Gives an address's family, as Kubernetes names it.
pub fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// The search begins at a hash of the names, so a port is mostly the same even if the file was lost.
fn take_port(service: &str, name: &str, taken: &mut BTreeSet<u16>) -> Option<u16> {
    let start = hash(format!("{service}:{name}").as_bytes()) as usize % PORTS.len();
    PORTS.cycle().skip(start).take(PORTS.len()).find(|&number| taken.insert(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(services: Range<usize>) -> wire::Site {
        let (ports, ip_families) = (vec![wire::ExportedPort::default()], vec!["IPv4".into()]);
        let export = wire::Export { namespace: "a".into(), ports, ip_families, ..wire::Export::default() };
        let exports = services.map(|number| wire::Export { name: number.to_string(), ..export.clone() }).collect();
        wire::Site { exports, ..wire::Site::default() }
    }

    #[test]
    fn a_port_stays_with_its_service_and_goes_straight_to_no_other() {
        let (address, none) = (IpAddr::from([169, 254, 20, 1]), BTreeSet::new());
        let before = Site::default().updated(&told(500..1500), address, &none);
        let after = before.updated(&told(0..1000), address, &none);
        let owners: BTreeMap<_, _> = before.ports().map(|(service, port)| (port.number, service)).collect();
        assert_eq!(owners.len(), 1000);
        assert!(after.ports().all(|(service, port)| owners.get(&port.number).is_none_or(|owner| *owner == service)));
        assert_eq!(after.ports().filter(|(_, port)| owners.contains_key(&port.number)).count(), 500);

        let too_many = after.updated(&told(0..1100), address, &none);
        assert_eq!(too_many.ports().count(), MAX_PORTS);
        assert!(too_many.exports["a/1099"].problem.contains("its limit"));
    }
}
