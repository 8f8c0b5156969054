//! The settings that a kubelet behind an edge needs.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use holdfast_agent::node::CA;
use holdfast_proto::api::node::EDGE_LABEL;
use serde_json::{Value, json};

use crate::disk_settings;

/// Gives the host's name in lower case, as the kubelet takes it for a node's name.
pub fn host_name() -> anyhow::Result<String> {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    Ok(name.context("cannot read the host's name; give --node-name")?.trim().to_lowercase())
}

/// Whether a new Node keeps off the pods that do not tolerate edges.
#[derive(Clone, Copy)]
pub enum Taint {
    Edge,
    None,
}

/// Gives the KubeletConfiguration for a node behind an edge. `address` is that of the TLS listener.
pub fn kubelet_config(
    data_dir: &Path,
    address: SocketAddr,
    domain: &str,
    port: u16,
    taint: Taint,
) -> anyhow::Result<Value> {
    let ca = serde_json::to_value(std::path::absolute(data_dir)?.join(CA))?;
    let taints = match taint {
        Taint::Edge => json!([{ "key": EDGE_LABEL, "effect": "NoSchedule" }]),
        Taint::None => json!([]),
    };
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "port": port,
        "authentication": { "x509": { "clientCAFile": ca } },
        "clusterDNS": [address.ip()],
        "clusterDomain": domain,
        // It renews after a quarter of this. The cluster notices a silent node by a grace period of its own, not by this.
        "nodeLeaseDurationSeconds": 80,
        // Only for a status that has not changed.
        "nodeStatusReportFrequency": "1h",
        "registerWithTaints": taints,
    });
    for (name, value) in disk_settings() {
        config[name] = value;
    }
    Ok(config)
}
