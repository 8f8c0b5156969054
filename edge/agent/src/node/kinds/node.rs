//! A Node.

use ipnet::IpNet;

use super::pod::Condition;
use crate::objects::Metadata;

from_json! {
    /// A Node as the cluster has it.
    pub struct Node {
        pub metadata: Metadata,
        pub spec: NodeSpec,
        pub status: NodeStatus,
    }

    pub struct NodeSpec {
        #[serde(rename = "podCIDRs")]
        pub pod_cidrs: Vec<IpNet>,
    }

    pub struct NodeStatus {
        pub addresses: Vec<Address>,
        pub daemon_endpoints: DaemonEndpoints,
        pub conditions: Vec<Condition>,
        /// Only the volumes that must be attached.
        pub volumes_in_use: Vec<String>,
    }

    #[derive(serde::Serialize)]
    pub struct Address {
        pub r#type: String,
        pub address: String,
    }

    pub struct DaemonEndpoints {
        pub kubelet_endpoint: KubeletEndpoint,
    }

    pub struct KubeletEndpoint {
        #[serde(rename = "Port")]
        pub port: Option<u16>,
    }
}
