//! The rules of an update, as a step function: download first, then swap. It has no socket and no clock.
//!
//! A deletion is hidden from the kubelet until the hub has given its verdict, since the link may fall between the two.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_proto::api::workload::{Kind, WorkloadRef};
use holdfast_proto::wire::rollouts::{Handover, Others, Strategy, Turn, Verdict};
use holdfast_proto::wire::{PodVerdict, Rollout};

use super::facts::{Deletion, Facts, Health, Hub, Identity, Target};
use super::update::{Phase, Update};

/// A pod that has not been ready for this long sells nothing, so its successor waits for no window, hold or turn.
const DOWN_AFTER: Duration = Duration::from_secs(120);
/// The kubelet must have forgotten a pod before it is shown that pod again.
const SHORTEST_ABSENCE: Duration = Duration::from_secs(6);
/// What a kubelet may take to kill a pod whose grace period is over.
const KILL_TIME: Duration = Duration::from_secs(2);
/// More than the phases that an update can pass at once.
const MAX_ROUNDS: usize = 8;

/// All updates on this node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    /// By the UID of the old pod.
    pub updates: BTreeMap<String, Update>,
    /// What the hub has last said of their workloads. A swap goes by that offline too.
    pub rollouts: BTreeMap<WorkloadRef, Rollout>,
    /// The UIDs of the pods that the last step has shown. It is not saved.
    pub shown: BTreeSet<String>,
    /// Since when each of those has not been ready. It is not saved.
    pub unready_since: BTreeMap<String, Duration>,
    /// The last ticket. It must start at another number in each run of the agent.
    pub last_ticket: u64,
}

/// What becomes of an update.
enum Next {
    Stay,
    Enter(Phase),
    Forget,
}

/// Gives how long a successor may take to turn ready. `None` unless the workload asks to fall back.
pub fn fall_back_after(rollout: &Rollout) -> Option<Result<Duration, humantime::DurationError>> {
    Some(rollout.fall_back_after.trim()).filter(|text| !text.is_empty()).map(humantime::parse_duration)
}

impl State {
    /// Takes each update as far as the facts allow.
    pub(super) fn advance(&mut self, facts: &Facts<'_>) {
        let unready_since = std::mem::take(&mut self.unready_since);
        for uid in self.shown.iter().filter(|uid| facts.health(uid) != Health::Ready) {
            self.unready_since.insert(uid.clone(), unready_since.get(uid).copied().unwrap_or(facts.now));
        }
        for _ in 0..MAX_ROUNDS {
            // A pod whose own swap has just ended may be deleted already.
            self.begin_updates(facts);
            for update in self.updates.values() {
                let workload = &update.pod.workload;
                self.rollouts.extend(facts.hub.rollout(workload).map(|rollout| (workload.clone(), rollout.clone())));
            }
            // A pod that is deleted gets a successor before one that is not.
            let mut uids: Vec<_> = self.updates.keys().cloned().collect();
            uids.sort_by_key(|uid| !facts.is_deleted(uid));
            let moved = uids.iter().filter(|uid| self.advance_one(uid, facts)).count();
            if moved == 0 {
                break;
            }
        }
        self.rollouts.retain(|workload, _| self.updates.values().any(|update| update.pod.workload == *workload));
    }

    /// Begins an update for a pod without a grace period that has just left the cluster.
    pub fn note_vanished(&mut self, uid: &str, pod: &Identity, now: Duration) {
        if pod.grace_period_seconds == 0 && self.shown.contains(uid) && !self.updates.contains_key(uid) {
            let is_recalled = self.updates.values().any(|it| it.is_for(uid) && it.phase != Phase::Done);
            self.updates.extend((!is_recalled).then(|| (uid.into(), Update::new(pod.clone(), Phase::Serving, now))));
        }
    }

    /// Whether the kubelet has been shown the pod.
    fn is_known(&self, uid: &str, facts: &Facts<'_>) -> bool {
        self.shown.contains(uid) || facts.health(uid) != Health::NotStarted || self.predecessor(uid).is_some()
    }

