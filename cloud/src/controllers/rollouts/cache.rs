//! What a replica knows of pods, Nodes, fences and its own edges, and which workloads therefore need a look.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use holdfast_proto::api::workload::WorkloadRef;
use holdfast_proto::wire::{PodRollout, Rollout};
use tokio::sync::watch;

use super::kinds::{Fence, Fences, Node, Pod};
use super::situation::{Report, Situation};
use super::workload::Workload;

/// What a node is told, by workload.
pub type Told = BTreeMap<WorkloadRef, Rollout>;

/// A node that is connected to this replica, and has sent a report.
pub struct Session {
    /// In milliseconds of Unix time.
    pub connected_at: i64,
    pub reported: BTreeMap<WorkloadRef, Vec<PodRollout>>,
    pub told: watch::Sender<Told>,
}

/// What is known of one workload.
#[derive(Default)]
pub struct Known {
    /// By UID.
    pods: HashMap<String, Pod>,
    /// The nodes whose reports name it, or that have been told of it.
    nodes: BTreeSet<String>,
    /// Rises with all that may have been caused by a change of the workload. A verdict goes by a read that came after.
    pub epoch: u64,
    /// The last read, with the epoch before it.
    pub read: Option<(u64, Option<Arc<Workload>>)>,
}

/// The cache. Each change notes the workloads that it concerns in `due`.
#[derive(Default)]
pub struct Cache {
    pub workloads: HashMap<WorkloadRef, Known>,
    /// A hash of the generation and the annotations of each workload that exists.
    pub marks: HashMap<WorkloadRef, u64>,
    /// For each node, the workload of each pod by its UID.
    pub on_node: HashMap<String, HashMap<String, WorkloadRef>>,
    pub nodes: HashMap<String, Node>,
    pub fences: HashMap<WorkloadRef, Fences>,
    pub sessions: HashMap<String, Session>,
    pub due: BTreeSet<WorkloadRef>,
    /// No epoch comes twice, even for a workload that was forgotten in between.
    last_epoch: u64,
}

impl Cache {
    fn read_again(&mut self, name: &WorkloadRef) {
        if let Some(known) = self.workloads.get_mut(name) {
            self.last_epoch += 1;
            known.epoch = self.last_epoch;
            self.due.insert(name.clone());
        }
    }

    /// Takes in a pod. `None` if it is gone, or has no workload.
    pub fn set_pod(&mut self, node: &str, uid: &str, new: Option<(WorkloadRef, Pod)>) {
        let old_name = self.on_node.get_mut(node).and_then(|pods| pods.remove(uid));
        let old = old_name.and_then(|name| Some((self.workloads.get_mut(&name)?.pods.remove(uid)?, name)));
        let outline = |name: &WorkloadRef, pod: &Pod| (name.clone(), pod.deleted_at, pod.owner_uid.clone());
        let is_same_outline =
            old.as_ref().map(|(pod, name)| outline(name, pod)) == new.as_ref().map(|(name, pod)| outline(name, pod));
        let is_same = old.as_ref().map(|(pod, _)| pod) == new.as_ref().map(|(_, pod)| pod);
        let mut concerned = Vec::from_iter(old.map(|(_, name)| name));
        if let Some((name, pod)) = new {
            self.on_node.entry(node.into()).or_default().insert(uid.into(), name.clone());
            self.workloads.entry(name.clone()).or_default().pods.insert(uid.into(), pod);
            concerned.push(name);
        } else if self.on_node.get(node).is_some_and(HashMap::is_empty) {
            self.on_node.remove(node);
        }
        for name in concerned {
            if !is_same_outline {
                self.read_again(&name);
            } else if !is_same {
                self.due.insert(name);
            }
        }
    }

    /// Takes in a Node. `None` if it is gone.
    pub fn set_node(&mut self, name: &str, node: Option<Node>) {
        if self.nodes.get(name) != node.as_ref() {
            self.nodes.remove(name);
            self.nodes.extend(node.map(|node| (name.into(), node)));
            self.look_at(name);
        }
    }

    /// Takes in the mark of a workload. `None` if it is gone.
    pub fn set_mark(&mut self, name: WorkloadRef, mark: Option<u64>) {
        if self.marks.get(&name) != mark.as_ref() {
            self.read_again(&name);
            self.marks.remove(&name);
            self.marks.extend(mark.map(|mark| (name, mark)));
        }
    }

