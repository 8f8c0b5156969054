//! What the kubelet needs to start a pod: other objects, images and files.

use std::path::Path;

use holdfast_proto::api::scope::{Resource, Scope, is_segment};
use serde_json::Value;

const SECRETS: &str = "secrets";
const CONFIGMAPS: &str = "configmaps";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const VOLUMES: &str = "persistentvolumes";

/// Where a pod's volume names another object.
const IN_VOLUME: [(&str, &str); 6] = [
    (CONFIGMAPS, "configMap.name"),
    (CONFIGMAPS, "projected.sources.configMap.name"),
    (SECRETS, "secret.secretName"),
    (SECRETS, "projected.sources.secret.name"),
    (SECRETS, "csi.nodePublishSecretRef.name"),
    (CLAIMS, "persistentVolumeClaim.claimName"),
];
const IN_CONTAINER: [(&str, &str); 4] = [
    (CONFIGMAPS, "env.valueFrom.configMapKeyRef.name"),
    (CONFIGMAPS, "envFrom.configMapRef.name"),
    (SECRETS, "env.valueFrom.secretKeyRef.name"),
    (SECRETS, "envFrom.secretRef.name"),
];

/// What becomes of a pod without an object that it names.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Necessity {
    Required,
    /// It starts if the kubelet learns that there is no such object.
    Optional,
    /// It starts if its images are there.
    ForPulling,
}

/// The values at a dotted path, through any arrays on the way.
pub fn at<'a>(root: &'a Value, path: &str) -> Vec<&'a Value> {
    let each = |value: &'a Value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    path.split('.')
        .fold(vec![root], |values, key| values.into_iter().filter_map(|it| it.get(key)).flat_map(each).collect())
}

fn scope(plural: &str, namespace: Option<&str>, name: &str) -> Option<Scope> {
    is_segment(name).then(|| Scope::all(Resource::new("", "v1", plural), namespace).named(name))
}

/// The scope of a get of the pod.
pub fn itself(pod: &Value) -> Option<Scope> {
    scope("pods", pod["metadata"]["namespace"].as_str(), pod["metadata"]["name"].as_str()?)
}

pub fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap_or_default()
}

/// The reference to the owner that would replace it.
pub fn controller(pod: &Value) -> Option<&Value> {
    at(pod, "metadata.ownerReferences").into_iter().find(|owner| owner["controller"] == true)
}

pub fn always_restarts(pod: &Value) -> bool {
    pod["spec"]["restartPolicy"] == "Always"
}

/// With its init containers.
pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    ["spec.initContainers", "spec.containers"].into_iter().flat_map(|path| at(pod, path))
}

pub struct ImageUse<'a> {
    pub name: &'a str,
    pub is_always_pulled: bool,
    /// For people.
    pub user: String,
}

pub fn images(pod: &Value) -> impl Iterator<Item = ImageUse<'_>> {
    let of_containers = containers(pod).map(|container| ImageUse {
        name: container["image"].as_str().unwrap_or_default(),
        is_always_pulled: container["imagePullPolicy"] == "Always",
        user: format!("the container {}", container["name"].as_str().unwrap_or_default()),
    });
    of_containers.chain(at(pod, "spec.volumes.image").into_iter().map(|volume| ImageUse {
        name: volume["reference"].as_str().unwrap_or_default(),
        is_always_pulled: volume["pullPolicy"] == "Always",
        user: "an image volume".into(),
    }))
}

/// Those that must be there already.
pub fn host_paths(pod: &Value) -> impl Iterator<Item = &Path> {
    let must_exist =
        |volume: &&Value| volume["type"].as_str().is_some_and(|it| !it.is_empty() && !it.ends_with("OrCreate"));
    at(pod, "spec.volumes.hostPath").into_iter().filter(must_exist).filter_map(|it| it["path"].as_str().map(Path::new))
}

/// The keys of Secrets and ConfigMaps that it does not start without.
pub fn keys(pod: &Value) -> Vec<(Scope, &str)> {
    let volumes = at(pod, "spec.volumes").into_iter().flat_map(|volume| IN_VOLUME.map(|place| (volume, place)));
    let variables = containers(pod).flat_map(|container| IN_CONTAINER.map(|place| (container, place)));
    let mut keys = Vec::new();
    for (root, (plural, path)) in volumes.chain(variables) {
        let (to_reference, member) = path.rsplit_once('.').unwrap_or_default();
        for reference in at(root, to_reference).into_iter().filter(|it| it["optional"] != true) {
            let name = reference[member].as_str().unwrap_or_default();
            let Some(object) = scope(plural, pod["metadata"]["namespace"].as_str(), name) else { continue };
            let named = at(reference, "key").into_iter().chain(at(reference, "items.key"));
            keys.extend(named.filter_map(Value::as_str).map(|key| (object.clone(), key)));
        }
    }
    keys
}

