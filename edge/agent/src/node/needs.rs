//! What the kubelet needs to start a pod: other objects, images and files.

use std::path::Path;

use holdfast_proto::api::scope::{Resource, Scope, is_segment};
use serde::Deserialize;

use super::kinds::pod::Pod;
use super::kinds::volume::{Dependency, Reference, Source, Volume};
use super::stored::Stored;

/// The resource of Secrets.
pub const SECRETS: &str = "secrets";
/// The resource of ConfigMaps.
pub const CONFIGMAPS: &str = "configmaps";
/// The resource of PersistentVolumeClaims.
pub const CLAIMS: &str = "persistentvolumeclaims";
/// The resource of PersistentVolumes.
pub const VOLUMES: &str = "persistentvolumes";

/// What becomes of a pod without an object that it names.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Necessity {
    Required,
    /// It starts if the kubelet learns that there is no such object.
    Optional,
    /// It starts if its images are there.
    ForPulling,
}

/// An object that the kubelet reads for a pod.
pub struct Need {
    pub scope: Scope,
    pub necessity: Necessity,
    /// Those of a Secret or a ConfigMap that the pod names.
    pub keys: Vec<String>,
}

impl Need {
    /// Names the object, for people.
    pub fn describe(&self) -> String {
        format!("the {} {}", kind_of(&self.scope).unwrap_or_default(), self.scope.name().unwrap_or_default())
    }

    /// Says what keeps a pod from starting with what is stored of the object.
    pub fn lacks(&self, stored: &Stored<Dependency>) -> Vec<String> {
        let object = self.describe();
        match (stored, self.necessity) {
            (_, Necessity::ForPulling) | (Stored::Present(_) | Stored::Absent, Necessity::Optional) => Vec::new(),
            (Stored::Present(found), _) => {
                let missing = self.keys.iter().filter(|key| !found.has_key(key));
                missing.map(|key| format!("{object} has no key {key}")).collect()
            }
            (Stored::Absent, _) => vec![format!("{object} does not exist")],
            (Stored::Unknown, _) => vec![format!("{object} is not stored")],
        }
    }
}

/// Gives the kind of a scope's objects, if they are pods or what pods need.
pub fn kind_of(scope: &Scope) -> Option<&'static str> {
    let kinds = [
        ("pods", "Pod"),
        (SECRETS, "Secret"),
        (CONFIGMAPS, "ConfigMap"),
        (CLAIMS, "PersistentVolumeClaim"),
        (VOLUMES, "PersistentVolume"),
    ];
    kinds.into_iter().find(|(plural, _)| scope.resource.is_core(plural)).map(|(_, kind)| kind)
}

/// Gives the scope of a get of a core object. `None` for a name that no object can have.
pub fn scope(plural: &str, namespace: Option<&str>, name: &str) -> Option<Scope> {
    is_segment(name).then(|| Scope::all(Resource::new("", "v1", plural), namespace).named(name))
}

fn need(plural: &str, namespace: Option<&str>, reference: &Reference) -> Option<Need> {
    let necessity = if reference.optional { Necessity::Optional } else { Necessity::Required };
    let keys = [reference].into_iter().chain(&reference.items).filter_map(|it| it.key.clone()).collect();
    Some(Need { scope: scope(plural, namespace, &reference.name)?, necessity, keys })
}

fn by_name(name: String) -> Reference {
    Reference { name, ..Reference::default() }
}

/// Gives the scope of a get of the pod.
pub fn itself(pod: &Pod) -> Option<Scope> {
    scope("pods", Some(&pod.metadata.namespace), &pod.metadata.name)
}

/// An image, and what in the pod names it.
pub struct ImageUse<'a> {
    pub name: &'a str,
    pub pull_policy: &'a str,
    /// For people.
    pub user: String,
}

