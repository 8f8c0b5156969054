//! A workload of each kind and strategy, as users write them.

use serde_json::{Value, json};

use crate::api::Api;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    DaemonSet,
    /// A DaemonSet with `maxSurge`.
    Surge,
    StatefulSet,
    Recreate,
    /// A Deployment with the default strategy.
    Rolling,
}

impl Shape {
    pub const ALL: [Self; 5] = [Self::DaemonSet, Self::Surge, Self::StatefulSet, Self::Recreate, Self::Rolling];

    /// Of its workload, and the value of its pods' label `app`.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::DaemonSet | Self::Surge => "DaemonSet",
            Self::StatefulSet => "StatefulSet",
            Self::Recreate | Self::Rolling => "Deployment",
        }
    }

    /// Its workload, in kubectl's words.
    pub fn reference(self) -> String {
        format!("{}/{}", self.kind().to_lowercase(), self.name())
    }

    fn collection(self) -> String {
        format!("/apis/apps/v1/namespaces/default/{}s", self.kind().to_lowercase())
    }

    pub fn path(self) -> String {
        format!("{}/{}", self.collection(), self.name())
    }

    /// Its workload, with one replica.
    pub fn manifest(self, pod_spec: Value) -> Value {
        let labels = json!({ "app": self.name() });
        let mut spec = match self {
            Self::DaemonSet | Self::Rolling => json!({}),
            Self::Surge => json!({ "updateStrategy": { "rollingUpdate": { "maxSurge": 1, "maxUnavailable": 0 } } }),
            Self::StatefulSet => json!({ "serviceName": self.name() }),
            Self::Recreate => json!({ "strategy": { "type": "Recreate" } }),
        };
        spec["selector"] = json!({ "matchLabels": labels });
        spec["template"] = json!({ "metadata": { "labels": labels }, "spec": pod_spec });
        json!({ "metadata": { "name": self.name() }, "spec": spec })
    }

    pub async fn create(self, admin: &Api, manifest: &Value) {
        admin.post(&self.collection(), manifest).await.ok();
    }

    /// Merges a patch into the spec of its template.
    pub async fn ship(self, admin: &Api, pod_spec: &Value) {
        admin.patch(&self.path(), &json!({ "spec": { "template": { "spec": pod_spec } } })).await.ok();
    }

    /// Its pods in the cluster.
    pub async fn pods(self, admin: &Api) -> Vec<Value> {
        admin.items(&format!("/api/v1/namespaces/default/pods?labelSelector=app={}", self.name())).await
    }

    /// The messages of the Events that edges have written about its workload.
    pub async fn complaints(self, admin: &Api) -> String {
        let uid = admin.get(&self.path()).await.ok()["metadata"]["uid"].take();
        let selector = format!("involvedObject.uid={},source=holdfast-edge", uid.as_str().unwrap());
        let events = admin.items(&format!("/api/v1/namespaces/default/events?fieldSelector={selector}")).await;
        events.iter().map(|it| format!("{}: {}\n", it["reason"], it["message"])).collect()
    }
}
