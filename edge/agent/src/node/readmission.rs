//! Has the kubelet start a pod again that it has evicted or refused, while the cluster does not know of that.
//!
//! A kubelet never takes up a pod that has failed; a controller makes a new one. Offline none can. So the kubelet's
//! watch says that the pod is deleted, and then that it is added. The kubelet's own admission decides whether the cause
//! is gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::context::NodeContext;
use super::kinds::pod::{Pod, RestartPolicy};
use super::needs;
use super::progress::{Progress, Reported, is_wanted};
use crate::controller::{Action, Controller, Trigger, on_change};
use crate::serve::replay::{EventType, Replay};

/// Online, the cluster has heard of the failure by then.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
/// A pod that was evicted may hurt the others again. One that waits for its device plugin costs nothing.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const LONGEST_PAUSE_FOR_DEVICE: Duration = Duration::from_secs(30);
/// The kubelet must have forgotten the pod before it comes again. It clears up every 2 s, but a busy one takes longer,
/// so the absence grows with the pauses.
const SHORTEST_ABSENCE: Duration = Duration::from_secs(6);
const LONGEST_ABSENCE: Duration = Duration::from_secs(20);
/// A pod that has not failed for this long starts with the first pause again.
const MEMORY: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_secs(1);
/// After a boot, the kubelet admits pods before any device plugin has registered.
const DEVICE_MISSING: &str = "UnexpectedAdmissionError";

/// The longest pause between its tries, if the pod is to be started again. `pod` is the cluster's copy.
fn longest_pause(pod: &Pod, progress: &Progress) -> Option<Duration> {
    if !(is_wanted(pod) && progress.has_failed()) || pod.restarts(RestartPolicy::Never) {
        None
    } else if progress.reason == DEVICE_MISSING {
        Some(LONGEST_PAUSE_FOR_DEVICE)
    } else {
        pod.controller().filter(|_| pod.restarts(RestartPolicy::Always)).map(|_| LONGEST_PAUSE)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running { since: Instant },
    Failed { since: Instant },
    Absent { since: Instant },
}

/// The tries of one pod.
struct Tries {
    phase: Phase,
    pause: Duration,
}

impl Tries {
    /// Gives what the kubelet is to be told now. `longest_pause` is `None` unless the pod has failed.
    fn step(&mut self, longest_pause: Option<Duration>, now: Instant) -> Option<EventType> {
        match (self.phase, longest_pause) {
            (Phase::Absent { since }, _)
                if now >= since + (self.pause / 5).clamp(SHORTEST_ABSENCE, LONGEST_ABSENCE) =>
            {
                self.phase = Phase::Running { since: now };
                return Some(EventType::Added);
            }
            (Phase::Failed { since }, Some(longest)) if now >= since + self.pause.min(longest) => {
                self.phase = Phase::Absent { since: now };
                self.pause = LONGEST_PAUSE.min(2 * self.pause);
                return Some(EventType::Deleted);
            }
            (Phase::Running { .. }, Some(_)) => self.phase = Phase::Failed { since: now },
            (Phase::Failed { .. }, None) => self.phase = Phase::Running { since: now },
            _ => {}
        }
        None
    }

    fn is_over(&self, now: Instant) -> bool {
        matches!(self.phase, Phase::Running { since } if now >= since + MEMORY)
    }
}

/// Offers failed pods to the kubelet again.
pub struct Readmission {
    node: Arc<NodeContext>,
    reported: watch::Receiver<Reported>,
    /// By the pod's UID.
    tries: BTreeMap<String, Tries>,
}

impl Controller for Readmission {
    const NAME: &str = "start failed pods again";

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_change(self.reported.clone())]
    }

    /// It goes by the stored local status alone, so a try that a restart of the edge has cut short is made again.
    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let reported = self.reported.borrow().clone();
        if !self.tries.is_empty() || reported.values().any(Progress::has_failed) {
            self.look(&reported).await;
        }
        Ok(if self.tries.is_empty() { Action::AwaitChange } else { Action::Requeue(TICK) })
    }
}

