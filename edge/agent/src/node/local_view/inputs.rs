//! What the replica holds of the things that a plan is made of.

use std::net::IpAddr;
use std::sync::Arc;

use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::Replica;
use holdfast_replica::reading::cursor::Cursor;
use ipnet::IpNet;

use super::pod::Pod;
use super::services::Services;
use crate::node::kinds::node::Node;
use crate::node::kinds::service;
use crate::node::pods::{Objects, Pods};
use crate::node::stored;

const ZONE: &str = "topology.kubernetes.io/zone";

/// The stored pods, Services and Node, as far as a plan goes by them.
#[derive(Default)]
pub struct Inputs {
    pub pods: Vec<Pod>,
    /// Whether `pods` follow the cluster, given a link that works.
    pub are_pods_current: bool,
    pub services: Services,
    pub zone: Option<String>,
    pub pod_cidrs: Vec<IpNet>,
    /// Those of `default/kubernetes`.
    pub cluster_ips: Vec<IpAddr>,
    /// What `pods` were read from.
    shown: Arc<Objects>,
}

impl Inputs {
    /// What [`Inputs::update`] goes by, beside the pods.
    pub const RESOURCES: &[&str] = &["services", "nodes"];

    /// Brings it up to date with the replica. `None` if the Services are not stored. It waits for the disk.
    pub fn update(&mut self, replica: &Replica, node_name: &str, pods: &Pods) -> Option<()> {
        self.are_pods_current = pods.is_current;
        if self.shown != pods.shown {
            self.pods = pods.json().filter_map(|json| Pod::parse(json).ok()).collect();
            self.shown = pods.shown.clone();
        }

        let services = stored::open(replica, Verb::List, stored::core("services").into());
        let node = stored::open(replica, Verb::Get, stored::node(node_name).into());
        let mut node: Node = node.as_ref().and_then(stored::object).unwrap_or_default();
        self.zone = node.metadata.labels.remove(ZONE).filter(|zone| !zone.is_empty());
        self.pod_cidrs = node.spec.pod_cidrs;

        let (services, reader) = (services?, &replica.reader);
        let api = Arc::new(Scope::all(services.scope.resource.clone(), Some("default")).named("kubernetes"));
        let api = Cursor::at_head(services.subscription.clone(), api, reader.clone()).find().ok().flatten();
        self.cluster_ips =
            api.and_then(|it| Some(service::cluster_ips(Record::split(&it).ok()?.json))).unwrap_or_default();
        let id = services.subscription.id;
        self.services.update(services, &self.pods, reader).inspect_err(|error| replica.report(id, error)).ok()
    }
}
