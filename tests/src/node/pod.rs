//! Pods that can be asked to run a command, with or without a link. They are reached through files on their node.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Site, image};
use crate::api::name;
use crate::tools::tool;
use crate::until;

pub const PODS: &str = "/api/v1/namespaces/default/pods";
const MAIN: &str = "mkdir -p /out/$POD; cd /out/$POD; echo >>starts
trap 'echo >stopped; exit' TERM
while sleep 0.2; do [ -f ask ] && mv ask asked && { sh asked >partial 2>&1; mv partial answer; }; done";

pub struct Pod {
    pub name: String,
    pub uid: Value,
    directory: PathBuf,
}

/// One that is on PATH may be a wrapper, or need libraries.
pub(super) async fn kubectl() -> PathBuf {
    let beside = tool("kubelet").await.with_file_name("kubectl");
    if beside.exists() { beside } else { tool("kubectl").await }
}

impl Site {
    /// A pod with the ConfigMap `settings`, the Secret `password` and kubectl.
    pub async fn pod_spec(&self, node: &str) -> Value {
        let mounts =
            [("out", "/out"), ("kubectl", "/bin/kubectl"), ("settings", "/settings"), ("password", "/password")];
        json!({
            "nodeSelector": { "kubernetes.io/hostname": node },
            "tolerations": [{ "key": "holdfast.io/edge", "operator": "Exists" }],
            "containers": [{
                "name": "main",
                "image": image::NAME,
                "command": ["sh", "-c", MAIN],
                "env": [{ "name": "POD", "valueFrom": { "fieldRef": { "fieldPath": "metadata.name" } } }],
                "volumeMounts": mounts.map(|(name, path)| json!({ "name": name, "mountPath": path })),
            }],
            "volumes": [
                { "name": "out", "hostPath": { "path": self.cluster.path("pods"), "type": "DirectoryOrCreate" } },
                { "name": "kubectl", "hostPath": { "path": kubectl().await } },
                { "name": "settings", "configMap": { "name": "settings" } },
                { "name": "password", "secret": { "secretName": "password" } },
            ],
        })
    }

    /// What [`Site::pod_spec`] mounts.
    pub async fn create_files(&self) {
        let settings = json!({ "metadata": { "name": "settings" }, "data": { "colour": "red" } });
        self.admin.post(crate::objects::CONFIGMAPS, &settings).await.ok();
        let password = json!({ "metadata": { "name": "password" }, "stringData": { "word": "sesame" } });
        self.admin.post("/api/v1/namespaces/default/secrets", &password).await.ok();
    }

    /// Makes a Deployment, and waits until its pods are Ready.
    pub async fn deploy(&self, app: &str, replicas: usize, annotations: Value, spec: Value) -> Vec<Pod> {
        let labels = json!({ "app": app });
        let template = json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec });
        let spec = json!({ "replicas": replicas, "selector": { "matchLabels": labels }, "template": template });
        let deployments = "/apis/apps/v1/namespaces/default/deployments";
        self.admin.post(deployments, &json!({ "metadata": { "name": app }, "spec": spec })).await.ok();
        until(&format!("{app} is Ready"), async || {
            self.admin.get(&format!("{deployments}/{app}")).await.ok()["status"]["readyReplicas"] == replicas
        })
        .await;
        let pod = |object: &Value| Pod {
            name: name(object).into(),
            uid: object["metadata"]["uid"].clone(),
            directory: self.cluster.path("pods").join(name(object)),
        };
        let pods: Vec<_> = self.admin.items(&format!("{PODS}?labelSelector=app={app}")).await.iter().map(pod).collect();
        until("they have started", async || pods.iter().all(|pod| pod.starts() > 0)).await;
        pods
    }
}

impl Pod {
    pub fn path(&self) -> String {
        format!("{PODS}/{}", self.name)
    }

    /// How often its container has started.
    pub fn starts(&self) -> usize {
        fs::read(self.directory.join("starts")).unwrap_or_default().len()
    }

    /// Whether the kubelet has told it to stop.
    pub fn was_stopped(&self) -> bool {
        self.directory.join("stopped").exists()
    }

    /// What a script prints in the container.
    pub async fn run(&self, script: &str) -> String {
        let file = |name| self.directory.join(name);
        fs::write(file("draft"), script).and_then(|()| fs::rename(file("draft"), file("ask"))).unwrap();
        until(&format!("{} has run {script}", self.name), async || file("answer").exists()).await;
        let answer = fs::read_to_string(file("answer")).unwrap();
        fs::remove_file(file("answer")).unwrap();
        answer
    }
}
