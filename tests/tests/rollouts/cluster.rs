//! A model of the cluster: one workload with its controller, the scheduler, and the node controller.

use std::collections::BTreeMap;

use holdfast_cloud::rollouts::kinds::Fences;
use holdfast_cloud::rollouts::workload::Workload;
use holdfast_proto::api::workload::{Kind, WorkloadRef};
use holdfast_tests::workloads::Shape;
use serde_json::{Value, from_value, json};

/// The ticks after which a silent node counts as unreachable.
const GRACE: u32 = 8;

/// What is wrong with a version.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    NoImage,
    NoSecret,
    NeverReady,
    /// The scheduler finds no room for it.
    NoRoom,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Version {
    pub number: u32,
    pub flaw: Flaw,
}

/// Where the scheduler puts a new version.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Placement {
    /// A selector allows one node alone.
    Selected,
    /// Any node would do, and it prefers the one that has the old version.
    Stays,
    /// It prefers the last node, unless another is nominated.
    Drifts,
    /// Only the last node has room.
    Moves,
    /// Each replica prefers a node of its own.
    Spreads,
    /// The first version spreads, and any other prefers the first node.
    Gathers,
}

#[derive(Debug, Clone, Copy)]
pub struct Spec {
    pub shape: Shape,
    pub nodes: usize,
    pub replicas: usize,
    /// A DaemonSet's pods are on all nodes, whatever this says.
    pub placement: Placement,
    /// For a rolling Deployment: `maxSurge: 0` and `maxUnavailable: 1`.
    pub stops_first: bool,
    pub falls_back: bool,
}

#[derive(Debug, Clone)]
pub struct Pod {
    pub name: String,
    pub version: Version,
    /// The node that a DaemonSet has made it for.
    meant_for: Option<usize>,
    pub node: Option<usize>,
    /// A fence has kept it off the node that the scheduler has last chosen.
    pub has_met_fence: bool,
    pub nominated: Option<usize>,
    pub nominated_at: Option<u32>,
    pub deleted_at: Option<u32>,
    pub has_started: bool,
    pub is_ready: bool,
}

#[derive(Clone)]
pub struct Cluster {
    pub spec: Spec,
    pub now: u32,
    /// By UID.
    pub pods: BTreeMap<String, Pod>,
    /// When each node was last heard.
    pub heard: Vec<u32>,
    /// Each template that it has had, with the time from which.
    pub history: Vec<(Version, u32)>,
    /// The node that has the label which the selector names.
    pub selected: usize,
    pub fences: Fences,
    made: u32,
}

impl Cluster {
    pub fn new(spec: Spec) -> Self {
        let first = Version { number: 1, flaw: Flaw::None };
        Self {
            spec,
            now: 0,
            pods: BTreeMap::new(),
            heard: vec![0; spec.nodes],
            history: vec![(first, 0)],
            selected: 0,
            fences: Fences::new(),
            made: 0,
        }
    }

    pub fn version(&self) -> Version {
        self.history.last().unwrap().0
    }

    /// It counts from the next tick, and so is later than any deletion so far.
    pub fn ship(&mut self, version: Version) {
        self.history.push((version, self.now + 1));
    }

    pub fn is_node_up(&self, node: usize) -> bool {
        self.now < self.heard[node] + GRACE
    }

    pub fn name(&self) -> WorkloadRef {
        format!("{}/default/till", self.spec.shape.kind()).parse().unwrap()
    }

    /// Gives the workload as the hub reads it.
    pub fn workload(&self) -> Workload {
        let Spec { shape, placement, .. } = self.spec;
        let is_selected = placement == Placement::Selected && shape.kind() != "DaemonSet";
        let selector = if is_selected { json!({ "selected": "true" }) } else { json!({}) };
        let manifest = |version: Version| {
            shape.manifest(json!({ "nodeSelector": selector, "containers": [{ "image": version.number.to_string() }] }))
        };
        let revision = |&(version, _): &(Version, u32)| {
            let number = version.number.to_string();
            let labels = json!({ self.name().kind.revision_label(): number });
            let metadata = json!({ "name": number, "uid": "owner", "labels": labels, "ownerReferences": [owner()] });
            from_value(json!({ "metadata": metadata, "spec": manifest(version)["spec"] })).unwrap()
        };
        let mut object = manifest(self.version());
        let changed_at = k8s_openapi::jiff::Timestamp::from_second(self.history.last().unwrap().1.into()).unwrap();
        let annotations = json!({ "holdfast.io/fall-back-after": if self.spec.falls_back { "10s" } else { "" } });
        object["metadata"] =
            json!({ "uid": "owner", "annotations": annotations, "managedFields": [{ "time": changed_at }] });
        object["spec"]["replicas"] = self.spec.replicas.into();
        Workload::new(self.name().kind, from_value(object).unwrap(), self.history.iter().map(revision).collect())
            .unwrap()
    }

