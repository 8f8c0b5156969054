//! A DaemonSet, a StatefulSet or a Deployment, and which of its revisions are current.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::api::affinity::NodeAffinity;
use holdfast_proto::api::labels::Labels;
use holdfast_proto::api::workload::{Kind, TEMPLATE_HASH};
use holdfast_proto::sync::digest::hash;
use holdfast_proto::wire::rollouts::Strategy;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::kinds::{Node, Pod, seconds};
use super::template::Template;

/// `paced` has the hub pace a workload that is `OnDelete`. `stock` keeps Holdfast out of its updates.
const ROLLOUT: &str = "holdfast.io/rollout";
const FALL_BACK_AFTER: &str = "holdfast.io/fall-back-after";
/// The names of so many nodes fit into the annotation that records the turns.
const MAX_BUDGET: usize = 400;

/// One of the three kinds, or a ReplicaSet or a ControllerRevision.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    metadata: ObjectMeta,
    spec: Spec,
    status: Status,
    /// A ControllerRevision's.
    data: Patch,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Patch {
    spec: Spec,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: usize,
    selector: Selector,
    template: Value,
    #[serde(alias = "updateStrategy")]
    strategy: UpdateStrategy,
    paused: bool,
    min_ready_seconds: i64,
    ordinals: Ordinals,
    volume_claim_templates: Vec<Object>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_unavailable: Option<IntOrString>,
    max_surge: Option<IntOrString>,
    partition: usize,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: usize,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    desired_number_scheduled: usize,
}

impl Object {
    /// Gives a label selector that all of its revisions match.
    pub fn selector(&self) -> String {
        let terms = self.spec.selector.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        terms.collect::<Vec<_>>().join(",")
    }

    fn is_owned_by(&self, uid: &str) -> bool {
        self.metadata.owner_references.iter().flatten().any(|owner| owner.uid == uid)
    }

    fn annotation(&self, name: &str) -> &str {
        self.metadata.annotations.as_ref().and_then(|all| all.get(name)).map_or("", String::as_str)
    }

    /// Gives its template, without what a controller or an older apiserver has added to a revision's copy.
    fn template(&self) -> Value {
        let mut template =
            if self.spec.template.is_null() { &self.data.spec.template } else { &self.spec.template }.clone();
        for (path, name) in [("", "$patch"), ("/metadata", "creationTimestamp"), ("/metadata/labels", TEMPLATE_HASH)] {
            if let Some(members) = template.pointer_mut(path).and_then(Value::as_object_mut) {
                members.remove(name);
            }
        }
        template
    }

    /// Gives what the pods of this revision have in their revision label.
    fn revision(&self, kind: Kind) -> Option<String> {
        match kind {
            Kind::StatefulSet => self.metadata.name.clone(),
            _ => self.metadata.labels.as_ref()?.get(kind.revision_label()).cloned(),
        }
    }
}

/// Resolves a number or a percentage of `total`, which is rounded up as a DaemonSet's controller does.
fn amount(limit: &Option<IntOrString>, total: usize) -> usize {
    match limit {
        None => 0,
        Some(IntOrString::Int(count)) => usize::try_from(*count).unwrap_or_default(),
        Some(IntOrString::String(text)) => {
            let percent: usize = text.trim_end_matches('%').parse().unwrap_or_default();
            percent.saturating_mul(total).div_ceil(100)
        }
    }
}

/// A workload whose updates Holdfast takes part in.
#[derive(Debug, Clone)]
pub struct Workload {
    pub kind: Kind,
    pub uid: String,
    pub strategy: Strategy,
    pub template: Template,
    /// Changes with the template.
    pub template_hash: u64,
    pub replicas: usize,
    /// How many pods an update may make unavailable. `None` unless the hub paces it.
    pub budget: Option<usize>,
    pub fall_back_after: String,
    /// The Unix time of the last write to anything but its status.
    pub changed_at: i64,
    /// Where the volume of each claim is, as far as that has been read.
    pub volumes: BTreeMap<String, NodeAffinity>,
    /// The UIDs of what may own its pods.
    owners: BTreeSet<String>,
    /// The revisions that have its template. There is none until the controller has made one.
    current: BTreeSet<String>,
    spec: Spec,
}

