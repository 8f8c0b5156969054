//! The files and units that a device should have.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use holdfast_agent::link::Address;
use holdfast_agent::node;
use holdfast_agent::slots::{CURRENT, TRIAL};
use holdfast_agent::upgrade;
use holdfast_proto::api::labels::{is_subdomain, parse_label};
use holdfast_proto::release;
use holdfast_proto::wire::PreflightResult;

use super::containerd_config;
use super::device::Device;
use super::kubelet_config::{Taint, kubelet_config};
use super::mirror_config::Edited;
use crate::places::*;
use crate::{pod_network, registry_hosts, system};

const PACKAGED_UNITS: [(&str, &str); 4] = [
    (UPGRADER_UNITS[0], include_str!("../../../../deploy/systemd/holdfast-upgrader.path")),
    (UPGRADER_UNITS[1], include_str!("../../../../deploy/systemd/holdfast-upgrader.service")),
    (EDGE_UNIT, include_str!("../../../../deploy/systemd/holdfast-edge.service")),
    (HOST_UNIT, include_str!("../../../../deploy/systemd/holdfast-host.service")),
];
const SETTINGS: &str = "/etc/holdfast/edge.env";
const KUBECONFIG: &str = "/etc/holdfast/kubelet.conf";
const DEFAULT_DOMAIN: &str = "cluster.local";
/// The second keeps Azure's controller from deleting the Node.
const LABELS: [&str; 2] = ["holdfast.io/edge=true", "kubernetes.azure.com/managed=false"];

/// It takes the place of the package's, which waits for the network.
const KUBELET_UNIT_TEXT: &str = "[Unit]
Description=Kubernetes node agent, behind Holdfast
Wants=holdfast-edge.service containerd.service
After=holdfast-edge.service containerd.service
StartLimitIntervalSec=0

[Service]
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target";

/// A file as it should be.
pub struct File {
    pub path: PathBuf,
    pub content: String,
    pub mode: u32,
}

/// All that `join` is to install and start.
pub struct Plan {
    /// This program, if it is to be copied to [`PROGRAM`].
    pub program: Option<PathBuf>,
    pub files: Vec<File>,
    /// In the order in which they start.
    pub units: Vec<&'static str>,
    pub node: Option<NodePlan>,
    /// `None` unless the data directory is still to be sealed.
    pub sealing: Option<Sealing>,
}

/// When `join` seals the data directory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sealing {
    /// So a new key never touches the disk in the clear.
    BeforeJoining,
    /// An agent that runs already needs the new unit first.
    AfterInstalling,
}

/// The part of a plan that only a node has.
pub struct NodePlan {
    /// Each as `KEY=VALUE`.
    pub labels: Vec<String>,
    /// `None` if the device has a pod network.
    pub network: Option<Network>,
    /// containerd's configuration, if that must change.
    pub runtime_config: Option<File>,
    pub has_systemd_cgroups: bool,
}

/// The pod network that `join` is to write, once the Node's CIDRs are known.
pub struct Network {
    pub path: PathBuf,
    plugins: BTreeSet<String>,
}

fn commented(path: impl Into<PathBuf>, text: &str) -> File {
    File { path: path.into(), content: format!("{HEADER}\n{}\n", text.trim_end()), mode: 0o644 }
}

fn drop_in(unit: &str, service: &str) -> File {
    commented(format!("/etc/systemd/system/{unit}.d/90-holdfast.conf"), &format!("[Service]\n{service}"))
}

/// As an `EnvironmentFile` has it.
fn variable((name, value): &(&str, String)) -> String {
    format!("{name}=\"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\""))
}

impl Plan {
    /// Works out the plan for a device without faults.
    pub fn new(cloud: &Address, name: &str, checked: &PreflightResult, device: &Device) -> anyhow::Result<Self> {
        let domain = if checked.dns_domain.is_empty() { DEFAULT_DOMAIN } else { &checked.dns_domain };
        // These go into a unit that runs as root.
        let is_sound = is_subdomain(domain) && checked.node_labels.iter().all(|label| parse_label(label).is_some());
        ensure!(is_sound, "the hub gives a label or a DNS domain that is not valid; make a new token");

        let mut plan = Self { program: None, files: Vec::new(), units: vec![EDGE_UNIT], node: None, sealing: None };
        if !device.has_edge_unit {
            plan.add_edge_unit(&device.program);
        }
        let mut settings = vec![
            ("HOLDFAST_CLOUD", cloud.to_string()),
            ("HOLDFAST_NODE_NAME", name.into()),
            ("HOLDFAST_DATA_DIR", DATA_DIR.into()),
            ("HOLDFAST_LISTEN", LISTEN.to_string()),
        ];
        let mut service = format!("EnvironmentFile={SETTINGS}\n");
        if checked.kubelet {
            settings
                .extend([("HOLDFAST_TLS_LISTEN", TLS_LISTEN.to_string()), ("HOLDFAST_CLUSTER_DOMAIN", domain.into())]);
            let ip = device.node.ip.as_ref().context("ip is missing")?.display();
            service += &format!("ExecStartPre=+{ip} address replace {ADDRESS}/32 dev lo");
            plan.add_kubelet(name, domain, checked, device)?;
        }
        let settings: String = settings.iter().chain(&device.proxies).map(variable).collect();
        // A proxy's address may have a password.
        plan.files.extend([File { mode: 0o600, ..commented(SETTINGS, &settings) }, drop_in(EDGE_UNIT, &service)]);
        Ok(plan)
    }

