//! A Service.

use std::net::IpAddr;

use holdfast_proto::api::json;
use holdfast_proto::api::labels::Labels;
use serde_json::Value;

use crate::objects::Metadata;

from_json! {
    /// A Service as the cluster has it.
    pub struct Service {
        pub metadata: Metadata,
        pub spec: ServiceSpec,
    }

    pub struct ServiceSpec {
        pub r#type: String,
        pub selector: Labels,
        pub ports: Vec<ServicePort>,
        pub ip_families: Vec<String>,
        pub publish_not_ready_addresses: bool,
        pub traffic_distribution: Option<String>,
    }

    pub struct ServicePort {
        pub name: String,
        pub protocol: String,
        pub app_protocol: Option<String>,
        /// A number, or the name of a container's port.
        pub target_port: Value,
    }
}

/// Gives the cluster IPs of a Service's JSON. It reads nothing else, since a cluster may have thousands of Services.
pub fn cluster_ips(service: &[u8]) -> Vec<IpAddr> {
    // A headless Service has the one entry `None`, which is no address.
    json::find(service, "spec.clusterIPs").and_then(|list| serde_json::from_slice(list).ok()).unwrap_or_default()
}
