//! Keeps the successor of a fenced pod in its shop. It has no socket and no clock.
//!
//! The scheduler knows nothing of fences, and may choose another node for no better reason than a tie. The old pod would
//! have to stop before anyone knows whether its successor can start. So the hub sets the successor's `nominatedNodeName`,
//! which the scheduler tries first.

use holdfast_proto::api::workload::Kind;

use super::kinds::{Pod, Refusal};
use super::situation::Situation;
use super::template::Admission;
use super::workload::Workload;

/// The seconds that the scheduler gets for a nomination. It clears one that it has tried, unless the pod may not preempt.
const PATIENCE: i64 = 600;

/// What is to be done about the successor of a pod that must not run twice.
#[derive(Debug, PartialEq)]
pub enum Successor<'a> {
    /// It is on the pod's node.
    Here,
    /// It may still come there.
    Awaited,
    /// This pod is to be nominated for that node.
    ToNominate(&'a Pod),
    /// It goes to another node, and so can start only once the pod has ended.
    Elsewhere,
}

/// Gives the pods to nominate now, each with its node.
pub fn nominations<'a>(situation: &'a Situation<'a>) -> Vec<(&'a Pod, &'a str)> {
    let Some(workload) = situation.workload.filter(|_| situation.refused().next().is_some()) else { return Vec::new() };
    let mut all: Vec<(&Pod, &str)> = Vec::new();
    for &node in situation.reports.keys() {
        for subject in situation.subjects(node).iter().filter(|it| situation.is_fenced(&it.pod)) {
            let taken: Vec<_> = all.iter().map(|(pod, _)| *pod).collect();
            if let Successor::ToNominate(pod) = situation.successor(workload, &subject.pod, &taken) {
                all.push((pod, node));
                // The next one follows once the cache has this one.
                break;
            }
        }
    }
    all
}

impl<'a> Situation<'a> {
    /// Gives the pods that a fence has kept off the node that the scheduler has chosen.
    fn refused(&self) -> impl Iterator<Item = (&'a Pod, &'a Refusal)> {
        self.all_pods().filter_map(|pod| Some((pod, pod.refusal.as_ref()?)))
    }

    /// Says what is to be done about a pod's successor. The pods in `taken` are about to be nominated for other nodes.
    pub(super) fn successor(&self, workload: &Workload, pod: &Pod, taken: &[&Pod]) -> Successor<'a> {
        let node = self.nodes.get(&pod.node).filter(|_| workload.is_exclusive() && pod.has_started);
        let Some((node, report)) = node.zip(self.reports.get(&*pod.node)) else { return Successor::Awaited };
        // A StatefulSet waits for its pod even if that is outdated by now.
        let may_succeed = |it: &Pod| match workload.kind {
            Kind::StatefulSet => it.name == pod.name && it.uid != pod.uid,
            _ => workload.is_current(it) && it.deleted_at.is_none(),
        };
        let total = if workload.kind == Kind::StatefulSet { 1 } else { workload.replicas };
        let is_peer = |it: &Pod| it.revision == pod.revision && workload.slot(it) == workload.slot(pod);
        let old = self.subjects(&pod.node).iter().filter(|it| it.is_deleted() && is_peer(&it.pod)).count();
        let here = self.pods.get(&*pod.node).into_iter().flatten().filter(|it| may_succeed(it)).count();
        if here >= old.min(total) {
            return Successor::Here;
        }

        let refused: Vec<_> = self.refused().filter(|(it, _)| may_succeed(it)).collect();
        let is_pending = |it: &Refusal| !it.nominated_node.is_empty() && self.now < it.nominated_at + PATIENCE;
        if refused.iter().any(|(_, it)| is_pending(it) && it.nominated_node == pod.node) {
            return Successor::Awaited;
        }
        // An earlier nomination may have failed only because the node was offline.
        let is_untried = |it: &Refusal| !is_pending(it) && it.nominated_at < report.connected_at / 1000;
        let untried = refused.iter().find(|(it, refusal)| is_untried(refusal) && !taken.contains(it));
        match (untried, workload.template.admission(node, false)) {
            (Some(_), Admission::Later) => Successor::Awaited,
            (Some((it, _)), Admission::Now) if !self.prefers_other_node(workload, pod) => Successor::ToNominate(it),
            _ if self.all_pods().filter(|it| may_succeed(it)).count() >= total => Successor::Elsewhere,
            _ => Successor::Awaited,
        }
    }

    /// Whether the template's own affinity asks for a move, to a node that takes pods.
    fn prefers_other_node(&self, workload: &Workload, pod: &Pod) -> bool {
        let own = self.nodes.get(&pod.node).map(|node| workload.template.preference(&pod.node, node));
        let open =
            self.nodes.iter().filter(|(_, it)| it.is_ready && workload.template.admission(it, false) == Admission::Now);
        let mut fitting = open.filter(|(name, node)| workload.fits(pod, name, node));
        fitting.any(|(name, node)| Some(workload.template.preference(name, node)) > own)
    }
}
