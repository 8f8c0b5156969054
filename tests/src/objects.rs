//! Objects to fill a cluster with.

use serde_json::{Value, json};

pub const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const CRONTABS: &str = "/apis/stable.example.com/v1/namespaces/default/crontabs";
pub const GROUP: &str = "stable.example.com";

pub fn configmap(name: &str, labels: Value) -> Value {
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name, "labels": labels }, "data": { "of": name } })
}

pub fn labels(labels: Value) -> Value {
    json!({ "metadata": { "labels": labels } })
}

pub fn custom(kind: &str, name: &str) -> Value {
    json!({ "apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": { "name": name }, "spec": { "of": name } })
}

pub fn crd(plural: &str, kind: &str, list_kind: &str) -> Value {
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.{GROUP}") },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": { "plural": plural, "kind": kind, "listKind": list_kind },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        },
    })
}

pub fn crontab_crd() -> Value {
    crd("crontabs", "CronTab", "CronTabList")
}

pub fn pod_spec() -> Value {
    json!({ "containers": [{ "name": "main", "image": "example.com/main:1" }] })
}

pub fn deployment(name: &str) -> Value {
    let template = json!({ "metadata": { "labels": { "app": name } }, "spec": pod_spec() });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": name, "labels": { "app": name } },
        "spec": { "selector": { "matchLabels": { "app": name } }, "template": template },
    })
}

/// An RBAC rule. The lists are separated by spaces.
pub fn rule(group: &str, resources: &str, verbs: &str) -> Value {
    json!({ "apiGroups": [group], "resources": resources.split(' ').collect::<Vec<_>>(), "verbs": verbs.split(' ').collect::<Vec<_>>() })
}

/// Text that does not compress below half its length.
pub fn random_hex(random: &mut fastrand::Rng, bytes: usize) -> String {
    hex::encode((0..bytes).map(|_| random.u8(..)).collect::<Vec<_>>())
}