    /// Gives the update that has chosen this pod as its successor, or has stopped it again.
    pub(super) fn predecessor(&self, uid: &str) -> Option<&Update> {
        self.updates.values().find(|update| update.is_for(uid) || update.recalled.contains(uid))
    }

    /// Whether it is a pod that the kubelet has never been shown.
    pub(super) fn is_new(&self, uid: &str, facts: &Facts<'_>) -> bool {
        !self.is_known(uid, facts) && !self.updates.contains_key(uid)
    }

    /// Whether a new pod is of a version between the old one and the newest. A Deployment keeps such a pod for a while.
    pub(super) fn is_skipped(&self, uid: &str, pod: &Identity) -> bool {
        let verdict = self.rollouts.get(&pod.workload).and_then(|rollout| rollout.verdict_on(uid));
        let is_older =
            |it: &Update| it.phase != Phase::Released && it.pod.is_sibling_of(pod) && it.pod.revision != pod.revision;
        verdict.is_some_and(|it| it.verdict() == Verdict::Outdated) && self.updates.values().any(is_older)
    }

    fn begin_updates(&mut self, facts: &Facts<'_>) {
        if matches!(facts.hub, Hub::Unaware) {
            return;
        }
        for (uid, pod) in facts.identities() {
            if let Some(phase) = self.first_phase(uid, pod, facts) {
                self.updates.insert(uid.clone(), Update::new(pod.clone(), phase, facts.now));
            }
        }
    }

    /// `None` unless the pod needs an update of its own from now on.
    fn first_phase(&self, uid: &str, pod: &Identity, facts: &Facts<'_>) -> Option<Phase> {
        if self.updates.contains_key(uid) || !self.is_known(uid, facts) || is_left_behind(uid, pod, facts) {
            return None;
        }
        let is_deleted = facts.is_deleted(uid);
        let has_something_to_keep = match self.predecessor(uid) {
            // It has all that it needs to start, and the pod before it is gone.
            Some(update) if update.phase == Phase::Done && update.is_for(uid) => true,
            Some(update) if update.phase == Phase::Surging && update.is_for(uid) => false,
            Some(_) => return None,
            None => facts.health(uid) != Health::NotStarted,
        };
        let is_due = match facts.hub.verdict(uid, pod).map(PodVerdict::verdict) {
            _ if is_deleted => true,
            Some(Verdict::Outdated | Verdict::Replaced) => true,
            Some(_) => self.is_verdict_stale(pod, facts),
            None => facts.identities().any(|other| self.may_be_successor(other, pod, facts)),
        };
        match (is_due, has_something_to_keep) {
            (true, true) => Some(Phase::Serving),
            (true, false) if is_deleted => Some(Phase::Released),
            _ => None,
        }
    }

    /// Whether the other is a new pod of another revision in the same place.
    fn may_be_successor(&self, (uid, other): (&String, &Identity), pod: &Identity, facts: &Facts<'_>) -> bool {
        other.is_sibling_of(pod) && other.revision != pod.revision && self.is_new(uid, facts) && !facts.is_deleted(uid)
    }

    /// Whether a possible successor has come that the hub's verdicts do not name yet. The feed of pods can overtake them.
    fn is_verdict_stale(&self, pod: &Identity, facts: &Facts<'_>) -> bool {
        let mut successors = facts.identities().filter(|&other| self.may_be_successor(other, pod, facts));
        successors.any(|(uid, other)| facts.hub.verdict(uid, other).is_none())
    }

    /// True if the update has entered another phase, or is over.
    fn advance_one(&mut self, uid: &str, facts: &Facts<'_>) -> bool {
        let Some(mut update) = self.updates.get(uid).cloned() else { return false };
        self.observe(uid, &mut update, facts);
        let next = self.next(uid, &mut update, facts);
        match next {
            Next::Forget => return self.updates.remove(uid).is_some(),
            Next::Enter(phase) => (update.phase, update.since) = (phase, facts.now),
            Next::Stay => {}
        }
        self.updates.insert(uid.into(), update);
        matches!(next, Next::Enter(_))
    }

