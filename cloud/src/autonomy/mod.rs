//! Autonomy: keeps the pods of an edge's node from being evicted while its link is down. Nothing about the node is
//! faked; its pods are made to tolerate that it is unreachable.

mod tolerations;

use std::collections::{BTreeSet, HashSet};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::apiserver::TIMEOUT;
use crate::identity::edge_node::EdgeNode;
use crate::transport::follow;

const RELIST_PAUSE: std::time::Duration = std::time::Duration::from_secs(10);

pub struct Autonomy {
    client: Client,
    /// The edges that have joined as nodes. `None` until that is known.
    nodes: Mutex<Option<HashSet<String>>>,
    /// Nodes whose pods need a look.
    pending: Mutex<BTreeSet<String>>,
    work: Notify,
}

fn is_node(edge: EdgeNode) -> bool {
    edge.live_spec().key.is_some_and(|key| key.kubelet)
}

impl Autonomy {
    /// Every replica does this. A patch names the version that it was made for, so they do not get in each other's way.
    pub async fn run(client: Client) {
        let autonomy = Self { client, nodes: Mutex::default(), pending: Mutex::default(), work: Notify::new() };
        let known = Notify::new();
        let pods = async {
            known.notified().await;
            autonomy.follow_pods().await;
        };
        tokio::join!(autonomy.follow_edges(&known), pods, autonomy.work());
    }

    fn enqueue(&self, node: String) {
        self.pending.lock().insert(node);
        self.work.notify_one();
    }

    fn patch_for(&self, pod: &Pod) -> Option<serde_json::Value> {
        let node = pod.spec.as_ref()?.node_name.as_ref()?;
        tolerations::patch(pod, self.nodes.lock().as_ref()?.contains(node))
    }

    async fn follow_edges(&self, known: &Notify) {
        let mut events = follow(Api::<EdgeNode>::all(self.client.clone()), Config::default(), RELIST_PAUSE);
        let mut listed = HashSet::new();
        while let Some(event) = events.next().await {
            let (name, is_node) = match event {
                Ok(Event::Apply(edge)) => (edge.name_any(), is_node(edge)),
                Ok(Event::Delete(edge)) => (edge.name_any(), false),
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::InitApply(edge)) => {
                    listed.extend(Some(edge.name_any()).filter(|_| is_node(edge)));
                    continue;
                }
                Ok(Event::InitDone) => {
                    let before = self.nodes.lock().replace(listed.clone());
                    before.iter().flat_map(|before| before ^ &listed).for_each(|node| self.enqueue(node));
                    known.notify_one();
                    continue;
                }
                Err(_) => continue,
            };
            let update =
                |nodes: &mut HashSet<_>| if is_node { nodes.insert(name.clone()) } else { nodes.remove(&name) };
            if self.nodes.lock().as_mut().is_some_and(update) {
                self.enqueue(name);
            }
        }
    }

    async fn follow_pods(&self) {
        let scheduled = Config::default().fields("spec.nodeName!=");
        let mut pods = follow(Api::<Pod>::all(self.client.clone()), scheduled, RELIST_PAUSE).applied_objects().boxed();
        let mut failing = false;
        while let Some(pod) = pods.next().await {
            let was_failing = std::mem::replace(&mut failing, pod.is_err());
            match pod {
                Ok(pod) if self.patch_for(&pod).is_some() => {
                    pod.spec.and_then(|it| it.node_name).into_iter().for_each(|node| self.enqueue(node))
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
