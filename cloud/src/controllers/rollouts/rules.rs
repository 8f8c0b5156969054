//! The hub's verdict on each pod of a workload: whether it is outdated, and whether its deletion is an update. It has no
//! socket and no clock.

use holdfast_proto::api::workload::Kind;
use holdfast_proto::wire::rollouts::{Handover, Verdict};
use holdfast_proto::wire::{PodVerdict, Rollout};

use super::kinds::Pod;
use super::nomination::Successor;
use super::situation::{Situation, Subject};
use super::template::Admission;
use super::workload::Workload;

impl<'a> Situation<'a> {
    /// Gives what a node is to be told, but for turns. `None` if it has nothing to wait for.
    pub fn rollout_on(&self, node: &str) -> Option<Rollout> {
        let subjects = self.subjects(node);
        let is_mixed = subjects.iter().any(|it| it.pod.revision != subjects[0].pod.revision);
        let is_asked_about = self.reports.get(node).is_some_and(|report| !report.pods.is_empty());
        let is_outdated = |it: &Subject| self.workload.is_some_and(|workload| workload.is_outdated(&it.pod));
        if !is_mixed && !is_asked_about && !subjects.iter().any(|it| it.is_deleted() || is_outdated(it)) {
            return None;
        }

        let mut rollout = Rollout { workload: self.name.to_string(), ..Rollout::default() };
        for subject in &subjects {
            // A pod that is kept for falling back and its successor share one place.
            let is_peer = |it: &Subject| (&it.pod.revision, it.is_gone) == (&subject.pod.revision, subject.is_gone);
            let peers = subjects.iter().zip(&rollout.pods).filter(|(it, _)| is_peer(it));
            let replaced_so_far = peers.filter(|(_, it)| it.verdict() == Verdict::Replaced).count();
            let (verdict, handover) = self.judge(subject, replaced_so_far);
            rollout.pods.push(PodVerdict {
                uid: subject.pod.uid.clone(),
                verdict: verdict.into(),
                handover: handover.into(),
                may_move: self.workload.is_some_and(|it| it.is_exclusive() && self.may_move(it, &subject.pod)),
                ..PodVerdict::default()
            });
        }
        // A node learns nothing of a workload that is not for it.
        let is_for_node = |workload: &&Workload| subjects.iter().any(|it| self.handover(workload, it).is_some());
        if let Some(workload) = self.workload.filter(is_for_node) {
            rollout.uid.clone_from(&workload.uid);
            rollout.set_strategy(workload.strategy);
            rollout.set_others(self.others(node));
            rollout.images = workload.template.images();
            rollout.pull_secrets = workload.template.pull_secrets();
            rollout.fall_back_after.clone_from(&workload.fall_back_after);
        }
        Some(rollout)
    }

    fn judge(&self, subject: &Subject, replaced_so_far: usize) -> (Verdict, Handover) {
        let no_update = if subject.is_deleted() { Verdict::Leaving } else { Verdict::Current };
        let Some(workload) = self.workload else { return (no_update, Handover::Never) };
        let Some(handover) = self.handover(workload, subject) else { return (no_update, Handover::Never) };
        let is_outdated = workload.is_outdated(&subject.pod);
        let is_update = match subject.pod.deleted_at {
            _ if !subject.is_deleted() => return (if is_outdated { Verdict::Outdated } else { no_update }, handover),
            _ if subject.is_replaced => true,
            // It may have been outdated then, before an undo.
            Some(deleted_at) => is_outdated || deleted_at < workload.changed_at,
            // It had no grace period, so its successor may be on its way already.
            None => is_outdated && handover != Handover::Never,
        };
        let is_replaced = is_update && !subject.pod.is_disrupted && replaced_so_far < self.vacancies(workload, subject);
        (if is_replaced { Verdict::Replaced } else { no_update }, handover)
    }

    /// Counts the pods that are still to come up in the place of a deleted one. A scale-down leaves none.
    fn vacancies(&self, workload: &Workload, subject: &Subject) -> usize {
        let is_available = |pod: &&Pod| workload.is_available(pod, self.now);
        if workload.kind == Kind::Deployment {
            return workload.replicas.saturating_sub(self.all_pods().filter(is_available).count());
        }
        let is_succeeded = self.successors(workload, &subject.pod).any(|pod| is_available(&pod));
        if is_succeeded { 0 } else { usize::MAX }
    }

    /// Gives the pods of the present template that the cluster has put in this pod's place.
    fn successors(&self, workload: &Workload, pod: &Pod) -> impl Iterator<Item = &'a Pod> {
        let neighbours = self.pods.get(&*pod.node).into_iter().flatten().copied();
        neighbours
            .filter(|it| workload.slot(it) == workload.slot(pod) && workload.is_current(it) && it.deleted_at.is_none())
    }

    /// Says whether the pod's node may take it out of the cluster. `None` if no successor can come to that node.
    fn handover(&self, workload: &Workload, subject: &Subject) -> Option<Handover> {
        let pod = &subject.pod;
        let node =
            self.nodes.get(&pod.node).filter(|it| workload.would_replace(pod) && workload.fits(pod, &pod.node, it))?;
        let lacks_fence = workload.is_exclusive() && !self.is_fenced(pod);
        let may_get_fence = !subject.is_gone && (subject.is_reported || pod.has_started);
        match workload.template.admission(node, workload.kind == Kind::DaemonSet) {
            // A cordon or a taint stops no pod that is here already.
            Admission::Never if self.successors(workload, pod).next().is_none() => None,
            _ if self.successor(workload, pod, &[]) == Successor::Elsewhere => Some(Handover::Never),
            Admission::Never => Some(Handover::Later),
            _ if lacks_fence && may_get_fence => Some(Handover::Later),
            _ if lacks_fence && self.may_move(workload, pod) => Some(Handover::Never),
            Admission::Later => Some(Handover::Later),
            Admission::Now => Some(Handover::Now),
        }
    }

    /// Whether another Node could take the pod's successor.
    fn may_move(&self, workload: &Workload, pod: &Pod) -> bool {
        self.nodes.iter().any(|(name, node)| *name != pod.node && workload.fits(pod, name, node))
    }
}