    fn observe(&self, uid: &str, update: &mut Update, facts: &Facts<'_>) {
        update.is_replaced |= facts.hub.verdict(uid, &update.pod).is_some_and(|it| it.verdict() == Verdict::Replaced);
        update.recalled.retain(|recalled| facts.pods.contains_key(recalled));
        if update.is_shown() {
            update.shown_at = facts.now;
        }
        let stops_next = if update.is_shown() { Some(uid) } else { update.successor.as_deref() };
        if let Some((running, stops_next)) = facts.running.zip(stops_next) {
            let is_stopping = matches!(update.phase, Phase::Stopping | Phase::Recalling | Phase::Released);
            update.was_running = running.contains(stops_next) || (update.was_running && is_stopping);
        }
    }

    fn next(&mut self, uid: &str, update: &mut Update, facts: &Facts<'_>) -> Next {
        let in_cluster = facts.pods.get(uid);
        let verdict = facts.hub.verdict(uid, &update.pod);
        let is_forced = in_cluster.is_none_or(|pod| pod.deletion == Deletion::Forced)
            && update.pod.grace_period_seconds > 0
            && !update.is_handed_over;
        let is_orphaned =
            in_cluster.is_some_and(|pod| pod.identity.as_ref().is_none_or(|it| !it.is_sibling_of(&update.pod)));
        let is_undone = !facts.is_deleted(uid)
            && !self.is_verdict_stale(&update.pod, facts)
            && verdict.is_some_and(|it| {
                it.verdict() == Verdict::Current && !(update.is_handed_over && it.handover() == Handover::Now)
            });
        let must_leave = matches!(facts.hub, Hub::Unaware)
            || verdict.is_some_and(|it| it.verdict() == Verdict::Leaving)
            || is_forced
            || is_orphaned
            || is_undone
            || (!update.is_handed_over && is_left_behind(uid, &update.pod, facts));

        match update.phase {
            Phase::Serving | Phase::Surging | Phase::Stopping if must_leave => {
                update.successor = None;
                Next::Enter(Phase::Released)
            }
            Phase::Serving => self.while_serving(uid, update, facts),
            Phase::Surging => while_surging(uid, update, facts),
            Phase::Stopping if update.has_ended(uid, facts) => {
                (update.has_stopped, update.was_running) = (true, false);
                Next::Enter(Phase::Stopped)
            }
            Phase::Stopping => Next::Stay,
            Phase::Stopped if must_leave => Next::Forget,
            Phase::Stopped => self.while_stopped(uid, update, facts),
            Phase::Trial if must_leave => Next::Enter(Phase::Done),
            Phase::Trial => self.during_trial(update, facts),
            Phase::Recalling => while_recalling(update, facts),
            Phase::Done => self.when_done(uid, update, facts),
            Phase::Released if !facts.is_deleted(uid) => Next::Forget,
            Phase::Released if in_cluster.is_some() => Next::Stay,
            Phase::Released if update.is_handed_over && !update.has_ended(uid, facts) => Next::Stay,
            Phase::Released => Next::Forget,
        }
    }

