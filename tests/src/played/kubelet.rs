//! Plays a kubelet: it runs what its watch shows, and reports that as a real one does. A container whose image has
//! `broken` in its name never turns ready.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use http::Method;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Container, Record};
use crate::api::{Api, Watch, name};

const TICK: Duration = Duration::from_millis(250);
const HEARTBEAT: Duration = Duration::from_secs(3);
/// After a report that the cluster has not taken.
const RETRY: Duration = Duration::from_secs(2);
const STRATEGIC: &str = "application/strategic-merge-patch+json";

/// The state of a pod's one container.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Unready,
    Ready,
    Ended,
}

pub struct Kubelet {
    node: String,
    api: Api,
    record: Arc<Mutex<Record>>,
    /// By UID.
    pods: BTreeMap<String, Value>,
    /// What it has last said of each pod, and when.
    said: BTreeMap<String, (State, Instant)>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn path_of(pod: &Value, plural: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{}/{plural}/{name}", text(&pod["metadata"]["namespace"]))
}

impl Kubelet {
    pub fn new(node: &str, api: Api, record: Arc<Mutex<Record>>) -> Self {
        Self { node: node.into(), api, record, pods: BTreeMap::new(), said: BTreeMap::new() }
    }

    pub async fn run(mut self) {
        let (node, api) = (self.node.clone(), self.api.clone());
        let heartbeat = async {
            loop {
                keep_node_ready(&node, &api).await;
                tokio::time::sleep(HEARTBEAT).await;
            }
        };
        let pods = async {
            loop {
                self.list_and_watch().await;
                tokio::time::sleep(TICK).await;
            }
        };
        tokio::join!(heartbeat, pods);
    }

    async fn list_and_watch(&mut self) -> Option<()> {
        let path = format!("/api/v1/pods?fieldSelector=spec.nodeName={}", self.node);
        let list = Some(self.api.get(&format!("{path}&resourceVersion=0")).await).filter(|it| it.code == 200)?.json();
        self.pods = list["items"].as_array()?.iter().map(|pod| (text(&pod["metadata"]["uid"]), pod.clone())).collect();
        let version = text(&list["metadata"]["resourceVersion"]);
        let request = self
            .api
            .request(Method::GET, &format!("{path}&watch=1&allowWatchBookmarks=true&resourceVersion={version}"));
        let mut watch = Watch::try_open(request).await.ok()?;
        loop {
            self.sync().await;
            let mut next = tokio::time::timeout(TICK, watch.next()).await.ok();
            while let Some(event) = next {
                let event = event?;
                let (pod, uid) = (event["object"].clone(), text(&event["object"]["metadata"]["uid"]));
                match &*text(&event["type"]) {
                    "ADDED" | "MODIFIED" => _ = self.pods.insert(uid, pod),
                    "DELETED" => _ = self.pods.remove(&uid),
                    "ERROR" => return None,
                    _ => {}
                }
                next = watch.next().now_or_never();
            }
        }
    }

    /// Pods start before others stop, which shows any overlap that a real kubelet could have.
    async fn sync(&mut self) {
        let (deleted, wanted): (Vec<_>, Vec<_>) =
            self.pods.clone().into_iter().partition(|(_, pod)| !pod["metadata"]["deletionTimestamp"].is_null());
        for (uid, pod) in &wanted {
            if let Some(state) = self.keep_running(uid, pod).await {
                self.report(uid, pod, state).await;
            }
        }
        self.record.lock().change(&self.node, |running| running.retain(|uid, _| wanted.iter().any(|it| it.0 == *uid)));
        for (uid, pod) in &deleted {
            self.report(uid, pod, State::Ended).await;
        }
        self.said.retain(|uid, _| self.pods.contains_key(uid));
    }

    /// `None` if the pod lacks something that it needs to start.
    async fn keep_running(&self, uid: &str, pod: &Value) -> Option<State> {
        let image = text(&pod["spec"]["containers"][0]["image"]);
        let is_running = self.record.lock().running.get(&self.node).is_some_and(|running| running.contains_key(uid));
        if !is_running {
            (!image.contains("missing") && self.has_volumes(pod).await).then_some(())?;
            self.record.lock().starts.entry(self.node.clone()).or_default().push(image.clone());
        }
        let is_ready = is_running && !image.contains("broken");
        let container = Container { pod: name(pod).into(), image, is_ready };
        self.record.lock().change(&self.node, |running| _ = running.insert(uid.into(), container));
        Some(if is_ready { State::Ready } else { State::Unready })
    }

