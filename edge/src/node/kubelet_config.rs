//! The settings that a kubelet behind an edge needs.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use serde_json::{Value, json};

use super::certificates::CA;

/// In lower case, as the kubelet takes it for a node's name.
pub fn host_name() -> anyhow::Result<String> {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    Ok(name.context("cannot read the host's name; give --node-name")?.trim().to_lowercase())
}

/// `address` is that of the TLS listener.
pub fn kubelet_config(
    data_dir: &Path,
    address: SocketAddr,
    domain: &str,
    name: &str,
    port: u16,
) -> anyhow::Result<Value> {
    let ca = serde_json::to_value(std::path::absolute(data_dir)?.join(CA))?;
    Ok(json!({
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
        // A cloud's controller deletes a silent Node that it takes for one of its own machines.
        "providerID": format!("holdfast://{name}"),
    }))
}