    fn while_serving(&mut self, uid: &str, update: &mut Update, facts: &Facts<'_>) -> Next {
        update.served_at = facts.now;
        if facts.is_deleted(uid) && !update.is_handed_over && facts.health(uid) == Health::Ended {
            return Next::Enter(Phase::Released);
        }
        let Some(rollout) = self.rollouts.get(&update.pod.workload).cloned() else { return Next::Stay };
        let template = (facts.staging)(&Target::Template { uid: uid.into(), rollout: rollout.clone() });
        let candidates = self.candidates(uid, update, facts);
        let staging_of = |uid: &String| (facts.staging)(&Target::Pod { uid: uid.clone() });
        let has_images = match candidates.first() {
            Some(first) => staging_of(first).has_images || template.obstacle.is_none(),
            None => template.has_images,
        };
        let is_paced = rollout.verdict_on(uid).is_some_and(|it| it.turn() != Turn::NotNeeded);
        // A node that has fallen back keeps its turn, which stops the rollout.
        let has_fallen_back = update.failed_revision.is_some() && candidates.is_empty();
        self.set_ticket(update, is_paced && (has_fallen_back || (has_images && facts.wait.is_none())));
        let may_swap = facts.can_store
            && (self.is_down(uid, facts) || (update.wait(facts).is_none() && has_turn(uid, update, &rollout, facts)));

        let verdict = facts.hub.verdict(uid, &update.pod);
        if let Some(verdict) = verdict.filter(|it| it.handover() == Handover::Now && facts.can_store) {
            let is_own_turn = verdict.verdict() == Verdict::Outdated && is_paced && may_swap && has_images;
            // A StatefulSet cannot undo a successor that is meant for another node, so its images must exist.
            let is_due = verdict.verdict() == Verdict::Replaced && (has_images || !verdict.may_move);
            // The controller makes successors once the last node has handed over, so this is a spread pod's window.
            let is_due = is_due && (may_swap || rollout.others() == Others::None);
            if is_due || (is_own_turn && candidates.is_empty()) {
                (update.is_handed_over, update.is_replaced) = (true, true);
            }
        }
        update.is_spread |= update.is_handed_over && rollout.others() != Others::None;

        // Its successor gets a node only once it has ended.
        let must_end_first =
            verdict.is_some_and(|it| (it.verdict(), it.handover()) == (Verdict::Replaced, Handover::Never));
        let gives_way = must_end_first && candidates.is_empty() && template.obstacle.is_none();
        let is_update = update.is_replaced || !facts.is_deleted(uid);
        let staged: Vec<_> = candidates.into_iter().filter(|it| staging_of(it).obstacle.is_none()).collect();
        let are_enough = must_end_first || staged.len() >= self.successors_needed(update);
        let successor = staged.into_iter().next().filter(|_| is_update && are_enough);
        update.is_prepared = may_swap && (gives_way || successor.is_some());
        let may_stop = match rollout.others() {
            Others::Serving if update.is_spread => false,
            // The others stop now, so it is too late for a hold.
            Others::Stopping if update.is_spread => facts.can_store,
            _ => may_swap,
        };
        let Some(successor) = successor.filter(|_| may_stop) else {
            return if gives_way && may_stop { Next::Enter(Phase::Released) } else { Next::Stay };
        };
        (update.successor, update.failed_revision) = (Some(successor), None);
        match rollout.strategy() {
            Strategy::Surge => Next::Enter(Phase::Surging),
            Strategy::Rolling if !facts.is_deleted(uid) => Next::Enter(Phase::Surging),
            _ => {
                (update.is_handed_over, update.is_replaced) = (true, true);
                Next::Enter(Phase::Stopping)
            }
        }
    }

    /// Whether the pod has been down for so long that nothing is gained by waiting.
    pub(super) fn is_down(&self, uid: &str, facts: &Facts<'_>) -> bool {
        let is_long_unready = self.unready_since.get(uid).is_some_and(|&since| facts.now >= since + DOWN_AFTER);
        is_long_unready || facts.health(uid) == Health::Ended
    }

    fn set_ticket(&mut self, update: &mut Update, wants_turn: bool) {
        if !wants_turn {
            update.ticket = 0;
        } else if update.ticket == 0 {
            self.last_ticket = self.last_ticket.wrapping_add(1).max(1);
            update.ticket = self.last_ticket;
        }
    }

    /// Gives the UIDs of the hidden pods that could replace the old one.
    pub(super) fn candidates(&self, uid: &str, update: &Update, facts: &Facts<'_>) -> Vec<String> {
        let Some(rollout) = self.rollouts.get(&update.pod.workload) else { return Vec::new() };
        let is_candidate = |(other, pod): &(&String, &Identity)| {
            replaces(pod, uid, update, facts)
                && self.is_new(other, facts)
                && !facts.is_deleted(other)
                && rollout.verdict_on(other).is_some_and(|it| it.verdict() == Verdict::Current)
                && update.failed_revision.as_ref() != Some(&pod.revision)
        };
        facts.identities().filter(is_candidate).map(|(uid, _)| uid.clone()).collect()
    }