/// Gives the images of its containers and of its volumes.
pub fn images(pod: &Pod) -> impl Iterator<Item = ImageUse<'_>> {
    let of_containers = pod.all_containers().map(|container| ImageUse {
        name: &container.image,
        pull_policy: &container.image_pull_policy,
        user: format!("the container {}", container.name),
    });
    of_containers.chain(pod.spec.volumes.iter().flat_map(|volume| &volume.image).map(|image| ImageUse {
        name: &image.reference,
        pull_policy: &image.pull_policy,
        user: "an image volume".into(),
    }))
}

/// Gives the paths of the host that must be there already.
pub fn host_paths(pod: &Pod) -> impl Iterator<Item = &Path> {
    let all = pod.spec.volumes.iter().flat_map(|volume| &volume.host_path);
    all.filter(|it| !it.r#type.is_empty() && !it.r#type.ends_with("OrCreate")).map(|it| &*it.path)
}

/// Gives the objects that a pod names itself.
pub fn of_pod(pod: &Pod) -> Vec<Need> {
    let named = |plural, reference: Option<&Reference>| need(plural, Some(&pod.metadata.namespace), reference?);
    let of_source = |it: &Source| [named(CONFIGMAPS, it.config_map.as_ref()), named(SECRETS, it.secret.as_ref())];
    let for_pulling = |secret| Some(Need { necessity: Necessity::ForPulling, ..named(SECRETS, Some(secret))? });
    let mut needs: Vec<_> = pod.spec.image_pull_secrets.iter().map(for_pulling).collect();
    for volume in &pod.spec.volumes {
        let own_claim = volume.ephemeral.map(|_| by_name(format!("{}-{}", pod.metadata.name, volume.name)));
        // Such as an iSCSI volume's.
        let other_secret = volume.others.values().find_map(|it| Reference::deserialize(it.get("secretRef")?).ok());
        let secret = volume.secret.as_ref().or(volume.csi.node_publish_secret_ref.as_ref()).or(other_secret.as_ref());
        let claim = volume.persistent_volume_claim.as_ref().or(own_claim.as_ref());
        needs.extend([named(CONFIGMAPS, volume.config_map.as_ref()), named(SECRETS, secret), named(CLAIMS, claim)]);
        needs.extend(volume.projections().flat_map(of_source));
    }
    needs.into_iter().chain(pod.variable_sources().flat_map(of_source)).flatten().collect()
}

/// Gives the volume that a claim names, or the Secrets that a volume names.
pub fn of_storage(spec: &Volume) -> Vec<Need> {
    let secrets = spec.csi.node_stage_secret_ref.iter().chain(&spec.csi.node_publish_secret_ref);
    let secrets = secrets.filter_map(|secret| need(SECRETS, secret.namespace.as_deref(), secret));
    need(VOLUMES, None, &by_name(spec.volume_name.clone())).into_iter().chain(secrets).collect()
}

/// Gives all objects that a pod needs, each with what `look_up` finds of it.
pub fn resolve(pod: &Pod, mut look_up: impl FnMut(&Scope) -> Stored<Dependency>) -> Vec<(Need, Stored<Dependency>)> {
    let (mut wanted, mut resolved) = (of_pod(pod), Vec::new());
    // Pods name claims, claims name volumes, and volumes name Secrets.
    for _ in 0..3 {
        for need in std::mem::take(&mut wanted) {
            let stored = look_up(&need.scope);
            if let Stored::Present(found) = &stored {
                wanted.extend(of_storage(&found.spec));
            }
            resolved.push((need, stored));
        }
    }
    resolved
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    fn needs(object: serde_json::Value) -> Vec<String> {
        let words = |scope: &holdfast_proto::api::scope::Scope| {
            format!("{} {}/{}", scope.resource, scope.namespace.as_deref().unwrap_or_default(), scope.name().unwrap())
        };
        let pod = serde_json::from_value(object.clone()).unwrap();
        let storage: crate::node::kinds::volume::Dependency = serde_json::from_value(object).unwrap();
        super::of_pod(&pod).iter().chain(&super::of_storage(&storage.spec)).map(|need| words(&need.scope)).collect()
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
