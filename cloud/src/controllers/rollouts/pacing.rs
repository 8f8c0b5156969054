//! Who may swap next. It has no socket and no clock.
//!
//! A DaemonSet's controller deletes the pods of offline nodes at once, and then stalls. So an edge swaps a paced pod only
//! in its *turn*, whether or not the controller has deleted it, and deletes it itself where the controller has not.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::api::node::EDGE_LABEL;
use holdfast_proto::wire::rollouts::{Turn, Verdict};
use holdfast_proto::wire::{PodVerdict, Rollout};
use serde::{Deserialize, Serialize};

use super::kinds::Pod;
use super::situation::Situation;
use super::workload::Workload;

/// The turns of one workload, which all replicas share. This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Turns {
    template_hash: u64,
    /// By the slot that each is for.
    pub holders: BTreeMap<String, Holder>,
}

/// A node that has a turn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    node: String,
    /// Of the connection that has asked. An older one, which another replica may still have open, cannot give it back.
    connected_at: i64,
}

/// A paced workload's situation.
pub struct Pacing<'a> {
    situation: &'a Situation<'a>,
    workload: &'a Workload,
    budget: usize,
    /// Whether the present template has been available anywhere.
    is_proven: bool,
    /// The slots that the rollout has made unavailable on nodes that are up, with or without a turn.
    unavailable: BTreeSet<&'a str>,
}

impl<'a> Pacing<'a> {
    /// `None` unless the hub paces the workload.
    pub fn of(situation: &'a Situation<'a>) -> Option<Self> {
        let workload = situation.workload?;
        let current = || situation.all_pods().filter(|pod| workload.is_current(pod) && pod.deleted_at.is_none());
        let is_available = |pod: &Pod| workload.is_available(pod, situation.now);
        let is_node_up = |pod: &Pod| situation.nodes.get(&pod.node).is_some_and(|node| node.is_ready);
        let failing = current().filter(|pod| pod.has_started && !is_available(pod) && is_node_up(pod));
        // The cloud's nodes take no turns. Their controller has begun with any whose pod is deleted or new.
        let is_in_cloud =
            |pod: &Pod| situation.nodes.get(&pod.node).is_some_and(|it| !it.labels.contains_key(EDGE_LABEL));
        let has_begun = |pod: &&Pod| (pod.deleted_at.is_some() || workload.is_current(pod)) && !is_available(pod);
        let in_cloud = situation.all_pods().filter(|pod| is_in_cloud(pod) && is_node_up(pod)).filter(has_begun);
        Some(Self {
            situation,
            workload,
            budget: workload.budget?,
            is_proven: current().any(is_available),
            unavailable: failing.chain(in_cloud).map(|pod| workload.slot(pod)).collect(),
        })
    }

    /// Takes back the turns that are over, and gives out those that the budget then allows.
    pub fn next(&self, before: &Turns) -> Turns {
        let is_new_template = before.template_hash != self.workload.template_hash;
        let mut turns = Turns { template_hash: self.workload.template_hash, holders: before.holders.clone() };
        turns.holders.retain(|slot, holder| !self.is_over(slot, holder, is_new_template));
        for (&node, report) in &self.situation.reports {
            let asks = report.pods.iter().any(|pod| pod.ticket != 0);
            let Some(rollout) = asks.then(|| self.situation.rollout_on(node)).flatten() else { continue };
            let is_due = |pod: &PodVerdict| matches!(pod.verdict(), Verdict::Outdated | Verdict::Replaced);
            let subjects = self.situation.subjects(node);
            for (subject, _) in subjects.iter().zip(&rollout.pods).filter(|(it, pod)| it.ticket != 0 && is_due(pod)) {
                let slot = self.workload.slot(&subject.pod);
                let holder = Holder { node: node.into(), connected_at: report.connected_at };
                let is_granted = match turns.holders.get(slot) {
                    Some(earlier) => earlier.node == node && earlier.connected_at < holder.connected_at,
                    None => self.unavailable.contains(slot) || self.has_room(&turns),
                };
                if is_granted && !self.is_over(slot, &holder, false) {
                    turns.holders.insert(slot.into(), holder);
                }
            }
        }
        turns
    }

    fn has_room(&self, turns: &Turns) -> bool {
        let without_turn = self.unavailable.iter().filter(|slot| !turns.holders.contains_key(**slot));
        turns.holders.len() + without_turn.count() < self.budget
    }

    fn is_over(&self, slot: &str, holder: &Holder, is_new_template: bool) -> bool {
        let Self { situation, workload, .. } = self;
        let Some(node) = situation.nodes.get(&holder.node) else { return true };
        let in_slot = || situation.pods.get(&*holder.node).into_iter().flatten().filter(|it| workload.slot(it) == slot);
        let available = || in_slot().filter(|pod| workload.is_available(pod, situation.now));
        if available().any(|pod| workload.is_current(pod)) || !workload.template.selects(&holder.node, node) {
            return true;
        }
        let report = situation.reports.get(&*holder.node).filter(|it| it.connected_at >= holder.connected_at);
        let Some(report) = report else {
            // A version that has not worked anywhere may be what has taken the node offline.
            return !node.is_ready && (self.is_proven || is_new_template);
        };
        let mut reported = report.pods.iter().filter(|it| slot == holder.node || slot == it.name).peekable();
        let is_still_serving = match reported.peek() {
            Some(_) => reported.clone().any(|it| it.is_ready),
            None => available().next().is_some(),
        };
        is_still_serving && reported.all(|it| it.ticket == 0)
    }

    /// Fills in the turns of what a node is to be told. `turns` are those that are stored.
    pub fn fill_in(&self, node: &str, turns: &Turns, rollout: &mut Rollout) {
        for (subject, pod) in self.situation.subjects(node).iter().zip(&mut rollout.pods) {
            let holder = turns.holders.get(self.workload.slot(&subject.pod));
            let turn = match pod.verdict() {
                Verdict::Current | Verdict::Leaving => Turn::NotNeeded,
                _ if subject.ticket != 0 && holder.is_some_and(|holder| holder.node == node) => Turn::Granted,
                Verdict::Replaced if self.has_room(turns) => Turn::WaitUnlessOffline,
                _ => Turn::Wait,
            };
            pod.set_turn(turn);
            pod.ticket = if turn == Turn::Granted { subject.ticket } else { 0 };
        }
    }
}
