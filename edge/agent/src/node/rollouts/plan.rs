//! What follows from the state of the updates: what the kubelet is shown, and what is fetched, deleted and reported.

use holdfast_proto::api::workload::Kind;
use holdfast_proto::wire::rollouts::{Handover, MAX_MESSAGE, Step, Strategy, Verdict};
use holdfast_proto::wire::{PodRollout, PodVerdict};

use super::facts::{ClusterPod, Deletion, Facts, Health, Hub, Identity, Plan, Progress, Shown, Target};
use super::rules::{State, fall_back_after, has_turn, replaces};
use super::update::{Phase, Update};

impl State {
    /// Takes each update as far as the facts allow, and gives what follows.
    pub fn step(&mut self, facts: &Facts<'_>) -> Plan {
        self.advance(facts);
        let mut plan = Plan::default();
        for (uid, update) in &self.updates {
            self.plan_update(uid, update, facts, &mut plan);
        }
        for (uid, pod) in facts.pods.iter().filter(|(uid, _)| !self.updates.contains_key(*uid)) {
            match (self.how_shown(uid, pod, facts), &pod.identity) {
                (Some(shown), _) => _ = plan.shown.insert(uid.clone(), shown),
                (None, Some(identity)) => self.plan_hidden(uid, identity, facts, &mut plan),
                (None, None) => {}
            }
        }
        self.shown = plan.shown.keys().cloned().collect();
        plan
    }

    fn plan_update(&self, uid: &str, update: &Update, facts: &Facts<'_>, plan: &mut Plan) {
        let deletion = facts.pods.get(uid).map(|pod| pod.deletion);
        let is_terminating = matches!(deletion, Some(Deletion::Graceful | Deletion::Forced));
        let shown = match update.phase {
            Phase::Serving | Phase::Surging if deletion == Some(Deletion::None) && !update.has_stopped => {
                Some(Shown::AsIs)
            }
            Phase::Serving | Phase::Surging => Some(Shown::Held),
            Phase::Stopping | Phase::Released if is_terminating && !update.has_stopped => Some(Shown::AsIs),
            Phase::Stopping | Phase::Released => Some(Shown::Stopping),
            Phase::Stopped | Phase::Trial | Phase::Recalling | Phase::Done => None,
        };
        plan.shown.extend(shown.map(|shown| (uid.into(), shown)));
        plan.is_swapping |=
            matches!(update.phase, Phase::Stopping | Phase::Recalling) || shown == Some(Shown::Stopping);

        let may_hand_over = facts.hub.verdict(uid, &update.pod).is_some_and(|it| it.handover() == Handover::Now);
        let is_to_leave_cluster = match update.phase {
            Phase::Done => matches!(facts.hub, Hub::Online(_)),
            Phase::Released => false,
            _ => update.is_handed_over && may_hand_over,
        };
        if is_to_leave_cluster && deletion.is_some_and(|it| it != Deletion::Forced) {
            plan.to_delete.push(uid.into());
        }
        // The hub keeps its fence until the pod has ended.
        if update.phase == Phase::Released && update.is_handed_over && !update.has_ended(uid, facts) {
            let progress = Progress::new(Step::Swap, "the old pod is being stopped");
            plan.report.push((
                PodRollout { is_replaced: false, ticket: 0, ..report(uid, update, &progress, facts) },
                progress,
            ));
        }
        // The hub tells of the other nodes only for as long as this one reports a pod.
        if update.phase == Phase::Done && self.holds_spare_successor(update, facts) {
            let progress = Progress::new(Step::Swap, "a further pod waits until those of other nodes have ended");
            plan.report.push((PodRollout { ticket: 0, ..report(uid, update, &progress, facts) }, progress));
        }
        if update.phase == Phase::Done || (update.phase == Phase::Released && deletion.is_some()) {
            return;
        }
        if update.is_replaced || deletion.is_none() {
            plan.held.insert(uid.into());
        }
        if let (Phase::Serving, Some(rollout)) = (update.phase, self.rollouts.get(&update.pod.workload)) {
            plan.to_stage.push(Target::Template { uid: uid.into(), rollout: rollout.clone() });
        }
        if update.phase != Phase::Released {
            let progress = self.progress(uid, update, facts);
            plan.report.push((report(uid, update, &progress, facts), progress));
        }
    }

