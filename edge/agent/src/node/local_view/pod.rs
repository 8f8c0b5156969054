//! What the EndpointSlice controller needs to know of a pod.

use holdfast_proto::api::labels::Labels;
use serde::Deserialize;

use super::status::PodStatus;
use crate::node::kinds;
use crate::node::kinds::pod::{Condition, Container, ContainerPort};

/// A container's port that a Service can name.
#[derive(Debug, Clone, PartialEq)]
pub struct NamedPort {
    pub port: ContainerPort,
    pub is_of_sidecar: bool,
}

/// The part of a pod that its endpoints go by.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub is_terminating: bool,
    pub hostname: String,
    pub subdomain: String,
    /// The first with a name counts.
    pub ports: Vec<NamedPort>,
    /// As the cluster has it.
    pub status: PodStatus,
    /// The kubelet had last said that it is ready, and the cluster says otherwise only since its node was silent.
    pub is_overruled: bool,
}

fn named_ports(container: &Container, is_of_sidecar: bool) -> impl Iterator<Item = NamedPort> {
    let named = container.ports.iter().filter(|port| !port.name.is_empty());
    named.map(move |port| NamedPort { port: port.clone(), is_of_sidecar })
}

/// The node controller sets `Ready` to false and touches nothing else. The kubelet gives a reason, in a condition too.
fn is_overruled(pod: &kinds::pod::Pod) -> bool {
    let conditions = Vec::<Condition>::deserialize(&pod.status["conditions"]).unwrap_or_default();
    let condition = |kind: &str| conditions.iter().find(|it| it.r#type == kind);
    let holds = |kind: &str| condition(kind).is_some_and(|it| it.status == "True");
    condition("Ready").is_some_and(|it| it.status == "False" && ["", "NodeNotReady"].contains(&&*it.reason))
        && holds("ContainersReady")
        && pod.spec.readiness_gates.iter().all(|gate| holds(&gate.r#type))
}

impl Pod {
    /// Reads a pod's JSON, and keeps what its endpoints go by.
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let pod: kinds::pod::Pod = serde_json::from_slice(json)?;
        let ports = pod.spec.containers.iter().flat_map(|it| named_ports(it, false));
        Ok(Self {
            ports: ports.chain(pod.sidecars().flat_map(|it| named_ports(it, true))).collect(),
            is_terminating: pod.is_terminating(),
            is_overruled: is_overruled(&pod),
            status: PodStatus::of(&pod.status),
            namespace: pod.metadata.namespace,
            name: pod.metadata.name,
            uid: pod.metadata.uid,
            labels: pod.metadata.labels,
            hostname: pod.spec.hostname,
            subdomain: pod.spec.subdomain,
        })
    }

    /// Whether it has this namespace and name.
    pub fn is_called(&self, namespace: &str, name: &str) -> bool {
        self.namespace == namespace && self.name == name
    }

    /// Gives what the kubelet had last said, as far as the cluster's object shows.
    pub fn reported_status(&self) -> PodStatus {
        PodStatus { is_ready: self.status.is_ready || self.is_overruled, ..self.status.clone() }
    }
}
