//! The kubelet's settings that leave a full disk to the helper.

use serde_json::{Value, json};

/// Gives the kubelet's settings for a full disk, each with its name. By default a kubelet evicts its pods from a disk
/// that is 85% full, and then removes their images. Offline, that closes the shop for good. A pod's own limit of
/// ephemeral storage still counts.
pub fn disk_settings() -> [(&'static str, Value); 2] {
    [("evictionHard", json!({ "memory.available": "100Mi" })), ("imageGCHighThresholdPercent", json!(100))]
}
