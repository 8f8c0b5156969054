//! Autonomy: keeps the pods of an edge's node from being evicted while its link is down. Nothing about the node is
//! faked; its pods are made to tolerate that it is unreachable.

mod tolerations;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Client, ResourceExt};

use super::joined::JoinedNodes;
use super::queue::WorkQueue;
use crate::apiserver::TIMEOUT;
use crate::transport::follow;

const RELIST_PAUSE: Duration = Duration::from_secs(10);

/// What becomes of the time limits in the tolerations of edges' pods.
#[derive(Clone, Copy, PartialEq)]
pub enum Limits {
    Lifted,
    /// Autonomy is off, and may have been on before.
    PutBack,
}

pub struct Autonomy {
    client: Client,
    limits: Limits,
    joined: Arc<JoinedNodes>,
    /// Nodes whose pods need a look.
    queue: Arc<WorkQueue>,
}

impl Autonomy {
    pub fn new(client: Client, limits: Limits, joined: Arc<JoinedNodes>) -> Self {
        let queue = Arc::new(WorkQueue::default());
        if limits == Limits::Lifted {
            let queue = queue.clone();
            joined.on_change(move |name| queue.add(name));
        }
        Self { client, limits, joined, queue }
    }

    pub async fn run(&self) {
        self.joined.known().await;
        let find_work = async {
            match self.limits {
                Limits::Lifted => self.follow_pods().await,
                Limits::PutBack => self.sweep_pods().await,
            }
        };
        tokio::join!(find_work, self.queue.run("patch the tolerations of a node's pods", |node| self.reconcile(node)));
    }

    fn patch_for(&self, pod: &Pod) -> Option<serde_json::Value> {
        let node = pod.spec.as_ref()?.node_name.as_ref()?;
        tolerations::patch(pod, self.limits == Limits::Lifted && self.joined.contains(node))
    }

    /// Queues the pod's node if the pod needs a patch, and says whether it does.
    fn consider(&self, pod: &Pod) -> bool {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        let node = node.filter(|_| self.patch_for(pod).is_some());
        node.inspect(|node| self.queue.add(node)).is_some()
    }

    fn scheduled_pods(&self) -> BoxStream<'static, watcher::Result<Event<Pod>>> {
        follow(Api::all(self.client.clone()), Config::default().fields("spec.nodeName!="), RELIST_PAUSE)
    }

    async fn follow_pods(&self) {
        let mut pods = self.scheduled_pods().applied_objects().boxed();
        let mut is_failing = false;
        while let Some(pod) = pods.next().await {
            let was_failing = std::mem::replace(&mut is_failing, pod.is_err());
            match pod {
                Ok(pod) => _ = self.consider(&pod),
                Err(error) if !was_failing => {
                    tracing::warn!(%error, "cannot watch pods; is the chart's kubelet.enabled set?")
                }
                Err(_) => {}
            }
        }
    }

    /// Lists the pods until none has a lifted limit. It does not watch them, or it would undo the work of the replicas
    /// that take its place when autonomy is turned on.
    async fn sweep_pods(&self) {
        while self.has_lifted_limits().await {
            tokio::time::sleep(RELIST_PAUSE).await;
        }
    }

    async fn has_lifted_limits(&self) -> bool {
        let mut events = self.scheduled_pods();
        let mut has_found = false;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::InitApply(pod)) => has_found |= self.consider(&pod),
                Ok(Event::InitDone) => break,
                // Without kubelet.enabled the hub has no right to pods.
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 403 => break,
                _ => {}
            }
        }
        has_found
    }

    async fn reconcile(&self, node: String) -> anyhow::Result<()> {
        let all = Api::<Pod>::all(self.client.clone());
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let mut outcome = Ok(());
        for pod in tokio::time::timeout(TIMEOUT, all.list(&on_node)).await?? {
            let Some(patch) = self.patch_for(&pod).map(Patch::Merge) else { continue };
            let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            match tokio::time::timeout(TIMEOUT, pods.patch(&pod.name_any(), &PatchParams::default(), &patch)).await? {
                // The pod has changed or gone, and the watch or the next list will tell.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                // One pod that cannot be patched must not leave the others unprotected.
                patched => outcome = outcome.and(patched.map(drop)),
            }
        }
        Ok(outcome?)
    }
}
