//! What the kubelet needs to start a pod: other objects, images and files.

use std::path::Path;

use holdfast_proto::api::scope::{Resource, Scope, is_segment};
use serde::Deserialize;

use super::kinds::pod::Pod;
use super::kinds::volume::{Reference, Source, Volume};

const SECRETS: &str = "secrets";
const CONFIGMAPS: &str = "configmaps";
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

fn scope(plural: &str, namespace: Option<&str>, name: &str) -> Option<Scope> {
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
    pub is_always_pulled: bool,
    /// For people.
    pub user: String,
}

/// Gives the images of its containers and of its volumes.
pub fn images(pod: &Pod) -> impl Iterator<Item = ImageUse<'_>> {
    let of_containers = pod.all_containers().map(|container| ImageUse {
        name: &container.image,
        is_always_pulled: container.image_pull_policy == "Always",
        user: format!("the container {}", container.name),
    });
    of_containers.chain(pod.spec.volumes.iter().flat_map(|volume| &volume.image).map(|image| ImageUse {
        name: &image.reference,
        is_always_pulled: image.pull_policy == "Always",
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
