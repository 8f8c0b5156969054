//! What would keep a pod from starting after a reboot without the link. It has no store and no clock.

use std::collections::BTreeSet;

use holdfast_proto::api::scope::Scope;
use serde_json::Value;

use super::images::Images;
use crate::node::needs::{self, CLAIMS, Necessity, VOLUMES, at};
use crate::node::progress::Progress;

const ATTACHED: &str = "must be attached, and the kubelet mounts it only after telling the cluster";

/// What the kubelet would get for an object offline.
pub enum Held {
    /// Only a claim and a volume are looked into.
    Present(Value),
    Absent,
    Unknown,
}

pub struct Stock<'a> {
    pub images: &'a Images,
    pub look_up: &'a dyn Fn(&Scope) -> Held,
    /// The Node's `volumesInUse`, which has only those that must be attached.
    pub attached: &'a [String],
    /// How many tokens are stored for the pod.
    pub tokens: usize,
    /// Unix time.
    pub now: i64,
}

pub fn lacks(pod: &Value, progress: &Progress, stock: &Stock<'_>) -> BTreeSet<String> {
    let mut lacks = BTreeSet::new();
    let mut check_image = |user: String, policy: &Value, image: &Value, container| {
        let image = image.as_str().unwrap_or_default();
        if policy == "Always" {
            lacks.insert(format!("{user} needs the registry: its pull policy is Always"));
        }
        if !stock.images.has(image, container, stock.now) {
            lacks.insert(format!("the image {image} is not on this device"));
        }
    };
    let containers = ["spec.initContainers", "spec.containers"].into_iter().flat_map(|path| at(pod, path));
    for container in containers {
        let name = container["name"].as_str().unwrap_or_default();
        check_image(
            format!("the container {name}"),
            &container["imagePullPolicy"],
            &container["image"],
            progress.container(name),
        );
    }
    // No container starts before the pod's volumes are there.
    let first = progress.container(pod["spec"]["containers"][0]["name"].as_str().unwrap_or_default());
    for volume in at(pod, "spec.volumes.image") {
        check_image("an image volume".into(), &volume["pullPolicy"], &volume["reference"], first);
    }
    for volume in at(pod, "spec.volumes").into_iter().filter(|volume| is_attached(volume, &[])) {
        lacks.insert(format!("the volume {} {ATTACHED}", volume["name"].as_str().unwrap_or_default()));
    }
    add_missing_objects(pod, stock, &mut lacks);
    // The kubelet asks for one token of each audience and lifetime.
    let tokens = at(pod, "spec.volumes.projected.sources.serviceAccountToken");
    let tokens: BTreeSet<_> =
        tokens.iter().map(|it| (it["audience"].as_str(), it["expirationSeconds"].as_u64())).collect();
    if stock.tokens < tokens.len() {
        lacks.insert("a token of its service account is not stored".into());
    }
    lacks
}

fn add_missing_objects(pod: &Value, stock: &Stock<'_>, lacks: &mut BTreeSet<String>) {
    let mut wanted = needs::with_necessity(pod);
    // Pods name claims, claims name volumes, and volumes name Secrets.
    for _ in 0..3 {
        for (scope, necessity) in std::mem::take(&mut wanted).into_iter().filter(|it| it.1 != Necessity::ForPulling) {
            let object = format!("the {} {}", kind_of(&scope), scope.name().unwrap_or_default());
            match (stock.look_up)(&scope) {
                Held::Present(found) if is_attached(&found["spec"], stock.attached) => {
                    lacks.insert(format!("{object} {ATTACHED}"));
                }
                Held::Present(found) => wanted.extend(needs::with_necessity(&found)),
                Held::Absent if necessity == Necessity::Optional => {}
                Held::Absent => _ = lacks.insert(format!("{object} does not exist")),
                Held::Unknown => _ = lacks.insert(format!("{object} is not stored")),
            }
        }
    }
}

fn is_attached(volume: &Value, attached: &[String]) -> bool {
    let [driver, handle] = ["driver", "volumeHandle"].map(|it| volume["csi"][it].as_str().unwrap_or_default());
    volume["iscsi"].is_object()
        || volume["fc"].is_object()
        || attached.contains(&format!("kubernetes.io/csi/{driver}^{handle}"))
}

fn kind_of(scope: &Scope) -> &'static str {
    match scope.resource.plural.as_str() {
        CLAIMS => "PersistentVolumeClaim",
        VOLUMES => "PersistentVolume",
        "secrets" => "Secret",
        _ => "ConfigMap",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_optional_must_be_known_and_a_claim_leads_on() {
        let secret = |name, optional| json!({ "secret": { "secretName": name, "optional": optional } });
        let claim = json!({ "persistentVolumeClaim": { "claimName": "claim" } });
        let volumes = json!([secret("absent", true), secret("unknown", true), claim]);
        let pod = json!({ "spec": { "volumes": volumes, "imagePullSecrets": [{ "name": "pull" }] } });
        let look_up = |scope: &Scope| match scope.name().unwrap() {
            "absent" | "volume" => Held::Absent,
            "claim" => Held::Present(json!({ "spec": { "volumeName": "volume" } })),
            _ => Held::Unknown,
        };
        let stock = Stock { images: &Images::default(), look_up: &look_up, attached: &[], tokens: 0, now: 0 };
        assert_eq!(
            Vec::from_iter(lacks(&pod, &Progress::default(), &stock)),
            ["the PersistentVolume volume does not exist", "the Secret unknown is not stored"]
        );
    }

    #[test]
    fn a_pods_own_volume_may_have_to_be_attached() {
        let pod = json!({ "spec": { "volumes": [{ "name": "a", "iscsi": {} }, { "name": "b", "emptyDir": {} }] } });
        let stock = Stock { images: &Images::default(), look_up: &|_| Held::Absent, attached: &[], tokens: 0, now: 0 };
        let found = Vec::from_iter(lacks(&pod, &Progress::default(), &stock));
        assert!(found.len() == 1 && found[0].starts_with("the volume a must be attached"), "{found:?}");
    }

    #[test]
    fn a_volume_may_need_the_cluster_or_the_registry() {
        let image = json!({ "image": { "reference": "model:1", "pullPolicy": "Always" } });
        let pod = json!({ "spec": { "volumes": [{ "persistentVolumeClaim": { "claimName": "claim" } }, image] } });
        let look_up = |scope: &Scope| match scope.name().unwrap() {
            "claim" => Held::Present(json!({ "spec": { "volumeName": "disk" } })),
            _ => Held::Present(json!({ "spec": { "csi": { "driver": "d", "volumeHandle": "h" } } })),
        };
        let found = |attached: &[String]| {
            let stock = Stock { images: &Images::default(), look_up: &look_up, attached, tokens: 0, now: 0 };
            Vec::from_iter(lacks(&pod, &Progress::default(), &stock))
        };
        let of_image = [
            "an image volume needs the registry: its pull policy is Always",
            "the image model:1 is not on this device",
        ];
        assert_eq!(found(&[]), of_image);
        assert!(found(&["kubernetes.io/csi/d^h".into()])[1].starts_with("the PersistentVolume disk must be attached"));
    }
}