    async fn has_volumes(&self, pod: &Value) -> bool {
        for volume in pod["spec"]["volumes"].as_array().into_iter().flatten() {
            let answer = match (volume["secret"]["secretName"].as_str(), volume["projected"]["sources"].get(0)) {
                (Some(secret), _) => self.api.get(&(path_of(pod, "secrets", secret) + "?resourceVersion=0")).await,
                (None, Some(_)) => request_token(&self.api, pod).await,
                (None, None) => continue,
            };
            if !(200..300).contains(&answer.code) {
                return false;
            }
        }
        true
    }

    async fn report(&mut self, uid: &str, pod: &Value, state: State) {
        let is_ready = state == State::Ready;
        let ready = if is_ready { "True" } else { "False" };
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let agrees = state != State::Ended && conditions.any(|it| it["type"] == "Ready" && it["status"] == ready);
        if self.said.get(uid).is_some_and(|&(said, at)| said == state && (agrees || at.elapsed() < RETRY)) {
            return;
        }
        self.said.insert(uid.into(), (state, Instant::now()));

        let now = format!("{:.0}", Timestamp::now());
        let condition = |kind| json!({ "type": kind, "status": ready, "reason": "Played", "lastTransitionTime": now });
        let (phase, container_state) = match state {
            State::Ended => ("Succeeded", json!({ "terminated": { "exitCode": 0, "startedAt": now } })),
            _ => ("Running", json!({ "running": { "startedAt": now } })),
        };
        let container =
            json!({ "name": pod["spec"]["containers"][0]["name"], "ready": is_ready, "state": container_state });
        let hash = holdfast_proto::sync::digest::sha256(uid.as_bytes());
        let status = json!({
            "phase": phase,
            "startTime": pod["metadata"]["creationTimestamp"],
            "podIP": format!("10.{}.{}.{}", hash[0], hash[1], hash[2]),
            "conditions": [condition("Ready"), condition("ContainersReady")],
            "containerStatuses": [container],
        });
        let (path, patch) = (path_of(pod, "pods", name(pod)), json!({ "metadata": { "uid": uid }, "status": status }));
        if self.api.get(&path).await.json()["metadata"]["uid"] != uid {
            return;
        }
        let answer = self.api.send(Method::PATCH, &format!("{path}/status"), STRATEGIC, patch.to_string()).await;
        if answer.code == 200 && state == State::Ended {
            let options = json!({ "gracePeriodSeconds": 0, "preconditions": { "uid": uid } });
            self.api.send(Method::DELETE, &path, "application/json", options.to_string()).await;
        }
    }
}

/// Asks for the token of the pod's ServiceAccount.
pub async fn request_token(api: &Api, pod: &Value) -> crate::api::Answer {
    let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": name(pod), "uid": pod["metadata"]["uid"] });
    let path = path_of(pod, "serviceaccounts", &text(&pod["spec"]["serviceAccountName"])) + "/token";
    api.post(&path, &json!({ "spec": { "expirationSeconds": 3607, "boundObjectRef": bound } })).await
}

async fn keep_node_ready(node: &str, api: &Api) {
    let (path, now) = (format!("/api/v1/nodes/{node}"), Timestamp::now());
    let stored = api.get(&format!("{path}?resourceVersion=0")).await;
    if stored.code == 404 {
        let labels = json!({ "kubernetes.io/hostname": node, "holdfast.io/edge": "true" });
        api.post("/api/v1/nodes", &json!({ "metadata": { "name": node, "labels": labels } })).await;
    }
    let conditions = stored.json()["status"]["conditions"].as_array().cloned().unwrap_or_default();
    if !conditions.iter().any(|it| it["type"] == "Ready" && it["status"] == "True") {
        let ready = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": format!("{now:.0}") });
        let status = json!({ "status": { "conditions": [ready], "capacity": { "pods": "110" } } });
        api.send(Method::PATCH, &format!("{path}/status"), STRATEGIC, status.to_string()).await;
    }
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
    let lease = json!({ "metadata": { "name": node }, "spec": { "renewTime": format!("{now:.6}") } });
    if api.patch(&format!("{leases}/{node}"), &lease).await.code == 404 {
        api.post(leases, &lease).await;
    }
}