    pub fn tick(&mut self) {
        self.now += 1;
        let up: Vec<_> = (0..self.spec.nodes).map(|node| self.is_node_up(node)).collect();
        self.pods.retain(|_, pod| pod.node.is_some() || pod.deleted_at.is_none());
        let preferred = match self.spec.placement {
            Placement::Drifts | Placement::Moves if self.history.len() > 1 => up.iter().rposition(|&it| it),
            Placement::Stays => up.iter().position(|&it| it),
            _ => Some(self.selected),
        };
        for (place, pod) in self.pods.values_mut().enumerate() {
            if pod.node.is_none() {
                let preferred = match self.spec.placement {
                    Placement::Gathers if self.history.len() > 1 => Some(0),
                    Placement::Spreads | Placement::Gathers => Some(place % up.len()),
                    _ => preferred,
                };
                let may_be_nominated = ![Placement::Moves, Placement::Selected].contains(&self.spec.placement);
                let nominated = pod.nominated.take().filter(|&node| up[node] && may_be_nominated);
                let chosen = pod
                    .meant_for
                    .or(nominated)
                    .or(preferred)
                    .filter(|&node| up[node] && pod.version.flaw != Flaw::NoRoom);
                let fence = self.fences.get(&None).or(self.fences.get(&Some(pod.name.clone())));
                pod.has_met_fence = chosen.map(|it| it.to_string()).zip(fence).is_some_and(|(node, fence)| {
                    !fence.holders.contains_key(&node) && !fence.finished.get(&node).is_some_and(|it| it.has_vacancy)
                });
                pod.node = chosen.filter(|_| !pod.has_met_fence);
            }
            pod.is_ready &= pod.node.is_some_and(|node| up[node]);
        }
        match self.name().kind {
            Kind::DaemonSet => self.sync_daemon_set(),
            Kind::StatefulSet => self.sync_stateful_set(),
            Kind::Deployment if self.spec.shape == Shape::Recreate => self.sync_recreate(),
            Kind::Deployment => self.sync_rolling(),
        }
    }

    fn create(&mut self, name: Option<String>, meant_for: Option<usize>) {
        self.made += 1;
        let uid = format!("{:04}", self.made);
        let name = name.unwrap_or_else(|| format!("till-{uid}"));
        let pod = Pod {
            name,
            version: self.version(),
            meant_for,
            node: None,
            has_met_fence: false,
            nominated: None,
            nominated_at: None,
            deleted_at: None,
            has_started: false,
            is_ready: false,
        };
        self.pods.insert(uid, pod);
    }

    /// Gives the UIDs of the pods that pass the test.
    fn find(&self, test: impl Fn(&Pod) -> bool) -> Vec<String> {
        self.pods.iter().filter(|(_, pod)| test(pod)).map(|(uid, _)| uid.clone()).collect()
    }

    fn delete(&mut self, uids: impl IntoIterator<Item = String>) {
        for uid in uids {
            self.pods.get_mut(&uid).unwrap().deleted_at.get_or_insert(self.now);
        }
    }

    fn is_old(&self, pod: &Pod) -> bool {
        pod.deleted_at.is_none() && pod.version != self.version()
    }

    fn is_new(&self, pod: &Pod) -> bool {
        pod.deleted_at.is_none() && pod.version == self.version()
    }

    fn sync_daemon_set(&mut self) {
        let surges = self.spec.shape == Shape::Surge;
        self.delete(self.find(|pod| self.is_old(pod) && !pod.is_ready));
        for node in 0..self.spec.nodes {
            let on = |node, test: &dyn Fn(&Pod) -> bool| self.find(|pod| pod.meant_for == Some(node) && test(pod));
            let is_serving = |node| !on(node, &|pod| pod.is_ready && pod.deleted_at.is_none()).is_empty();
            let (old, new) = (on(node, &|pod| self.is_old(pod)), on(node, &|pod| self.is_new(pod)));
            let is_surging = |node| on(node, &|pod| pod.deleted_at.is_none()).len() > 1;
            let is_succeeded = new.iter().any(|uid| self.pods[uid].is_ready);
            let may_create = match surges {
                true => new.is_empty() && (old.is_empty() || !(0..self.spec.nodes).any(is_surging)),
                false => on(node, &|_| true).is_empty(),
            };
            if may_create {
                self.create(None, Some(node));
            } else if is_succeeded || (!surges && (0..self.spec.nodes).all(is_serving)) {
                self.delete(old);
            }
        }
    }

    /// As with `OrderedReady`, it goes on only while all are ready.
    fn sync_stateful_set(&mut self) {
        for name in (0..self.spec.replicas).map(|index| format!("till-{index}")) {
            match self.pods.values().find(|pod| pod.name == name) {
                None => return self.create(Some(name), None),
                Some(pod) if !pod.is_ready || pod.deleted_at.is_some() => return,
                Some(_) => {}
            }
        }
        self.delete(self.find(|pod| self.is_old(pod)).into_iter().max_by_key(|uid| self.pods[uid].name.clone()));
    }

    fn sync_recreate(&mut self) {
        self.delete(self.find(|pod| self.is_old(pod)));
        if self.pods.values().all(|pod| pod.version == self.version()) {
            (self.find(|pod| self.is_new(pod)).len()..self.spec.replicas).for_each(|_| self.create(None, None));
        }
    }

    fn sync_rolling(&mut self) {
        let (replicas, unavailable) = (self.spec.replicas, usize::from(self.spec.stops_first));
        let (old, new) = (self.find(|pod| self.is_old(pod)), self.find(|pod| self.is_new(pod)));
        if new.len() < replicas && old.len() + new.len() < replicas + 1 - unavailable {
            return self.create(None, None);
        }
        let new_ready = new.iter().filter(|uid| self.pods[*uid].is_ready).count();
        if old.len() + new_ready > replicas - unavailable {
            // Those that are not ready go first, from the oldest ReplicaSet on.
            self.delete(old.into_iter().min_by_key(|uid| self.pods[uid].is_ready));
        }
    }
}

fn owner() -> Value {
    json!({ "apiVersion": "apps/v1", "kind": "", "name": "till", "uid": "owner" })
}
