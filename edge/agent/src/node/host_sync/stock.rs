//! What the replica holds of the things that the root helper is told.

use std::collections::BTreeSet;
use std::net::IpAddr;

use holdfast_proto::api::node::is_dns_pod;
use holdfast_proto::wire::Verb;
use holdfast_replica::Replica;

use super::restarts::AddressUser;
use crate::host_api::Needs;
use crate::node::kinds::node::Node;
use crate::node::kinds::pod::{Pod, RestartPolicy};
use crate::node::kinds::service;
use crate::node::kinds::volume::Source;
use crate::node::pods::Pods;
use crate::node::progress::Progress;
use crate::node::{addresses, needs, stored};

/// What the stored Node, pods and Services mean for the root helper.
#[derive(Default)]
pub struct Stock {
    /// With the addresses of the stored Node.
    pub needs: Needs,
    pub node_uid: String,
    /// The cluster has none, as against one that is not stored.
    pub is_node_gone: bool,
    pub address_users: Vec<AddressUser>,
}

/// As the kubelet decides. `ClusterFirst` does not count for a pod on the host's network.
fn uses_name_servers_of_device(Pod { spec, .. }: &Pod) -> bool {
    spec.dns_policy == "Default" || (spec.dns_policy == "ClusterFirst" && spec.host_network)
}

/// `None` unless it gets the Node's address when it starts, and may be restarted.
fn address_user(pod: &Pod) -> Option<AddressUser> {
    // CoreDNS listens on the edge's address alone.
    if !pod.restarts(RestartPolicy::Always) || is_dns_pod(&pod.metadata.namespace, &pod.metadata.name) {
        return None;
    }
    let is_address = |it: &Source| ["status.hostIP", "status.hostIPs"].contains(&&*it.field_ref.field_path);
    let is_on_host_network = pod.spec.host_network;
    let user = AddressUser { uid: pod.metadata.uid.clone(), is_on_host_network, pod_ip: Progress::of(pod).pod_ip() };
    (is_on_host_network || pod.variable_sources().any(is_address)).then_some(user)
}

/// It waits for the disk.
fn cluster_ips(replica: &Replica) -> Option<BTreeSet<IpAddr>> {
    let mut all = BTreeSet::new();
    let add = |json: &[u8]| {
        all.extend(service::cluster_ips(json));
        Ok(())
    };
    stored::each(&stored::open(replica, Verb::List, stored::core("services").into())?, add).ok()?;
    Some(all)
}

impl Stock {
    /// What [`Stock::read`] goes by, beside the pods.
    pub const RESOURCES: &[&str] = &["services", "nodes"];

    /// Reads it from the replica. What is not stored stays empty.
    pub async fn read(replica: &Replica, node_name: &str, pods: Option<&Pods>) -> Self {
        let (for_reader, node) = (replica.clone(), stored::node(node_name));
        let mut stock = replica.read(move || Self::of_node(&for_reader, node)).await;
        let Some(pods) = pods else { return stock };
        let mut images = pods.spare_images.clone();
        for pod in pods.parsed() {
            images.extend(needs::images(&pod).map(|image| image.name.to_owned()));
            stock.address_users.extend(address_user(&pod));
            if uses_name_servers_of_device(&pod) {
                let added = pod.spec.dns_config.nameservers.iter().filter_map(|it| it.parse().ok()).collect();
                stock.needs.name_servers.insert(pod.metadata.uid, added);
            }
        }
        // Without its Node a device has no pods, and they come back with it.
        stock.needs.images = Some(images).filter(|_| !stock.node_uid.is_empty());
        stock
    }

    /// It waits for the disk.
    fn of_node(replica: &Replica, scope: holdfast_proto::api::scope::Scope) -> Self {
        let cursor = stored::open(replica, Verb::Get, scope.into());
        let node: Node = cursor.as_ref().and_then(stored::object).unwrap_or_default();
        let needs = Needs {
            node_addresses: addresses::internal_ips(&node),
            pod_cidrs: node.spec.pod_cidrs,
            cluster_ips: cluster_ips(replica).unwrap_or_default(),
            ..Needs::default()
        };
        let is_node_gone = cursor.is_some_and(|cursor| matches!(cursor.get(), Ok(None)));
        Self { needs, node_uid: node.metadata.uid, is_node_gone, address_users: Vec::new() }
    }
}
