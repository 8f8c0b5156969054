//! Reads a pod for the rules, and edits it for the kubelet.

use bytes::Bytes;
use holdfast_proto::api::json;
use holdfast_proto::api::workload::{Controller, WorkloadRef};
use serde_json::{Value, json};

use super::facts::{ClusterPod, Deletion, Health, Identity, Shown};
use crate::node::kinds::pod::Pod;
use crate::node::progress::Progress;

/// Gives what the rules go by in one of the cluster's pods.
pub fn cluster_pod(pod: &Pod) -> ClusterPod {
    let deletion = match pod.metadata.deletion_grace_period_seconds {
        _ if !pod.is_terminating() => Deletion::None,
        Some(0) => Deletion::Forced,
        _ => Deletion::Graceful,
    };
    ClusterPod { identity: identity(pod), deletion }
}

fn identity(pod: &Pod) -> Option<Identity> {
    let owner = pod.controller()?;
    let controller = Controller { api_version: &owner.api_version, kind: &owner.kind, name: &owner.name };
    let (workload, revision) = WorkloadRef::of_pod(&pod.metadata.namespace, controller, &pod.metadata.labels)?;
    Some(Identity {
        workload,
        name: pod.metadata.name.clone(),
        owner_uid: owner.uid.clone(),
        revision: revision.into(),
        grace_period_seconds: pod
            .spec
            .termination_grace_period_seconds
            .map_or(30, |it| it.clamp(0, u32::MAX.into()) as u32),
    })
}

/// Gives how a pod with this progress is.
pub fn health(progress: &Progress) -> Health {
    match progress {
        it if it.has_ended() => Health::Ended,
        it if it.is_ready() => Health::Ready,
        it if it.has_started() => Health::Unready,
        _ => Health::NotStarted,
    }
}

/// Changes one member of a pod. The rest keeps its bytes.
fn edit(pod: &Bytes, member: &str, change: impl FnOnce(&mut serde_json::Map<String, Value>)) -> Bytes {
    let edited = json::find(pod, member).and_then(|text| {
        let mut members = serde_json::from_slice(text).ok()?;
        change(&mut members);
        json::replace(pod, member, &serde_json::to_vec(&members).ok()?)
    });
    edited.map_or_else(|| pod.clone(), Bytes::from)
}

/// Gives the pod as it was before its deletion.
pub fn undeleted(pod: &Bytes) -> Bytes {
    edit(pod, "metadata", |metadata| {
        metadata
            .retain(|name, _| !["deletionTimestamp", "deletionGracePeriodSeconds", "managedFields"].contains(&&**name));
    })
}

/// Gives the pod as if it had never started, and needed no registry for that.
pub fn unstarted(pod: &Bytes) -> Bytes {
    let pod = edit(pod, "spec", spare_the_registry);
    json::replace(&pod, "status", br#"{"phase":"Pending"}"#).map_or(pod, Bytes::from)
}

/// Gives the pod as the kubelet is to see it.
pub fn show(pod: &Bytes, shown: Shown) -> Bytes {
    match shown {
        Shown::AsIs | Shown::Held => pod.clone(),
        Shown::Staged => edit(&undeleted(pod), "spec", spare_the_registry),
        Shown::Stopping => {
            let grace_period =
                json::scalar(pod, "spec.terminationGracePeriodSeconds").and_then(|it| it.parse::<u64>().ok());
            edit(pod, "metadata", |metadata| {
                // The kubelet goes by the grace period. This time only has to be the same at each look.
                let time = metadata.get("creationTimestamp").cloned().unwrap_or_default();
                metadata.insert("deletionTimestamp".into(), time);
                metadata.insert("deletionGracePeriodSeconds".into(), json!(grace_period));
            })
        }
    }
}

/// The images have been pulled for this pod, with its own credentials.
fn spare_the_registry(spec: &mut serde_json::Map<String, Value>) {
    let lists = spec.iter_mut().filter(|(name, _)| ["initContainers", "containers", "volumes"].contains(&&***name));
    for item in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
        for path in ["/imagePullPolicy", "/image/pullPolicy"] {
            if let Some(policy) = item.pointer_mut(path).filter(|policy| **policy == "Always") {
                *policy = "IfNotPresent".into();
            }
        }
    }
}
