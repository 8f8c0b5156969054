//! Autonomy: keeps the pods of an edge's node from being evicted while its link is down. Nothing about the node is
//! faked; its pods are made to tolerate that it is unreachable.

mod tolerations;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, future, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Client, ResourceExt};

use super::joined::JoinedNodes;
use super::runner::Reconciler;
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

/// Patches the tolerations of the pods of one node at a time.
pub struct Autonomy {
    pub client: Client,
    pub limits: Limits,
    pub joined: Arc<JoinedNodes>,
}

impl Autonomy {
    fn patch_for(&self, pod: &Pod) -> Option<serde_json::Value> {
        let node = pod.spec.as_ref()?.node_name.as_ref()?;
        tolerations::patch(pod, self.limits == Limits::Lifted && self.joined.contains(node))
    }

    /// Gives the pod's node if the pod needs a patch.
    fn node_to_patch(&self, pod: Pod) -> Option<String> {
        self.patch_for(&pod).and(pod.spec?.node_name)
    }

    fn scheduled_pods(&self) -> BoxStream<'static, watcher::Result<Event<Pod>>> {
        follow(Api::all(self.client.clone()), Config::default().fields("spec.nodeName!="), RELIST_PAUSE)
    }

    fn follow_pods(self: Arc<Self>) -> impl Stream<Item = String> {
        let mut is_failing = false;
        self.scheduled_pods().applied_objects().filter_map(move |pod| {
            if let (false, Err(error)) = (std::mem::replace(&mut is_failing, pod.is_err()), &pod) {
                tracing::warn!(%error, "cannot watch pods; is the chart's kubelet.enabled set?");
            }
            future::ready(pod.ok().and_then(|pod| self.node_to_patch(pod)))
        })
    }

    /// Lists the pods until none has a lifted limit. It does not watch them, or it would undo the work of the replicas
    /// that take its place when autonomy is turned on.
    fn sweep_pods(self: Arc<Self>) -> impl Stream<Item = String> {
        let sweeps = stream::unfold((self, Duration::ZERO), async |(autonomy, pause)| {
            tokio::time::sleep(pause).await;
            let nodes = autonomy.nodes_with_lifted_limits().await;
            (!nodes.is_empty()).then_some((stream::iter(nodes), (autonomy, RELIST_PAUSE)))
        });
        sweeps.flatten()
    }

    async fn nodes_with_lifted_limits(&self) -> BTreeSet<String> {
        let mut events = self.scheduled_pods();
        let mut nodes = BTreeSet::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::InitApply(pod)) => nodes.extend(self.node_to_patch(pod)),
                Ok(Event::InitDone) => break,
                // Without kubelet.enabled the hub has no right to pods.
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 403 => break,
                _ => {}
            }
        }
        nodes
    }
}

impl Reconciler for Autonomy {
    const TASK: &str = "patch the tolerations of a node's pods";

    async fn triggers(self: Arc<Self>) -> BoxStream<'static, String> {
        let joins = self.joined.changes().await;
        match self.limits {
            Limits::Lifted => stream::select(joins, self.follow_pods()).boxed(),
            Limits::PutBack => self.sweep_pods().boxed(),
        }
    }

    async fn reconcile(&self, node: &str) -> anyhow::Result<()> {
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