    fn while_stopped(&self, uid: &str, update: &mut Update, facts: &Facts<'_>) -> Next {
        let is_staged = |uid: &String| (facts.staging)(&Target::Pod { uid: uid.clone() }).obstacle.is_none();
        let chosen = update.successor.take().filter(|it| !facts.is_deleted(it));
        update.successor = chosen.or_else(|| self.candidates(uid, update, facts).into_iter().find(is_staged));
        let rollout = self.rollouts.get(&update.pod.workload);
        let revision = match update.successor.as_ref().and_then(|it| facts.pods.get(it)?.identity.as_ref()) {
            Some(successor) => &successor.revision,
            None => &update.pod.revision,
        };
        if self.is_recreate(update) && self.may_run_other_than(revision, &update.pod, facts) {
            return Next::Stay;
        }
        if update.successor.is_some() && self.may_run_elsewhere(update, facts) {
            return Next::Stay;
        }
        if update.successor.is_some() {
            update.failed_revision = None;
            let is_on_trial = rollout.and_then(fall_back_after).is_some_and(|limit| limit.is_ok());
            return Next::Enter(if is_on_trial { Phase::Trial } else { Phase::Done });
        }
        match facts.hub.verdict(uid, &update.pod) {
            Some(verdict) if verdict.handover() == Handover::Never => Next::Forget,
            _ if facts.now >= update.shown_at + SHORTEST_ABSENCE => Next::Enter(Phase::Serving),
            _ => Next::Stay,
        }
    }

    /// Whether the old pods on other nodes are still to be waited for. All were told to stop together with this one, so
    /// once their grace period is over, only a node that has not heard can still run its pod.
    fn may_run_elsewhere(&self, update: &Update, facts: &Facts<'_>) -> bool {
        let grace_period = Duration::from_secs(update.pod.grace_period_seconds.into());
        self.are_others_unfinished(update) && facts.now < update.served_at + grace_period + KILL_TIME
    }

    /// Whether the pod has stopped together with those of other nodes, and some of them are not known to have ended. A
    /// new pod beside its successor may be meant to replace one of those, and waits for that long.
    pub(super) fn are_others_unfinished(&self, update: &Update) -> bool {
        update.is_spread && self.rollouts.get(&update.pod.workload).is_some_and(|it| it.others() != Others::None)
    }

    /// Whether such a pod waits.
    pub(super) fn holds_spare_successor(&self, update: &Update, facts: &Facts<'_>) -> bool {
        let is_spare = |(uid, pod): (&String, &Identity)| pod.is_sibling_of(&update.pod) && self.is_new(uid, facts);
        self.are_others_unfinished(update) && facts.identities().any(is_spare)
    }

    /// Counts the successors that must be staged before the pod stops. With `Recreate` none can start until all old pods
    /// have stopped.
    pub(super) fn successors_needed(&self, update: &Update) -> usize {
        let is_serving = |it: &&Update| it.phase == Phase::Serving && it.pod.is_sibling_of(&update.pod);
        if self.is_recreate(update) { self.updates.values().filter(is_serving).count() } else { 1 }
    }

    fn is_recreate(&self, update: &Update) -> bool {
        self.rollouts.get(&update.pod.workload).is_some_and(|it| it.strategy() == Strategy::Recreate)
    }

    /// Whether a pod of the workload may run here that has another revision.
    fn may_run_other_than(&self, revision: &str, pod: &Identity, facts: &Facts<'_>) -> bool {
        let is_other = |it: &Identity| it.is_sibling_of(pod) && it.revision != revision;
        let mut old = self.updates.iter().filter(|(_, it)| it.is_shown() && is_other(&it.pod));
        let is_live_successor = |uid: &str| {
            let by_update = |it: &Update| it.is_for(uid) && it.phase != Phase::Stopping && it.phase != Phase::Stopped;
            self.predecessor(uid).map_or(self.shown.contains(uid), by_update)
        };
        let mut others = facts.identities().filter(|(uid, it)| is_other(it) && !self.updates.contains_key(*uid));
        old.any(|(uid, it)| it.phase != Phase::Released || !it.has_ended(uid, facts))
            || others.any(|(uid, _)| is_live_successor(uid) && facts.health(uid) != Health::Ended)
    }

