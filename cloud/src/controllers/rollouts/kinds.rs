//! What rollouts go by in the cluster's pods, Nodes and fences. The hub caches only that.

use std::collections::BTreeMap;

use holdfast_proto::api::labels::Labels;
use holdfast_proto::api::workload::{Controller, Kind, WorkloadRef};
use k8s_openapi::api::core::v1::{self as core, NodeSpec, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

/// The chart's admission policy that enforces fences.
const FENCE_POLICY: &str = "holdfast-fences";
/// The annotation of a pod that the hub has nominated for a node, with the Unix time.
pub const NOMINATED_AT: &str = "holdfast.io/nominated-at";

/// A pod that has a workload. Times are Unix times.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub name: String,
    /// Empty for a pod that a fence has kept off a node.
    pub node: String,
    pub owner_uid: String,
    pub revision: String,
    /// When it was deleted, without its grace period.
    pub deleted_at: Option<i64>,
    /// It is being evicted or preempted.
    pub is_disrupted: bool,
    /// A kubelet has taken it up, and it has not ended.
    pub has_started: bool,
    pub ready_since: Option<i64>,
    /// `None` for a pod that has a node.
    pub refusal: Option<Refusal>,
}

/// What is known of a pod that a fence has kept off a node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Refusal {
    pub resource_version: String,
    /// The scheduler empties it when a binding fails.
    pub nominated_node: String,
    /// When the hub has last set that, or -1.
    pub nominated_at: i64,
}

/// A Node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub is_ready: bool,
}

/// A workload's fences. A StatefulSet has one for the name of each pod. A Deployment has one for all, under `None`.
pub type Fences = BTreeMap<Option<String>, Fence>;

/// Says which nodes may run a pod that the cluster no longer has.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Fence {
    /// By the name of the node.
    pub holders: BTreeMap<String, Holder>,
    /// The nodes that have held it, while others still do.
    pub finished: BTreeMap<String, Finished>,
    /// Of its Lease. `None` until that is made.
    pub resource_version: Option<String>,
}

/// A node that a fence stands for. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    /// Of the node's connection. An older one, which another replica may still have open, has no say.
    pub connected_at: i64,
    pub pods: OldPods,
}

/// A node whose old pods are over. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finished {
    /// It has fewer pods now, so the fence lets one come to it.
    pub has_vacancy: bool,
    /// How many it had then.
    pub pods: usize,
}

/// How far a node is in a stop that several make together. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OldPods {
    Serving,
    /// They may stop for the template with this hash.
    PreparedFor(u64),
    Stopped,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    nominated_node_name: String,
    start_time: Option<Time>,
    conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    message: String,
    last_transition_time: Option<Time>,
}

impl Status {
    fn if_true(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.r#type == kind && it.status == "True")
    }

    /// The scheduler keeps nothing of a refused binding but the apiserver's message.
    fn has_met_fence(&self) -> bool {
        self.conditions.iter().any(|it| it.r#type == "PodScheduled" && it.message.contains(FENCE_POLICY))
    }
}

/// Gives a time as Unix time.
pub fn seconds(time: &Time) -> i64 {
    time.0.as_second()
}

/// A pod as it is watched.
#[derive(Debug, Clone, Default, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct PodObject {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    status: Status,
}

/// What is read of a pod's spec.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
}

impl PodObject {
    /// Gives the pod with its workload, if it has one. A pod without a node counts only once it has met a fence.
    pub fn summary(self) -> Option<(WorkloadRef, Pod)> {
        let Self { metadata, spec, status } = self;
        if spec.node_name.is_empty() && !status.has_met_fence() {
            return None;
        }
        let owner = metadata.owner_references?.into_iter().find(|owner| owner.controller == Some(true))?;
        let controller = Controller { api_version: &owner.api_version, kind: &owner.kind, name: &owner.name };
        let labels = metadata.labels?;
        let (workload, revision) = WorkloadRef::of_pod(&metadata.namespace?, controller, &labels)?;
        let has_ended = ["Succeeded", "Failed"].contains(&&*status.phase);
        // A Deployment replaces such a pod and never deletes it.
        if has_ended && workload.kind == Kind::Deployment && metadata.deletion_timestamp.is_none() {
            return None;
        }
        let grace_period = metadata.deletion_grace_period_seconds.unwrap_or_default();
        let nominated_at = metadata.annotations.and_then(|all| all.get(NOMINATED_AT)?.parse::<u32>().ok());
        let refusal = Refusal {
            resource_version: metadata.resource_version.unwrap_or_default(),
            nominated_node: status.nominated_node_name.clone(),
            nominated_at: nominated_at.map_or(-1, i64::from),
        };
        let pod = Pod {
            refusal: spec.node_name.is_empty().then_some(refusal),
            uid: metadata.uid?,
            name: metadata.name?,
            node: spec.node_name,
            owner_uid: owner.uid,
            revision: revision.into(),
            deleted_at: metadata.deletion_timestamp.map(|due| seconds(&due).saturating_sub(grace_period)),
            is_disrupted: status.if_true("DisruptionTarget").is_some(),
            has_started: status.start_time.is_some() && !has_ended,
            ready_since: status.if_true("Ready").map(|ready| ready.last_transition_time.as_ref().map_or(0, seconds)),
        };
        Some((workload, pod))
    }
}

/// A Node as it is watched.
#[derive(Debug, Clone, Default, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct NodeObject {
    pub metadata: ObjectMeta,
    spec: NodeSpec,
    status: Status,
}

impl NodeObject {
    /// Gives what is cached of it.
    pub fn summary(self) -> Node {
        Node {
            labels: self.metadata.labels.unwrap_or_default(),
            taints: self.spec.taints.unwrap_or_default(),
            is_cordoned: self.spec.unschedulable == Some(true),
            is_ready: self.status.if_true("Ready").is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_evicted_pod_of_a_deployment_counts_for_nothing() {
        let counts = |phase: &str| {
            let owner = json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "till-7f", "uid": "1", "controller": true });
            let labels = json!({ "pod-template-hash": "7f" });
            let metadata = json!({ "namespace": "shop", "name": "till-7f-x", "uid": "2", "labels": labels, "ownerReferences": [owner] });
            let pod = json!({ "metadata": metadata, "spec": { "nodeName": "a" }, "status": { "phase": phase } });
            serde_json::from_value::<PodObject>(pod).unwrap().summary().is_some()
        };
        assert_eq!(["Running", "Failed", "Succeeded"].map(counts), [true, false, false]);
    }
}
