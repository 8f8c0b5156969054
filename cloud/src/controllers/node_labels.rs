//! Labels edges' Nodes, so that the cluster's controllers do not take them for the cloud's.
//!
//! The hub does it, as each node, so it also reaches shops that are offline or have an older agent.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures::future::Either;
use futures::stream::BoxStream;
use futures::{StreamExt, future, stream};
use holdfast_proto::api::node::EDGE_LABEL;
use http::{Request, header};
use k8s_openapi::api::core::v1::Node;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::joined::JoinedNodes;
use super::node_names::NodeNames;
use super::runner::Reconciler;
use crate::apiserver::{Actor, ApiServer, Identity};
use crate::transport::follow;

const RELIST_PAUSE: Duration = Duration::from_secs(10);
/// A Node with this annotation has had [`DEFAULTS`] once, so an operator can take them away.
const HAS_DEFAULTS: &str = "holdfast.io/labelled";
const DEFAULTS: [(&str, &str); 3] = [
    // Offline shops then do not make the node controller slow down or stop its evictions.
    ("node.kubernetes.io/exclude-disruption", "true"),
    // That controller has one queue of evictions for each region and zone.
    ("topology.kubernetes.io/region", "holdfast-edge"),
    ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
];

/// The controller that labels edges' Nodes.
pub struct NodeLabels {
    pub api: ApiServer,
    pub edges_namespace: String,
    pub joined: Arc<JoinedNodes>,
    pub names: Arc<NodeNames>,
}

/// A merge patch, unless the Node is as it should be.
fn patch_for(node: &PartialObjectMeta<Node>) -> Option<Value> {
    let has_defaults = node.annotations().contains_key(HAS_DEFAULTS);
    if has_defaults && node.labels().get(EDGE_LABEL).is_some_and(|value| value == "true") {
        return None;
    }
    let mut labels = BTreeMap::from([(EDGE_LABEL, "true")]);
    if !has_defaults {
        labels.extend(DEFAULTS.into_iter().filter(|(key, _)| !node.labels().contains_key(*key)));
    }
    let annotations = json!({ HAS_DEFAULTS: "true" });
    let metadata = json!({ "resourceVersion": node.resource_version(), "labels": labels, "annotations": annotations });
    Some(json!({ "metadata": metadata }))
}

/// The names of the Nodes that lack an edge's labels. Any other join costs no request, so a fleet holds up no Node.
#[derive(Default)]
struct Unlabelled(HashSet<String>);

impl Unlabelled {
    /// Takes in an event of the watch. Gives the name of its Node if that lacks the labels.
    fn note(&mut self, event: Event<PartialObjectMeta<Node>>) -> Option<String> {
        match event {
            Event::Apply(node) | Event::InitApply(node) if patch_for(&node).is_some() => {
                self.0.insert(node.name_any());
                return Some(node.name_any());
            }
            Event::Apply(node) | Event::InitApply(node) | Event::Delete(node) => _ = self.0.remove(&node.name_any()),
            Event::Init => self.0.clear(),
            Event::InitDone => {}
        }
        None
    }
}

impl NodeLabels {
    fn nodes(&self) -> Api<PartialObjectMeta<Node>> {
        Api::all(self.api.client())
    }
}

impl Reconciler for NodeLabels {
    const TASK: &str = "label an edge's Node";

    async fn triggers(self: Arc<Self>) -> BoxStream<'static, String> {
        let joins = self.joined.changes().await;
        self.joined.any().await;
        let nodes = follow(self.nodes(), Config::default(), RELIST_PAUSE).filter_map(|event| {
            future::ready(event.inspect_err(|error| tracing::debug!(%error, "cannot watch Nodes")).ok())
        });
        let mut unlabelled = Unlabelled::default();
        let due = stream::select(joins.map(Either::Left), nodes.map(Either::Right)).filter_map(move |news| {
            let name = match news {
                Either::Left(joined) => Some(joined),
                Either::Right(event) => unlabelled.note(event),
            };
            future::ready(name.filter(|name| unlabelled.0.contains(name) && self.joined.contains(name)))
        });
        due.boxed()
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<()> {
        if !self.joined.contains(name) {
            return Ok(());
        }
        let Some(patch) = self.nodes().get_opt(name).await?.as_ref().and_then(patch_for) else { return Ok(()) };
        self.names.settle(name).await;
        let node = Actor::Kubelet(Identity::new(&self.edges_namespace, name, true).into());
        let request = Request::patch(format!("/api/v1/nodes/{name}"))
            .header(header::CONTENT_TYPE, "application/merge-patch+json");
        let reply = self.api.fetch(&node, request, patch.to_string().into()).await?;
        // With 404 or 409 the Node has gone or changed, and the watch will tell.
        ensure!(matches!(reply.code, 200 | 404 | 409), "{}", reply.message());
        Ok(())
    }
}
