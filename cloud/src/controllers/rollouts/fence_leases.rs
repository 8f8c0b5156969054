//! Fences as the cluster has them: Leases in the hub's namespace, which are the parameters of the chart's policy
//! `holdfast-fences`. This is a stored format.

use holdfast_proto::api::workload::WorkloadRef;
use holdfast_proto::sync::digest::sha256_hex;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::kinds::Fence;

/// Each has this label, with the namespace of its workload as the value.
pub const LABEL: &str = "holdfast.io/fence";
/// As `KIND/NAMESPACE/NAME`.
pub const WORKLOAD: &str = "holdfast.io/workload";
const POD: &str = "holdfast.io/pod";
/// As JSON. The policy looks in it for a node's name as a key.
const HOLDERS: &str = "holdfast.io/holders";
/// The same for the nodes that have finished.
const FINISHED: &str = "holdfast.io/finished";

/// A fence's workload, and a StatefulSet's pod.
pub type Key = (WorkloadRef, Option<String>);

fn name((workload, pod): &Key) -> String {
    let text = format!("{workload} {}", pod.as_deref().unwrap_or_default());
    format!("holdfast-rollout-fence-{:.20}", sha256_hex(text.as_bytes()))
}

/// Says what a Lease is the fence of.
pub fn key(lease: &Lease) -> Option<Key> {
    let key = (lease.annotations().get(WORKLOAD)?.parse().ok()?, lease.annotations().get(POD).cloned());
    (name(&key) == lease.name_any()).then_some(key)
}

/// Gives the fence that a Lease stands for. One that cannot be read has no holder.
pub fn read(lease: &Lease) -> Fence {
    let holders = lease.annotations().get(HOLDERS).and_then(|json| serde_json::from_str(json).ok());
    let finished = lease.annotations().get(FINISHED).and_then(|json| serde_json::from_str(json).ok());
    Fence {
        holders: holders.unwrap_or_default(),
        finished: finished.unwrap_or_default(),
        resource_version: lease.resource_version(),
    }
}

/// Gives a fence's Lease.
pub fn write(key: &Key, fence: &Fence) -> serde_json::Result<Lease> {
    let (workload, pod) = key;
    let always = [
        (WORKLOAD.into(), workload.to_string()),
        (HOLDERS.into(), serde_json::to_string(&fence.holders)?),
        (FINISHED.into(), serde_json::to_string(&fence.finished)?),
    ];
    let metadata = ObjectMeta {
        name: Some(name(key)),
        labels: Some([(LABEL.into(), workload.namespace.clone())].into()),
        annotations: Some(always.into_iter().chain(pod.clone().map(|pod| (POD.into(), pod))).collect()),
        resource_version: fence.resource_version.clone(),
        ..ObjectMeta::default()
    };
    // The policy offers to delete the Lease if it names a device, which would be wrong while another holds it too.
    let only_holder = fence.holders.keys().next().filter(|_| fence.holders.len() == 1);
    let spec = LeaseSpec { holder_identity: Some(only_holder.cloned().unwrap_or_default()), ..LeaseSpec::default() };
    Ok(Lease { metadata, spec: Some(spec) })
}
