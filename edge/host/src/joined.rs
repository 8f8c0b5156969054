//! Keeps up what `join` has set up: through a boot, an upgrade of this program, and a Node that is registered anew.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use holdfast_agent::host_api::Needs;
use holdfast_proto::api::json::scalar;
use holdfast_proto::api::labels::is_subdomain;
use ipnet::IpNet;
use serde_json::{Map, Value};

use super::places::{JOURNAL, KUBELET_CONFIG, KUBELET_UNIT};
use super::pod_network::{self, Network};
use super::runtime::{Containerd, Settings};
use super::system::{self, blocking};
use super::{disk_settings, firewall, hosts_file};

/// The firewall is opened for a pod CIDR, so the agent must not be able to name all addresses.
const SHORTEST_PREFIX: u8 = 12;

/// Whether `join` has made this device a node.
pub fn is_joined() -> bool {
    Path::new(KUBELET_CONFIG).exists()
}

/// Gives the kubelet of an earlier `join` today's settings. Its pods go on running while it restarts.
pub fn upgrade() -> anyhow::Result<()> {
    if !is_joined() {
        return Ok(());
    }
    let before: Map<_, _> = serde_json::from_str(&system::read(KUBELET_CONFIG)).context(KUBELET_CONFIG)?;
    let mut config = before.clone();
    for (name, value) in disk_settings() {
        config.entry(name).or_insert(value);
    }
    if config != before {
        system::write(KUBELET_CONFIG.as_ref(), format!("{:#}\n", Value::from(config)).as_bytes(), 0o644)?;
        system::restart_if_running(KUBELET_UNIT)?;
    }
    Ok(())
}

/// Keeps up the node's name in `/etc/hosts`, the pod network and its firewall rules. Others undo these: cloud-init
/// writes `/etc/hosts` at each boot, and a firewall that is reloaded drops all rules.
pub async fn keep(containerd: &Containerd, needs: Option<Arc<Needs>>) -> anyhow::Result<()> {
    if !is_joined() {
        return Ok(());
    }
    let settings = containerd.settings().await?;
    blocking(move || {
        let name = scalar(system::read(JOURNAL).as_bytes(), "nodeName").filter(|name| is_subdomain(name));
        let named = name.map(|name| hosts_file::set_name(Some(&name))).transpose();
        keep_pod_network(&settings, needs.as_deref()).and(named).map(drop)
    })
    .await
}

fn keep_pod_network(settings: &Settings, needs: Option<&Needs>) -> anyhow::Result<()> {
    let Some(network) = Network::all(settings).find(Network::is_ours) else { return Ok(()) };
    let mut cidrs = network.cidrs();
    // The old CIDR may go to another node, whose pods would then get this one's traffic.
    if let Some(needs) = needs.filter(|it| !it.pod_cidrs.is_empty() && it.pod_cidrs != cidrs) {
        let is_plausible = |cidr: &IpNet| cidr.prefix_len() >= SHORTEST_PREFIX && cidr.trunc() == *cidr;
        ensure!(
            needs.pod_cidrs.len() <= 2 && needs.pod_cidrs.iter().all(is_plausible),
            "the Node's CIDRs are too wide"
        );
        cidrs.clone_from(&needs.pod_cidrs);
        let texts: Vec<_> = cidrs.iter().map(ToString::to_string).collect();
        let config = pod_network::config(&texts, &pod_network::installed_plugins(settings));
        system::write(&network.path, config.as_bytes(), 0o644)?;
        tracing::info!(?cidrs, "the pod network follows the Node");
    }
    firewall::allow(&cidrs)
}
