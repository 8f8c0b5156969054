//! What the EndpointSlice controller needs to know of a pod.

use holdfast_proto::api::labels::Labels;
use serde_json::Value;

use super::status::PodStatus;

#[derive(Debug, Clone, PartialEq)]
pub struct NamedPort {
    pub name: String,
    pub protocol: String,
    pub number: u64,
    pub is_of_sidecar: bool,
}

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

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn labels(map: &Value) -> Labels {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}

fn named_ports(container: &Value, is_of_sidecar: bool) -> impl Iterator<Item = NamedPort> {
    items(&container["ports"]).filter_map(move |port| {
        let (name, number) = (port["name"].as_str()?.into(), port["containerPort"].as_u64()?);
        Some(NamedPort { name, protocol: text(&port["protocol"]), number, is_of_sidecar })
    })
}

/// The node controller sets `Ready` to false and touches nothing else. The kubelet gives a reason, in a condition too.
fn is_overruled(pod: &Value) -> bool {
    let condition = |kind: &str| items(&pod["status"]["conditions"]).find(|it| it["type"] == kind);
    let holds = |kind: &str| condition(kind).is_some_and(|it| it["status"] == "True");
    let is_marked =
        |ready: &Value| ready["status"] == "False" && ["", "NodeNotReady"].contains(&&*text(&ready["reason"]));
    condition("Ready").is_some_and(is_marked)
        && holds("ContainersReady")
        && items(&pod["spec"]["readinessGates"]).all(|gate| holds(&text(&gate["conditionType"])))
}

impl Pod {
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let pod: Value = serde_json::from_slice(json)?;
        let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
        let sidecars = items(&spec["initContainers"]).filter(|it| it["restartPolicy"] == "Always");
        let ports = items(&spec["containers"]).flat_map(|it| named_ports(it, false));
        Ok(Self {
            namespace: text(&metadata["namespace"]),
            name: text(&metadata["name"]),
            uid: text(&metadata["uid"]),
            labels: labels(&metadata["labels"]),
            is_terminating: metadata["deletionTimestamp"].is_string(),
            hostname: text(&spec["hostname"]),
            subdomain: text(&spec["subdomain"]),
            ports: ports.chain(sidecars.flat_map(|it| named_ports(it, true))).collect(),
            status: PodStatus::of(&pod["status"]),
            is_overruled: is_overruled(&pod),
        })
    }

    pub fn is_called(&self, namespace: &str, name: &str) -> bool {
        self.namespace == namespace && self.name == name
    }

    /// What the kubelet had last said, as far as the cluster's object shows.
    pub fn reported_status(&self) -> PodStatus {
        PodStatus { is_ready: self.status.is_ready || self.is_overruled, ..self.status.clone() }
    }
}
