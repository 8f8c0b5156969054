//! What the replica holds of the things that a plan is made of.

use std::net::IpAddr;
use std::sync::Arc;

use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::Replica;
use holdfast_replica::reading::cursor::Cursor;

use super::pod::Pod;
use super::services::Services;
use crate::node::kinds::node::Node;
use crate::node::kinds::service;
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
    /// Those of `default/kubernetes`.
    pub cluster_ips: Vec<IpAddr>,
    /// Of the subscription that `pods` were read from.
    pods_digest: Option<u64>,
}

impl Inputs {
    /// What [`Inputs::update`] goes by.
    pub const RESOURCES: &[&str] = &["pods", "services", "nodes"];

    /// Brings it up to date with the replica. `None` if the pods or the Services are not stored. It waits for the disk.
    pub fn update(&mut self, replica: &Replica, node_name: &str) -> Option<()> {
        let pods = stored::open(replica, Verb::List, stored::pods_of(node_name).into())?;
        self.are_pods_current = pods.subscription.is_current();
        if self.pods_digest != Some(pods.subscription.head.digest) {
            let read = stored::collect(&pods, Pod::parse);
            self.pods = read.inspect_err(|error| replica.report(pods.subscription.id, error)).ok()?;
            self.pods_digest = Some(pods.subscription.head.digest);
        }

        let services = stored::open(replica, Verb::List, stored::core("services").into());
        let node = stored::open(replica, Verb::Get, stored::node(node_name).into());
        let mut node: Node = node.as_ref().and_then(stored::object).unwrap_or_default();
        self.zone = node.metadata.labels.remove(ZONE).filter(|zone| !zone.is_empty());

        let (services, reader) = (services?, &replica.reader);
        let api = Arc::new(Scope::all(services.scope.resource.clone(), Some("default")).named("kubernetes"));
        let api = Cursor::at_head(services.subscription.clone(), api, reader.clone()).find().ok().flatten();
        self.cluster_ips =
            api.and_then(|it| Some(service::cluster_ips(Record::split(&it).ok()?.json))).unwrap_or_default();
        let id = services.subscription.id;
        self.services.update(services, &self.pods, reader).inspect_err(|error| replica.report(id, error)).ok()
    }
}
