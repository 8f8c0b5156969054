//! What would keep a pod from starting after a reboot without the link. It has no store and no clock.

use std::collections::BTreeSet;

use holdfast_proto::api::scope::Scope;

use crate::host_api::Findings;
use crate::node::images::Holding;
use crate::node::kinds::pod::Pod;
use crate::node::kinds::volume::{Dependency, Volume};
use crate::node::needs;
use crate::node::stored::Stored;

const ATTACHED: &str = "must be attached, and the kubelet mounts it only after telling the cluster";
const REMOTE: &str = "is on a server, which may be out of reach";
const REMOTE_VOLUMES: &[&str] = &["nfs", "cephfs", "glusterfs", "rbd", "azureFile"];

/// What the device has for a pod.
pub struct Stock<'a> {
    pub findings: &'a Findings,
    pub look_up: &'a dyn Fn(&Scope) -> Stored<Dependency>,
    /// What the mirror would give the pod of an image.
    pub holding: &'a dyn Fn(&str) -> Holding,
    /// The Node's `volumesInUse`, which has only those that must be attached.
    pub attached: &'a [String],
    /// How many tokens are stored for the pod.
    pub tokens: usize,
}

/// Gives all that the pod lacks, for people.
pub fn lacks(pod: &Pod, stock: &Stock<'_>) -> BTreeSet<String> {
    let mut lacks = BTreeSet::new();
    for image in needs::images(pod) {
        let is_mirrored = stock.findings.mirrored_images.contains(image.name);
        let holding = || if is_mirrored { (stock.holding)(image.name) } else { Holding::Nothing };
        let can_pull = || match holding() {
            Holding::Nothing => false,
            Holding::Documents(id) => stock.findings.image_ids.contains(&id.to_string()),
            Holding::Whole => true,
        };
        if image.pull_policy == "Always" && !can_pull() {
            lacks.insert(format!(
                "{} pulls {} at each start, and that has not come through this edge",
                image.user, image.name
            ));
        }
        if stock.findings.missing_images.contains(image.name)
            && (image.pull_policy == "Never" || holding() != Holding::Whole)
        {
            lacks.insert(format!("the image {} is not on this device", image.name));
        }
    }
    for volume in &pod.spec.volumes {
        lacks.extend(volume_needs(volume).map(|what| format!("the volume {} {what}", volume.name)));
    }
    for path in needs::host_paths(pod).filter(|path| stock.findings.missing_paths.contains(*path)) {
        lacks.insert(format!("the host has no {}", path.display()));
    }
    if !pod.spec.resource_claims.is_empty() {
        lacks.insert("it has a ResourceClaim, whose driver may need the cluster".into());
    }
    add_missing_objects(pod, stock, &mut lacks);
    // The kubelet asks for one token of each audience and lifetime.
    let sources = pod.spec.volumes.iter().flat_map(Volume::projections);
    let tokens: BTreeSet<_> = sources.flat_map(|it| &it.service_account_token).collect();
    if stock.tokens < tokens.len() {
        lacks.insert("a token of its service account is not stored".into());
    }
    lacks
}

/// What one of a pod's own volumes needs that a device alone does not have.
fn volume_needs(volume: &Volume) -> Option<&'static str> {
    if is_attached(volume, &[]) {
        Some(ATTACHED)
    } else if volume.is_any_of(REMOTE_VOLUMES) {
        Some(REMOTE)
    } else if volume.projections().any(|it| it.pod_certificate.is_some()) {
        Some("has a pod certificate, which the kubelet asks the cluster for at each start")
    } else {
        None
    }
}

fn add_missing_objects(pod: &Pod, stock: &Stock<'_>, lacks: &mut BTreeSet<String>) {
    for (need, stored) in needs::resolve(pod, stock.look_up) {
        match &stored {
            Stored::Present(found) if is_attached(&found.spec, stock.attached) => {
                lacks.insert(format!("{} {ATTACHED}", need.describe()));
            }
            Stored::Present(found) if found.spec.is_any_of(REMOTE_VOLUMES) => {
                lacks.insert(format!("{} {REMOTE}", need.describe()));
            }
            _ => lacks.extend(need.lacks(&stored)),
        }
    }
}