    /// Gives how the kubelet is shown a pod that has no update of its own.
    fn how_shown(&self, uid: &str, pod: &ClusterPod, facts: &Facts<'_>) -> Option<Shown> {
        if let Some(update) = self.predecessor(uid) {
            return match update.phase {
                _ if !update.is_for(uid) => None,
                Phase::Surging => Some(Shown::AsIs),
                Phase::Trial | Phase::Done => Some(Shown::Staged),
                Phase::Recalling => Some(Shown::Stopping),
                Phase::Serving | Phase::Stopping | Phase::Stopped | Phase::Released => None,
            };
        }
        let must_wait_for = |new: &Identity, (old, update): (&String, &Update)| {
            let strategy = self.rollouts.get(&update.pod.workload).map(|it| it.strategy());
            let is_in_the_way = match update.phase {
                Phase::Serving | Phase::Stopping | Phase::Stopped | Phase::Recalling => true,
                Phase::Released => {
                    let may_overlap = matches!(strategy, Some(Strategy::Rolling | Strategy::Surge));
                    update.is_handed_over && !may_overlap && !update.has_ended(old, facts)
                }
                Phase::Trial | Phase::Done => self.are_others_unfinished(update),
                Phase::Surging => false,
            };
            is_in_the_way && replaces(new, old, update, facts)
        };
        let must_wait = |new: &Identity| self.updates.iter().any(|update| must_wait_for(new, update));
        let is_hidden = self.is_new(uid, facts)
            && pod.identity.as_ref().is_some_and(|new| must_wait(new) || self.is_skipped(uid, new));
        (!is_hidden).then_some(Shown::AsIs)
    }

    /// No kubelet will confirm the deletion of a hidden pod. And a StatefulSet's controller does not replace one that has
    /// never been ready.
    fn plan_hidden(&self, uid: &str, pod: &Identity, facts: &Facts<'_>, plan: &mut Plan) {
        let is_recalled = self.updates.values().any(|update| update.recalled.contains(uid));
        let verdict = facts.hub.verdict(uid, pod);
        let is_outdated = verdict.is_some_and(|it| it.verdict() == Verdict::Outdated);
        let is_chosen = self.updates.values().any(|update| update.is_for(uid));
        let must_download_first = verdict.is_some_and(|it| it.may_move) && self.is_downloading_for(pod, facts);
        let is_useless = is_recalled
            || facts.is_deleted(uid)
            || (is_outdated && !is_chosen && pod.workload.kind != Kind::Deployment && !must_download_first);
        let is_there = facts.pods.get(uid).is_some_and(|it| it.deletion != Deletion::Forced);
        // A verdict from before its deletion does not know where the next pod may go.
        let is_fresh =
            |it: &&PodVerdict| !facts.is_deleted(uid) || matches!(it.verdict(), Verdict::Replaced | Verdict::Leaving);
        if is_useless && is_there && verdict.filter(is_fresh).is_some_and(|it| it.handover() == Handover::Now) {
            plan.to_delete.push(uid.into());
        }
        let has_failed = |it: &Update| it.pod.is_sibling_of(pod) && it.failed_revision.as_ref() == Some(&pod.revision);
        if !is_useless && !is_outdated && !self.updates.values().any(has_failed) {
            plan.to_stage.push(Target::Pod { uid: uid.into() });
        }
    }

    /// Whether the old pod in this one's place still waits for the images of the template.
    fn is_downloading_for(&self, pod: &Identity, facts: &Facts<'_>) -> bool {
        let Some(rollout) = self.rollouts.get(&pod.workload) else { return false };
        let mut old = self.updates.iter().filter(|(_, it)| it.phase == Phase::Serving && it.pod.is_sibling_of(pod));
        old.any(|(uid, _)| {
            !(facts.staging)(&Target::Template { uid: uid.clone(), rollout: rollout.clone() }).has_images
        })
    }

