//! How a pod's tolerations must change to be autonomous, or to be no longer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, Toleration};
use kube::ResourceExt;
use serde_json::{Value, json};

/// With the value `false`, the pod is evicted as usual.
const OPT_OUT: &str = "holdfast.io/autonomy";
/// The limits that were lifted, by their toleration's place in the list.
const LIFTED: &str = "holdfast.io/toleration-seconds";
const TAINTS: [&str; 2] = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];

fn tolerates(toleration: &Toleration, taint: &str) -> bool {
    let is = |field: &Option<String>, value: &str| field.as_deref().is_none_or(|it| it.is_empty() || it == value);
    is(&toleration.key, taint) && is(&toleration.effect, "NoExecute") && is(&toleration.value, "")
}

/// Gives a merge patch, unless the pod is as it should be. A toleration may be added and its limit changed, but no
/// more.
pub fn patch(pod: &Pod, is_on_edge: bool) -> Option<Value> {
    let annotations = pod.annotations();
    let before = pod.spec.as_ref()?.tolerations.clone().unwrap_or_default();
    let recorded = annotations.get(LIFTED).and_then(|it| serde_json::from_str(it).ok());
    let (mut after, mut lifted): (_, BTreeMap<usize, i64>) = (before.clone(), recorded.unwrap_or_default());

    // A static pod runs whatever becomes of its mirror.
    let is_mirror = annotations.contains_key("kubernetes.io/config.mirror");
    if is_on_edge && !is_mirror && annotations.get(OPT_OUT).is_none_or(|it| !it.eq_ignore_ascii_case("false")) {
        for taint in TAINTS {
            if !after.iter().any(|it| tolerates(it, taint)) {
                after.push(Toleration {
                    key: Some(taint.into()),
                    operator: Some("Exists".into()),
                    effect: Some("NoExecute".into()),
                    toleration_seconds: Some(0),
                    value: None,
                });
            }
            for (index, toleration) in after.iter_mut().enumerate().filter(|(_, it)| tolerates(it, taint)) {
                lifted.extend(toleration.toleration_seconds.take().map(|seconds| (index, seconds)));
            }
        }
    } else {
        for (index, seconds) in std::mem::take(&mut lifted) {
            if let Some(toleration) = after.get_mut(index) {
                toleration.toleration_seconds.get_or_insert(seconds);
            }
        }
    }
    let lifted = (!lifted.is_empty()).then(|| json!(lifted).to_string());
    let metadata = json!({ "resourceVersion": pod.resource_version(), "annotations": { LIFTED: lifted } });
    (after != before && pod.metadata.deletion_timestamp.is_none())
        .then(|| json!({ "metadata": metadata, "spec": { "tolerations": after } }))
}