impl Workload {
    /// Reads a workload, with the ReplicaSets or ControllerRevisions that its selector matches. `None` if it is being
    /// deleted, or asks to be left alone.
    pub fn new(kind: Kind, object: Object, mut revisions: Vec<Object>) -> Option<Self> {
        if object.metadata.deletion_timestamp.is_some() || object.annotation(ROLLOUT) == "stock" {
            return None;
        }
        let uid = object.metadata.uid.clone()?;
        let template = object.template();
        revisions.retain(|it| it.is_owned_by(&uid) && it.metadata.deletion_timestamp.is_none());
        let current = revisions.iter().filter(|it| it.template() == template).filter_map(|it| it.revision(kind));
        let replica_sets = revisions.iter().filter_map(|it| it.metadata.uid.clone());
        let writes = object.metadata.managed_fields.iter().flatten().filter(|it| it.subresource.is_none());

        let UpdateStrategy { r#type, rolling_update } = &object.spec.strategy;
        let total = object.spec.replicas.max(object.status.desired_number_scheduled);
        let surge = if r#type == "OnDelete" { 0 } else { amount(&rolling_update.max_surge, total.max(1)) };
        let is_paced = match (kind, r#type.as_str()) {
            (_, "OnDelete") => object.annotation(ROLLOUT) == "paced",
            _ => kind == Kind::DaemonSet,
        };
        Some(Self {
            kind,
            strategy: match kind {
                Kind::Deployment if r#type == "Recreate" => Strategy::Recreate,
                Kind::Deployment => Strategy::Rolling,
                Kind::DaemonSet if surge > 0 => Strategy::Surge,
                _ => Strategy::OneByOne,
            },
            template: Template::deserialize(&template["spec"]).ok()?,
            template_hash: hash(template.to_string().as_bytes()),
            replicas: object.spec.replicas,
            budget: is_paced.then(|| surge.max(amount(&rolling_update.max_unavailable, total)).clamp(1, MAX_BUDGET)),
            fall_back_after: format!("{:.64}", object.annotation(FALL_BACK_AFTER)),
            changed_at: writes.filter_map(|it| it.time.as_ref().map(seconds)).max().unwrap_or_default(),
            volumes: BTreeMap::new(),
            owners: if kind == Kind::Deployment { replica_sets.collect() } else { [uid.clone()].into() },
            current: current.collect(),
            spec: Spec { template: Value::Null, ..object.spec },
            uid,
        })
    }

    /// Whether two versions of one of its pods must never run at once, even on two nodes.
    pub fn is_exclusive(&self) -> bool {
        self.kind == Kind::StatefulSet || self.strategy == Strategy::Recreate
    }

    /// Gives a StatefulSet's pod's place among the replicas.
    fn index(&self, pod: &Pod) -> Option<usize> {
        pod.name.rsplit_once('-')?.1.parse::<usize>().ok()?.checked_sub(self.spec.ordinals.start)
    }

    /// Whether the pod is its own, and would be replaced if it were gone.
    pub fn would_replace(&self, pod: &Pod) -> bool {
        let is_in_range = self.kind != Kind::StatefulSet || self.index(pod).is_some_and(|index| index < self.replicas);
        self.owners.contains(&pod.owner_uid) && is_in_range
    }

    /// Whether the pod was made from the present template.
    pub fn is_current(&self, pod: &Pod) -> bool {
        self.current.contains(&pod.revision)
    }

    /// Whether a pod that replaces this one would have another template.
    pub fn is_outdated(&self, pod: &Pod) -> bool {
        let partition = self.spec.strategy.rolling_update.partition;
        let is_spared = self.kind == Kind::StatefulSet && self.index(pod).is_none_or(|index| index < partition);
        !self.is_current(pod) && !self.spec.paused && !is_spared
    }

    /// Whether the pod is not deleted, and has been Ready for `minReadySeconds`.
    pub fn is_available(&self, pod: &Pod, now: i64) -> bool {
        let wait = self.spec.min_ready_seconds;
        // That time is from the device's clock, which may be ahead.
        pod.deleted_at.is_none() && pod.ready_since.is_some_and(|since| wait == 0 || since.saturating_add(wait) < now)
    }

    /// Gives what a pod shares with its successor: a StatefulSet's pod its name, and any other its node.
    pub fn slot<'a>(&self, pod: &'a Pod) -> &'a str {
        if self.kind == Kind::StatefulSet { &pod.name } else { &pod.node }
    }

    /// Whether the template and the volumes allow the pod's successor on a Node.
    pub fn fits(&self, pod: &Pod, name: &str, node: &Node) -> bool {
        let is_mountable = |claim| self.volumes.get(&claim).is_none_or(|it| it.matches(name, &node.labels));
        self.template.selects(name, node) && self.claims(pod).all(is_mountable)
    }

    /// Gives the names of the claims that the pod's successor will have.
    pub fn claims(&self, pod: &Pod) -> impl Iterator<Item = String> {
        let names = self.spec.volume_claim_templates.iter().flat_map(|it| &it.metadata.name);
        names.map(|name| format!("{name}-{}", pod.name)).chain(self.template.claims())
    }
}
