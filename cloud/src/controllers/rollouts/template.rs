//! A workload's pod template: what its pods need, and where they can run.

use holdfast_proto::api::affinity::Affinity;
use holdfast_proto::api::labels::Labels;
use holdfast_proto::wire::Image;
use k8s_openapi::api::core::v1::{Taint, Toleration};
use serde::Deserialize;

use super::kinds::Node;

/// The spec of a pod template, as far as rollouts go by it.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    node_name: String,
    node_selector: Labels,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    volumes: Vec<Volume>,
    image_pull_secrets: Vec<Named>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    #[serde(alias = "reference")]
    image: String,
    #[serde(alias = "pullPolicy")]
    image_pull_policy: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    image: Option<Container>,
    persistent_volume_claim: Option<Named>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "claimName")]
    name: String,
}

/// Kubernetes sets these taints for a Node's conditions, and takes them away by itself.
const CONDITION_TAINTS: &str = "node.kubernetes.io/";
const OUTAGE_TAINTS: [&str; 2] = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];

/// Whether a new pod can be scheduled onto a Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Admission {
    Now,
    /// Once a condition of the Node has passed.
    Later,
    Never,
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |value: &Option<String>| value.clone().unwrap_or_default();
    ["", &taint.effect].contains(&&*text(&toleration.effect))
        && ["", &taint.key].contains(&&*text(&toleration.key))
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

impl Template {
    /// Gives the images of its containers and of its volumes.
    pub fn images(&self) -> Vec<Image> {
        let of_volumes = self.volumes.iter().flat_map(|volume| &volume.image);
        let all = self.init_containers.iter().chain(&self.containers).chain(of_volumes);
        all.map(|it| Image { name: it.image.clone(), pull_policy: it.image_pull_policy.clone() }).collect()
    }

    /// Gives the names of its Secrets for pulling images.
    pub fn pull_secrets(&self) -> Vec<String> {
        self.image_pull_secrets.iter().map(|it| it.name.clone()).collect()
    }

    /// Gives the names of its PersistentVolumeClaims.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.volumes.iter().flat_map(|volume| &volume.persistent_volume_claim).map(|it| it.name.clone())
    }

    /// Whether its node name, its selector and its affinity allow the Node.
    pub fn selects(&self, name: &str, node: &Node) -> bool {
        (self.node_name.is_empty() || self.node_name == name)
            && self.affinity.matches(&self.node_selector, name, &node.labels)
    }

    /// Adds up the weights of what it prefers in the Node.
    pub fn preference(&self, name: &str, node: &Node) -> i64 {
        self.affinity.preference(name, &node.labels)
    }

    /// Says whether a Node's taints let a pod in. A DaemonSet's pods also tolerate a cordon and any pressure.
    pub fn admission(&self, node: &Node, is_of_daemon_set: bool) -> Admission {
        let is_scheduled = self.node_name.is_empty();
        let of_taint = |taint: &Taint| match taint.effect.as_str() {
            "PreferNoSchedule" => Admission::Now,
            "NoSchedule" if !is_scheduled => Admission::Now,
            _ if self.tolerations.iter().any(|it| tolerates(it, taint)) => Admission::Now,
            _ if OUTAGE_TAINTS.contains(&&*taint.key) => Admission::Later,
            _ if !taint.key.starts_with(CONDITION_TAINTS) => Admission::Never,
            _ if is_of_daemon_set => Admission::Now,
            _ => Admission::Later,
        };
        if node.is_cordoned && is_scheduled && !is_of_daemon_set {
            return Admission::Never;
        }
        node.taints.iter().map(of_taint).max().unwrap_or(Admission::Now)
    }
}