    fn progress(&self, uid: &str, update: &Update, facts: &Facts<'_>) -> Progress {
        let rollout = self.rollouts.get(&update.pod.workload).filter(|it| it.verdict_on(uid).is_some());
        let Some(rollout) = rollout.filter(|_| update.is_replaced || !facts.is_deleted(uid)) else {
            return Progress::new(Step::Verdict, "the hub has yet to say whether this is an update");
        };
        let candidate = self.candidates(uid, update, facts).into_iter().next();
        if let (Some(revision), None) = (&update.failed_revision, &candidate) {
            let message = format!("the revision {revision} was not ready within {}", rollout.fall_back_after);
            return Progress { is_fault: true, ..Progress::new(Step::FallenBack, message) };
        }
        match update.phase {
            Phase::Serving => {}
            Phase::Surging | Phase::Trial => return Progress::new(Step::Swap, "the new pod has yet to turn ready"),
            Phase::Recalling => return Progress::new(Step::Swap, "the new pod is being stopped"),
            Phase::Stopped if update.is_spread => {
                return Progress::new(Step::Swap, "the old pods on other nodes are being stopped");
            }
            _ => return Progress::new(Step::Swap, "the old pod is being stopped"),
        }
        let template = || Target::Template { uid: uid.into(), rollout: rollout.clone() };
        let staging = (facts.staging)(&candidate.clone().map_or_else(template, |uid| Target::Pod { uid }));
        let is_moving = rollout.verdict_on(uid).is_some_and(|it| it.handover() == Handover::Never);
        if let Some(obstacle) =
            staging.obstacle.as_ref().filter(|_| is_moving && candidate.is_none() && staging.has_images)
        {
            let message = format!(
                "{}; if that needs a new Secret, annotate the workload with holdfast.io/rollout=stock",
                obstacle.message
            );
            return Progress { is_fault: true, ..Progress::new(obstacle.step, message) };
        }
        let wait = update.wait(facts).cloned().filter(|_| !self.is_down(uid, facts));
        let mut progress = staging.obstacle.or(wait).unwrap_or_else(|| {
            if !facts.can_store {
                Progress::new(Step::Dependency, "this device's disk cannot be written")
            } else if !matches!(facts.hub, Hub::Online(_)) {
                Progress::new(Step::Link, "the link is down")
            } else if !has_turn(uid, update, rollout, facts) {
                Progress::new(Step::Turn, "as many other nodes are being updated as the workload allows")
            } else if update.is_spread && update.is_prepared {
                Progress::new(Step::Turn, "with Recreate all old pods stop together, and another node is not ready to")
            } else if candidate.is_none() && facts.is_deleted(uid) && update.pod.workload.kind == Kind::StatefulSet {
                Progress::new(
                    Step::Controller,
                    "the new pod has yet to be made and scheduled; if its release is withdrawn, delete it",
                )
            } else if candidate.is_none() && facts.is_deleted(uid) {
                Progress::new(Step::Controller, "the new pod has yet to be made and scheduled")
            } else if self.successors_needed(update) > 1 && facts.is_deleted(uid) {
                Progress::new(Step::Controller, "not all old pods have a successor yet")
            } else {
                Progress::new(Step::Controller, "the old pod has yet to be deleted")
            }
        });
        if let Some(Err(why)) = fall_back_after(rollout) {
            progress.message +=
                &format!("; it will not fall back, since holdfast.io/fall-back-after is not valid: {why}");
            progress.is_fault = true;
        }
        progress
    }
}

fn report(uid: &str, update: &Update, progress: &Progress, facts: &Facts<'_>) -> PodRollout {
    PodRollout {
        workload: update.pod.workload.to_string(),
        name: update.pod.name.clone(),
        uid: uid.into(),
        owner_uid: update.pod.owner_uid.clone(),
        revision: update.pod.revision.clone(),
        is_replaced: update.is_replaced,
        is_ready: update.phase == Phase::Serving && facts.health(uid) == Health::Ready,
        ticket: update.ticket,
        stage: update.stage().into(),
        step: progress.step.into(),
        message: progress.message[..progress.message.floor_char_boundary(MAX_MESSAGE)].into(),
    }
}