    fn add_edge_unit(&mut self, program: &Path) {
        let installed = if is_installed(program) { program } else { PROGRAM.as_ref() };
        let is_same = std::fs::read(installed).ok() == std::fs::read(program).ok();
        self.program = (!is_same).then(|| program.into());
        for (name, unit) in PACKAGED_UNITS {
            let path = Path::new(OWN_UNITS).join(name);
            let unit = unit.replace("/usr/bin/holdfast-edge", &installed.to_string_lossy());
            self.files.push(commented(path, &unit.replace("EnvironmentFile=/", "EnvironmentFile=-/")));
        }
    }

    fn add_kubelet(
        &mut self,
        name: &str,
        domain: &str,
        checked: &PreflightResult,
        device: &Device,
    ) -> anyhow::Result<()> {
        let (parts, labels) = (&device.node, [&LABELS.map(String::from)[..], &checked.node_labels].concat());
        let runtime = parts.runtime.settings().context("containerd does not answer")?;

        let taint = if checked.untainted { Taint::None } else { Taint::Edge };
        let mut config = kubelet_config(DATA_DIR.as_ref(), TLS_LISTEN, domain, KUBELET.port(), taint)?;
        let Edited { config: content, hosts } = parts.edit_runtime_config(runtime)?;
        let is_in_force = content == parts.runtime_config && runtime.hosts_directory.as_deref() != Some("");
        let changes_cgroups = containerd_config::is_due(runtime, parts.has_cgroup_v2);
        let runtime_config =
            (changes_cgroups || !is_in_force).then(|| File::replacing(CONTAINERD_CONFIG.into(), content));
        self.files.extend(hosts.into_iter().map(|(path, content)| File::replacing(path, content)));
        let has_systemd_cgroups = runtime.has_systemd_cgroups || changes_cgroups;
        config["cgroupDriver"] = if has_systemd_cgroups { "systemd" } else { "cgroupfs" }.into();
        // Swap that comes back unforeseen, as zram does, must not keep the node down after a reboot.
        config["failSwapOn"] = false.into();
        if let Some(path) = parts.resolv_conf {
            config["resolvConf"] = path.into();
        }
        // In a drop-in, which comes after that of kubeadm's package. A release's kubelet comes before the system's.
        let service = format!(
            "EnvironmentFile=-/etc/default/kubelet\nEnvironmentFile=-/etc/sysconfig/kubelet\nExecStart=\n\
             ExecStart=/usr/bin/env PATH={TRIAL}:{CURRENT}:{} \
             kubelet --config {KUBELET_CONFIG} --config-dir {KUBELET_DROP_INS} --kubeconfig {KUBECONFIG} \
             --hostname-override {name} --node-labels {} $KUBELET_EXTRA_ARGS",
            system::PROGRAM_DIRECTORIES.join(":"),
            labels.join(","),
        );
        self.files.extend([
            File { path: KUBELET_CONFIG.into(), content: format!("{config:#}\n"), mode: 0o644 },
            commented(KUBECONFIG, &node::kubeconfig(DATA_DIR.as_ref(), TLS_LISTEN)?),
            commented(format!("/etc/systemd/system/{KUBELET_UNIT}"), KUBELET_UNIT_TEXT),
            drop_in(KUBELET_UNIT, &service),
        ]);
        self.units.push(KUBELET_UNIT);
        let network = Network { path: runtime.network_directory.join(NETWORK_FILE), plugins: parts.plugins.clone() };
        self.node = Some(NodePlan {
            labels,
            network: parts.network.is_none().then_some(network),
            runtime_config,
            has_systemd_cgroups,
        });
        Ok(())
    }

    /// Has the device take releases that are signed with this key, and no others.
    pub fn pin(&mut self, key: &release::Key) {
        let content = format!("untrusted comment: pinned by holdfast-edge join\n{key}\n");
        self.files.push(File { path: upgrade::files::KEY.into(), content, mode: 0o644 });
    }

    /// Gives containerd's new configuration, if that must change.
    pub fn runtime_config(&self) -> Option<&File> {
        self.node.as_ref()?.runtime_config.as_ref()
    }

    /// Gives the commands that enable and restart the units, in order.
    pub fn commands(&self) -> Vec<Vec<&'static str>> {
        let each = |verb| self.units.iter().map(move |unit| vec!["systemctl", verb, unit]);
        let runtime = self.runtime_config().map(|_| vec!["systemctl", "restart", CONTAINERD_UNIT]);
        [vec!["systemctl", "daemon-reload"]]
            .into_iter()
            .chain(runtime)
            .chain(each("enable"))
            .chain(each("restart"))
            .collect()
    }
}

impl Network {
    /// Gives the network's file for these pod CIDRs.
    pub fn file(&self, cidrs: &[String]) -> File {
        File { path: self.path.clone(), content: pod_network::config(cidrs, &self.plugins), mode: 0o644 }
    }
}

impl File {
    /// Makes a file of containerd's. It keeps its mode, since it may have a registry's password.
    fn replacing(path: PathBuf, content: String) -> Self {
        let mode = std::fs::metadata(&path).map_or(0o644, |it| it.permissions().mode() & 0o777);
        Self { path, content, mode }
    }

    /// Whether it says where a registry's images come from.
    pub fn is_for_registry(&self) -> bool {
        self.path.ends_with(registry_hosts::FILE)
    }

    /// Whether the device has the file with this content. Its mode does not count.
    pub fn is_in_place(&self) -> bool {
        std::fs::read(&self.path).is_ok_and(|content| content == self.content.as_bytes())
    }
}
