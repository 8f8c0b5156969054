//! Simulated edges of one kind, and the objects that are theirs.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use holdfast_proto::api::endpoint_slice;
use holdfast_proto::api::fields::Term;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_tests::objects::{configmap, pod_spec, random_hex};
use holdfast_tests::raw::Identity;
use holdfast_tests::{World, until};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::enrolment::{Role, enrol};
use crate::simulated::{Board, Simulated};
use crate::workload::fill;

pub const OWN: &str = "/api/v1/namespaces/own/configmaps";
const PODS_PER_NODE: usize = 5;
const SECRETS_PER_NODE: usize = 2;

pub fn edge_name(number: usize) -> String {
    format!("edge-{number}")
}

pub fn node_name(number: usize) -> String {
    format!("node-{number}")
}

fn secret_name(node: usize, index: usize) -> String {
    format!("secret-{node}-{}", index % SECRETS_PER_NODE)
}

fn all(plural: &str, namespace: Option<&str>) -> Scope {
    Scope::all(Resource::new("", "v1", plural), namespace)
}

pub struct Crew {
    pub board: Arc<Board>,
    applied: mpsc::UnboundedReceiver<Instant>,
    running: JoinSet<()>,
}

impl Crew {
    pub fn new(hub: SocketAddr) -> Self {
        let (board, applied) = Board::new(hub);
        Self { board, applied, running: JoinSet::new() }
    }

    /// Each follows the ConfigMaps that all share, and one of its own.
    pub async fn edges(&self, world: &World, numbers: Range<usize>) -> Vec<Simulated> {
        fill(&world.admin, OWN, numbers.clone(), |number| configmap(&edge_name(number), json!({}))).await;
        let identities = enrol(world, &numbers.clone().map(edge_name).collect::<Vec<_>>(), Role::Edge).await;
        let scopes =
            |number| vec![all("configmaps", Some("default")), all("configmaps", Some("own")).named(&edge_name(number))];
        let edge =
            |(number, identity)| Simulated::new(number, identity, Role::Edge, scopes(number), self.board.clone());
        numbers.zip(identities).map(edge).collect()
    }

    /// Each follows its pods, their Secrets, its Node and all Services, as its kubelet, and renews a lease.
    pub async fn nodes(&self, world: &World, count: usize) -> Vec<Simulated> {
        let named =
            |number| json!({ "metadata": { "name": node_name(number), "labels": { "holdfast.io/edge": "true" } } });
        for path in ["/api/v1/nodes", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"] {
            fill(&world.admin, path, 0..count, named).await;
        }
        let secret = |number| {
            let data = json!({ "word": random_hex(&mut fastrand::Rng::new(), 512) });
            json!({ "metadata": { "name": secret_name(number / SECRETS_PER_NODE, number) }, "data": data })
        };
        fill(&world.admin, "/api/v1/namespaces/own/secrets", 0..count * SECRETS_PER_NODE, secret).await;
        let pod = |number| {
            let (node, mut spec) = (number / PODS_PER_NODE, pod_spec());
            spec["nodeName"] = node_name(node).into();
            spec["volumes"] = json!([{ "name": "word", "secret": { "secretName": secret_name(node, number) } }]);
            json!({ "metadata": { "name": format!("pod-{number}") }, "spec": spec })
        };
        fill(&world.admin, "/api/v1/namespaces/own/pods", 0..count * PODS_PER_NODE, pod).await;

        let scopes = |number| {
            let mut pods = all("pods", None);
            pods.fields.0.insert(Term::is("spec.nodeName", &node_name(number)));
            let secrets =
                (0..SECRETS_PER_NODE).map(|index| all("secrets", Some("own")).named(&secret_name(number, index)));
            [pods, all("nodes", None).named(&node_name(number)), all("services", None)]
                .into_iter()
                .chain(secrets)
                .collect()
        };
        let identities = enrol(world, &(0..count).map(node_name).collect::<Vec<_>>(), Role::Node).await;
        let node =
            |(number, identity)| Simulated::new(number, identity, Role::Node, scopes(number), self.board.clone());
        identities.into_iter().enumerate().map(node).collect()
    }

    /// Each follows the EndpointSlices of its site, and does nothing else.
    pub async fn shops(&self, world: &World, numbers: Range<usize>) -> Vec<Simulated> {
        let identities = enrol(world, &numbers.clone().map(node_name).collect::<Vec<_>>(), Role::Node).await;
        let shop = |(number, mut identity): (usize, Identity)| {
            identity.hello.has_local_view = true;
            Simulated::new(number, identity, Role::Edge, vec![endpoint_slice::all()], self.board.clone())
        };
        numbers.zip(identities).map(shop).collect()
    }

    pub fn start(&mut self, edges: Vec<Simulated>) {
        edges.into_iter().for_each(|edge| _ = self.running.spawn(edge.run()));
    }

    pub fn size(&self) -> usize {
        self.running.len()
    }

    pub async fn out_of_sync(&self) {
        until("they have noticed", async || self.board.in_sync.load(Ordering::SeqCst) < self.size()).await;
    }

    /// From `start` until `count` changes have been applied, or barriers have passed.
    pub async fn last_of(&mut self, count: usize, start: Instant) -> Duration {
        let mut last = start;
        for _ in 0..count {
            last = last.max(self.applied.recv().await.unwrap());
        }
        last - start
    }
}
