//! Autonomy: keeps the pods of an edge's node from being evicted while its link is down. Nothing about the node is
//! faked; its pods are made to tolerate that it is unreachable.

mod tolerations;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use crate::apiserver::TIMEOUT;
use crate::identity::edge_node::EdgeNode;
use crate::identity::watch::Observer;
use crate::transport::follow;

const RELIST_PAUSE: std::time::Duration = std::time::Duration::from_secs(10);

pub struct Autonomy {
    client: Client,
    /// The edges that have joined as nodes.
    nodes: Mutex<HashSet<String>>,
    /// Set once `nodes` is whole. Before that, a patch could take a toleration from a pod that needs it.
    knows_nodes: SetOnce<()>,
    /// Nodes whose pods need a look.
    pending: Mutex<BTreeSet<String>>,
    work: Notify,
}

impl Observer for Autonomy {
    fn note(&self, name: &str, edge: Option<&EdgeNode>) {
        let is_node = edge.and_then(EdgeNode::live_key).is_some_and(|key| key.kubelet);
        let has_changed = if is_node { self.nodes.lock().insert(name.into()) } else { self.nodes.lock().remove(name) };
        // The first list of pods covers those of the first list of edges.
        if has_changed && self.knows_nodes.initialized() {
            self.enqueue(name.into());
        }
    }

    fn listed(&self, names: &HashSet<String>) {
        let gone = &*self.nodes.lock() - names;
        gone.iter().for_each(|name| self.note(name, None));
        let _ = self.knows_nodes.set(());
    }
}

impl Autonomy {
    pub fn new(client: Client) -> Self {
        let (nodes, knows_nodes, pending, work) = Default::default();
        Self { client, nodes, knows_nodes, pending, work }
    }

    /// Every replica does this. A patch names the version that it was made for, so they do not get in each other's way.
    pub async fn run(self: Arc<Self>) {
        self.knows_nodes.wait().await;
        tokio::join!(self.follow_pods(), self.work());
    }

    fn enqueue(&self, node: String) {
        self.pending.lock().insert(node);
        self.work.notify_one();
    }

    fn patch_for(&self, pod: &Pod) -> Option<serde_json::Value> {
        let node = pod.spec.as_ref()?.node_name.as_ref()?;
        tolerations::patch(pod, self.nodes.lock().contains(node))
    }

    async fn follow_pods(&self) {
        let scheduled = Config::default().fields("spec.nodeName!=");
        let mut pods = follow(Api::<Pod>::all(self.client.clone()), scheduled, RELIST_PAUSE).applied_objects().boxed();
        let mut failing = false;
        while let Some(pod) = pods.next().await {
            let was_failing = std::mem::replace(&mut failing, pod.is_err());
            match pod {
                Ok(pod) if self.patch_for(&pod).is_some() => {
                    if let Some(node) = pod.spec.and_then(|it| it.node_name) {
                        self.enqueue(node);
                    }
                }
                Err(error) if !was_failing => {
                    tracing::warn!(%error, "cannot watch pods; is the chart's autonomy.enabled set?")
                }
                _ => {}
            }
        }
    }

    async fn work(&self) {
        let backoff = ExponentialBuilder::new().with_max_delay(std::time::Duration::from_secs(30)).without_max_times();
        let (mut failing, mut pauses, mut retry) = (BTreeSet::new(), backoff.build(), Instant::now());
        loop {
            let mut pending = tokio::select! {
                () = self.work.notified() => BTreeSet::new(),
                () = tokio::time::sleep_until(retry), if !failing.is_empty() => {
                    retry = Instant::now() + pauses.next().unwrap_or_default();
                    failing.clone()
                }
            };
            pending.append(&mut self.pending.lock());
            for node in pending {
                match self.reconcile(&node).await.map_err(|error| format!("{error:#}")) {
                    Ok(()) => _ = failing.remove(&node),
                    Err(error) if failing.insert(node.clone()) => {
                        tracing::warn!(node, error, "cannot patch a pod's tolerations; trying again");
                        (pauses, retry) = (backoff.build(), Instant::now());
                    }
                    Err(_) => {}
                }
            }
        }
    }

    async fn reconcile(&self, node: &str) -> anyhow::Result<()> {
        let (all, on_node) =
            (Api::<Pod>::all(self.client.clone()), ListParams::default().fields(&format!("spec.nodeName={node}")));
        let mut outcome = Ok(());
        for pod in tokio::time::timeout(TIMEOUT, all.list(&on_node)).await?? {
            let Some(patch) = self.patch_for(&pod).map(Patch::Merge) else { continue };
            let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            match tokio::time::timeout(TIMEOUT, pods.patch(&pod.name_any(), &PatchParams::default(), &patch)).await? {
                // The pod has changed or gone, and the watch will tell.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                // One pod that cannot be patched must not leave the others unprotected.
                patched => outcome = outcome.and(patched.map(drop)),
            }
        }
        Ok(outcome?)
    }
}
