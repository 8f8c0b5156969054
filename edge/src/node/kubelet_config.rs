//! The settings that a kubelet behind an edge needs.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use serde_json::json;

use super::certificates::CA;

/// `address` is that of the TLS listener. Without a name it is the host's, as for the kubelet.
pub fn kubelet_config(
    data_dir: &Path,
    address: SocketAddr,
    domain: &str,
    name: Option<String>,
    port: u16,
) -> anyhow::Result<String> {
    let host_name = || std::fs::read_to_string("/proc/sys/kernel/hostname").map(|name| name.trim().to_lowercase());
    let name = name.map_or_else(host_name, Ok).context("cannot read the host's name; give --node-name")?;
    let ca = serde_json::to_value(std::path::absolute(data_dir)?.join(CA))?;
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "port": port,
        "authentication": { "x509": { "clientCAFile": ca } },
        "clusterDNS": [address.ip()],
        "clusterDomain": domain,
        // A cloud's controller deletes a silent Node that it takes for one of its own machines.
        "providerID": format!("holdfast://{name}"),
    });
    Ok(format!("{config:#}\n"))
}
