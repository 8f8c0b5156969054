//! containerd's CNI configuration: the one that `join` writes, and what others are like.

use std::collections::BTreeSet;
use std::path::PathBuf;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::places::NETWORK_FILE;
use super::runtime::Settings;
use super::system;

/// Where CNI keeps what a plugin has answered, until the pod goes.
pub const RESULTS: &str = "/var/lib/cni/results";
/// These ask nothing and nobody outside the device.
const STANDALONE_PLUGINS: [&str; 12] = [
    "bandwidth",
    "bridge",
    "firewall",
    "host-device",
    "host-local",
    "ipvlan",
    "loopback",
    "macvlan",
    "portmap",
    "ptp",
    "static",
    "tuning",
];

/// A CNI network, from one file of containerd's directory.
pub struct Network {
    pub path: PathBuf,
    config: Value,
}

impl Network {
    /// Reads all networks, in the order in which containerd does. It uses the first.
    pub fn all(settings: &Settings) -> impl Iterator<Item = Self> {
        let is_config = |path: &PathBuf| system::has_extension(path, &["conf", "conflist", "json"]);
        let read = |path| Self { config: serde_json::from_str(&system::read(&path)).unwrap_or_default(), path };
        system::entries(&settings.network_directory).into_iter().filter(is_config).map(read)
    }

    /// Whether this is the network that `join` writes.
    pub fn is_ours(&self) -> bool {
        self.path.ends_with(NETWORK_FILE)
    }

    /// The configuration of each plugin.
    fn steps(&self) -> impl Iterator<Item = &Value> {
        self.config["plugins"].as_array().into_iter().flatten().chain([&self.config])
    }

    /// Gives the names of its plugins, with those that hand out addresses.
    pub fn plugins(&self) -> BTreeSet<&str> {
        self.steps().flat_map(|step| [&step["type"], &step["ipam"]["type"]]).filter_map(Value::as_str).collect()
    }

    /// Gives the host's interfaces that its pods' packets come from, as a firewall names them.
    pub fn interface(&self) -> &str {
        let bridge = self.steps().find(|step| step["type"] == "bridge");
        bridge.map_or("veth", |step| step["bridge"].as_str().unwrap_or("cni0"))
    }

    /// Says why no pod can start with it. `installed` are the names of the plugins that containerd finds.
    pub fn defect(&self, installed: &BTreeSet<String>) -> Option<String> {
        let plugins = self.plugins();
        if plugins.is_empty() {
            return Some("names no plugin".into());
        }
        plugins.iter().find(|it| !installed.contains(**it)).map(|it| format!("needs the plugin {it}, which is missing"))
    }

    /// Gives a plugin of it that may need the cluster.
    pub fn unknown_plugin(&self) -> Option<&str> {
        self.plugins().into_iter().find(|it| !STANDALONE_PLUGINS.contains(it))
    }

    /// Gives the ranges from which its pods get their addresses.
    pub fn cidrs(&self) -> Vec<IpNet> {
        let ranges = self.steps().filter_map(|step| step["ipam"]["ranges"].as_array()).flatten().map(|range| &range[0]);
        let all = ranges.chain(self.steps().map(|step| &step["ipam"]));
        all.filter_map(|range| range["subnet"].as_str()?.parse().ok()).collect()
    }
}

/// Gives the names of the plugins that containerd finds.
pub fn installed_plugins(settings: &Settings) -> BTreeSet<String> {
    let files = settings.plugin_directories.iter().flat_map(|directory| system::entries(directory));
    files.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect()
}

/// Gives the text of our file. Each pod is routed, and not bridged, so that Services work without the module
/// `br_netfilter`.
pub fn config(cidrs: &[String], installed: &BTreeSet<String>) -> String {
    let ranges: Vec<_> = cidrs.iter().map(|cidr| json!([{ "subnet": cidr }])).collect();
    let everywhere = |cidr: &String| json!({ "dst": if cidr.contains(':') { "::/0" } else { "0.0.0.0/0" } });
    let routes: Vec<_> = cidrs.iter().map(everywhere).collect();
    // In /run, since a power cut gives no address back, and a range would fill up.
    let ipam = json!({ "type": "host-local", "dataDir": "/run/holdfast-pods", "ranges": ranges, "routes": routes });
    let mut plugins = vec![json!({ "type": "ptp", "ipMasq": true, "ipam": ipam })];
    if installed.contains("portmap") {
        plugins.push(json!({ "type": "portmap", "capabilities": { "portMappings": true } }));
    }
    format!("{:#}\n", json!({ "cniVersion": "0.4.0", "name": "holdfast", "plugins": plugins }))
}

/// Removes the empty files among CNI's results. CNI does not sync its results, so a power cut can leave one empty.
/// containerd could then never remove that sandbox, and the kubelet starts no new one before it has.
pub fn remove_empty_results() -> anyhow::Result<()> {
    let is_empty = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
    system::entries(RESULTS.as_ref()).into_iter().filter(is_empty).try_for_each(|path| system::remove(&path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_is_judged_by_its_plugins() {
        let installed = ["ptp", "host-local", "calico"].map(String::from).into();
        let network = |text: &str| Network { path: "a".into(), config: serde_json::from_str(text).unwrap_or_default() };
        let ours = network(&config(&["10.245.0.0/24".into(), "fd00::/64".into()], &installed));
        assert_eq!((ours.defect(&installed), ours.unknown_plugin(), ours.cidrs().len()), (None, None, 2));

        let calico = network(r#"{"type": "calico", "ipam": {"type": "calico-ipam"}}"#);
        assert_eq!(calico.defect(&installed).unwrap(), "needs the plugin calico-ipam, which is missing");
        assert_eq!(calico.unknown_plugin(), Some("calico"));
        assert_eq!(network("{").defect(&installed).unwrap(), "names no plugin");
    }
}
