//! What the replica holds of the things that the root helper is told.

use std::collections::BTreeSet;
use std::net::IpAddr;

use holdfast_proto::api::json;
use holdfast_proto::api::node::is_dns_pod;
use holdfast_proto::wire::Verb;
use holdfast_replica::Replica;
use serde::Deserialize;
use serde_json::Value;

use super::restarts::AddressUser;
use crate::host_api::Needs;
use crate::node::needs::{self, at};
use crate::node::progress::Progress;
use crate::node::{stored, tunnel};

#[derive(Default)]
pub struct Stock {
    /// With the addresses of the stored Node.
    pub needs: Needs,
    pub node_uid: String,
    /// The cluster has none, as against one that is not stored.
    pub is_node_gone: bool,
    pub address_users: Vec<AddressUser>,
}

fn ips<'a>(values: impl IntoIterator<Item = &'a Value>) -> impl Iterator<Item = IpAddr> {
    values.into_iter().filter_map(|it| it.as_str()?.parse().ok())
}

/// As the kubelet decides. `ClusterFirst` does not count for a pod on the host's network.
fn uses_name_servers_of_device(pod: &Value) -> bool {
    let policy = &pod["spec"]["dnsPolicy"];
    policy == "Default" || (policy == "ClusterFirst" && pod["spec"]["hostNetwork"] == true)
}

/// `None` unless it gets the Node's address when it starts, and may be restarted.
fn address_user(pod: &Value) -> Option<AddressUser> {
    let [namespace, name] = ["namespace", "name"].map(|it| pod["metadata"][it].as_str().unwrap_or_default());
    // CoreDNS listens on the edge's address alone.
    if !needs::always_restarts(pod) || is_dns_pod(namespace, name) {
        return None;
    }
    let mut fields = needs::containers(pod).flat_map(|it| at(it, "env.valueFrom.fieldRef.fieldPath"));
    let has_variable = fields.any(|path| path == "status.hostIP" || path == "status.hostIPs");
    let is_on_host_network = pod["spec"]["hostNetwork"] == true;
    let pod_ip = Progress::of(pod).pod_ip();
    (is_on_host_network || has_variable).then(|| AddressUser {
        uid: needs::uid(pod).into(),
        is_on_host_network,
        pod_ip,
    })
}

/// It waits for the disk.
fn cluster_ips(replica: &Replica) -> Option<BTreeSet<IpAddr>> {
    let mut all = BTreeSet::new();
    let add = |service: &[u8]| {
        let listed = json::find(service, "spec.clusterIPs").map(serde_json::from_slice::<Vec<Value>>).transpose()?;
        all.extend(ips(listed.iter().flatten()));
        Ok(())
    };
    stored::each(&stored::open(replica, Verb::List, stored::core("services").into())?, add).ok()?;
    Some(all)
}

impl Stock {
    /// What [`Stock::read`] goes by.
    pub const RESOURCES: &[&str] = &["pods", "services", "nodes"];

    pub async fn read(replica: &Replica, node_name: &str) -> Self {
        let pods = stored::own_pods(replica, node_name).await;
        let (for_reader, node) = (replica.clone(), stored::core("nodes").named(node_name));
        let mut stock = replica.read(move || Self::of_node(&for_reader, node)).await;
        let Some(pods) = pods else { return stock };
        let mut images = BTreeSet::new();
        for pod in pods.parsed() {
            images.extend(needs::images(&pod).map(|image| image.name.to_owned()));
            stock.address_users.extend(address_user(&pod));
            if uses_name_servers_of_device(&pod) {
                let added = ips(at(&pod, "spec.dnsConfig.nameservers")).collect();
                stock.needs.name_servers.insert(needs::uid(&pod).into(), added);
            }
        }
        // Without its Node a device has no pods, and they come back with it.
        stock.needs.images = Some(images).filter(|_| !stock.node_uid.is_empty());
        stock
    }

    /// It waits for the disk.
    fn of_node(replica: &Replica, scope: holdfast_proto::api::scope::Scope) -> Self {
        let cursor = stored::open(replica, Verb::Get, scope.into());
        let node = cursor.as_ref().and_then(stored::object).unwrap_or_default();
        let needs = Needs {
            node_addresses: tunnel::internal_ips(&node),
            pod_cidrs: Vec::deserialize(&node["spec"]["podCIDRs"]).unwrap_or_default(),
            cluster_ips: cluster_ips(replica).unwrap_or_default(),
            ..Needs::default()
        };
        let is_node_gone = cursor.is_some_and(|cursor| matches!(cursor.get(), Ok(None)));
        Self { needs, node_uid: needs::uid(&node).into(), is_node_gone, address_users: Vec::new() }
    }
}
