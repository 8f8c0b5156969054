//! Shops whose kubelets and root helpers are played, behind real agents and with the cluster's real controllers. They
//! need no root, and fifty fit on a small machine.

mod helper;
mod kubelet;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub use self::kubelet::request_token;
use crate::api::Api;
use crate::cloud::{Cloud, join_token};
use crate::cluster::Cluster;
use crate::edge::{Edge, Setup};
use crate::process::{Process, free_address, program};
use crate::relay::Relay;
use crate::{World, repository, until};

/// A container that a played kubelet runs.
#[derive(Debug, Clone, PartialEq)]
pub struct Container {
    pub pod: String,
    pub image: String,
    pub is_ready: bool,
}

/// What has run in all shops.
#[derive(Default)]
pub struct Record {
    /// By node, and then by the pod's UID.
    pub running: BTreeMap<String, BTreeMap<String, Container>>,
    /// The image of each container that each node has started.
    pub starts: BTreeMap<String, Vec<String>>,
    /// The most shops that were without a ready container at once, of those that have had one.
    pub most_closed: usize,
    /// The most containers that ran at once.
    pub most_running: usize,
    has_opened: BTreeMap<String, bool>,
}

impl Record {
    fn change(&mut self, node: &str, change: impl FnOnce(&mut BTreeMap<String, Container>)) {
        let running = self.running.entry(node.into()).or_default();
        change(running);
        let is_open = running.values().any(|it| it.is_ready);
        if is_open || self.has_opened.contains_key(node) {
            self.has_opened.insert(node.into(), is_open);
        }
        self.most_closed = self.most_closed.max(self.has_opened.values().filter(|is_open| !**is_open).count());
        self.most_running = self.most_running.max(self.running.values().map(BTreeMap::len).sum());
    }
}

/// A cluster with its controllers, and a hub.
pub struct Chain {
    pub record: Arc<Mutex<Record>>,
    _controllers: Vec<Process>,
    pub world: World,
}

/// A node behind a real agent.
pub struct PlayedShop {
    /// Whether the helper's pulls stand still.
    pub is_pull_stuck: Arc<Mutex<bool>>,
    pub tls: SocketAddr,
    record: Arc<Mutex<Record>>,
    kubelet: Option<AbortOnDropHandle<()>>,
    _helper: AbortOnDropHandle<()>,
    pub edge: Edge,
}

impl Chain {
    pub async fn start() -> Self {
        Self::with(&repository().join("deploy/helm/holdfast"), &program("holdfast-cloud")).await
    }

    /// With this chart and this hub.
    pub async fn with(chart: &Path, hub: &Path) -> Self {
        let cluster = Cluster::with_flags(&[]).await;
        let controllers = "daemonset,deployment,endpointslice,garbagecollector,nodelifecycle,replicaset,root-ca-cert-publisher,serviceaccount,statefulset";
        let of_manager = [
            &format!("--controllers={controllers}"),
            "--root-ca-file=certs/apiserver.crt",
            "--node-monitor-grace-period=20s",
            "--node-monitor-period=1s",
            "--kube-api-qps=200",
        ];
        let manager = cluster.start_controller("kube-controller-manager", &of_manager).await;
        let scheduler = cluster.start_controller("kube-scheduler", &[]).await;
        let values = json!({ "kubelet": { "enabled": true }, "dns": { "enabled": false }, "replicas": 0 });
        cluster.install_chart(chart, &values).await;
        let mut cloud = Cloud::spawn_as(cluster.command(hub), &cluster, &cluster.admin.base, &["--autonomy"]).await;
        cloud.ready().await;
        let world = World { admin: cluster.admin.clone(), cloud, cluster };
        let account = "/api/v1/namespaces/default/serviceaccounts/default";
        until("the controllers run", async || world.admin.get(account).await.code == 200).await;
        Self { record: Arc::default(), _controllers: vec![manager, scheduler], world }
    }

