//! Keeps a pod that must not run twice from starting on a second node. It has no socket and no clock.
//!
//! A node takes such a pod out of the cluster while it still runs, so nothing there stands for it. A *fence* does: while
//! it exists, the chart's admission policy lets the pod's successors be bound to its holders alone.
//!
//! A Deployment with `Recreate` can have many holders. Its fence also records how far each is, so that they stop together.

use holdfast_proto::api::workload::Kind;
use holdfast_proto::wire::rollouts::{Others, Stage, Strategy, Verdict};

use super::kinds::{Fences, Finished, Holder, OldPods, Pod};
use super::nomination::Successor;
use super::situation::{Report, Situation};

/// With this taint an operator says that a node runs nothing.
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// Gives the fences that the workload is to have. One that is left without a holder is to be deleted.
pub fn fences(situation: &Situation<'_>) -> Fences {
    let mut fences = situation.fences.clone();
    for (pod, fence) in &mut fences {
        let is_shared = fence.holders.len() > 1;
        fence.holders.retain(|node, holder| {
            let report = situation.reports.get(&**node).filter(|it| it.connected_at >= holder.connected_at);
            if let Some(report) = report.filter(|_| is_shared) {
                *holder = Holder { connected_at: report.connected_at, pods: old_pods(situation, node, report) };
            }
            // A node reports a pod that it has taken out of the cluster until that has ended.
            let is_covered = |name: &String| pod.as_ref().is_none_or(|it| it == name);
            let holds =
                may_run_pods(situation, node) && report.is_none_or(|it| it.pods.iter().any(|it| is_covered(&it.name)));
            if !holds {
                fence.finished.insert(node.clone(), Finished { has_vacancy: false, pods: live_pods(situation, node) });
            }
            holds
        });
        for (node, finished) in &mut fence.finished {
            finished.has_vacancy = live_pods(situation, node) < finished.pods;
        }
    }
    for (&node, report) in &situation.reports {
        for pod in unfenced_on(situation, node) {
            let holder = Holder { connected_at: report.connected_at, pods: OldPods::Serving };
            let fence = fences.entry(situation.fence_name(&pod)).or_default();
            fence.finished.remove(node);
            fence.holders.insert(node.into(), holder);
        }
    }
    fences
}

/// Gives the pods that need a fence before a node takes them out of the cluster. Only a pod that the cluster still has
/// there gets one, since a node can report any pod.
fn unfenced_on(situation: &Situation<'_>, node: &str) -> Vec<Pod> {
    let Some(workload) = situation.workload.filter(|it| it.is_exclusive()) else { return Vec::new() };
    let Some(rollout) = situation.rollout_on(node).filter(|_| may_run_pods(situation, node)) else { return Vec::new() };
    let may_leave =
        |verdict| verdict == Verdict::Replaced || (verdict == Verdict::Outdated && workload.budget.is_some());
    let subjects = situation.subjects(node).into_iter().zip(rollout.pods);
    let leaving = subjects.filter(|(it, judged)| it.is_reported && !it.is_gone && may_leave(judged.verdict()));
    leaving.map(|(subject, _)| subject.pod).filter(|pod| !situation.is_fenced(pod)).collect()
}

/// Says how far a node's old pods are. Its report may be for an earlier template, so the cluster must agree.
fn old_pods(situation: &Situation<'_>, node: &str, report: &Report) -> OldPods {
    let Some(workload) = situation.workload else { return OldPods::Serving };
    let is_settled = |pod| matches!(situation.successor(workload, pod, &[]), Successor::Here | Successor::Elsewhere);
    let subjects = situation.subjects(node);
    let are_settled = || subjects.iter().filter(|it| it.is_reported).all(|it| is_settled(&it.pod));
    match report.pods.iter().map(|pod| pod.stage()).min() {
        Some(Stage::Stopped) => OldPods::Stopped,
        Some(Stage::Prepared) if are_settled() => OldPods::PreparedFor(workload.template_hash),
        _ => OldPods::Serving,
    }
}

fn live_pods(situation: &Situation<'_>, node: &str) -> usize {
    situation.pods.get(node).into_iter().flatten().filter(|pod| pod.deleted_at.is_none()).count()
}

fn may_run_pods(situation: &Situation<'_>, node: &str) -> bool {
    situation.nodes.get(node).is_some_and(|node| node.taints.iter().all(|taint| taint.key != OUT_OF_SERVICE))
}

impl Situation<'_> {
    fn fence_name(&self, pod: &Pod) -> Option<String> {
        (self.name.kind == Kind::StatefulSet).then(|| pod.name.clone())
    }

    /// Whether a fence stands for the pod.
    pub fn is_fenced(&self, pod: &Pod) -> bool {
        self.fences.get(&self.fence_name(pod)).is_some_and(|fence| fence.holders.contains_key(&pod.node))
    }

    /// Says what the old pods on other nodes than this one are doing, as far as its own must keep in step with them.
    pub(super) fn others(&self, node: &str) -> Others {
        let Some(workload) = self.workload.filter(|it| it.strategy == Strategy::Recreate) else { return Others::None };
        let is_elsewhere = |pod: &Pod| !pod.node.is_empty() && pod.node != node;
        if self.all_pods().any(|pod| is_elsewhere(pod) && !workload.is_current(pod)) {
            return Others::Serving;
        }
        let holders = || self.fences.values().flat_map(|fence| &fence.holders);
        let will_stop = |(name, holder): (&String, &Holder)| match holder.pods {
            OldPods::Serving => false,
            OldPods::PreparedFor(hash) => {
                hash == workload.template_hash && self.nodes.get(name).is_some_and(|it| it.is_ready)
            }
            OldPods::Stopped => true,
        };
        if holders().all(|(name, holder)| name == node || holder.pods == OldPods::Stopped) {
            Others::None
        } else if holders().all(will_stop) {
            Others::Stopping
        } else {
            Others::Serving
        }
    }
}
