//! All that the rules go by for one workload: the cluster's objects, and the nodes' reports.

use std::collections::{BTreeMap, HashMap};

use holdfast_proto::api::workload::WorkloadRef;
use holdfast_proto::wire::PodRollout;

use super::kinds::{Fences, Node, Pod};
use super::workload::Workload;

/// What a node that is connected to this replica has reported of one workload.
#[derive(Debug, Clone, Default)]
pub struct Report {
    /// When its connection began, in milliseconds of Unix time.
    pub connected_at: i64,
    pub pods: Vec<PodRollout>,
}

/// All that is known of one workload.
pub struct Situation<'a> {
    pub name: &'a WorkloadRef,
    /// `None` if it is gone, or asks to be left alone.
    pub workload: Option<&'a Workload>,
    /// Its pods, by their node. Those that a fence has kept off a node are under the empty name.
    pub pods: BTreeMap<&'a str, Vec<&'a Pod>>,
    pub nodes: &'a HashMap<String, Node>,
    /// One for each node at this replica that has or reports a pod of it.
    pub reports: BTreeMap<&'a str, Report>,
    pub fences: Fences,
    /// Unix time.
    pub now: i64,
}

/// A pod that needs a verdict.
pub struct Subject {
    pub pod: Pod,
    /// The cluster no longer has it.
    pub is_gone: bool,
    pub is_reported: bool,
    pub is_replaced: bool,
    pub ticket: u64,
}

impl Subject {
    /// Whether the cluster has deleted it, or no longer has it.
    pub fn is_deleted(&self) -> bool {
        self.is_gone || self.pod.deleted_at.is_some()
    }
}

impl<'a> Situation<'a> {
    /// Gives all pods of the workload.
    pub fn all_pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.pods.values().flatten().copied()
    }

    /// Gives the pods that the cluster has on a node, and those that only the node still has.
    pub fn subjects(&self, node: &str) -> Vec<Subject> {
        let in_cluster = self.pods.get(node).map_or(&[][..], Vec::as_slice);
        let reported = self.reports.get(node).map_or(&[][..], |report| &report.pods);
        let present = in_cluster.iter().map(|&pod| {
            let report = reported.iter().find(|it| it.uid == pod.uid);
            let is_replaced = report.is_some_and(|it| it.is_replaced);
            let ticket = report.map_or(0, |it| it.ticket);
            Subject { pod: pod.clone(), is_gone: false, is_reported: report.is_some(), is_replaced, ticket }
        });
        let gone = reported.iter().filter(|it| in_cluster.iter().all(|pod| pod.uid != it.uid)).map(|it| {
            let PodRollout { uid, name, owner_uid, revision, .. } = it.clone();
            let pod = Pod { uid, name, node: node.into(), owner_uid, revision, has_started: true, ..Pod::default() };
            Subject { pod, is_gone: true, is_reported: true, is_replaced: it.is_replaced, ticket: it.ticket }
        });
        let mut all: Vec<_> = present.chain(gone).collect();
        // If only some of the deleted ones will be replaced, those come first.
        all.sort_by_key(|it| (!it.is_replaced, !it.pod.has_started, it.pod.uid.clone()));
        all
    }
}
