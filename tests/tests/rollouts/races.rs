//! Drives the agent's rules through orders of events that the stories hardly ever meet.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_agent::node::rollouts::facts::{ClusterPod, Deletion, Facts, Health, Hub, Identity, Progress, Staging};
use holdfast_agent::node::rollouts::rules::State;
use holdfast_proto::api::workload::{Kind, WorkloadRef};
use holdfast_proto::wire::rollouts::{Step, Verdict};
use holdfast_proto::wire::{PodVerdict, Rollout};

/// Gives the pods that the kubelet is shown. Each pod has a revision of its own, and only `old` could start.
fn shown(state: &mut State, pods: &[&str], verdicts: &[(&str, Verdict)]) -> Vec<String> {
    let workload = WorkloadRef { kind: Kind::Deployment, namespace: "default".into(), name: "till".into() };
    let pod = |&name: &&str| {
        let identity = Identity {
            workload: workload.clone(),
            name: name.into(),
            owner_uid: name.into(),
            revision: name.into(),
            grace_period_seconds: 30,
        };
        (name.to_owned(), ClusterPod { identity: Some(identity), deletion: Deletion::None })
    };
    let verdict = |&(uid, verdict): &(&str, Verdict)| PodVerdict {
        uid: uid.into(),
        verdict: verdict.into(),
        ..PodVerdict::default()
    };
    let rollout =
        Rollout { workload: workload.to_string(), pods: verdicts.iter().map(verdict).collect(), ..Rollout::default() };
    let plan = state.step(&Facts {
        pods: &pods.iter().map(pod).collect(),
        health: &BTreeMap::from([("old".into(), Health::Ready)]),
        running: None,
        hub: Hub::Online(&[rollout]),
        staging: &|_| Staging { obstacle: Some(Progress::new(Step::Download, "")), has_images: false },
        wait: None,
        is_offline_with_window: false,
        can_store: true,
        now: Duration::ZERO,
    });
    plan.shown.into_keys().collect()
}

#[test]
fn a_new_pod_that_overtakes_the_verdict_of_an_undo_waits_like_any_other() {
    let mut state = State::default();
    let after_undo = [("old", Verdict::Current)];
    assert_eq!(shown(&mut state, &["old"], &after_undo), ["old"]);
    assert_eq!(shown(&mut state, &["old", "new"], &after_undo), ["old"]);
    assert_eq!(shown(&mut state, &["old", "new"], &[("old", Verdict::Outdated), ("new", Verdict::Current)]), ["old"]);
}