/// What a pod, a claim or a volume names directly.
pub fn of(object: &Value) -> Vec<Scope> {
    with_necessity(object).into_iter().map(|(scope, _)| scope).collect()
}

pub fn with_necessity(object: &Value) -> Vec<(Scope, Necessity)> {
    let namespace = object["metadata"]["namespace"].as_str();
    let named = |root: &Value, (plural, path): (&str, &str)| -> Vec<_> {
        let (to_reference, member) = path.rsplit_once('.').unwrap_or_default();
        let need = |reference: &Value| {
            let necessity = if reference["optional"] == true { Necessity::Optional } else { Necessity::Required };
            Some((scope(plural, namespace, reference[member].as_str()?)?, necessity))
        };
        at(root, to_reference).into_iter().filter_map(need).collect()
    };
    let required = |scope: Option<Scope>| scope.map(|scope| (scope, Necessity::Required));
    let mut needs = named(object, (SECRETS, "spec.imagePullSecrets.name"));
    needs.iter_mut().for_each(|(_, necessity)| *necessity = Necessity::ForPulling);
    for volume in at(object, "spec.volumes") {
        needs.extend(IN_VOLUME.into_iter().flat_map(|place| named(volume, place)));
        // Such as an iSCSI volume's.
        needs.extend(
            volume.as_object().into_iter().flatten().flat_map(|(_, it)| named(it, (SECRETS, "secretRef.name"))),
        );
        if let (Some(_), Some(pod), Some(name)) =
            (volume.get("ephemeral"), object["metadata"]["name"].as_str(), volume["name"].as_str())
        {
            needs.extend(required(scope(CLAIMS, namespace, &format!("{pod}-{name}"))));
        }
    }
    for container in containers(object) {
        needs.extend(IN_CONTAINER.into_iter().flat_map(|place| named(container, place)));
    }
    needs.extend(object["spec"]["volumeName"].as_str().and_then(|name| required(scope(VOLUMES, None, name))));
    for secret in
        ["spec.csi.nodeStageSecretRef", "spec.csi.nodePublishSecretRef"].into_iter().flat_map(|it| at(object, it))
    {
        let namespace = secret["namespace"].as_str();
        needs.extend(secret["name"].as_str().and_then(|name| required(scope(SECRETS, namespace, name))));
    }
    needs
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    fn needs(object: serde_json::Value) -> Vec<String> {
        let words = |scope: &holdfast_proto::api::scope::Scope| {
            format!("{} {}/{}", scope.resource, scope.namespace.as_deref().unwrap_or_default(), scope.name().unwrap())
        };
        super::of(&object).iter().map(words).collect()
    }

    #[test]
    fn every_reference_is_found() {
        let spec = json!({
            "imagePullSecrets": [{ "name": "pull" }, { "name": "" }],
            "volumes": [
                { "name": "a", "projected": { "sources": [{ "configMap": { "name": "ca" } }, { "secret": { "name": "tls" } }] } },
                { "name": "b", "ephemeral": {} },
                { "name": "c", "iscsi": { "secretRef": { "name": "chap" } } },
            ],
            "initContainers": [{ "envFrom": [{ "secretRef": { "name": "init" } }] }],
            "containers": [{ "env": [{ "value": "1" }, { "valueFrom": { "configMapKeyRef": { "name": "env" } } }] }],
        });
        let expected = [
            "secrets n/pull",
            "configmaps n/ca",
            "secrets n/tls",
            "persistentvolumeclaims n/p-b",
            "secrets n/chap",
            "secrets n/init",
            "configmaps n/env",
        ];
        assert_eq!(needs(json!({ "metadata": { "namespace": "n", "name": "p" }, "spec": spec })), expected);
        assert_eq!(
            needs(json!({ "metadata": { "namespace": "n" }, "spec": { "volumeName": "v" } })),
            ["persistentvolumes /v"]
        );
        let csi = json!({ "nodeStageSecretRef": { "namespace": "m", "name": "s" } });
        assert_eq!(needs(json!({ "spec": { "csi": csi } })), ["secrets m/s"]);
    }
}