    /// How to start the agent of a new node, with the address of its TLS listener.
    pub async fn setup(&self, name: &str) -> (Setup, SocketAddr) {
        let (cluster, tls) = (&self.world.cluster, free_address());
        let token = join_token(cluster, name, &["--kubelet"]).await;
        (Setup::new(name, &token, cluster.path(name)).with_flags(&["--tls-listen", &tls.to_string()]), tls)
    }

    pub async fn shop(&self, name: &str) -> PlayedShop {
        self.open(self.setup(name).await, self.world.cloud.address).await
    }

    /// Starts a node at that hub, and waits until pods can be scheduled there.
    pub async fn open(&self, (setup, tls): (Setup, SocketAddr), hub: SocketAddr) -> PlayedShop {
        let edge = setup.start(Relay::to(hub).await).await;
        edge.online().await;
        let (record, is_pull_stuck) = (self.record.clone(), Arc::default());
        let helper = helper::play(&edge.setup, record.clone(), Arc::clone(&is_pull_stuck));
        let _helper = AbortOnDropHandle::new(tokio::spawn(helper));
        let mut shop = PlayedShop { is_pull_stuck, tls, record, kubelet: None, _helper, edge };
        shop.start_kubelet();
        self.until_node_is(&shop, "True").await;
        shop
    }

    /// Waits for the `Ready` condition of its Node, and for the taints to follow.
    pub async fn until_node_is(&self, shop: &PlayedShop, ready: &str) {
        until(&format!("{} is Ready: {ready}", shop.name()), async || {
            let node = self.world.admin.get(&format!("/api/v1/nodes/{}", shop.name())).await.json();
            let conditions = node["status"]["conditions"].as_array().cloned().unwrap_or_default();
            let is_so = conditions.iter().any(|it| it["type"] == "Ready" && it["status"] == ready);
            is_so && node["spec"]["taints"].is_null() == (ready == "True")
        })
        .await;
    }
}

impl PlayedShop {
    pub fn name(&self) -> &str {
        &self.edge.setup.name
    }

    /// A client with the kubelet's certificate.
    pub fn as_kubelet(&self) -> Api {
        self.edge.as_kubelet(self.tls)
    }

    fn start_kubelet(&mut self) {
        let kubelet = kubelet::Kubelet::new(self.name(), self.as_kubelet(), self.record.clone());
        self.kubelet = Some(AbortOnDropHandle::new(tokio::spawn(kubelet.run())));
    }

    /// Ends all containers, kills the agent, and starts again. The link stays as it is.
    pub async fn reboot(&mut self) {
        self.kubelet = None;
        self.record.lock().change(self.name(), BTreeMap::clear);
        self.edge.restart().await;
        self.start_kubelet();
    }

    /// The images of its containers that are ready, sorted.
    pub fn selling(&self) -> Vec<String> {
        let running = self.record.lock().running.get(self.name()).cloned().unwrap_or_default();
        let mut images: Vec<_> = running.into_values().filter(|it| it.is_ready).map(|it| it.image).collect();
        images.sort();
        images
    }

    /// The image of each container that it has started.
    pub fn starts(&self) -> Vec<String> {
        self.record.lock().starts.get(self.name()).cloned().unwrap_or_default()
    }

    pub async fn until_selling(&self, images: &[&str]) {
        until(&format!("{} sells with {images:?}", self.name()), async || self.selling() == images).await;
    }

    /// Waits until `status` shows an update in this state, as `Waiting/Window`, and gives that.
    pub async fn until_update_is(&self, wanted: &str) -> Value {
        let mut found = None;
        until(&format!("an update on {} is {wanted}", self.name()), async || {
            let updates = self.edge.status().await["rollouts"].as_array().cloned().unwrap_or_default();
            let state = |it: &Value| format!("{}/{}", it["state"].as_str().unwrap(), it["reason"].as_str().unwrap());
            found = updates.into_iter().find(|it| state(it).trim_end_matches('/') == wanted);
            found.is_some()
        })
        .await;
        found.unwrap()
    }
}
