//! How far a pod's containers have come, as `kubectl get pods` would show it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::kinds::pod::Pod;

/// Of each kind in one pod. It bounds what a patch can make the edge store.
const MAX_CONTAINERS: usize = 256;

/// In seconds. The kubelet forgets a container's crashes once it has run for this long.
const STABLE: i64 = 600;
const SHORTEST_PROOF: i64 = 60;

/// What the kubelet has last said through this edge, by the pod's UID.
pub type Reported = BTreeMap<String, Progress>;

/// A pod's phase and address, and the state of its containers. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    phase: String,
    /// Why the kubelet has ended or refused it.
    pub reason: String,
    pod_ip: String,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

/// The state of one container. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    name: String,
    is_ready: bool,
    restarts: u64,
    /// Why it waits or has ended. Empty while it runs.
    pub reason: String,
    /// Unix time.
    started_at: Option<i64>,
    /// How many seconds its last run took, unless it was a reboot that ended it.
    last_run: Option<i64>,
}

impl Container {
    fn of(status: &Value) -> Self {
        let (state, text) = (&status["state"], |value: &Value| format!("{:.253}", value.as_str().unwrap_or_default()));
        let time = |value: &Value| Some(value.as_str()?.parse::<jiff::Timestamp>().ok()?.as_second());
        let last = &status["lastState"]["terminated"];
        let last_run = time(&last["finishedAt"]).zip(time(&last["startedAt"])).map(|(end, start)| end - start);
        Self {
            name: text(&status["name"]),
            is_ready: status["ready"] == true,
            restarts: status["restartCount"].as_u64().unwrap_or_default(),
            reason: text(&state["waiting"]["reason"]) + &text(&state["terminated"]["reason"]),
            started_at: [&state["running"], &state["terminated"], last].iter().find_map(|it| time(&it["startedAt"])),
            last_run: last_run.filter(|_| !text(&last["reason"]).ends_with("Unknown")),
        }
    }

    /// Whether it keeps crashing. Between two crashes it runs, so it counts until it has clearly outlasted its last
    /// run. `now` is Unix time.
    pub fn is_crashing(&self, now: i64) -> bool {
        let proof =
            self.last_run.filter(|&last| last < STABLE).map(|last| (2 * last.max(0)).clamp(SHORTEST_PROOF, STABLE));
        let is_unproven =
            proof.zip(self.started_at).is_some_and(|(proof, start)| (start..start + proof).contains(&now));
        self.reason == "CrashLoopBackOff" || is_unproven
    }
}

impl Progress {
    /// Gives a pod's progress as the cluster has it.
    pub fn of(pod: &Pod) -> Self {
        Self::default().patched(&pod.status)
    }

    /// Gives the progress with what `status` changes. `status` is a pod's, or a patch of it. Any patch replaces these
    /// lists as a whole.
    pub fn patched(&self, status: &Value) -> Self {
        let text = |name, old: &String| {
            status.get(name).map_or(old.clone(), |it| format!("{:.253}", it.as_str().unwrap_or_default()))
        };
        let list = |name, old: &Vec<Container>| match status.get(name) {
            Some(list) => list.as_array().into_iter().flatten().take(MAX_CONTAINERS).map(Container::of).collect(),
            None => old.clone(),
        };
        Self {
            phase: text("phase", &self.phase),
            reason: text("reason", &self.reason),
            pod_ip: text("podIP", &self.pod_ip),
            init_containers: list("initContainerStatuses", &self.init_containers),
            containers: list("containerStatuses", &self.containers),
        }
    }

    /// Whether nothing is known of the pod.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether any container has ever run. The phase alone is `Pending` again after a reboot, while init containers run.
    pub fn has_started(&self) -> bool {
        let mut all = self.init_containers.iter().chain(&self.containers);
        self.phase == "Running" || all.any(|it| it.started_at.is_some() || it.restarts > 0)
    }

    /// Whether all containers are ready.
    pub fn is_ready(&self) -> bool {
        !self.containers.is_empty() && self.ready() == self.containers.len()
    }

    /// Whether the pod has succeeded or failed.
    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.phase.as_str())
    }

    /// Whether the pod's phase is `Failed`.
    pub fn has_failed(&self) -> bool {
        self.phase == "Failed"
    }

    /// Gives the pod's address, if it has one.
    pub fn pod_ip(&self) -> Option<IpAddr> {
        self.pod_ip.parse().ok()
    }

    /// Gives the container or the init container of this name.
    pub fn container(&self, name: &str) -> Option<&Container> {
        self.init_containers.iter().chain(&self.containers).find(|it| it.name == name)
    }

    /// Counts the containers that are ready, without the init containers.
    pub fn ready(&self) -> usize {
        self.containers.iter().filter(|it| it.is_ready).count()
    }

    /// Adds up the restarts of the containers and the init containers.
    pub fn restarts(&self) -> u64 {
        self.init_containers.iter().chain(&self.containers).fold(0, |sum, it| sum.saturating_add(it.restarts))
    }

    /// Gives the word in the column STATUS.
    pub fn summary(&self) -> String {
        let is_stuck = |it: &&Container| !["", "Completed", "PodInitializing"].contains(&it.reason.as_str());
        let of_init = self.init_containers.iter().find(is_stuck).map(|it| format!("Init:{}", it.reason));
        let has_running = self.containers.iter().any(|it| it.reason.is_empty());
        let reasons = self.containers.iter().map(|it| &it.reason).filter(|it| *it != "Completed" || !has_running);
        let others = [&self.reason].into_iter().chain(reasons).chain([&self.phase]).find(|it| !it.is_empty());
        of_init.or(others.cloned()).unwrap_or_else(|| "Pending".into())
    }
}

/// Whether the cluster still wants the pod to run.
pub fn is_wanted(pod: &Pod) -> bool {
    !pod.is_terminating() && !Progress::of(pod).has_ended()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_patch_makes_it_large() {
        let patch = json!({ "phase": "a".repeat(100_000), "containerStatuses": vec![json!({}); 4000] });
        assert!(json!(Progress::default().patched(&patch)).to_string().len() < 32 << 10);
    }

    #[test]
    fn the_summary_names_what_holds_a_pod_up() {
        let in_state = |state: &str, reason: &str| json!({ "state": { state: { "reason": reason } } });
        let (running, done) = (json!({ "state": { "running": {} } }), in_state("terminated", "Completed"));
        let base = Progress::default().patched(&json!({ "phase": "Running" }));
        for (init, containers, summary) in [
            (json!([done]), json!([running, done]), "Running"),
            (json!(null), json!([running, in_state("waiting", "CrashLoopBackOff")]), "CrashLoopBackOff"),
            (json!([in_state("terminated", "Error")]), json!([in_state("waiting", "PodInitializing")]), "Init:Error"),
            (json!([]), json!([done]), "Completed"),
        ] {
            let patch = json!({ "initContainerStatuses": init, "containerStatuses": containers });
            assert_eq!(base.patched(&patch).summary(), summary);
        }
    }
}