    /// Takes in a fence. `None` if it is gone.
    pub fn set_fence(&mut self, name: WorkloadRef, pod: Option<String>, fence: Option<Fence>) {
        let fences = self.fences.entry(name.clone()).or_default();
        fences.remove(&pod);
        fences.extend(fence.map(|fence| (pod, fence)));
        if fences.is_empty() {
            self.fences.remove(&name);
        }
        self.due.insert(name);
    }

    /// Makes all workloads due that a node has a pod or a fence of, or reports a pod of.
    pub fn look_at(&mut self, node: &str) {
        let fenced = self.fences.iter().filter(|(_, all)| all.values().any(|it| it.holders.contains_key(node)));
        self.due.extend(fenced.map(|(name, _)| name.clone()));
        self.due.extend(self.on_node.get(node).into_iter().flat_map(HashMap::values).cloned());
        self.due.extend(self.sessions.get(node).into_iter().flat_map(|session| session.reported.keys()).cloned());
    }

    /// Takes in a node's report.
    pub fn set_report(&mut self, node: &str, reported: BTreeMap<WorkloadRef, Vec<PodRollout>>) {
        let Some(session) = self.sessions.get_mut(node) else { return };
        let before = std::mem::replace(&mut session.reported, reported.clone());
        self.due.extend(before.keys().filter(|name| !reported.contains_key(*name)).cloned());
        for (name, pods) in reported.into_iter().filter(|(name, pods)| before.get(name) != Some(pods)) {
            let known = self.workloads.entry(name.clone()).or_default();
            known.nodes.insert(node.into());
            let was_reported = |uid| before.get(&name).into_iter().flatten().any(|it| it.uid == uid);
            if pods.iter().any(|pod| !known.pods.contains_key(&pod.uid) && !was_reported(&*pod.uid)) {
                self.last_epoch += 1;
                known.epoch = self.last_epoch;
            }
            self.due.insert(name);
        }
    }

    /// Whether a node at this replica has a pod of the workload, or reports one.
    pub fn concerns_replica(&self, name: &WorkloadRef) -> bool {
        let Some(known) = self.workloads.get(name) else { return false };
        known.pods.values().map(|pod| &pod.node).chain(&known.nodes).any(|node| self.sessions.contains_key(node))
    }

    /// Gives all that the rules go by. `workload` must have been read in the present epoch.
    pub fn situation<'a>(&'a self, name: &'a WorkloadRef, workload: Option<&'a Workload>, now: i64) -> Situation<'a> {
        let known = self.workloads.get(name);
        let mut pods = BTreeMap::<_, Vec<_>>::new();
        for pod in known.into_iter().flat_map(|known| known.pods.values()) {
            pods.entry(&*pod.node).or_default().push(pod);
        }
        let nodes = pods.keys().copied().chain(known.into_iter().flat_map(|known| &known.nodes).map(String::as_str));
        let fences = self.fences.get(name);
        let holders = fences.into_iter().flat_map(Fences::values).flat_map(|fence| fence.holders.keys());
        let nodes = nodes.chain(holders.map(String::as_str));
        let report_of = |node| {
            let Session { connected_at, reported, .. } = self.sessions.get(node)?;
            Some((node, Report { connected_at: *connected_at, pods: reported.get(name).cloned().unwrap_or_default() }))
        };
        let reports = nodes.filter_map(report_of).collect();
        Situation {
            name,
            workload,
            reports,
            pods,
            nodes: &self.nodes,
            fences: fences.cloned().unwrap_or_default(),
            now,
        }
    }

    /// Tells each of these nodes its part of a workload's rollout, or that it has none. It forgets a workload of which
    /// nothing is left.
    pub fn tell(&mut self, name: &WorkloadRef, rollouts: Vec<(String, Option<Rollout>)>) {
        let Some(known) = self.workloads.get_mut(name) else { return };
        for (node, rollout) in rollouts {
            let Some(session) = self.sessions.get(&node) else { continue };
            known.nodes.insert(node);
            session.told.send_if_modified(|told| {
                let is_news = told.get(name) != rollout.as_ref();
                told.remove(name);
                told.extend(rollout.map(|rollout| (name.clone(), rollout)));
                is_news
            });
        }
        let knows_of_it = |it: &Session| it.reported.contains_key(name) || it.told.borrow().contains_key(name);
        known.nodes.retain(|node| self.sessions.get(node).is_some_and(knows_of_it));
        if known.pods.is_empty() && known.nodes.is_empty() {
            self.workloads.remove(name);
        }
    }
}
