//! What the rules of an update go by, and what they decide.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_proto::api::workload::{Kind, WorkloadRef};
use holdfast_proto::wire::rollouts::Step;
use holdfast_proto::wire::{PodRollout, PodVerdict, Rollout};
use serde::{Deserialize, Serialize};

use crate::host_api::Download;

/// What never changes of a workload's pod. This is a file format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub workload: WorkloadRef,
    pub name: String,
    pub owner_uid: String,
    pub revision: String,
    /// Without one, any deletion looks like a forced one.
    #[serde(default)]
    pub grace_period_seconds: u32,
}

impl Identity {
    /// Whether one of the two pods could replace the other.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        self.workload == other.workload && (self.workload.kind != Kind::StatefulSet || self.name == other.name)
    }
}

/// Whether the cluster has deleted a pod that it still lists.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Deletion {
    None,
    Graceful,
    /// Only a finalizer keeps it.
    Forced,
}

/// A pod that the cluster has on this node.
#[derive(Debug, Clone, PartialEq)]
pub struct ClusterPod {
    /// `None` unless it has a workload.
    pub identity: Option<Identity>,
    pub deletion: Deletion,
}

/// How a pod is on this device.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    NotStarted,
    Unready,
    Ready,
    Ended,
}

/// What the hub says now.
#[derive(Debug, Clone, Copy)]
pub enum Hub<'a> {
    Offline,
    /// It gives no verdicts, so the kubelet is shown all as it is.
    Unaware,
    Online(&'a [Rollout]),
}

impl<'a> Hub<'a> {
    /// Gives what it says of a workload.
    pub fn rollout(self, workload: &WorkloadRef) -> Option<&'a Rollout> {
        let (Self::Online(rollouts), name) = (self, workload.to_string()) else { return None };
        rollouts.iter().find(|it| it.workload == name)
    }

    /// Gives its verdict on a pod.
    pub fn verdict(self, uid: &str, identity: &Identity) -> Option<&'a PodVerdict> {
        self.rollout(&identity.workload)?.verdict_on(uid)
    }
}

/// What an update is doing, or waits for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Progress {
    pub step: Step,
    /// For people.
    pub message: String,
    pub download: Option<Download>,
    /// Whether somebody must act.
    pub is_fault: bool,
}

impl Progress {
    /// Makes the progress of a step that ends by itself.
    pub fn new(step: Step, message: impl Into<String>) -> Self {
        Self { step, message: message.into(), ..Self::default() }
    }
}

/// What is to be made ready for a start without the link.
#[derive(Debug, Clone, PartialEq)]
pub enum Target {
    /// The images of the template that replaces the pod with this UID.
    Template { uid: String, rollout: Rollout },
    /// All that the pod with this UID needs.
    Pod { uid: String },
}

/// How far a [`Target`] is.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Staging {
    /// `None` once it could start.
    pub obstacle: Option<Progress>,
    /// Whether nothing more can be downloaded until the successor exists.
    pub has_images: bool,
}

/// All that one step goes by.
pub struct Facts<'a> {
    /// By UID.
    pub pods: &'a BTreeMap<String, ClusterPod>,
    /// By UID, as the kubelet has last said.
    pub health: &'a BTreeMap<String, Health>,
    /// The UIDs of the pods that the runtime runs, if it has said.
    pub running: Option<&'a BTreeSet<String>>,
    pub hub: Hub<'a>,
    pub staging: &'a dyn Fn(&Target) -> Staging,
    /// The hold, or else the window, that swaps wait for now.
    pub wait: Option<Progress>,
    /// Whether the node has a window, and has been offline for so long that the cluster counts it as unavailable.
    pub is_offline_with_window: bool,
    /// Whether the replica and the ledger can be written.
    pub can_store: bool,
    /// Since any fixed moment of this run of the agent.
    pub now: Duration,
}

impl Facts<'_> {
    /// Gives how a pod is.
    pub fn health(&self, uid: &str) -> Health {
        self.health.get(uid).copied().unwrap_or_default()
    }

    /// Whether the cluster has deleted the pod, or no longer has it.
    pub fn is_deleted(&self, uid: &str) -> bool {
        self.pods.get(uid).is_none_or(|pod| pod.deletion != Deletion::None)
    }

    /// Gives the UID and the identity of each of the cluster's pods that has a workload.
    pub fn identities(&self) -> impl Iterator<Item = (&String, &Identity)> {
        self.pods.iter().filter_map(|(uid, pod)| Some((uid, pod.identity.as_ref()?)))
    }
}

/// How the kubelet is shown a pod.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shown {
    /// As the cluster has it.
    AsIs,
    /// The same, but it needs no registry to start, whatever its pull policy.
    Staged,
    /// Not deleted, whatever the cluster says.
    Held,
    /// Deleted, although the cluster does not have it so.
    Stopping,
}

/// What one step has decided.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// By UID. Any other pod is hidden.
    pub shown: BTreeMap<String, Shown>,
    /// The UIDs of the pods to take out of the cluster, once the state is on disk.
    pub to_delete: Vec<String>,
    pub to_stage: Vec<Target>,
    /// For the hub, each with what people are shown.
    pub report: Vec<(PodRollout, Progress)>,
    /// The UIDs of the pods whose tokens the cluster no longer accepts, or is about to refuse.
    pub held: BTreeSet<String>,
    /// Whether a pod is stopping, whose end must be seen at once.
    pub is_swapping: bool,
}