impl Readmission {
    /// Makes a controller that has tried no pod yet.
    pub fn new(node: Arc<NodeContext>, reported: watch::Receiver<Reported>) -> Self {
        Self { node, reported, tries: BTreeMap::new() }
    }

    async fn look(&mut self, reported: &Reported) {
        let tries = &mut self.tries;
        let is_of_concern = |uid: &str| tries.contains_key(uid) || reported.get(uid).is_some_and(Progress::has_failed);
        let pods = self.node.pods.current().await.unwrap_or_default();
        let pods: Vec<_> = pods.parsed().filter(|pod| is_of_concern(&pod.metadata.uid)).collect();
        let now = Instant::now();
        tries.retain(|uid, tries| !tries.is_over(now) && pods.iter().any(|pod| pod.metadata.uid == *uid));
        for pod in pods {
            let uid = pod.metadata.uid.as_str();
            let longest_pause = reported.get(uid).and_then(|progress| longest_pause(&pod, progress));
            if longest_pause.is_some() {
                tries.entry(uid.into()).or_insert(Tries { phase: Phase::Failed { since: now }, pause: FIRST_PAUSE });
            }
            let event = tries.get_mut(uid).and_then(|tries| tries.step(longest_pause, now));
            if let Some((event, object)) = event.zip(needs::itself(&pod)) {
                if event == EventType::Added {
                    tracing::info!(%object, "a pod that has failed is offered to the kubelet again");
                }
                let _ = self.node.replays.send(Replay { event, object, uid: uid.into() });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn longest_pause(pod: &Value, progress: &Progress) -> Option<Duration> {
        super::longest_pause(&serde_json::from_value(pod.clone()).unwrap(), progress)
    }

    #[test]
    fn only_a_pod_that_the_cluster_still_wants_is_started_again() {
        let failed = |reason| Progress::default().patched(&json!({ "phase": "Failed", "reason": reason }));
        let (evicted, refused) = (failed("Evicted"), failed(DEVICE_MISSING));
        let bare = json!({ "spec": { "restartPolicy": "Always" }, "status": { "phase": "Running" } });
        let with = |pod: &Value, patch: Value| {
            let mut pod = pod.clone();
            json_patch::merge(&mut pod, &patch);
            pod
        };
        let owned = with(&bare, json!({ "metadata": { "ownerReferences": [{ "controller": true }] } }));
        assert_eq!(longest_pause(&owned, &evicted), Some(LONGEST_PAUSE));
        assert_eq!(longest_pause(&bare, &refused), Some(LONGEST_PAUSE_FOR_DEVICE));
        assert_eq!(longest_pause(&bare, &evicted), None);
        let of_job = with(&owned, json!({ "spec": { "restartPolicy": "OnFailure" } }));
        assert_eq!([&refused, &evicted].map(|it| longest_pause(&of_job, it)), [Some(LONGEST_PAUSE_FOR_DEVICE), None]);
        assert_eq!(longest_pause(&owned, &Progress::default().patched(&owned["status"])), None);
        for patch in [
            json!({ "status": { "phase": "Failed" } }),
            json!({ "metadata": { "deletionTimestamp": "2026-01-01T00:00:00Z" } }),
            json!({ "spec": { "restartPolicy": "Never" } }),
        ] {
            assert_eq!(longest_pause(&with(&owned, patch), &refused), None);
        }
    }

    #[test]
    fn the_pauses_grow_and_each_deletion_is_followed_by_the_pod() {
        let start = Instant::now();
        let mut tries = Tries { phase: Phase::Failed { since: start }, pause: FIRST_PAUSE };
        // The cluster hears of the failure while the pod is absent.
        let pause = |second| (second < 54).then_some(LONGEST_PAUSE);
        let step = |second| Some((second, tries.step(pause(second), start + Duration::from_secs(second))?));
        let events: Vec<_> = (0..200).filter_map(step).collect();
        let (deleted, added) = (EventType::Deleted, EventType::Added);
        assert_eq!(events, [(15, deleted), (21, added), (52, deleted), (64, added)]);
        assert!(tries.is_over(start + Duration::from_secs(64) + MEMORY));
    }
}