fn is_attached(volume: &Volume, attached: &[String]) -> bool {
    let in_use = format!("kubernetes.io/csi/{}^{}", volume.csi.driver, volume.csi.volume_handle);
    volume.is_any_of(&["iscsi", "fc"]) || attached.contains(&in_use)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn present(object: Value) -> Stored<Dependency> {
        Stored::Present(serde_json::from_value(object).unwrap())
    }

    fn found(spec: Value, look_up: &dyn Fn(&Scope) -> Stored<Dependency>, attached: &[String]) -> Vec<String> {
        let findings = Findings {
            missing_images: ["model:1".into()].into(),
            missing_paths: ["/gone".into()].into(),
            ..Findings::default()
        };
        let stock = Stock { findings: &findings, look_up, holding: &|_| Holding::Whole, attached, tokens: 0 };
        lacks(&serde_json::from_value(json!({ "spec": spec })).unwrap(), &stock).into_iter().collect()
    }

    #[test]
    fn what_is_optional_must_be_known_and_a_claim_leads_on() {
        let secret = |name, optional| json!({ "secret": { "secretName": name, "optional": optional } });
        let claim = json!({ "persistentVolumeClaim": { "claimName": "claim" } });
        let volumes = json!([secret("absent", true), secret("unknown", true), claim]);
        let look_up = |scope: &Scope| match scope.name().unwrap() {
            "absent" | "volume" => Stored::Absent,
            "claim" => present(json!({ "spec": { "volumeName": "volume" } })),
            _ => Stored::Unknown,
        };
        assert_eq!(
            found(json!({ "volumes": volumes, "imagePullSecrets": [{ "name": "pull" }] }), &look_up, &[]),
            ["the PersistentVolume volume does not exist", "the Secret unknown is not stored"]
        );
    }

    #[test]
    fn a_pods_own_volume_may_need_more_than_the_device_has() {
        let items = |key| json!({ "name": "m", "items": [{ "key": key }] });
        for (volume, expected) in [
            (json!({ "emptyDir": {} }), ""),
            (json!({ "name": "a", "iscsi": {} }), "the volume a must be attached"),
            (json!({ "name": "a", "nfs": {} }), "the volume a is on a server"),
            (
                json!({ "name": "a", "projected": { "sources": [{ "podCertificate": {} }] } }),
                "the volume a has a pod cert",
            ),
            (json!({ "hostPath": { "path": "/gone", "type": "Directory" } }), "the host has no /gone"),
            (json!({ "hostPath": { "path": "/gone", "type": "DirectoryOrCreate" } }), ""),
            (json!({ "configMap": items("present") }), ""),
            (json!({ "configMap": items("other") }), "the ConfigMap m has no key other"),
        ] {
            let found = found(json!({ "volumes": [volume] }), &|_| present(json!({ "data": { "present": "" } })), &[])
                .join("; ");
            assert!(found.starts_with(expected) && found.is_empty() == expected.is_empty(), "{found}");
        }
    }

    #[test]
    fn a_volume_may_need_the_cluster_or_the_registry() {
        let image = json!({ "image": { "reference": "model:1", "pullPolicy": "Always" } });
        let spec = json!({ "volumes": [{ "persistentVolumeClaim": { "claimName": "claim" } }, image] });
        let look_up = |scope: &Scope| match scope.name().unwrap() {
            "claim" => present(json!({ "spec": { "volumeName": "disk" } })),
            _ => present(json!({ "spec": { "csi": { "driver": "d", "volumeHandle": "h" } } })),
        };
        let of_image = [
            "an image volume pulls model:1 at each start, and that has not come through this edge",
            "the image model:1 is not on this device",
        ];
        assert_eq!(found(spec.clone(), &look_up, &[]), of_image);
        let attached = found(spec, &look_up, &["kubernetes.io/csi/d^h".into()]);
        assert!(attached[1].starts_with("the PersistentVolume disk must be attached"));
    }
}
