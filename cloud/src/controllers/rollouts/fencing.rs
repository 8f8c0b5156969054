//! Keeps a pod that must not run twice from starting on a second node. It has no socket and no clock.
//!
//! A node takes such a pod out of the cluster while it still runs, so nothing there stands for it. A *fence* does: while
//! it exists, the chart's admission policy lets the pod's successors be bound to that node alone.

use std::collections::BTreeSet;

use holdfast_proto::api::workload::Kind;
use holdfast_proto::wire::rollouts::Verdict;

use super::kinds::Fence;
use super::rules::Situation;

/// With this taint an operator says that a node runs nothing.
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// Gives the fences that the workload is to have.
pub fn fences(situation: &Situation<'_>) -> BTreeSet<Fence> {
    let kept = situation.fences.iter().filter(|fence| !is_over(situation, fence)).cloned();
    kept.chain(situation.reports.keys().flat_map(|node| missing_on(situation, node))).collect()
}

/// Gives the fences that a node needs before it takes its pods out of the cluster. Only a pod that the cluster still has
/// there gets one, since a node can report any pod.
fn missing_on(situation: &Situation<'_>, node: &str) -> Vec<Fence> {
    let Some(workload) = situation.workload.filter(|it| it.is_exclusive()) else { return Vec::new() };
    let Some(rollout) = situation.rollout_on(node).filter(|_| may_run_pods(situation, node)) else { return Vec::new() };
    let may_leave =
        |verdict| verdict == Verdict::Replaced || (verdict == Verdict::Outdated && workload.budget.is_some());
    let subjects = situation.subjects(node).into_iter().zip(rollout.pods);
    let leaving = subjects.filter(|(it, judged)| it.is_reported && !it.is_gone && may_leave(judged.verdict()));
    let unfenced = leaving.map(|(subject, _)| subject.pod).filter(|pod| !situation.is_fenced(pod));
    let fence = |name| Fence {
        workload: situation.name.clone(),
        node: node.into(),
        pod: (workload.kind == Kind::StatefulSet).then_some(name),
        connected_at: situation.reports[node].connected_at,
    };
    unfenced.map(|pod| fence(pod.name)).collect()
}

/// A node reports a pod that it has taken out of the cluster until that has ended.
fn is_over(situation: &Situation<'_>, fence: &Fence) -> bool {
    let report = situation.reports.get(&*fence.node).filter(|it| it.connected_at >= fence.connected_at);
    let has_ended = report.is_some_and(|it| !it.pods.iter().any(|pod| fence.covers(&fence.node, &pod.name)));
    has_ended || !may_run_pods(situation, &fence.node)
}

fn may_run_pods(situation: &Situation<'_>, node: &str) -> bool {
    situation.nodes.get(node).is_some_and(|node| node.taints.iter().all(|taint| taint.key != OUT_OF_SERVICE))
}