    fn during_trial(&self, update: &mut Update, facts: &Facts<'_>) -> Next {
        let limit = self.rollouts.get(&update.pod.workload).and_then(fall_back_after).and_then(Result::ok);
        let successor = update.successor.as_ref().and_then(|uid| Some((uid, facts.pods.get(uid)?.identity.as_ref()?)));
        let Some((uid, successor)) = successor else {
            update.successor = None;
            return Next::Enter(Phase::Stopped);
        };
        let is_ready = |(other, it): (&String, &Identity)| {
            let counts = other == uid
                || (self.is_recreate(update) && it.is_sibling_of(successor) && it.revision == successor.revision);
            counts && facts.health(other) == Health::Ready
        };
        let Some(limit) = limit.filter(|_| !facts.identities().any(is_ready)) else { return Next::Enter(Phase::Done) };
        let verdict = facts.hub.verdict(uid, successor).map(PodVerdict::verdict);
        if facts.now.saturating_sub(update.since) >= limit {
            update.failed_revision = Some(successor.revision.clone());
        } else if !matches!(verdict, Some(Verdict::Replaced | Verdict::Leaving)) {
            return Next::Stay;
        }
        Next::Enter(Phase::Recalling)
    }

    /// The update stays until the kubelet could pull the successor's images itself.
    fn when_done(&self, uid: &str, update: &Update, facts: &Facts<'_>) -> Next {
        let has_settled = |successor: &String| {
            let is_ready_online = facts.health(successor) == Health::Ready && matches!(facts.hub, Hub::Online(_));
            is_ready_online || !facts.pods.contains_key(successor) || self.updates.contains_key(successor)
        };
        let is_skipped = |(uid, pod): (&String, &Identity)| {
            pod.is_sibling_of(&update.pod) && self.is_new(uid, facts) && self.is_skipped(uid, pod)
        };
        let has_left_nothing =
            !facts.pods.contains_key(uid) && update.recalled.is_empty() && !facts.identities().any(is_skipped);
        let is_over =
            has_left_nothing && update.successor.iter().all(has_settled) && !self.holds_spare_successor(update, facts);
        if is_over || matches!(facts.hub, Hub::Unaware) { Next::Forget } else { Next::Stay }
    }
}

/// Whether the pod has ended by itself, as by an eviction. A Deployment replaces such a pod and never deletes it.
fn is_left_behind(uid: &str, pod: &Identity, facts: &Facts<'_>) -> bool {
    pod.workload.kind == Kind::Deployment && facts.health(uid) == Health::Ended && !facts.is_deleted(uid)
}

/// Whether a new pod may be meant to replace the old pod `uid`, and not to run beside it.
pub(super) fn replaces(new: &Identity, uid: &str, update: &Update, facts: &Facts<'_>) -> bool {
    new.is_sibling_of(&update.pod) && (new.revision != update.pod.revision || facts.is_deleted(uid))
}

/// Whether the rollout's pace lets the pod be swapped now.
pub(super) fn has_turn(uid: &str, update: &Update, rollout: &Rollout, facts: &Facts<'_>) -> bool {
    rollout.verdict_on(uid).is_some_and(|verdict| match verdict.turn() {
        Turn::NotNeeded => true,
        Turn::Granted if verdict.ticket == update.ticket => true,
        Turn::Granted | Turn::WaitUnlessOffline => facts.is_offline_with_window,
        Turn::Wait => false,
    })
}

fn while_surging(uid: &str, update: &mut Update, facts: &Facts<'_>) -> Next {
    let successor = update.successor.clone().unwrap_or_default();
    let is_succeeded = facts.health(&successor) == Health::Ready && !facts.is_deleted(&successor);
    if !is_succeeded && !facts.is_deleted(&successor) {
        return Next::Stay;
    }
    update.successor = None;
    Next::Enter(if is_succeeded && facts.is_deleted(uid) { Phase::Released } else { Phase::Serving })
}

fn while_recalling(update: &mut Update, facts: &Facts<'_>) -> Next {
    let successor = update.successor.clone().unwrap_or_default();
    if facts.pods.contains_key(&successor) && !update.has_ended(&successor, facts) {
        return Next::Stay;
    }
    update.recalled.extend(update.successor.take());
    update.was_running = false;
    Next::Enter(Phase::Stopped)
}
